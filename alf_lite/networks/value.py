"""``ValueNetwork``: the value of an observation."""

from typing import Any

from torch import Tensor

from alf_lite.checks.ranges import NonNegative, Positive
from alf_lite.data.nest import Nest
from alf_lite.networks.encoding import EncodingNetwork
from alf_lite.settings.declaring import configurable_in


@configurable_in("alf_lite.networks.critics")
class ValueNetwork(EncodingNetwork):
    """The value of an observation, ``V(s)``.

    Args:
        output_scale: it is predicted in this unit, so that large returns need no large weights.
        output_gain: the scale of the last layer's starting weights, with ``orthogonal_init``. With 0, every value
            starts at 0, so a policy does not follow the noise of random values before it has found a reward.
    """

    def __init__(
        self, input_tensor_spec: Nest, output_scale: Positive = 1.0, output_gain: NonNegative = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(input_tensor_spec, **kwargs)
        self.value, self._output_scale = self.output_layer(1, output_gain), output_scale

    def head(self, features: Tensor, inputs: Nest) -> Tensor:
        value = self.value(features).squeeze(-1)
        return value if self._output_scale == 1 else value * self._output_scale
