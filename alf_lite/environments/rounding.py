"""``RoundingCheck``: floats arrive as float32, which cannot hold small changes beside a large offset."""

import math

import numpy as np

from alf_lite.checks.errors import UserError

_STEPS = 32
# An entry whose whole range has fewer float32 values than this has lost what it says.
_FEWEST_LEVELS = 4
# A smaller entry that barely moves is at rest, as a quaternion's 1 is. A smaller share of one is float64's own error.
_LARGE, _NOISE = 256, 1e-14


class RoundingCheck:
    """Sees one leaf's float64 values in the first steps of ``width`` environments."""

    def __init__(self, name: str, shape: tuple[int, ...], width: int) -> None:
        self._name, self._size, self._left = name, math.prod(shape), _STEPS * width
        self._low, self._high = np.full(self._size, np.inf), np.full(self._size, -np.inf)

    def see(self, values: np.ndarray) -> "RoundingCheck | None":
        """Returns itself while it wants more, and raises ``UserError`` if float32 is too coarse."""
        if values.dtype != np.float64 or not self._size:
            return None
        rows = values.reshape(-1, self._size)
        self._low, self._high = np.fmin(self._low, rows.min(0)), np.fmax(self._high, rows.max(0))
        self._left -= len(rows)
        if self._left > 0:
            return self
        with np.errstate(all="ignore"):
            size, span = abs(self._high), self._high - self._low
            is_lost = (size > _LARGE) & (span > _NOISE * size) & (span < _FEWEST_LEVELS * np.spacing(np.float32(size)))
        for index in np.flatnonzero(is_lost):
            raise UserError(
                f"entry {index} of {self._name} varies by {span[index]:.2g} around {self._high[index]:.6g}, which "
                "float32 cannot hold. Subtract that offset in the environment, or in a wrapper."
            )
        return None
