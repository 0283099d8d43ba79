"""``BetaProjectionNetwork``: a head whose samples all lie within the action's bounds."""

import math

import torch.distributions as td
from torch import Tensor, nn

from alf_lite.config.arguments import NonNegative, Positive, Size, configurable
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.heads import ActionRange
from alf_lite.networks.layers import initialized
from alf_lite.ops.distributions import ScaledBeta
from alf_lite.specs import TensorSpec, has_bounds

# At the top, the deviation is a thousandth of half the range.
_MOST_LOG_CONCENTRATION = math.log(1e6)


@configurable
class BetaProjectionNetwork(nn.Module):
    """A Beta distribution for each dimension of a bounded continuous action, in the action's own units.

    The features give its mode, through tanh, and the logarithm of its concentration; see ``ScaledBeta``.

    Args:
        input_size, action_spec: the number of features that it gets, and the spec of one tensor of the action.
        init_concentration: near 0 it starts uniform. At 2, its deviation starts at 0.45 of half the action's range.
        output_gain: the scale of the starting weights; small ones start the policy near the centre.
    """

    def __init__(
        self,
        input_size: Size,
        action_spec: TensorSpec,
        init_concentration: Positive = 2.0,
        output_gain: NonNegative = 0.01,
    ) -> None:
        super().__init__()
        self.range = ActionRange(action_spec)
        if not (action_spec.is_continuous and has_bounds(self.range.low, self.range.high).all()):
            raise UserError(
                f"BetaProjectionNetwork needs a continuous action with finite bounds, not {action_spec}. "
                "Set create_environment.action_bounds, or use another head."
            )
        self._shape, self._log_init_concentration = action_spec.shape, math.log(init_concentration)
        self.loc = initialized(nn.Linear(input_size, action_spec.numel), output_gain)
        self.log_concentration = initialized(nn.Linear(input_size, action_spec.numel), output_gain)

    def forward(self, inputs: Tensor, state: Nest = ()) -> tuple[td.Distribution, Nest]:
        shape = (*inputs.shape[:-1], *self._shape)
        log_concentration = self.log_concentration(inputs).reshape(shape) + self._log_init_concentration
        concentration = log_concentration.clamp(max=_MOST_LOG_CONCENTRATION).exp()
        return ScaledBeta(
            self.loc(inputs).reshape(shape).tanh(), concentration, self.range.center, self.range.radius
        ), state
