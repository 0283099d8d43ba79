"""However a vector environment resets, the simulator is used as its user would use it, and training sees the same."""

import collections
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from alf_lite import AlgStep, StepType, UserError
from alf_lite.environments import create_environment
from alf_lite.ops import tensors
from alf_lite.specs import TensorSpec
from alf_lite.training.evaluation import run_episodes
from alf_lite.training.loop import loop_of
from alf_lite.transformers import FrameStacker
from tests.building import Spy, build, collected, quickly

MODES = ["NextStep", "SameStep", "Disabled"]


class Levels(gym.Env):
    """Each reset takes the next of ``lengths``. It observes a count of its calls, and pays 10 at first, then 1."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Box(-1e6, 1e6, (1,))

    def __init__(self, lengths=(5,)):
        self.lengths, self.resets, self.calls, self.log = lengths, 0, 0, []

    def reset(self, *, seed=None, options=None):
        self.left, self.pay = self.lengths[self.resets % len(self.lengths)], 10.0
        self.resets, self.calls = self.resets + 1, self.calls + 1
        return np.float32([self.calls]), {"left": self.left}

    def step(self, action):
        self.log.append((self.calls, float(action[0]), self.pay, self.calls + 1))
        reward, self.pay, self.left, self.calls = self.pay, 1.0, self.left - 1, self.calls + 1
        ended = not self.left
        return np.float32([self.calls]), reward, ended and self.resets % 2 == 0, ended, {"left": self.left}


class Lockstep(gym.vector.SyncVectorEnv):
    """No longer Gymnasium's own, so it can only be stepped as a whole."""


def batch_of(lengths, mode, kind=Lockstep, wrap=lambda env: env):
    vector = kind([functools.partial(Levels, each) for each in lengths], autoreset_mode=mode)
    return vector.envs, create_environment(wrap(vector), info_keys=["left"])


