"""Adapt a user's ``nn.Module`` to a role, and check it against the contract that ``build_network`` states."""

import copy
import inspect
import itertools
import logging
import math
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from alf_lite import context, nest, specs
from alf_lite.data_structures import ACTION_MASK
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.heads import ActionMasks, CategoricalProjectionNetwork, NormalProjectionNetwork, choices_of
from alf_lite.networks.modes import evaluating
from alf_lite.networks.network import state_spec_of
from alf_lite.specs import BoundedTensorSpec, TensorSpec

Role = Literal["encoder", "actor", "squashed_actor", "deterministic_actor", "value", "critic", "q"]
#: The roles that return a distribution.
ACTORS = ("actor", "squashed_actor")
_BATCH = 3
# These say only how wide the output is, which a module may know by itself.
_SIZES = ("num_outputs", "num_atoms")
# Only an algorithm that overrides one of these can read a network in a way of its own.
_HOOKS = ("rollout_step", "predict_step", "train_step", "train_sequence", "calc_loss")
_OPEN_ENDED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_CONTRACT = "See help(alf_lite.networks.build_network)."

_log = logging.getLogger(__name__)


def with_mask(features: Nest, observation: Nest) -> Nest:
    """An actor's input, or its spec: the features, beside the observation's action mask if they lack it."""
    mask = None if features is observation else nest.get_field(observation, ACTION_MASK)
    if mask is None or nest.get_field(features, ACTION_MASK) is not None:
        return features
    return {"features": features, ACTION_MASK: mask}


def without_mask(inputs: Nest) -> Nest:
    """The inverse of ``with_mask``."""
    return inputs["features"] if isinstance(inputs, dict) and inputs.keys() == {"features", ACTION_MASK} else inputs


class Plain(nn.Module):
    """``joins`` gives a critic's observation and action to the module as one vector.

    ``unwraps`` takes away an action mask that has been put beside its features.
    """

    def __init__(self, module: nn.Module, role: Role, joins: bool, unwraps: bool = True) -> None:
        super().__init__()
        self.module, self._role, self._joins, self._unwraps = module, role, joins, unwraps
        self.head: nn.Module | None = None

    def forward(self, inputs: Nest, state: Nest = ()) -> tuple[Nest, Nest]:
        if self._role != "critic":
            output = self.module(without_mask(inputs) if self._unwraps else inputs)
        elif self._joins:
            output = self.module(torch.cat([leaf.reshape(leaf.shape[0], -1) for leaf in nest.flatten(inputs)], -1))
        else:
            output = self.module(*inputs)
        return (output if self.head is None else self.head(output, inputs)), state


class Reshaped(nn.Module):
    """Lets ``[B, 1]`` stand for ``[B]``, and a flat vector for any shape."""

    def __init__(self, spec: Nest) -> None:
        super().__init__()
        self._spec = spec

    def forward(self, output: Nest, inputs: Nest) -> Nest:
        pairs = zip(nest.flatten(output), nest.flatten(self._spec), strict=True)
        return nest.pack_sequence_as(self._spec, [leaf.reshape(leaf.shape[0], *spec.shape) for leaf, spec in pairs])


class Distributions(nn.Module):
    """Reads each tensor of an actor's output as logits or as a mean, and passes distributions on."""

    def __init__(self, example: Nest, input_spec: Nest, action_spec: Nest, squash: bool) -> None:
        super().__init__()
        self._action_spec = action_spec
        self._masks = ActionMasks(input_spec, action_spec)
        self.projections = nn.ModuleDict()
        for index, (leaf, spec) in enumerate(zip(nest.flatten(example), nest.flatten(action_spec), strict=True)):
            if isinstance(leaf, Tensor):
                self.projections[str(index)] = _without_layer(spec, squash)
            elif self._masks.has_mask(index):
                raise UserError(f"an actor must return logits, not a distribution, for {ACTION_MASK} to be applied.")

    def forward(self, output: Nest, inputs: Nest) -> Nest:
        parts, options = nest.flatten(output), self._masks.as_options(inputs)
        for name, project in self.projections.items():
            index = int(name)
            parts[index] = project(parts[index].reshape(parts[index].shape[0], -1), **options[index])[0]
        return nest.pack_sequence_as(self._action_spec, parts)


def parameters_shape(spec: TensorSpec) -> tuple[int, ...]:
    """The shape of the logits, or of the mean, for one action."""
    return (*spec.shape, choices_of(spec)[1]) if spec.is_discrete else spec.shape


