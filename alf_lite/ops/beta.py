"""``ScaledBeta``: a policy over a bounded action that needs neither clipping nor squashing (Chou et al., 2017)."""

import math
from typing import Any

import torch
import torch.distributions as td
from torch import Tensor

from alf_lite.ops.devices import widest_float
from alf_lite.ops.tensors import sum_past

# The density is 0 at a bound, so an action that lies there counts as this share of the range inside it.
_MARGIN = 1e-6


class ScaledBeta(td.Distribution):
    """``center + radius * (2 x - 1)`` for independent ``x ~ Beta(a, b)``; both constants have the event's shape.

    ``a = 1 + concentration * (1 + loc) / 2`` and ``b = 1 + concentration * (1 - loc) / 2``. Neither is below 1, so the
    density is finite and has one peak.

    Args:
        loc: the mode, where ±1 stands for the bounds.
        concentration: ``a + b - 2``. At 0 it is uniform, and a centred one's deviation is
            ``radius / sqrt(concentration + 3)``.
        center, radius: the middle of the action's range, and half its width.
    """

    arg_constraints = {"loc": td.constraints.interval(-1, 1), "concentration": td.constraints.nonnegative}  # noqa: RUF012
    has_rsample = True

    def __init__(self, loc: Tensor, concentration: Tensor, center: Tensor, radius: Tensor) -> None:
        self.loc, self.concentration, self.center, self.radius = loc, concentration.expand_as(loc), center, radius
        split = loc.ndim - center.ndim
        super().__init__(loc.shape[:split], loc.shape[split:], validate_args=False)

    @property
    def support(self) -> Any:
        bounds = td.constraints.interval(self.center - self.radius, self.center + self.radius)
        return td.constraints.independent(bounds, self.center.ndim)

    @property
    def mode(self) -> Tensor:
        return torch.addcmul(self.center, self.radius, self.loc)

    @property
    def mean(self) -> Tensor:
        return torch.addcmul(self.center, self.radius, self._unit_mean())

    @property
    def variance(self) -> Tensor:
        return self.radius.square() * (1 - self._unit_mean().square()) / (self.concentration + 3)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shapes = torch.stack(self._shapes(), -1).to(self.loc.dtype)
        above, below = td.Gamma(shapes, torch.ones_like(shapes), validate_args=False).rsample(sample_shape).unbind(-1)
        return torch.addcmul(self.center, self.radius, (above - below) / (above + below))

    def log_prob(self, value: Tensor) -> Tensor:
        a, b = self._shapes()
        x = (((value.to(a.dtype) - self.center) / self.radius + 1) / 2).clamp(_MARGIN, 1 - _MARGIN)
        return self._sum((a - 1) * x.log() + (b - 1) * (1 - x).log() - _log_beta(a, b) - self._log_width())

    def entropy(self) -> Tensor:
        a, b = self._shapes()
        log_x, log_rest = _expected_logs(a, b)
        return self._sum(_log_beta(a, b) - (a - 1) * log_x - (b - 1) * log_rest + self._log_width())

    def _shapes(self) -> tuple[Tensor, Tensor]:
        """``a`` and ``b``. A narrow one's large log-gammas nearly cancel, which float32 would leave as noise."""
        wide = widest_float(self.loc.device)
        loc, half = self.loc.to(wide), self.concentration.to(wide) / 2
        return 1 + half * (1 + loc), 1 + half * (1 - loc)

    def _unit_mean(self) -> Tensor:
        return self.loc * self.concentration / (self.concentration + 2)

    def _log_width(self) -> Tensor:
        return self.radius.log() + math.log(2)

    def _sum(self, terms: Tensor) -> Tensor:
        return sum_past(terms, terms.ndim - self.center.ndim).to(self.loc.dtype)


@td.register_kl(ScaledBeta, ScaledBeta)
def _beta_kl(p: ScaledBeta, q: ScaledBeta) -> Tensor:
    (a, b), (other_a, other_b) = p._shapes(), q._shapes()
    log_x, log_rest = _expected_logs(a, b)
    return p._sum(_log_beta(other_a, other_b) - _log_beta(a, b) + (a - other_a) * log_x + (b - other_b) * log_rest)


def _log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def _expected_logs(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The means of ``log x`` and of ``log(1 - x)``."""
    total = (a + b).digamma()
    return a.digamma() - total, b.digamma() - total