class Remembering(Spy):
    """Its action tells the frames that it sees, and how many steps it remembers."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.train_state_spec = TensorSpec((1,))

    def rollout_step(self, time_step, state):
        frames = time_step.observation
        return AlgStep(frames[:, -1:] + 1000 * (frames[:, -1:] - frames[:, :1]) + 10_000 * state, state + 1)

    def predict_step(self, time_step, state, epsilon_greedy):
        return self.rollout_step(time_step, state)


def assert_acted_on_its_own_steps(log):
    age = 0
    for seen, action, reward, _ in log:
        age = 0 if reward == 10 else age + 1
        assert action == seen + 1000 * min(age, 3) + 10_000 * age


def transitions_in(unrolled, column):
    return [
        (unrolled.observation[t, column].item(), unrolled.action[t, column].item(), *(
            each[t + 1, column].item() for each in (unrolled.reward, unrolled.observation)
        ))
        for t in unrolled.valid[:-1, column].nonzero().flatten().tolist()
    ]  # fmt: skip


some_lengths = st.lists(st.lists(st.integers(1, 7), min_size=1, max_size=3), min_size=1, max_size=3)
seeded = settings(max_examples=12, deadline=None, derandomize=True, database=None)


@seeded
@given(some_lengths, st.sampled_from(MODES), st.integers(1, 6), st.booleans())
def test_on_policy_every_step_is_the_policys_own_and_is_trained_on_once(lengths, mode, unroll_length, lists_infos):
    envs, env = batch_of(lengths, mode, wrap=gym.wrappers.vector.DictInfoToList if lists_infos else lambda env: env)
    algorithm = build(Remembering, env, data_transformer_ctor=FrameStacker)
    taken = [loop_of(algorithm).collect(unroll_length, False, bootstrap=True) for _ in range(6)]
    episodes = [episode for _, stats in taken for episode in stats.episodes]
    assert {len(unroll.raw.valid) for unroll, _ in taken} == {unroll_length + 1}
    assert sum(stats.steps for _, stats in taken) == sum(len(each.log) for each in envs)
    for column, own in enumerate(envs):
        assert [each for unroll, _ in taken for each in transitions_in(unroll.raw, column)] == own.log
        assert_acted_on_its_own_steps(own.log)
        for number, episode in enumerate(each for each in episodes if each.env_id == column):
            length = own.lengths[number % len(own.lengths)]
            assert (episode.length, episode.total_reward, episode.info) == (length, 9 + length, {"left": 0})


@seeded
@given(some_lengths, st.sampled_from(MODES[1:]), st.integers(1, 3))
def test_replay_gets_unbroken_episodes_and_few_steps_wait(lengths, mode, unroll_length):
    envs, env = batch_of(lengths, mode)
    config = {"data_transformer_ctor": FrameStacker, "whole_replay_buffer_training": False}
    algorithm = build(functools.partial(Remembering, on_policy=False), env, **config)
    unrolls = [collected(algorithm, unroll_length, False).raw for _ in range(60 // unroll_length)]
    unrolled = tensors.concat(unrolls, 0)
    assert len(unrolled.valid) == 60
    for column, own in enumerate(envs):
        stored = transitions_in(unrolled, column)
        assert stored == own.log[: len(stored)] and len(own.log) - len(stored) <= 12
        assert_acted_on_its_own_steps(own.log)
        kinds = unrolled.step_type[:, column][unrolled.env_id[:, column] >= 0]
        assert (kinds[1:] == StepType.FIRST).equal(kinds[:-1] == StepType.LAST)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [Lockstep, gym.vector.SyncVectorEnv])
def test_levels_that_alternate_are_all_played_and_pay_for_their_first_steps(mode, kind):
    env = batch_of([(5, 3), (2,)], mode, kind)[1]
    episodes = loop_of(build(Spy, env)).collect(200, False, bootstrap=True)[1].episodes
    own = [(each.length, each.total_reward.item()) for each in episodes if each.env_id == 0]
    assert collections.Counter(own[:20]) == {(5, 14): 10, (3, 12): 10}


@pytest.mark.slow
def test_simulators_in_several_workers_pause_together():
    class Staggered(Lockstep):
        def __init__(self, num_envs):
            makers = [functools.partial(Levels, (num_envs + 1 + index,)) for index in range(num_envs)]
            super().__init__(makers, autoreset_mode="SameStep")

    env = create_environment(Staggered, 3, 2)
    unrolled = collected(build(Remembering, env, data_transformer_ctor=FrameStacker), 30, False, bootstrap=True).raw
    assert [transitions_in(unrolled, column) for column in range(3)] == env.get_attr("log")
    env.close()


@pytest.mark.parametrize("mode", MODES[1:])
def test_evaluation_and_complete_episodes_see_whole_episodes(mode):
    envs, env = batch_of([(5,), (2,), (3,)], mode)
    algorithm = build(Remembering, env, data_transformer_ctor=FrameStacker)
    played = run_episodes(env, algorithm, 0.0, 3, max_episode_length=4)
    assert [(each.length, each.total_reward) for each in played] == [(2, 11), (3, 12), (4, 13)]
    assert_acted_on_its_own_steps(envs[0].log)
    assert collected(algorithm, 1, False, complete_episodes=True).raw.valid.sum(0).tolist() == [5, 4, 3]


def test_saved_trajectories_hold_no_waiting():
    vector = Lockstep([functools.partial(Levels, (n,)) for n in (5, 2)], autoreset_mode="SameStep")
    root = quickly("ppo", vector, save_trajectories=True, compile=False).root_dir
    episodes = [np.load(path) for path in root.rglob("*.npz")]
    assert {tuple(each["reward"]) for each in episodes} == {(10, 1), (10, 1, 1, 1, 1)}
    taken = {step[:2] for each in vector.envs for step in each.log}
    assert all(
        {*zip(each["observation"].flat, each["action"].clip(-1e6, 1e6).flat, strict=False)} <= taken
        for each in episodes
    )


@pytest.mark.parametrize(
    ("kind", "lengths"), [(gym.vector.SyncVectorEnv, [(2, 3), (4,)]), (Lockstep, [(2, 3)] * 2)], ids=["own", "lockstep"]
)
def test_the_trained_weights_are_the_same_in_each_mode(kind, lengths):
    vectors = [kind([functools.partial(Levels, each) for each in lengths], autoreset_mode=mode) for mode in MODES]
    first, *others = (
        quickly("ppo", vector, root_dir=mode, compile=False).algorithm.state_dict()
        for mode, vector in zip(MODES, vectors, strict=True)
    )
    assert_close(others, [first] * 2, rtol=0, atol=0)
    assert [vector.autoreset_mode.value for vector in vectors] == MODES


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("place", [2, 3])
def test_a_flag_that_is_nan_is_refused(mode, place):
    def with_nan(result, value):
        return *result[:place], value, *result[place + 1 :]

    class One(Levels):
        def step(self, action):
            return with_nan(super().step(action), float("nan"))

    class Many(Lockstep):
        def step(self, actions):
            return with_nan(super().step(actions), np.array([0, np.nan]))

    env = create_environment(Many([Levels] * 2, autoreset_mode=mode) if mode else One, 2)
    with pytest.raises(UserError, match=f"NaN as {('terminated', 'truncated')[place - 2]}"):
        env.step(torch.zeros(2, 1))
