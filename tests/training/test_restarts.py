"""``TrainerConfig.initial_restarts``."""

import functools
from pathlib import Path

import pytest
from gymnasium import spaces

from alf_lite import UserError
from alf_lite.distributed import Collectors
from alf_lite.environments import create_environment
from alf_lite.training.loop import loop_of
from tests.building import REPLAY, OffPolicySpy, Spy, episodes_of, quickly, trained, trainer_for, world
from tests.simulators import Ramp
from tests.worlds import Counter

EARLY = {**REPLAY, "unroll_length": 2, "initial_collect_steps": 32, "initial_restarts": 3, "mini_batch_size": 512}


def counters(length=99):
    return world("Counter", 2, {"length": length})


def simulator():
    ramp = Ramp(2, "SameStep")
    ramp.length += 97
    return create_environment(ramp)


def replayed(algorithm):
    """The first environment's observations, with a bar after each that is stored as its episode's last."""
    steps = loop_of(algorithm).source.shards.buffer.everything()
    pairs = zip(steps.observation[:, 0, 0].tolist(), steps.is_last()[:, 0].tolist(), strict=True)
    return " ".join(f"{count:.0f}{' |' * is_last}" for count, is_last in pairs)


@pytest.mark.parametrize(
    ("make_env", "config"),
    [
        (counters, {}),
        (simulator, {}),
        pytest.param(counters, {"collectors": Collectors(1, synchronous=True)}, marks=pytest.mark.slow),
    ],
)
def test_the_second_half_of_the_warm_up_is_cut_into_parts_that_no_transition_spans(make_env, config):
    trainer = trainer_for(make_env, OffPolicySpy, num_iterations=11, **EARLY, **config)
    trainer.train()
    assert replayed(trainer.algorithm) == "0 1 2 3 4 5 6 7 | 0 1 2 3 | 0 1 2 3 | 0 1 2 3 4 5"
    assert {(after - before, discount) for before, after, discount in trainer.algorithm.transitions()} == {(1, 1)}


def test_the_episodes_that_it_cuts_off_are_not_reported():
    spy = trained(OffPolicySpy, counters(11), 0, **EARLY)
    episodes = episodes_of(spy)
    [spy.train_iter() for _ in range(14)]
    assert [(each.length, each.total_reward) for each in episodes] == [(11, 11)] * 2


def test_a_task_whose_episodes_end_by_themselves_is_left_alone():
    assert replayed(trained(OffPolicySpy, counters(6), 9, **EARLY)) == "0 1 2 3 4 5 6 | 0 1 2 3 4 5 6 | 0 1 2 3"


def test_a_resumed_run_does_not_repeat_the_restarts_that_lie_behind_it():
    for iterations in 9, 12:
        (trainer := trainer_for(counters, OffPolicySpy, num_iterations=iterations, **EARLY)).train()
    assert replayed(trainer.algorithm).endswith("| 0 1 | 0 1 2 3 4 5")


class Unrolling(OffPolicySpy.func):
    def unroll(self, length):
        return super().unroll(length)


def test_it_is_refused_where_it_would_do_nothing():
    with pytest.raises(UserError, match="initial_restarts needs batches from 'replay'"):
        trained(Spy, counters(), 1, initial_restarts=1)
    with pytest.raises(UserError, match="no unroll of its own"):
        trained(functools.partial(Unrolling, on_policy=False), counters(), 1, **EARLY)


@pytest.mark.parametrize(
    ("actions", "steps", "restarts"),
    [(spaces.Box(-1, 1, (1,)), 32_000, True), (spaces.Box(-1, 1, (1,)), 8000, False), (None, 32_000, False)],
)
def test_the_default_agent_restarts_long_random_walks_of_continuous_actions(actions, steps, restarts):
    env = functools.partial(Counter, action_space=actions)
    quickly("auto", env, num_env_steps=steps, num_iterations=0, max_seconds=1e-3)
    assert ("initial_restarts = 7" in Path("run/choices.gin").read_text()) == restarts
