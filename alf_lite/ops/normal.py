"""Gaussian distributions over continuous actions, plain and squashed into bounds."""

import math
from typing import Any

import torch
import torch.distributions as td
from torch import Tensor
from torch.nn.functional import softplus

from alf_lite.ops.tensors import sum_past

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class DiagonalNormal(td.Distribution):
    """Independent Gaussians over the last ``event_ndim`` dimensions.

    Args:
        loc, scale: the means and the standard deviations.
        event_ndim: the number of dimensions in one action.
    """

    arg_constraints = {"loc": td.constraints.real, "scale": td.constraints.positive}  # noqa: RUF012
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, event_ndim: int = 1) -> None:
        self.loc, self.scale, self.event_ndim = loc, scale.expand_as(loc), event_ndim
        split = loc.ndim - event_ndim
        super().__init__(loc.shape[:split], loc.shape[split:], validate_args=False)

    @property
    def support(self) -> Any:
        return td.constraints.independent(td.constraints.real, self.event_ndim)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = torch.randn((*sample_shape, *self.loc.shape), dtype=self.loc.dtype, device=self.loc.device)
        return torch.addcmul(self.loc, self.scale, noise)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._sum(-0.5 * ((value - self.loc) / self.scale).square() - self.scale.log(), -_LOG_SQRT_2PI)

    def entropy(self) -> Tensor:
        return self._sum(self.scale.log(), 0.5 + _LOG_SQRT_2PI)

    def _sum(self, terms: Tensor, constant: float) -> Tensor:
        return sum_past(terms, terms.ndim - self.event_ndim) + constant * self.event_shape.numel()


@td.register_kl(DiagonalNormal, DiagonalNormal)
def _normal_kl(p: DiagonalNormal, q: DiagonalNormal) -> Tensor:
    ratio = p.scale / q.scale
    return p._sum(0.5 * (ratio.square() + ((p.loc - q.loc) / q.scale).square()) - ratio.log(), -0.5)


class SquashedNormal(td.Distribution):
    """``center + radius * tanh(x)`` for a diagonal Gaussian ``x``; both constants have the event's shape.

    Args:
        loc, scale: the mean and the standard deviation of ``x``.
        center, radius: the middle of the action's range, and half its width.
    """

    arg_constraints = DiagonalNormal.arg_constraints
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, center: Tensor, radius: Tensor) -> None:
        self.normal = DiagonalNormal(loc, scale, center.ndim)
        self.loc, self.scale, self.center, self.radius = loc, self.normal.scale, center, radius
        super().__init__(self.normal.batch_shape, self.normal.event_shape, validate_args=False)

    @property
    def mode(self) -> Tensor:
        return self.squash(self.loc)

    def squash(self, raw: Tensor) -> Tensor:
        return torch.addcmul(self.center, self.radius, raw.tanh())

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.squash(self.normal.rsample(sample_shape))

    def raw_log_prob(self, raw: Tensor) -> Tensor:
        """The log-probability of ``squash(raw)``, exact even where tanh rounds to 1."""
        log_slope = self.radius.log() + 2 * (math.log(2) - raw - softplus(-2 * raw))
        return self.normal.log_prob(raw) - self.normal._sum(log_slope, 0.0)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.raw_log_prob(((value - self.center) / self.radius).clamp(-1 + 1e-6, 1 - 1e-6).atanh())


@td.register_kl(SquashedNormal, SquashedNormal)
def _squashed_kl(p: SquashedNormal, q: SquashedNormal) -> Tensor:
    return _normal_kl(p.normal, q.normal)
