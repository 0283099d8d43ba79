"""A score for each seed, and what the seeds say about which group is better."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from alf_lite.analysis import statistics
from alf_lite.analysis.runs import Groups, RunLog

#: A bootstrap of fewer seeds says nothing.
FEWEST_SEEDS = 3
# Groups whose steps differ by more than this factor are not compared without a word.
_SAME_BUDGET = 1.1


class Scores(NamedTuple):
    """Each seed's value of the metric at ``x``, which is as far as all of them have come."""

    name: str
    x: float
    values: np.ndarray

    @property
    def interquartile_mean(self) -> float:
        return float(statistics.interquartile_mean(self.values))

    @property
    def interval(self) -> tuple[float, float] | None:
        return statistics.interquartile_interval([self.values]) if len(self.values) >= FEWEST_SEEDS else None


class Comparison(NamedTuple):
    """``probability`` is that a seed of ``first`` scores above a seed of ``second``. It is at least a half."""

    first: str
    second: str
    probability: float
    interval: tuple[float, float] | None
    verdict: str


def scores_of(groups: Groups, axis: str, metric: str) -> list[Scores]:
    """Of the groups in which some run has a value."""

    def scores(name: str, runs: Sequence[RunLog]) -> Iterator[Scores]:
        if curves := [curve for run in runs if len(curve := run.curve(axis, metric))]:
            end = min(curve[-1, 0] for curve in curves)
            # Of equally near lines, the last one counts.
            yield Scores(name, end, np.array([each[-1 - np.abs(each[::-1, 0] - end).argmin(), 1] for each in curves]))

    return [each for name, runs in groups.items() for each in scores(name, runs)]


def comparisons_of(scores: Sequence[Scores]) -> list[Comparison]:
    return [_compared(*pair) for pair in itertools.combinations(scores, 2)]


def _compared(first: Scores, second: Scores) -> Comparison:
    samples = first.values, second.values
    if (probability := float(statistics.probability_of_improvement(*samples))) < 0.5 - 1e-9:
        return _compared(second, first)
    counts, p_value = [*map(len, samples)], statistics.rank_test(*samples)
    if min(counts) < 2 or not statistics.can_tell_apart(*counts):
        verdict = "There are too few seeds to tell. It takes four of each, or five against three."
    elif p_value < statistics.SIGNIFICANCE:
        verdict = f"{first.name} beats {second.name} (p = {p_value:.2g})."
    else:
        verdict = f"The difference may be chance (p = {p_value:.2g}). More seeds could tell."
    if max(first.x, second.x) > _SAME_BUDGET * min(first.x, second.x):
        verdict += f" {max(first, second, key=lambda each: each.x).name} has trained for longer."
    has_enough = min(counts) >= FEWEST_SEEDS and statistics.can_tell_apart(*counts)
    interval = statistics.bootstrap_interval(statistics.probability_of_improvement, samples) if has_enough else None
    return Comparison(first.name, second.name, probability, interval, verdict)
