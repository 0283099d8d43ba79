"""A deterministic actor that has run into one end of its tanh comes back."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from alf_lite import algorithms, networks
from alf_lite.environments import create_environment
from tests.building import mean_return, trained, with_adam

STEPS = 12


class Repeat(gym.Env):
    """Pays 1 less the distance between the action and the last observation, which is 0 or 1."""

    observation_space = action_space = spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self._observe(), {}

    def step(self, action):
        reward, self.count = 1 - abs(float(action[0]) - self.shown), self.count + 1
        return self._observe(), reward, self.count == STEPS, False, {}

    def _observe(self):
        self.shown = float(self.np_random.random() < 0.5)
        return np.array([self.shown], np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(9))
def test_ddpg_at_a_high_rate_learns_actions_at_both_bounds(seed):
    torch.manual_seed(seed)
    ctor = with_adam(
        algorithms.DdpgAlgorithm,
        1e-2,
        num_critic_replicas=2,
        actor_network_ctor=functools.partial(networks.ActorNetwork, fc_layer_params=(16, 16)),
        critic_network_ctor=functools.partial(networks.CriticNetwork, joint_fc_layer_params=(16, 16)),
    )
    batches = {"whole_replay_buffer_training": False, "mini_batch_length": 2, "mini_batch_size": 128}
    ddpg = trained(ctor, create_environment(Repeat, 128, 0, seed=seed), 80, unroll_length=STEPS + 1, **batches)
    assert mean_return(ddpg) / STEPS > 0.8
