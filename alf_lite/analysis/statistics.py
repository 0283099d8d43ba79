"""Means with intervals, and comparisons of seeds as Agarwal et al. (2021) recommend."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES = 10_000
#: A difference counts if chance alone gives one as large less often than this.
SIGNIFICANCE = 0.05
# Beyond so many seeds in all, the rank test is approximate.
_MOST_EXACT = 60


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Along the last axis: the mean without the lowest quarter and the highest."""
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(-1)


def probability_of_improvement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Along the last axis: the chance that one of the first is above one of the second. A tie counts half."""
    above = sum(np.sign(first[..., [index]] - second).mean(-1) for index in range(first.shape[-1]))
    return np.asarray(0.5 + above / first.shape[-1] / 2)


def bootstrap_interval(statistic: Callable[..., np.ndarray], samples: Sequence[ArrayLike]) -> tuple[float, float]:
    """The 95% percentile interval of ``statistic(*samples)``, each sample being drawn again from itself."""
    generator = np.random.default_rng(0)
    resampled = [generator.choice(np.asarray(own, float), (_RESAMPLES, np.size(own))) for own in samples]
    low, high = np.percentile(statistic(*resampled), [2.5, 97.5])
    return float(low), float(high)


def interquartile_interval(scores_by_task: Sequence[ArrayLike]) -> tuple[float, float]:
    """Of the interquartile mean of all scores, with each task's seeds resampled apart."""
    return bootstrap_interval(lambda *parts: interquartile_mean(np.concatenate(parts, -1)), scores_by_task)


def rank_test(first: np.ndarray, second: np.ndarray) -> float:
    """Mann and Whitney's two-sided p-value: how often a random split of the scores differs as much in rank."""
    scores, count = np.concatenate([first, second]), len(first)
    doubled_ranks = 2 * (scores[:, None] > scores).sum(1) + (scores[:, None] == scores).sum(1)
    middle = count * len(scores)
    distance = abs(int(doubled_ranks[:count].sum()) - middle)
    if len(scores) > _MOST_EXACT:
        variance = doubled_ranks.var() * count * len(second) / (len(scores) - 1)
        return math.erfc(distance / math.sqrt(2 * variance)) if variance else 1.0
    ways = np.zeros((count + 1, doubled_ranks.sum() + 1))  # Of choosing so many scores whose ranks have this sum.
    ways[0, 0] = 1
    for rank in doubled_ranks:
        ways[1:, rank:] += ways[:-1, :-rank].copy()
    return float(ways[count, np.abs(np.arange(ways.shape[1]) - middle) >= distance].sum() / ways[count].sum())


def can_tell_apart(first_count: int, second_count: int) -> bool:
    """Whether any scores of so many seeds could pass the ``rank_test``. Three against three cannot."""
    return 2 / math.comb(first_count + second_count, first_count) < SIGNIFICANCE


@functools.cache
def student_t(freedom: int) -> float:
    """The 97.5th percentile. With ``t = sqrt(freedom) * tan(a)``, ``a`` has density ``cos(a) ** (freedom - 1)``."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95, mass / mass[-1], edges[1:]))
