"""Wrappers that break a task on purpose, as a user might by mistake."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np


class Hidden(gym.ObservationWrapper):
    """These entries of the observation are 0."""

    def __init__(self, env: gym.Env, entries: Sequence[int]) -> None:
        super().__init__(env)
        self._entries = list(entries)

    def observation(self, observation: Any) -> Any:
        observation = np.array(observation)
        observation[self._entries] = 0
        return observation


class IgnoredActions(gym.ActionWrapper):
    """The action never arrives, and a random one takes its place."""

    def action(self, action: Any) -> Any:
        return self.action_space.sample()


class LimitTerminates(gym.Wrapper):
    """The time limit is reported as a termination."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info


class RewardAbove(gym.RewardWrapper):
    """The reward is 1 where it would have been above ``least``, and else 0."""

    def __init__(self, env: gym.Env, least: float) -> None:
        super().__init__(env)
        self._least = least

    def reward(self, reward: Any) -> float:
        return float(reward > self._least)
