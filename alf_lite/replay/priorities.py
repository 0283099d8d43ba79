"""``Priorities``: proportional sampling (Schaul et al., 2016) from a wide sum tree."""

from typing import Any

import torch
from torch import Tensor

from alf_lite.errors import UserError
from alf_lite.ops import devices

# A wide tree has few levels, and each level is a handful of tensor operations for the whole batch.
_FAN_OUT = 32
_TOP_SIZE = 2048
_LEAST_PRIORITY = 1e-6


class Priorities:
    """A sampling weight, ``priority ** exponent``, for each of ``size`` slots; 0 for an empty one."""

    def __init__(self, size: int, exponent: float, device: torch.device) -> None:
        self._exponent, self._size = exponent, size
        self._levels: list[Tensor] = []
        dtype = devices.widest_float(device)
        while size > _TOP_SIZE:
            size = -(-size // _FAN_OUT)
            self._levels.append(torch.zeros(size * _FAN_OUT, dtype=dtype, device=device))
        self._levels.append(torch.zeros(size, dtype=dtype, device=device))
        self._largest = torch.ones((), dtype=dtype, device=device)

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
        self._set(slots, torch.zeros_like(self._largest))

    def update(self, slots: Tensor, priorities: Tensor) -> None:
        weights = priorities.detach().to(self._largest.dtype).abs().clamp(min=_LEAST_PRIORITY) ** self._exponent
        self._largest.copy_(torch.maximum(self._largest, weights.max()))
        self._set(slots, weights)
        if devices.is_free_to_read(weights):
            self.refuse_diverged()

    def refuse_diverged(self) -> None:
        """A weight that was not finite stays in ``_largest``, so a device need not be waited for at each update."""
        if not self._largest.isfinite():
            raise UserError("training diverged: a replay priority is not finite. Try a lower lr, or --debug.")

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
        self.refuse_diverged()
        return {"weights": self.weights, "largest": self._largest}

    def restore(self, state: dict[str, Any] | None, slots: Tensor) -> None:
        """Fill just these slots: with their saved weights where there are any, else as new items."""
        saved = state["weights"].to(self._largest)[slots] if state else self._largest.new_zeros(len(slots))
        self._largest.copy_(state["largest"].to(self._largest.dtype)) if state else self._largest.fill_(1)
        for level in self._levels:
            level.zero_()
        self._set(slots, torch.where(saved > 0, saved, self._largest))

    def _set(self, slots: Tensor, weights: Tensor) -> None:
        if len(slots):
            self._levels[0][slots] = weights.nan_to_num(1.0, 1.0)  # Until it is refused, sampling must stay in range.
            # Sums are taken afresh, so rounding errors cannot build up.
            for below, above in zip(self._levels, self._levels[1:], strict=False):
                slots = slots // _FAN_OUT
                if len(slots) > _TOP_SIZE and devices.is_free_to_read(slots):
                    slots = slots.unique_consecutive()
                above[slots] = below.view(-1, _FAN_OUT).index_select(0, slots).sum(1)
