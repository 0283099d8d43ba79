"""Running means and variances."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite import context
from alf_lite.ops.devices import widest_float
from alf_lite.specs import TensorSpec
from alf_lite.system import learners
from alf_lite.system.machine import resolve_device

#: Until this many time steps have been seen, their moments are too unsure to tell an outlier by.
EARLY_STEPS = 64
# A reading that is this many deviations off is an outlier.
_REACH = 100.0
# Of the early time steps, this many may hold outliers. A stack of frames repeats an episode's first one.
_MOST_WILD_STEPS = 8
# Dividing by this takes any change of a constant past the clipping.
_TINY = 1e-30


class RunningMoments(nn.Module):
    """The exact mean and variance of everything seen; 0 and 1 before that.

    Args:
        shape: that of one value.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    center: Tensor
    deviation: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        dtype = widest_float(resolve_device(context.current().config.device))
        self.register_buffer("count", torch.zeros((), dtype=dtype))
        self.register_buffer("mean", torch.zeros(tuple(shape), dtype=dtype))
        self.register_buffer("variance", torch.ones(tuple(shape), dtype=dtype))
        self.register_buffer("center", torch.zeros(tuple(shape)), persistent=False)
        self.register_buffer("deviation", torch.ones(tuple(shape)), persistent=False)
        self.register_load_state_dict_post_hook(type(self)._refresh)

    @torch.no_grad()
    def update(self, values: Tensor, present: Tensor | None = None, alone: bool = False) -> None:
        """Take in every learner's ``[N, ...]`` values, or those that are ``present``, by Chan's parallel formula.

        With ``alone``, only this learner's count.
        """
        total, values = torch.as_tensor if alone else learners.in_force.total, values.to(self.mean.dtype)
        present = torch.ones(len(values), dtype=torch.bool, device=values.device) if present is None else present
        count, present = total(present.sum()), present.view(-1, *[1] * self.mean.ndim)
        mean = total(torch.where(present, values, 0).sum(0)) / count.clamp(min=1)
        variance = total(torch.where(present, values - mean, 0).square_().sum(0)) / count.clamp(min=1)
        self.count += count
        share, shift = count / self.count.clamp(min=1), mean - self.mean
        self.variance.lerp_(variance + (1 - share) * shift.square(), share)
        self.mean += share * shift
        self._refresh()

    def screened(self, values: Tensor, present: Tensor, afresh: bool) -> Tensor:
        return values  # These moments take every reading as it is.

    def normalize(self, values: Tensor) -> Tensor:
        return (values - self.center).float().div_(self.deviation)

    def _refresh(self, *hook_arguments: Any) -> None:
        """Keep float32 copies for the step loop, always in the same tensors."""
        self.center.copy_(self.mean)
        self.deviation.copy_((self.variance + 1e-8).sqrt())


class RobustMoments(RunningMoments):
    """The exact moments of readings among which none is an outlier. An outlier counts as an ordinary reading.

    Each outlier widens the range that is let in, so rare events of the task itself soon count in full.

    Args:
        spec: of one reading. A spread within the rounding error of its dtype is none.
        is_clipped: whether normalised values are clipped. If not, no reading is an outlier, and a constant stays 0.
        is_centered: whether readings lie around their mean, and not around 0.
    """

    alarms: Tensor
    first_outlier: Tensor

    def __init__(self, spec: TensorSpec, is_clipped: bool, is_centered: bool) -> None:
        super().__init__(spec.shape)
        self._is_clipped, self._is_centered = is_clipped, is_centered
        self._rounding = torch.finfo(torch.float32 if spec.dtype == torch.float32 else self.mean.dtype).eps
        # For each entry: the calls that have had an outlier, and how far off the first one was.
        self.register_buffer("alarms", torch.zeros_like(self.mean), persistent=False)
        self.register_buffer("first_outlier", torch.zeros_like(self.mean), persistent=False)

    def screened(self, values: Tensor, present: Tensor, afresh: bool) -> Tensor:
        """``[T, B, ...]`` values without their outliers. ``afresh`` forgets all others, and judges by these alone."""
        if afresh:
            for each in (self.count, self.mean, self.alarms, self.first_outlier):
                each.zero_()
        if not self._is_clipped:
            return values
        values, present = values.to(self.mean.dtype), present.view(*present.shape, *[1] * self.mean.ndim)
        center = torch.zeros_like(self.mean)
        if self._is_centered:
            center = _median(values, present) if afresh else self.mean
        distances = (values - center).abs_().masked_fill_(~present, 0)
        if afresh:
            reach = _REACH * _usual(distances.amax(1))
        else:  # An entry that has been constant has only its first outlier to judge the next by.
            varies = self.variance.sqrt() > self._rounding * self.mean.abs()
            reach = _REACH * (1 + self.alarms).square() * torch.where(varies, self.deviation, self.first_outlier)
        farthest = distances.amax((0, 1))
        self.first_outlier += torch.where((farthest > reach) & (self.alarms == 0), farthest, 0)
        self.alarms += farthest > reach
        return torch.where(distances > reach, center, values)

    def normalize(self, values: Tensor) -> Tensor:
        """Wide values lose their offset before they lose their digits."""
        return (values - (self.mean if values.itemsize > 4 else self.center)).float().div_(self.deviation)

    def _refresh(self, *hook_arguments: Any) -> None:
        self.center.copy_(self.mean)
        self.deviation.copy_(self.variance.sqrt().maximum(self._rounding * self.mean.abs()).clamp_(min=_TINY))
        if not self._is_clipped:
            self.deviation.masked_fill_(self.variance == 0, 1 / _TINY)


def _median(values: Tensor, present: Tensor) -> Tensor:
    """Of a sample, since any ordinary reading serves."""
    stride = 1 + present.numel() // 128
    sample = values.flatten(0, 1)[::stride].masked_fill(~present.flatten(0, 1)[::stride], torch.nan)
    return sample.nanquantile(0.5, 0, interpolation="lower").nan_to_num()


def _usual(distances: Tensor) -> Tensor:
    """The largest of ``[T, ...]`` distances once the few largest are left out: at most half of those that are not 0.

    A sole one is left out only at the end of the early steps, after which it could not be taken back.
    """
    most = min(_MOST_WILD_STEPS + len(distances) // 10_000, len(distances) - 1)
    left_out = (distances.count_nonzero(0) + (len(distances) >= EARLY_STEPS)) // 2
    return distances.topk(most + 1, 0).values.gather(0, left_out.clamp(max=most)[None])[0]
