"""Running means and variances."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.processes import learners


class RunningMoments(nn.Module):
    """The exact mean and variance of everything seen; 0 and 1 before that."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    center: Tensor
    deviation: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(tuple(shape), dtype=torch.float64))
        self.register_buffer("variance", torch.ones(tuple(shape), dtype=torch.float64))
        self.register_buffer("center", self.mean.float(), persistent=False)
        self.register_buffer("deviation", self.variance.float(), persistent=False)
        self.register_load_state_dict_post_hook(RunningMoments._refresh)

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        """Take in every learner's ``[N, ...]`` values, by Chan's parallel formula."""
        total, values = learners.in_force.total, values.double()
        if count := int(total(torch.tensor(len(values)))):
            mean = total(values.sum(0)) / count
            variance = total((values - mean).square_().sum(0)) / count
            self.count += count
            share, shift = count / self.count, mean - self.mean
            self.variance.lerp_(variance + (1 - share) * shift.square(), share)
            self.mean += share * shift
            self._refresh()

    def normalize(self, values: Tensor) -> Tensor:
        return (values - self.center).float().div_(self.deviation)

    def _refresh(self, *hook_arguments: Any) -> None:
        """Keep float32 copies for the step loop."""
        self.center, self.deviation = self.mean.float(), (self.variance + 1e-8).sqrt().float()
