"""Replay and stored episodes give what was executed, each step with its right weight."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from alf_lite import Collectors, LossInfo, UserError, algorithms
from alf_lite.environments import create_environment
from alf_lite.replay import Hindsight, load_trajectories
from alf_lite.sources.base import Origin
from alf_lite.training.loop import loop_of
from alf_lite.transformers import FrameStacker, ObservationNormalizer
from tests import worlds
from tests.building import REPLAY, OffPolicySpy, build, mean_return, rows_of, trained, with_adam, world

PRIORITIES = {**REPLAY, "priority_replay": True, "priority_replay_alpha": 1.0, "priority_replay_beta": 1.0}


def test_shards_share_the_weight_equally_whatever_their_priorities():
    config = {**PRIORITIES, "mini_batch_size": 4000, "collectors": Collectors(2)}
    source = loop_of(build(OffPolicySpy, world("Counter"), **config)).source
    for rank, priority in enumerate((10.0, 1.0)):
        source.shards.add(rows_of([1] * 21, [rank] * 21), [Origin(rank, True, torch.full((20, 1), priority))])
    batch = source.sample()
    second, weights = batch.observation[0, :, 0] == 1, batch.batch_info.importance_weights
    assert second.float().mean() == pytest.approx(1 / 11, abs=0.015) and torch.equal(
        batch.batch_info.env_ids == 1, second
    )
    assert weights[second].sum() / weights.sum() == pytest.approx(0.5, abs=0.04)
    source.feedback(batch, LossInfo(priority=torch.where(second, 3.0, 2.0)))
    assert [buffer.weight for buffer in source.shards.buffers] == [40, 60]


@pytest.mark.parametrize("burn_in", [0, 2])
@pytest.mark.parametrize("transformer", [None, FrameStacker])
def test_a_sequence_with_nothing_to_train_does_not_set_the_scale(burn_in, transformer):
    config = {**PRIORITIES, "priority_replay_alpha": 0.2, "burn_in_length": burn_in, "unroll_length": 40}
    source = loop_of(trained(OffPolicySpy, world("Counter"), 1, data_transformer_ctor=transformer, **config)).source
    for _ in range(20):
        batch = source.sample()
        source.feedback(batch, LossInfo(priority=batch.valid.any(0).float()))
    batches = [source.sample() for _ in range(20)]
    assert any(not batch.valid.any(0).all() for batch in batches)
    assert all((batch.batch_info.importance_weights[batch.valid.any(0)] == 1).all() for batch in batches)


def test_a_priority_that_is_not_finite_is_named():
    source = loop_of(trained(OffPolicySpy, world("Counter"), 1, **PRIORITIES)).source
    with pytest.raises(UserError, match="diverged: a replay priority"):
        source.feedback(source.sample(), LossInfo(priority=torch.full((64,), torch.nan)))


class LongWalk(worlds.Walk):
    """It gains 1 on every ``stride``-th of 12 steps."""

    def __init__(self, stride=1):
        super().__init__()
        self.stride = stride

    def reset(self, **options):
        self.count = 0
        return super().reset(**options)

    def step(self, action):
        self.count += 1
        self.at = self.count // self.stride
        return self._observe(), -1.0, False, self.count == 12, {}


def relabelled(env, proportion=0.8, **config):
    config = {**REPLAY, "mini_batch_size": 1000, "unroll_length": 130, "num_updates_per_train_iter": 1, **config}
    (batch,) = trained(OffPolicySpy, env, 1, hindsight=Hindsight(proportion=proportion), **config).batches
    return batch, *(batch.observation[key][..., -1] for key in ("achieved_goal", "desired_goal"))


@pytest.mark.parametrize("config", [{}, {"burn_in_length": 2, "data_transformer_ctor": FrameStacker}])
def test_long_sequences_keep_the_share_and_no_step_comes_after_its_goal(config, caplog):
    batch, achieved, desired = relabelled(create_environment(LongWalk), mini_batch_length=8, **config)
    assert (desired != 50)[batch.valid].float().mean() == pytest.approx(0.8, abs=0.03)
    assert (achieved < desired)[batch.valid].all() and (desired[:-1] == desired[1:])[batch.valid[:-1]].all()
    succeeds = (achieved == desired)[1:][batch.valid[:-1]].float()
    assert torch.equal(batch.reward[1:][batch.valid[:-1]], succeeds - 1) and not caplog.text
    assert torch.equal(batch.discount[1:][batch.valid[:-1]], 1 - succeeds) and succeeds.any()


def test_a_goal_that_is_reached_early_ends_the_episode_there():
    batch, achieved, desired = relabelled(create_environment(LongWalk, env_kwargs={"stride": 5}), mini_batch_length=8)
    assert (achieved < desired)[batch.valid & ~batch.is_first()].all() and batch.valid.float().mean() > 0.4


def test_normalised_goals_stay_apart_when_the_task_has_one_goal():
    config = {**REPLAY, "data_transformer_ctor": ObservationNormalizer, "unroll_length": 20}
    spy = trained(OffPolicySpy, world("Walk", 2), 2, hindsight=Hindsight(), **config)
    goals = spy.batches[-1].observation["desired_goal"][0, spy.batches[-1].valid[0]].unique()
    assert len(goals) == 4 and goals.abs().max() < 2


class Scaled(gym.ObservationWrapper):
    def observation(self, observation):
        return {key: np.array(value) / 20 for key, value in observation.items()}


class ScaledWithReward(Scaled):
    def compute_reward(self, achieved, desired, info):
        return self.env.compute_reward(20 * achieved, 20 * desired, info)


class Near(LongWalk):
    def compute_reward(self, achieved, desired, info):
        return (abs(achieved - desired) < 0.5).all(-1) - 1.0


def test_a_wrappers_own_reward_is_used_and_a_missing_one_is_refused():
    env = create_environment(Near, gym_env_wrappers=[ScaledWithReward])
    batch, achieved, desired = relabelled(env, 1.0)
    assert ((batch.reward[1] == 0) == (achieved[1] == desired[1]))[batch.valid[0]].all()
    shrunk = type("Shrunk", (Scaled,), {"observation": lambda self, seen: {k: np.array(seen[k]) / 200 for k in seen}})
    with pytest.raises(UserError, match=r"compute_reward gives 0.0 for a step that paid -1.0"):
        relabelled(create_environment(Near, gym_env_wrappers=[shrunk]))


def test_relabelled_rewards_pass_through_the_reward_wrappers_in_their_order():
    functions = (lambda reward: reward + 1, lambda reward: max(3 * reward, 0.5))
    wrappers = [functools.partial(gym.wrappers.TransformReward, func=each) for each in functions]
    batch, achieved, desired = relabelled(create_environment(Near, gym_env_wrappers=wrappers), 1.0)
    rewards, reached = batch.reward[1, batch.valid[0]], (achieved[1] == desired[1])[batch.valid[0]]
    assert rewards.unique().tolist() == [0.5, 3] and (rewards == 3).equal(reached)


def test_a_wrapper_that_changes_rewards_in_its_step_is_refused_before_any_update():
    class Shifted(gym.Wrapper):
        def step(self, action):
            observation, reward, *rest = self.env.step(action)
            return observation, reward + 1, *rest

    spy = build(OffPolicySpy, create_environment(Near, gym_env_wrappers=[Shifted]), hindsight=Hindsight(), **REPLAY)
    with pytest.raises(UserError, match="rewards that the task does not pay"):
        spy.train_iter()
    assert not spy.batches


def write_episode(**changes):
    arrays = {"observation": np.arange(6.0)[:, None], "action": np.ones(5, int), "reward": np.ones(5), **changes}
    np.savez_compressed("episode-000000.npz", format_version=1, terminated=True, **arrays)
    return "episode-000000.npz"


@pytest.mark.parametrize(("n_step", "burn_in"), [(1, 0), (3, 0), (3, 2)])
def test_every_demonstrated_transition_is_drawn(n_step, burn_in):
    config = {**REPLAY, "demonstrations": write_episode(), "demonstration_share": 1.0, "burn_in_length": burn_in}
    spy = trained(functools.partial(OffPolicySpy, bootstrap_rows=n_step), world("Counter"), 1, **config)
    assert set(spy.transitions()) == {(start, start + 1, start < 4) for start in range(5)}


@pytest.mark.parametrize(
    "kind", [algorithms.BehaviorCloningAlgorithm, algorithms.DqnAlgorithm, algorithms.SacAlgorithm]
)
def test_demonstrations_of_a_choice_that_starts_at_one_train(kind):
    env = world("Counter", 1, {"action_space": spaces.Discrete(2, start=1)})
    config = {**REPLAY, "demonstrations": write_episode(action=np.full(5, 2)), "demonstration_share": 1.0}
    assert mean_return(trained(with_adam(kind), env, 2, **config)) == 3


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"action": np.full(5, 0.5)}, "action holds 0.5"),
        ({"action": np.full(5, 2)}, "action holds 2, but its space holds whole numbers from 0 to 1"),
        ({"action": np.full(5, "1")}, "other than numbers"),
        ({"reward": np.float32(1)}, "a 'reward' for each step"),
    ],
)
def test_a_file_with_impossible_values_is_refused_by_name(changes, words):
    env = world("Counter")
    with pytest.raises(UserError, match=f"episode-000000.npz.*{words}"):
        load_trajectories(write_episode(**changes), env.observation_spec(), env.action_spec())


def test_a_recorded_action_is_read_as_the_environment_got_it():
    env = world("Aim")
    steps = load_trajectories(
        write_episode(action=np.arange(8.0, 23, 3)[:, None]), env.observation_spec(), env.action_spec()
    )
    assert steps.action[:-1].flatten().tolist() == [10, 11, 14, 17, 20]
