import random
import sys
from pathlib import Path

import pytest

from alf_lite import Checkpointer
from tests import kills
from tests.building import Spy, trainer_for, world


def checkpoints_after_each_iteration(iterations, **config):
    trainer, seen = trainer_for(lambda: world("Counter"), Spy, num_iterations=iterations, **config), []
    with trainer.started():
        for _ in range(iterations):
            trainer.train_iter()
            seen.append(Checkpointer("run/train/algorithm").steps())
    return seen


def test_checkpoints_on_the_clock_give_way_to_newer_ones_and_the_planned_ones_stay():
    seen = checkpoints_after_each_iteration(8, num_checkpoints=2, checkpoint_seconds=1e-9)
    assert seen == [[1], [1, 2], [2, 3], [3, 4], [4, 5], [4, 5, 6], [4, 6, 7], [4, 8]]


@pytest.mark.parametrize("seconds", [0, 3600])
def test_the_clock_saves_nothing_when_it_is_off_or_not_due(seconds):
    assert checkpoints_after_each_iteration(3, num_checkpoints=1, checkpoint_seconds=seconds) == [[], [], [3]]


def test_only_the_newest_checkpoints_are_kept_if_asked():
    assert checkpoints_after_each_iteration(4, num_checkpoints=4, keep_checkpoints=2)[-1] == [3, 4]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /dev/shm")
@pytest.mark.parametrize(("conf", "count"), [("ppo", 1), ("sac", 2)])
@pytest.mark.slow
def test_sigkill_costs_only_the_steps_since_the_last_save_and_leaves_nothing_running(conf, count):
    iteration, _ = kills.survive(conf, count, Path("run"), random.Random(0))
    assert iteration > 0