def _without_layer(spec: TensorSpec, squash: bool) -> nn.Module:
    """The built-in head, with the module's own last layer in place of its linear one."""
    size = math.prod(parameters_shape(spec))
    if spec.is_discrete:
        head: Any = CategoricalProjectionNetwork(size, spec)
    else:
        head = NormalProjectionNetwork(size, spec, squash=squash)
    setattr(head, "logits" if spec.is_discrete else "mean", nn.Identity())
    return head


def adapted(ctor: Any, role: Role, spec: Nest, action_spec: Nest = None, owner: Any = None, **options: Any) -> Any:
    """What ``ctor`` makes, as a network. ``spec`` is of the observation or the features that it reads."""
    try:
        module = _made(ctor, role, spec, action_spec, options)
    except (AttributeError, KeyError, TypeError):
        if without_mask(spec) is spec:
            raise
        # It expects the features alone, as a module without state gets them.
        module = _made(ctor, role, without_mask(spec), action_spec, options)
    if not any(_is_ours(kind) for kind in type(module).__mro__):
        context.note_own_module(spec)
    name = f"{type(module).__name__}, as the {role.replace('_', ' ')} network,"
    inputs = _example((spec, action_spec) if role == "critic" else spec, 1.0)
    network, output, state = _tried(module, role, inputs, name)
    wanted = _output_spec(role, action_spec, options)
    if isinstance(network, Plain) and role != "encoder":
        _add_head(network, role, output, spec, wanted, name)
        output, state = _run(network, inputs)
    problems = specs.mismatches(state, state_spec_of(module), (_BATCH,), "state")
    problems += _infer_output_spec(network, output) if role == "encoder" else _mismatches(role, output, wanted)
    if role == "deterministic_actor" and isinstance(network, Plain) and not problems:
        problems += _out_of_bounds(network, spec, action_spec)
    for problem in problems:
        if isinstance(network, Plain) or not _has_own_hooks(owner):
            raise UserError(f"{name} returned {problem}. {_CONTRACT}")
        _log.warning("%s returned %s. %s", name, problem, _CONTRACT)
    return network


def _is_ours(code: Any) -> bool:
    return code.__module__.startswith("alf_lite.")


def _has_own_hooks(algorithm: nn.Module | None) -> bool:
    return not all(_is_ours(getattr(type(algorithm), name)) for name in _HOOKS if hasattr(algorithm, name))


def _made(ctor: Any, role: Role, spec: Nest, action_spec: Nest, options: dict[str, Any]) -> nn.Module:
    if not callable(ctor):
        raise UserError(f"the {role} network must be a class, a function or an nn.Module, not {ctor!r}.")
    parameters = {} if isinstance(ctor, nn.Module) else inspect.signature(ctor).parameters
    kinds = [each.kind for each in parameters.values()]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        options = {key: value for key, value in options.items() if key in parameters or key not in _SIZES}
        for key in options.keys() - parameters.keys():
            raise UserError(f"{key} is set, but the {role} network {ctor!r} has no such parameter.")
    if isinstance(ctor, nn.Module):
        return copy.deepcopy(ctor).cpu()
    inputs = [spec] if action_spec is None else [spec, action_spec]
    if role == "critic" and "action_spec" not in parameters:
        inputs = [(spec, action_spec)]
    leading = [*itertools.takewhile(_may_take_a_spec, parameters.values())]
    if inspect.Parameter.VAR_POSITIONAL not in kinds[: len(leading)]:
        inputs = inputs[: len(leading)]
    try:
        module = ctor(*inputs, **options)
    except TypeError:
        if not kinds or options.keys() - _SIZES or any(each not in _OPEN_ENDED for each in kinds):
            raise
        module = ctor()  # It names no parameter. Such is ``nn.Module.__init__``, which takes none.
    if not isinstance(module, nn.Module):
        raise UserError(f"the {role} network's constructor made a {type(module).__name__}, not an nn.Module.")
    return module


def _may_take_a_spec(parameter: inspect.Parameter) -> bool:
    """One with a default of its own, such as a width, is not there for that."""
    return parameter.kind <= parameter.VAR_POSITIONAL and parameter.default in (parameter.empty, None, ())


