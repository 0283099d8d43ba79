"""Policies: networks from observations to actions, or to their distributions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.networks.action_range import ActionRange
from alf_lite.networks.encoding import EncodingNetwork
from alf_lite.networks.masks import ActionMasks
from alf_lite.networks.projections import CategoricalProjectionNetwork, NormalProjectionNetwork
from alf_lite.networks.squashing import head_for
from alf_lite.ops.saturation import recovering_tanh
from alf_lite.runtime import run
from alf_lite.settings.declaring import configurable


@configurable
class ActorDistributionNetwork(EncodingNetwork):
    """A distribution for each tensor of the action nest. Other arguments are ``EncodingNetwork``'s.

    An observation's ``action_mask`` rules actions out; ``ActionMasks`` says which forms it may have.

    Args:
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
        self.projections = nn.ModuleList(
            (discrete_projection_net_ctor if spec.is_discrete else head_for(continuous_projection_net_ctor))(
                input_size=self.feature_size, action_spec=spec
            )
            for spec in nest.flatten(action_spec)
        )
        self._masks = ActionMasks(input_tensor_spec, action_spec)

    def head(self, features: Tensor, inputs: Nest) -> Nest:
        pairs = zip(self.projections, self._masks.as_options(inputs), strict=True)
        return nest.pack_sequence_as(self._action_spec, [project(features, **own)[0] for project, own in pairs])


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
        self._recovers = run.current().model_version > 2

    def forward(self, features: Tensor) -> Tensor:
        tanh = recovering_tanh if self._recovers else Tensor.tanh
        return self.range.from_unit(tanh(self.layer(features)).reshape(*features.shape[:-1], *self._shape))
