"""Running means and variances."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class RunningMoments(nn.Module):
    """The exact mean and variance of everything seen; 0 and 1 before that."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(tuple(shape), dtype=torch.float64))
        self.register_buffer("variance", torch.ones(tuple(shape), dtype=torch.float64))

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        """Take in ``[N, ...]`` values, by Chan's parallel formula."""
        if len(values):
            variance, mean = torch.var_mean(values.double(), 0, correction=0)
            self.count += len(values)
            share, shift = len(values) / self.count, mean - self.mean
            self.variance.lerp_(variance + (1 - share) * shift.square(), share)
            self.mean += share * shift

    def deviation(self) -> Tensor:
        return (self.variance + 1e-8).sqrt().float()

    def normalize(self, values: Tensor) -> Tensor:
        return (values - self.mean.float()).float() / self.deviation()
