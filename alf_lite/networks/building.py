"""``build_network``: how every algorithm gets its networks, over some keys of the observation and an encoder."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from alf_lite import context, nest
from alf_lite.errors import UserError, did_you_mean
from alf_lite.nest import Nest
from alf_lite.networks.actors import ActorDistributionNetwork, squashing_heads
from alf_lite.networks.adapter import ACTORS, Role, adapted, with_mask
from alf_lite.networks.heads import NormalProjectionNetwork
from alf_lite.networks.network import call, state_spec_of

#: A class, a function that makes a module, or a module to copy.
NetworkCtor = Callable[..., nn.Module] | nn.Module
#: One key of a dict observation, for that entry; several, for a dict of those; or ``None``, for all of it.
Keys = str | int | Sequence[str | int] | None


def build_network(
    ctor: NetworkCtor,
    role: Role,
    observation_spec: Nest,
    action_spec: Nest = None,
    *,
    keys: Keys = None,
    encoder_ctor: NetworkCtor | None = None,
    owner: nn.Module | None = None,
    **options: Any,
) -> Any:
    """A network that is called as ``net(inputs, state)``, from any ``nn.Module``. This is the contract for those.

    **Making it.** ``ctor`` is a class or a function. It gets the spec of its input and then, for an actor or a Q
    network, the spec of the action, as far as it has parameters for them. A critic's input spec is the pair
    ``(observation_spec, action_spec)``, unless it has a parameter named ``action_spec``. ``ctor`` may also be a
    module, which is copied with its weights.

    **Calling it.** ``forward(observation)`` gets a batch, with one leading dimension, in the dtypes of its spec. A
    critic has ``forward(observation, action)``, or gets the two as one joined vector. A recurrent module has a
    ``state_spec``, and ``forward(inputs, state)`` returns ``(output, state)``; a critic's ``inputs`` are the pair.

    **Images and integers** reach it as the environment gave them, under every conf: an image is bytes from 0 to
    255. Only a module that fails on those gets ``ObservationNormalizer``'s standardised floats in their place.

    **What it returns**, by ``role``:

    - ``encoder``: features of any shape.
    - ``value`` and ``critic``: one number for each observation.
    - ``q``: one number for each choice of the action.
    - ``actor`` and ``squashed_actor``: a ``torch.distributions`` object for each tensor of the action. A module
      without state may return a tensor in its place. That is the logits of a discrete action, to which any
      ``action_mask`` is applied. For a continuous action it is a mean, where ±1 stands for the bounds (before tanh, if
      squashed), and a standard deviation is learned beside it.
    - ``deterministic_actor``: the action itself, within its bounds.

    The module is tried on a small batch here, and one that breaks the contract gets an error that says how.

    Args:
        ctor, role: what makes it, and what it is for; see above.
        observation_spec, action_spec: the specs of the whole observation and, if the role has one, of the action.
        keys: what it reads of a dict observation. An actor always gets the ``action_mask`` too.
        encoder_ctor: makes an encoder of its own, whose features it reads in place of the observation.
        owner: the algorithm that it is for. A subclass that overrides a step or the loss may read a recurrent
            module in its own way, so there an unexpected output is only a warning.
        options: further arguments of ``ctor``.
    """
    if keys is not None:
        _check_keys(keys, observation_spec)
    spec, encoder = _selected(observation_spec, keys), None
    if encoder_ctor is not None:
        encoder = adapted(encoder_ctor, "encoder", spec, owner=owner)
        spec = encoder.output_spec
    spec = with_mask(spec, observation_spec) if role in ACTORS else spec
    squashes, is_version_1 = role == "squashed_actor", context.current().model_version == 1
    with squashing_heads(squashes and not is_version_1):
        ctor = _with_version_1_head(ctor) if squashes and is_version_1 else ctor
        network = adapted(ctor, role, spec, action_spec, owner, **options)
    return network if keys is None and encoder is None else _Reading(network, role, keys, encoder)


def key_list(keys: Keys) -> list[Any] | None:
    return None if keys is None else [keys] if isinstance(keys, str | int) else sorted(keys, key=str)


def refuse_copies(ctor: NetworkCtor, name: str, why: str) -> None:
    """For networks that must start apart."""
    if isinstance(ctor, nn.Module):
        raise UserError(f"{name} must be a class or a function that makes a new module, not a module: {why}.")


def _with_version_1_head(ctor: Any) -> NetworkCtor:
    """Under model version 1, only an ``ActorDistributionNetwork`` is squashed, and a head bound in gin is ignored."""
    inner = getattr(ctor, "func", ctor)
    chosen = "continuous_projection_net_ctor" in getattr(ctor, "keywords", ())
    if chosen or not (isinstance(inner, type) and issubclass(inner, ActorDistributionNetwork)):
        return ctor
    head = functools.partial(NormalProjectionNetwork, squash=True, state_dependent_std=True)
    return functools.partial(ctor, continuous_projection_net_ctor=head)


class _Reading(nn.Module):
    """A network that reads some keys of the observation, or the features that its own encoder makes of them."""

    def __init__(self, network: nn.Module, role: Role, keys: Keys, encoder: nn.Module | None) -> None:
        super().__init__()
        self.encoder, self.network, self._role, self._keys = encoder, network, role, keys
        states = state_spec_of(encoder), state_spec_of(network)
        self.state_spec = () if nest.is_empty(states) else states
        self.output_spec = getattr(network, "output_spec", None)

    def forward(self, inputs: Nest, state: Nest = (), is_first: Tensor | None = None) -> tuple[Nest, Nest]:
        observation = inputs[0] if self._role == "critic" else inputs
        features, (encoder_state, own_state) = _selected(observation, self._keys), state or ((), ())
        if self.encoder is not None:
            features, encoder_state = call(self.encoder, features, encoder_state, is_first)
        if self._role in ACTORS:
            features = with_mask(features, observation)
        inputs = (features, inputs[1]) if self._role == "critic" else features
        output, own_state = call(self.network, inputs, own_state, is_first)
        return output, (encoder_state, own_state) if self.state_spec else ()


def _selected(observation: Nest, keys: Keys) -> Nest:
    if keys is None:
        return observation
    return observation[keys] if isinstance(keys, str | int) else {key: observation[key] for key in keys}


def _check_keys(keys: Keys, spec: Nest) -> None:
    listed = keys if isinstance(keys, list | tuple) else [keys]
    if not (listed and all(isinstance(key, str | int) for key in listed)):
        raise UserError(f"observation keys must be a name or a list of names, not {keys!r}.")
    if not isinstance(spec, dict):
        raise UserError(f"the observation keys {keys!r} need a Dict observation, but it is {spec}.")
    for key in key_list(keys) or ():
        if key not in spec:
            hint = did_you_mean(str(key), map(str, spec), nearest=True)
            raise UserError(f"the observation has no key {key!r}; it has {sorted(spec, key=str)}.{hint}")
