"""One seed for a whole run."""

import random
import sys

import numpy as np


def derive_seeds(seed: int | None, count: int, *purpose: int) -> list[int]:
    """Unrelated seeds, which also differ for each ``purpose``."""
    return np.random.SeedSequence(seed, spawn_key=purpose).generate_state(count).tolist()


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:  # An environment's worker does not import it.
        sys.modules["torch"].manual_seed(seed)
