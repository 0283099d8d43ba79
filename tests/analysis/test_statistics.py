"""The expected values are rliable 1.2's and SciPy 1.17's, on these same scores."""

import numpy as np
import pytest

from alf_lite.analysis import statistics

FIRST = np.array([3.1, 9.4, 5.0, 7.7, 6.2, 12.5, 4.4, 8.0, 5.0, 0.3])
SECOND = np.array([2.2, 5.0, 1.9, 6.8, 4.1, 3.3, 7.9])
TASKS = np.array([[0.2, 0.5, 0.1, 0.6, 0.4], [1.1, 0.9, 1.4, 1.0, 1.3], [0.7, 1.6, 0.8, 0.3, 1.2]])


@pytest.mark.parametrize(
    ("tasks", "mean", "interval"),
    [([FIRST], 6.05, (4.0, 8.367)), ([SECOND], 4.28, (2.62, 6.34)), (TASKS, 0.8, (0.622, 0.978))],
)
def test_the_interquartile_mean_and_its_stratified_interval_are_rliables(tasks, mean, interval):
    assert statistics.interquartile_mean(np.concatenate(tasks)) == pytest.approx(mean)
    assert statistics.interquartile_interval(tasks) == pytest.approx(interval, rel=0.025)


def test_the_probability_of_improvement_and_its_interval_are_rliables():
    assert statistics.probability_of_improvement(FIRST, SECOND) == pytest.approx(0.6714286)
    interval = statistics.bootstrap_interval(statistics.probability_of_improvement, [FIRST, SECOND])
    assert interval == pytest.approx((0.4, 0.914), abs=0.025)


def test_the_rank_test_is_scipys_with_ties_and_with_many_seeds():
    assert statistics.rank_test(FIRST, SECOND) == pytest.approx(0.2688194, abs=0.005)
    assert statistics.rank_test(np.arange(40.0), np.arange(30.0) + 12) == pytest.approx(0.01354493)
    assert statistics.rank_test(np.ones(4), np.ones(4)) == statistics.rank_test(np.ones(40), np.ones(40)) == 1


@pytest.mark.parametrize(("counts", "can"), [((3, 3), False), ((3, 4), False), ((4, 4), True), ((3, 5), True)])
def test_seeds_are_enough_when_a_clean_split_would_pass(counts, can):
    first, second = np.arange(counts[0]), 10 + np.arange(counts[1])
    assert statistics.can_tell_apart(*counts) == can == (statistics.rank_test(first, second) < 0.05)
