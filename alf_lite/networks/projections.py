"""Heads that turn features into the distribution of one action tensor."""

import math
from typing import Any

import torch
import torch.distributions as td
from torch import Tensor, nn

from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import NonNegative, NonNegativeSchedule, Positive, Size
from alf_lite.data.nest import Nest
from alf_lite.data.specs import BoundedTensorSpec, TensorSpec
from alf_lite.networks.action_range import ActionRange
from alf_lite.networks.layers import initialized
from alf_lite.ops.distributions import MASKED_LOGIT, Categorical, DiagonalNormal, SquashedNormal
from alf_lite.runtime.schedules import value_of
from alf_lite.settings.declaring import configurable

_MOST_CHOICES = 100_000
_LOG_STD_RANGE = (-20.0, 2.0)


@configurable
class CategoricalProjectionNetwork(nn.Module):
    """An independent choice for each entry of a discrete action, each within its own bounds.

    Args:
        output_gain: the scale of the starting weights; small ones start the policy near uniform.
    """

    out_of_range: Tensor | None
    mask_places: Tensor

    def __init__(self, input_size: Size, action_spec: TensorSpec, output_gain: NonNegative = 0.01) -> None:
        super().__init__()
        self._lowest, count = choices_of(action_spec)
        self._shape = (*action_spec.shape, count)
        self.logits = initialized(nn.Linear(input_size, math.prod(self._shape)), output_gain)
        assert isinstance(action_spec, BoundedTensorSpec)
        low, high = action_spec.bounds(torch.int64)
        values = torch.arange(count) + self._lowest
        outside = (values < low[..., None]) | (values > high[..., None])
        self.register_buffer("out_of_range", outside if outside.any() else None, persistent=False)
        # For each logit, its place in a flat mask.
        places = ((~outside).flatten().cumsum(0) - 1).clamp(min=0).view(self._shape)
        self.register_buffer("mask_places", places, persistent=False)

    def forward(self, inputs: Tensor, state: Nest = (), mask: Tensor | None = None) -> tuple[td.Distribution, Nest]:
        """``mask`` is 0 for an action that must not be taken. It is shaped like the logits, or is flat."""
        logits = self.logits(inputs)
        if len(self._shape) > 1:
            logits = logits.unflatten(-1, self._shape)
        if mask is not None:
            mask = mask[..., self.mask_places] if mask.ndim < logits.ndim else mask
            logits = logits.masked_fill(mask == 0, MASKED_LOGIT)
        if self.out_of_range is not None:
            logits = logits.masked_fill(self.out_of_range, 2 * MASKED_LOGIT)
        choice = Categorical(logits, self._lowest)
        return (td.Independent(choice, len(self._shape) - 1, validate_args=False) if self._shape[1:] else choice), state


@configurable
class NormalProjectionNetwork(nn.Module):
    """A diagonal Gaussian over a continuous action, in the action's own units.

    Args:
        init_std: the starting standard deviation, as a share of half the action's range where that is finite.
        state_dependent_std: compute the standard deviation from the features.
        squash: pass the Gaussian through tanh into the bounds, as SAC does. Otherwise the
            environment clips a sample that lies outside.
        output_gain: the scale of the starting weights; small ones start the policy near the centre.
        min_std: a floor under the standard deviation, in the units of ``init_std``. A falling schedule keeps
            exploration up early, where an entropy bonus on clipped actions would let it grow without limit.
    """

    def __init__(
        self,
        input_size: Size,
        action_spec: TensorSpec,
        init_std: Positive = 0.5,
        state_dependent_std: bool = False,
        squash: bool = False,
        output_gain: NonNegative = 0.01,
        min_std: NonNegativeSchedule = 0.0,
    ) -> None:
        super().__init__()
        self._shape, self._squash, self._min_std = action_spec.shape, squash, min_std
        self.mean = initialized(nn.Linear(input_size, action_spec.numel), output_gain)
        self._log_init_std = math.log(init_std)
        self.log_std: Any = (
            initialized(nn.Linear(input_size, action_spec.numel), output_gain)
            if state_dependent_std
            else nn.Parameter(torch.full(self._shape, self._log_init_std))
        )
        self.range = ActionRange(action_spec, "a squashed Gaussian" if squash else None)

    def forward(self, inputs: Tensor, state: Nest = ()) -> tuple[td.Distribution, Nest]:
        loc, log_std = self._shaped(self.mean(inputs)), self.log_std
        if isinstance(log_std, nn.Module):
            log_std = (self._shaped(log_std(inputs)) + self._log_init_std).clamp(*_LOG_STD_RANGE)
        scale = log_std.exp().clamp(min=value_of(self._min_std)) if self._min_std else log_std.exp()
        if self._squash:
            return SquashedNormal(loc, scale, self.range.center, self.range.radius), state
        if not self.range.is_unit:
            loc, scale = self.range.from_unit(loc), self.range.radius * scale
        return DiagonalNormal(loc, scale, len(self._shape)), state

    def _shaped(self, flat: Tensor) -> Tensor:
        return flat if len(self._shape) == 1 else flat.reshape(*flat.shape[:-1], *self._shape)


def choices_of(spec: TensorSpec) -> tuple[int, int]:
    """The lowest value of a discrete action, and the number of values from there to the highest."""
    if isinstance(spec, BoundedTensorSpec) and spec.is_discrete:
        lowest = int(spec.minimum.min())
        count = int(spec.maximum.max()) - lowest + 1
        if count <= _MOST_CHOICES:
            return lowest, count
    raise UserError(f"a discrete action needs integer bounds at most {_MOST_CHOICES} apart, not {spec}.")
