"""One seed for a whole run, and blocks that leave the caller's random numbers as they were."""

import random
import sys
from typing import Any

import numpy as np


def derive_seeds(seed: int | None, count: int, *purpose: int) -> list[int]:
    """Unrelated seeds, which also differ for each ``purpose``."""
    return np.random.SeedSequence(seed, spawn_key=purpose).generate_state(count).tolist()


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:  # An environment's worker does not import it.
        sys.modules["torch"].manual_seed(seed)


class ForkedGenerators:
    """Within ``with``, Python, NumPy and torch draw from a stream of this object's own, which starts as a copy."""

    def __init__(self) -> None:
        self._state: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *error: object) -> None:
        self._swap()

    def _swap(self) -> None:
        import torch  # An environment's worker imports this module, and does without torch.

        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        state, self._state = self._state, (random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda)
        if state:
            random.setstate(state[0])
            np.random.set_state(state[1])
            torch.set_rng_state(state[2])
            torch.cuda.set_rng_state_all(state[3])
