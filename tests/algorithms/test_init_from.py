"""A run that begins from trained weights acts with them from its first step."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from alf_lite import Checkpointer
from tests.building import quickly

SMALL = {"EncodingNetwork.fc_layer_params": (4,), "create_environment.num_parallel_environments": 8}


def recording(action_space, actions):
    class Trace(gym.Env):
        def __init__(self):
            self.observation_space, self.action_space = spaces.Box(-1, 1, (1,)), action_space

        def reset(self, *, seed=None, options=None):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            actions.append(np.asarray(action).item())
            return np.zeros(1, np.float32), 0.0, False, False, {}

    return Trace


@pytest.mark.parametrize("conf", ["td3", "dqn", "pqn"])
def test_its_first_steps_are_not_random(conf):
    actions = []
    env = recording(spaces.Box(-1, 1, (1,)) if conf == "td3" else spaces.Discrete(2), actions)
    params = {**SMALL, "create_environment.num_workers": 0}
    options = {"params": params, "num_iterations": 1, "unroll_length": 16}
    options |= {} if conf == "pqn" else {"num_iterations": 8, "unroll_length": 2, "initial_collect_steps": 128}
    algorithm = quickly(conf, env, root_dir="first", **options).algorithm
    assert np.mean(np.array(actions) > 0.5) < 0.8
    with torch.no_grad():
        last_bias = [*(algorithm.actor if conf == "td3" else algorithm.q).parameters()][-1]
        last_bias[-1] = 100  # Now it always wants the highest action.
    Checkpointer("trained", algorithm=algorithm).save(1)
    actions.clear()
    quickly(conf, env, root_dir="second", init_from="trained/ckpt-1", **options)
    assert len(actions) == 128 and np.mean(np.array(actions) > 0.5) > 0.9
