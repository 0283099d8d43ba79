"""``FailedStarts``: the seeds of short episodes, among which those that have failed come up again."""

import collections
from collections.abc import Collection

import numpy as np

_KEPT, _REPEATS = 200, 2


class FailedStarts:
    """For the environments in ``short``. A start has failed if its episode terminated, and is then queued twice."""

    def __init__(self, short: Collection[int], chance: float, seed: int) -> None:
        self._short, self._chance, self._generator = short, chance, np.random.default_rng([seed, 1])
        self._failed, self._present = collections.deque[int](maxlen=_KEPT), dict[int, int]()

    def next_seed(self, index: int, has_terminated: bool) -> int | None:
        """For an environment whose episode has ended; ``None`` leaves it to its own random stream."""
        if index not in self._short:
            return None
        if has_terminated and index in self._present:
            self._failed.extend([self._present[index]] * _REPEATS)
        if self._failed and self._generator.random() < self._chance:
            self._present[index] = self._failed[place := int(self._generator.integers(len(self._failed)))]
            del self._failed[place]
        else:
            self._present[index] = int(self._generator.integers(2**30))
        return self._present[index]
