"""A suggester of your own for a sweep: after three random trials, it varies the best setting so far."""

from typing import Any

import gin
import numpy as np


@gin.configurable
def near_the_best(space: dict[str, Any], history: list[Any], rng: np.random.Generator) -> dict[str, float]:
    """For a space of ``('loguniform', low, high)`` ranges."""
    scored = [(setting, score) for setting, score in history if score is not None]
    if len(scored) < 3:
        return {key: low * (high / low) ** rng.random() for key, (_, low, high) in space.items()}
    best, _ = max(scored, key=lambda trial: trial[1])
    return {key: np.clip(best[key] * rng.lognormal(0, 0.5), low, high) for key, (_, low, high) in space.items()}
