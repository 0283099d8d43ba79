"""``Priorities``: proportional sampling (Schaul et al., 2016) from a wide sum tree."""

from typing import Any

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError

# A wide tree has few levels, and each level is a handful of tensor operations for the whole batch.
_FAN_OUT = 32
_TOP_SIZE = 2048
_LEAST_PRIORITY = 1e-6


class Priorities:
    """A sampling weight, ``priority ** exponent``, for each of ``size`` slots; 0 for an empty one."""

    def __init__(self, size: int, exponent: float, device: torch.device) -> None:
        self._exponent, self._size = exponent, size
        self._levels: list[Tensor] = []
        while size > _TOP_SIZE:
            size = -(-size // _FAN_OUT)
            self._levels.append(torch.zeros(size * _FAN_OUT, dtype=torch.float64, device=device))
        self._levels.append(torch.zeros(size, dtype=torch.float64, device=device))
        self._largest = torch.ones((), dtype=torch.float64, device=device)

    @property
    def weights(self) -> Tensor:
        return self._levels[0][: self._size]

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def insert(self, slots: Tensor) -> None:
        """New items get the largest weight so far, so that each is replayed soon."""
        self._set(slots, self._largest)

    def remove(self, slots: Tensor) -> None:
        self._set(slots, 0.0)

    def update(self, slots: Tensor, priorities: Tensor) -> None:
        weights = priorities.detach().double().abs().clamp(min=_LEAST_PRIORITY) ** self._exponent
        if not (largest := weights.max()).isfinite():
            raise UserError(
                "training diverged: a replay priority is not finite. Try a lower learning rate, or --debug."
            )
        self._largest = torch.maximum(self._largest, largest)
        self._set(slots, weights)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Slots drawn in proportion to their weights, and those weights."""
        top = self._levels[-1]
        shares = 1 - torch.rand(len(self._levels), count, dtype=top.dtype, device=top.device)
        # With a share above 0, the first running sum to reach it never belongs to an empty slot.
        sums = top.cumsum(0)
        slots = torch.searchsorted(sums, shares[-1] * sums[-1])
        for level, share in zip(reversed(self._levels[:-1]), shares, strict=False):
            sums = level.view(-1, _FAN_OUT).index_select(0, slots).cumsum(1)
            slots = slots * _FAN_OUT + torch.searchsorted(sums, share[:, None] * sums[:, -1:]).squeeze(1)
        return slots, self._levels[0][slots]

    def state_dict(self) -> dict[str, Tensor]:
        return {"weights": self.weights, "largest": self._largest}

    def restore(self, state: dict[str, Any] | None, slots: Tensor) -> None:
        """Fill just these slots: with their saved weights where there are any, else as new items."""
        saved = state["weights"].to(slots.device)[slots] if state else torch.zeros(len(slots), device=slots.device)
        self._largest = state["largest"].to(slots.device) if state else torch.ones_like(self._largest)
        for level in self._levels:
            level.zero_()
        self._set(slots, torch.where(saved > 0, saved.double(), self._largest))

    def _set(self, slots: Tensor, weights: Tensor | float) -> None:
        if len(slots):
            self._levels[0][slots] = weights
            # Sums are taken afresh, so rounding errors cannot build up.
            for below, above in zip(self._levels, self._levels[1:], strict=False):
                slots = slots // _FAN_OUT
                slots = slots.unique_consecutive() if len(slots) > _TOP_SIZE else slots
                above[slots] = below.view(-1, _FAN_OUT).index_select(0, slots).sum(1)
