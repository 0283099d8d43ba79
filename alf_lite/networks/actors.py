"""Policies: networks from observations to actions within their bounds, or to their distributions."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import gin
import torch
import torch.distributions as td
from torch import Tensor, nn

from alf_lite import context, nest
from alf_lite.config.arguments import configurable
from alf_lite.nest import Nest
from alf_lite.networks.encoding import EncodingNetwork
from alf_lite.networks.heads import ActionMasks, ActionRange, CategoricalProjectionNetwork, NormalProjectionNetwork
from alf_lite.ops.distributions import DiagonalNormal, SquashedNormal
from alf_lite.specs import TensorSpec

_LEAST_SLOPE = 0.1
# For each actor that is being built: whether its default head squashes.
_squashes = [False]


class _RecoveringTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        squashed = values.tanh()
        ctx.save_for_backward(squashed)
        return squashed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (squashed,) = ctx.saved_tensors
        slope = 1 - squashed.square()
        return gradient * torch.where(gradient * squashed > 0, slope.clamp(min=_LEAST_SLOPE), slope)


def recovering_tanh(values: Tensor) -> Tensor:
    """``tanh``, whose slope counts as at least 0.1 for a step towards 0, and as it is for a step away from 0.

    A deterministic actor has no entropy to keep it off the ends, where the true slope is too small to bring it back.
    Hausknecht and Stone (2016) also scale an action's gradient by its direction.
    """
    return _RecoveringTanh.apply(values) if values.requires_grad else values.tanh()


@contextlib.contextmanager
def squashing_heads(wanted: bool) -> Iterator[None]:
    """While an actor is built: whether ``head_for`` squashes, however deep inside that actor it is called."""
    _squashes.append(wanted)
    try:
        yield
    finally:
        _squashes.pop()


def head_for(ctor: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    """In a squashed actor, the default head becomes SAC's. Any other stays as it was chosen."""
    if not (_squashes[-1] and ctor is NormalProjectionNetwork):
        return ctor
    state_dependent = gin.get_bindings(ctor, resolve_references=False).get("state_dependent_std", True)
    return functools.partial(ctor, squash=True, state_dependent_std=state_dependent)


def squashed(distribution: Any, bounds: ActionRange) -> td.Distribution:
    """One over all real numbers is passed through tanh. One that is bounded or transformed stays as it is."""
    base = distribution.base_dist if isinstance(distribution, td.Independent) else distribution
    if isinstance(base, DiagonalNormal | td.Normal):
        return SquashedNormal(bounds.to_unit(base.loc), base.scale / bounds.radius, bounds.center, bounds.radius)
    if isinstance(base, SquashedNormal | td.TransformedDistribution) or not _is_unbounded(base):
        return distribution
    from_unit = td.AffineTransform(bounds.center, bounds.radius, cache_size=1)
    to_unit = td.AffineTransform(-bounds.center / bounds.radius, 1 / bounds.radius, cache_size=1)
    return td.TransformedDistribution(distribution, [to_unit, td.TanhTransform(cache_size=1), from_unit])


def _is_unbounded(distribution: td.Distribution) -> bool:
    try:
        support: Any = distribution.support
    except NotImplementedError:
        return False
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support is td.constraints.real


@configurable
class ActorDistributionNetwork(EncodingNetwork):
    """A distribution for each tensor of the action nest. Other arguments are ``EncodingNetwork``'s.

    An observation's ``action_mask`` rules actions out; ``ActionMasks`` says which forms it may have.

    Args:
        input_tensor_spec, action_spec: the specs of the observation and of the action.
        discrete_projection_net_ctor, continuous_projection_net_ctor: make the head for each tensor of that kind.
    """

    def __init__(
        self,
        input_tensor_spec: Nest,
        action_spec: Nest,
        discrete_projection_net_ctor: Callable[..., nn.Module] = CategoricalProjectionNetwork,
        continuous_projection_net_ctor: Callable[..., nn.Module] = NormalProjectionNetwork,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_tensor_spec, **kwargs)
        self._action_spec = action_spec
        self.projections = nn.ModuleList()
        for spec in nest.flatten(action_spec):
            ctor = discrete_projection_net_ctor if spec.is_discrete else head_for(continuous_projection_net_ctor)
            self.projections.append(ctor(input_size=self.feature_size, action_spec=spec))
        self._masks = ActionMasks(input_tensor_spec, action_spec)

    def head(self, features: Tensor, inputs: Nest) -> Nest:
        pairs = zip(self.projections, self._masks.as_options(inputs), strict=True)
        return nest.pack_sequence_as(self._action_spec, [project(features, **own)[0] for project, own in pairs])


@configurable
class ActorNetwork(EncodingNetwork):
    """A deterministic, continuous action within its bounds. Other arguments are ``EncodingNetwork``'s.

    Args:
        input_tensor_spec, action_spec: the specs of the observation and of the action.
    """

    def __init__(self, input_tensor_spec: Nest, action_spec: Nest, **kwargs: Any) -> None:
        super().__init__(input_tensor_spec, **kwargs)
        self._action_spec, specs = action_spec, nest.flatten(action_spec)
        self.outputs = nn.ModuleList(_Squashed(self.output_layer(spec.numel, 0.01), spec) for spec in specs)

    def head(self, features: Tensor, inputs: Nest) -> Nest:
        return nest.pack_sequence_as(self._action_spec, [output(features) for output in self.outputs])


class _Squashed(nn.Module):
    def __init__(self, layer: nn.Module, spec: TensorSpec) -> None:
        super().__init__()
        self.layer, self.range, self._shape = layer, ActionRange(spec, "a deterministic actor"), spec.shape
        self._recovers = context.current().model_version > 2

    def forward(self, features: Tensor) -> Tensor:
        tanh = recovering_tanh if self._recovers else Tensor.tanh
        return self.range.from_unit(tanh(self.layer(features)).reshape(*features.shape[:-1], *self._shape))
