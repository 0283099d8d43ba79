import gymnasium as gym
import numpy as np
import pytest
import torch

import alf_lite
from alf_lite import UserError
from alf_lite.data_structures import SUCCEEDED
from alf_lite.sources.base import Origin
from alf_lite.training.loop import loop_of
from tests.building import REPLAY, OffPolicySpy, Spy, build, collected, metrics_of, quickly, trained, world


class EarlyLuck(gym.Env):
    """Observes the episode's number and its step. Of its episodes of five steps, only the second and third pay."""

    observation_space, action_space, episode = gym.spaces.Box(0, 999, (2,)), gym.spaces.Discrete(2), -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.steps = self.episode + 1, 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        self.steps += 1
        return (
            np.array([self.episode, self.steps], np.float32),
            0.2 * (self.episode in (1, 2)),
            self.steps == 5,
            False,
            {},
        )


def test_whole_successes_outlive_replay_and_fill_their_share_of_each_batch():
    env = alf_lite.environments.create_environment(EarlyLuck, 2, seed=0)
    options = {"successful_return": 1, "success_share": 1, "replay_buffer_length": 16, "unroll_length": 4}
    spy = trained(OffPolicySpy, env, 20, **REPLAY, **options)
    assert (spy.batches[0].batch_info.env_ids >= 0).all()
    stored = loop_of(spy).source.successes.buffer.everything().observation[:, 0]
    assert stored.tolist() == [[episode, step] for episode in (1, 1, 2, 2) for step in range(6)]
    batch = spy.batches[-1]
    is_success = batch.batch_info.env_ids == SUCCEEDED
    assert is_success.sum() == 16 and torch.equal(batch.observation[0, :, 0] < 3, is_success)


def test_an_episode_with_a_gap_in_it_does_not_count():
    spy = build(OffPolicySpy, world("Counter", 1, {"length": 5}), **REPLAY, successful_return=0)
    source = loop_of(spy).source
    for continues in (True, False, True, True):
        source.add(collected(spy, 3, False)._replace(origins=(Origin(0, continues),)))
    assert source.successes.count == 1 and source.successes.buffer.position == 6


def test_it_needs_replay_and_auto_needs_demonstrations():
    with pytest.raises(UserError, match="successful_return needs batches from 'replay'"):
        trained(Spy, world("Counter"), 1, successful_return=1)
    with pytest.raises(UserError, match=r"needs TrainerConfig\.demonstrations"):
        trained(OffPolicySpy, world("Counter"), 1, **REPLAY, successful_return="auto")


@pytest.mark.slow
@pytest.mark.parametrize("shards", [None, 1])
def test_under_apex_each_collectors_successes_join_the_demonstrations(shards):
    alf_lite.record(lambda arm: arm, "tests.worlds:Bandit", "demos", 10)
    params = {"Collectors.count": 2, "Collectors.num_shards": shards}
    options = {"num_iterations": 0, "num_env_steps": 600, "initial_collect_steps": 0, "demonstration_updates": 8}
    policy = quickly("apex", demonstrations="demos", successful_return="auto", params=params, **options)
    kept = loop_of(policy.algorithm).source.successes.buffer.everything()
    assert metrics_of()[-1]["successes"] > 100 and (kept.reward[kept.is_last()] == 1).all()
    assert kept.step_type[:, 0].tolist() == [0, 2] * (len(kept.reward) // 2)
