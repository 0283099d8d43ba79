"""``Experience.env_info`` holds the keys that an algorithm declares, beside the steps that they came with."""

import functools

import gymnasium as gym
import numpy as np
import pytest

from alf_lite import UserError, algorithms, nest
from alf_lite.compile.backends import without_compiler
from alf_lite.data_structures import make_experience
from alf_lite.environments import create_environment
from alf_lite.training.loop import loop_of
from tests.building import REPLAY, Spy, trained, with_adam


class Costly(gym.Env):
    """Observes its step count, and costs ten times that."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {"cost": 0.0, "other": 1.0}

    def step(self, action):
        self.count += 1
        return (
            np.full(1, self.count, np.float32),
            0.0,
            self.count == 3,
            False,
            {"cost": 10.0 * self.count, "other": 1.0},
        )


class Reader(Spy):
    env_info_keys = ("cost",)


def costly(mode=None):
    if mode:
        vector = gym.vector.SyncVectorEnv([Costly] * 2, autoreset_mode=mode)
        return create_environment(vector, info_keys=["cost", "other"])
    return create_environment(Costly, 2, 0, info_keys=["cost", "other"])


@pytest.mark.parametrize("mode", [None, gym.vector.AutoresetMode.SAME_STEP])
@pytest.mark.parametrize(("on_policy", "config"), [(True, {}), (False, {"mini_batch_length": 2}), (False, REPLAY)])
def test_each_source_hands_out_the_declared_keys(on_policy, config, mode):
    batches = trained(functools.partial(Reader, on_policy=on_policy), costly(mode), 3, **config).batches
    assert batches and all(batch.env_info.keys() == {"cost"} for batch in batches)
    for batch in batches:
        assert batch.env_info["cost"][batch.valid].equal(10 * batch.observation[..., 0][batch.valid])


def test_a_compiled_rollout_keeps_them_too():
    class ReadingPPO(algorithms.PPOAlgorithm):
        env_info_keys, traceable = ("cost",), True

    with without_compiler():
        loop = loop_of(trained(with_adam(ReadingPPO), costly(), 5, compile=True))
    steps = loop.source.unroll.experience
    assert loop.rollout.compiled.runs and steps.env_info["cost"].equal(10 * steps.observation[..., 0])


def test_a_key_that_the_environment_does_not_report_is_refused():
    with pytest.raises(UserError, match=r"Add it to create_environment\.info_keys"):
        trained(Reader, create_environment(Costly, 2, 0), 1)


def test_one_key_in_place_of_a_list_is_refused():
    with pytest.raises(UserError, match=r"must be a list, such as \['cost'\]"):
        trained(type("Bare", (Spy,), {"env_info_keys": "cost"}), costly(), 1)


def test_an_unroll_of_ones_own_must_keep_them():
    class ByHand(Reader):
        def unroll(self, unroll_length):
            step = self.env.reset()
            return nest.stack_nests([make_experience(step, self.rollout_step(step, ()), ())] * unroll_length)

    with pytest.raises(UserError, match="must set env_info"):
        trained(ByHand, costly(), 1)
