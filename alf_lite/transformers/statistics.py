"""Running means and variances."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.ops.devices import widest_float
from alf_lite.processes import learners
from alf_lite.processes.machine import resolve_device
from alf_lite.runtime import run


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
        dtype = widest_float(resolve_device(run.current().config.device))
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

    def normalize(self, values: Tensor) -> Tensor:
        return (values - self.center).float().div_(self.deviation)

    def _refresh(self, *hook_arguments: Any) -> None:
        """Keep float32 copies for the step loop, in the tensors that a captured one holds."""
        self.center.copy_(self.mean)
        self.deviation.copy_((self.variance + 1e-8).sqrt())
