"""Policies: networks from observations to actions, or to their distributions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.data.steps import ACTION_MASK
from alf_lite.networks.action_range import ActionRange
from alf_lite.networks.encoding import EncodingNetwork
from alf_lite.networks.projections import CategoricalProjectionNetwork, NormalProjectionNetwork
from alf_lite.settings.declaring import configurable


@configurable
class ActorDistributionNetwork(EncodingNetwork):
    """A distribution for each tensor of the action nest. Other arguments are ``EncodingNetwork``'s.

    An observation's ``action_mask`` rules actions out. It is one tensor where there is one discrete
    action, else a nest that has a mask at the path of each action that needs one.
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
        self.projections = nn.ModuleList(
            (discrete_projection_net_ctor if spec.is_discrete else continuous_projection_net_ctor)(
                input_size=self.feature_size, action_spec=spec
            )
            for spec in nest.flatten(action_spec)
        )
        self._masked = masked_actions(nest.get_field(input_tensor_spec, ACTION_MASK), action_spec)

    def head(self, features: Tensor, inputs: Nest) -> Nest:
        options: list[dict[str, Tensor]] = [{} for _ in self.projections]
        if self._masked:
            for index, mask in zip(self._masked, nest.flatten(nest.get_field(inputs, ACTION_MASK)), strict=True):
                options[index]["mask"] = mask
        return nest.pack_sequence_as(
            self._action_spec,
            [project(features, **own)[0] for project, own in zip(self.projections, options, strict=True)],
        )


@configurable
class ActorNetwork(EncodingNetwork):
    """A deterministic, continuous action within its bounds. Other arguments are ``EncodingNetwork``'s."""

    def __init__(self, input_tensor_spec: Nest, action_spec: Nest, **kwargs: Any) -> None:
        super().__init__(input_tensor_spec, **kwargs)
        self._action_spec = action_spec
        self.outputs = nn.ModuleList(
            _Squashed(self.output_layer(spec.numel, 0.01), spec) for spec in nest.flatten(action_spec)
        )

    def head(self, features: Tensor, inputs: Nest) -> Nest:
        return nest.pack_sequence_as(self._action_spec, [output(features) for output in self.outputs])


class _Squashed(nn.Module):
    def __init__(self, layer: nn.Module, spec: TensorSpec) -> None:
        super().__init__()
        self.layer, self.range, self._shape = layer, ActionRange(spec, "a deterministic actor"), spec.shape

    def forward(self, features: Tensor) -> Tensor:
        return self.range.from_unit(self.layer(features).tanh().reshape(*features.shape[:-1], *self._shape))


def masked_actions(mask_spec: Nest, action_spec: Nest) -> list[int]:
    """For each mask, the index of the action tensor that it belongs to."""
    discrete = {
        path: index for index, (path, spec) in enumerate(nest.flatten_with_paths(action_spec)) if spec.is_discrete
    }
    if isinstance(mask_spec, TensorSpec) and len(discrete) == 1:
        return list(discrete.values())
    paths = [path for path, _ in nest.flatten_with_paths(mask_spec)]
    if not set(paths) <= set(discrete):
        raise UserError(f"{ACTION_MASK} has masks at {paths}, but the discrete actions are at {list(discrete)}.")
    return [discrete[path] for path in paths]
