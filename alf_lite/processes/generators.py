"""``Generators``: a block that leaves the caller's random numbers as they were."""

import random
from typing import Any

import numpy as np
import torch


class Generators:
    """Within ``with``, Python, NumPy and torch draw from a stream of this object's own, which starts as a copy."""

    def __init__(self) -> None:
        self._state: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *error: object) -> None:
        self._swap()

    def _swap(self) -> None:
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        state, self._state = self._state, (random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda)
        if state:
            random.setstate(state[0])
            np.random.set_state(state[1])
            torch.set_rng_state(state[2])
            torch.cuda.set_rng_state_all(state[3])
