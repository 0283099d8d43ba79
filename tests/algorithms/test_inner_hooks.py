"""The built-in algorithms that hold others call those others' ``check_config`` and ``describe_training``."""

import functools

import pytest

from alf_lite import UserError, algorithms
from alf_lite.environments import create_environment
from alf_lite.training.loop import loop_of
from tests.building import trained, with_adam
from tests.games import InTurns, SideBySide
from tests.worlds import Counter


def watched(kind):
    class Watched(kind):
        def check_config(self, config):
            if config.unroll_length == 3:
                raise UserError("not three")

        def describe_training(self):
            return {"mine": 1.0}

    return with_adam(Watched)


PPO, RND = watched(algorithms.PPOAlgorithm), watched(algorithms.RNDAlgorithm)


@pytest.mark.parametrize(
    ("ctor", "task"),
    [
        (with_adam(algorithms.Agent, intrinsic_reward_module=RND), Counter),
        (with_adam(algorithms.MultiAgentAlgorithm, policies=PPO), functools.partial(SideBySide, Counter)),
        (with_adam(algorithms.SelfPlayAlgorithm, policy_ctor=PPO), functools.partial(InTurns, Counter)),
    ],
    ids=["agent", "many agents", "self-play"],
)
def test_both_hooks_reach_the_algorithm_inside(ctor, task):
    numbers = loop_of(trained(ctor, create_environment(task, 2, 0), 1)).statistics()
    assert {value for name, value in numbers.items() if name.startswith("mine")} == {1.0}
    with pytest.raises(UserError, match="not three"):
        trained(ctor, create_environment(task, 2, 0), 1, unroll_length=3)
