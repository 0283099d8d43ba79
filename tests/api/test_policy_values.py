"""What a policy says besides its action."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from alf_lite import UserError
from tests.building import quickly


class Paying(gym.Env):
    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._seen = self.np_random.choice([-1.0, 1.0], 1).astype(np.float32)
        return self._seen, {}

    def step(self, action):
        return self._seen, 300 + 200 * self._seen[0], True, False, {}


def test_the_value_is_in_the_tasks_units_though_rewards_are_normalised():
    policy = quickly("a2c", Paying, num_iterations=150, compile=False)
    np.testing.assert_allclose(policy.value(np.array([[-1.0], [1.0]])), [100, 500], atol=25)
    assert policy.value(np.ones(1)).shape == () and isinstance(policy.value(torch.ones(1)), torch.Tensor)


def test_the_probabilities_are_those_that_it_samples_with():
    policy = quickly("ppo", Paying)
    with torch.no_grad():
        policy.algorithm.actor.projections[0].logits.bias.copy_(torch.tensor([0.0, 1.0, 2.0]))
    shares = np.bincount(policy(np.ones((4000, 1)), sample=True)) / 4000
    np.testing.assert_allclose(policy.probabilities(np.ones(1)), shares, atol=0.03)
    assert shares[2] > 0.5


def test_asking_leaves_a_recurrent_policy_and_the_random_numbers_where_they_were():
    params = {"EncodingNetwork.lstm_hidden_size": 4, "NormalProjectionNetwork.output_gain": 1.0}
    policy, seen = quickly("a2c", "Pendulum-v1", params=params), np.random.default_rng(0).normal(size=(3, 3))
    wanted, stream = [*map(policy, seen)], torch.get_rng_state()
    policy.reset()
    for each, action in zip(seen, wanted, strict=True):
        policy.value(each)
        np.testing.assert_allclose(policy.distribution(each).mean[0].clamp(-2, 2), action, atol=1e-6)
        assert policy(each) == action
    assert torch.get_rng_state().equal(stream)
    with pytest.raises(UserError, match="use distribution"):
        policy.probabilities(seen[0])


def test_what_an_algorithm_lacks_is_refused():
    with pytest.raises(UserError, match="no 'value'"):
        quickly("pg", Paying).value(np.ones(1))
    with pytest.raises(UserError, match="without a distribution"):
        quickly("dqn", Paying, root_dir="dqn").probabilities(np.ones(1))