def _tried(module: nn.Module, role: Role, inputs: Nest, name: str) -> tuple[Any, Nest, Nest]:
    """The module itself if it takes and returns a state, else a ``Plain``; and what that returns for the inputs."""
    parameters = inspect.signature(module.forward).parameters
    takes_two = len(parameters) > 1 or any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
    # The observation's own keys may be those under which features travel beside a mask.
    plain = [Plain(module, role, not takes_two, unwraps) for unwraps in (True, False)]
    plain = plain[: 1 + (without_mask(inputs) is not inputs)]
    has_state = "state" in list(parameters)[1:] or hasattr(module, "state_spec")
    failure: Exception | None = None
    for network in [module] if has_state else [module, *plain] if takes_two else plain:
        try:
            result = _run(network, inputs)
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("a forward that takes a state must return (output, state)")
            return network, result[0], result[1]
        except Exception as error:
            failure = error if network is module or network is plain[0] else failure
    shapes = nest.map_structure(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", inputs)
    raise UserError(f"{name} failed on the input {shapes}: {failure!r}. {_CONTRACT}") from failure


@torch.no_grad()
def _run(network: nn.Module, inputs: Nest) -> Any:
    """In evaluation mode, so that the made-up inputs reach no running statistics."""
    with evaluating(network):
        return network(inputs, specs.zeros(state_spec_of(network), (_BATCH,)))


def _example(spec: Nest, value: float) -> Nest:
    def leaf(each: TensorSpec) -> Tensor:
        values = torch.full((_BATCH, *each.shape), value if each.is_continuous else 1, dtype=each.dtype)
        low, high = each.bounds() if isinstance(each, BoundedTensorSpec) else (values, values)
        return values.maximum(low).minimum(high)

    return nest.map_structure(leaf, spec)


def _output_spec(role: Role, action_spec: Nest, options: dict[str, Any]) -> Nest:
    """For an actor, the spec of a sample."""
    sizes = [options[name] for name in _SIZES if name in options]
    if role == "q":
        return TensorSpec((*parameters_shape(action_spec), *sizes))
    return TensorSpec(sizes) if role in ("value", "critic") else action_spec


def _add_head(network: Plain, role: Role, output: Nest, spec: Nest, wanted: Nest, name: str) -> None:
    leaves, parts = nest.flatten(output), nest.flatten(wanted)
    if len(leaves) != len(parts):
        raise UserError(f"{name} returned {len(leaves)} values, where {len(parts)} is needed. {_CONTRACT}")
    for leaf, part in zip(leaves, parts, strict=True):
        if role in ACTORS and isinstance(leaf, Distribution):
            continue
        shape = torch.Size((_BATCH, *(parameters_shape(part) if role in ACTORS else part.shape)))
        if not (isinstance(leaf, Tensor) and leaf.shape in (shape, (_BATCH, shape[1:].numel()))):
            found = f"shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
            raise UserError(f"{name} returned {found} for {_BATCH} inputs; it must be {tuple(shape)}. {_CONTRACT}")
    network.head = Distributions(output, spec, wanted, role == "squashed_actor") if role in ACTORS else Reshaped(wanted)


def _mismatches(role: Role, output: Nest, wanted: Nest) -> list[str]:
    if role not in ACTORS:
        return specs.mismatches(output, wanted, (_BATCH,), "output")
    if not all(isinstance(each, Distribution) for each in nest.flatten(output)):
        return ["no distribution, which an actor that takes a state must"]
    samples = nest.map_structure(lambda each: torch.zeros(each.batch_shape + each.event_shape), output)
    return specs.mismatches(samples, wanted, (_BATCH,), "samples", dtypes=False)


def _infer_output_spec(network: Any, output: Nest) -> list[str]:
    if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (_BATCH,) for leaf in nest.flatten(output) or [None]):
        return [f"something other than features for each of {_BATCH} inputs"]
    if not hasattr(network, "output_spec"):
        network.output_spec = nest.map_structure(lambda leaf: TensorSpec(leaf.shape[1:], leaf.dtype), output)
    return specs.mismatches(output, network.output_spec, (_BATCH,), "output")


def _out_of_bounds(network: Plain, spec: Nest, action_spec: Nest) -> list[str]:
    """A last layer that nothing squashes stays small at first, so its weights are enlarged to show it."""
    enlarged = copy.deepcopy(network)
    for parameter in enlarged.parameters():
        parameter.detach().mul_(100)
    for sign in (1.0, -1.0):
        actions = nest.flatten(_run(enlarged, _example(spec, sign))[0])
        for action, own in zip(actions, nest.flatten(action_spec), strict=True):
            low, high = own.bounds()
            if ((action - action.clamp(low, high)).abs() > 1e-3 * (high - low)).any():
                return [f"an action outside {own.minimum} to {own.maximum}. End it with tanh, scaled to those bounds"]
    return []
