"""Small tasks on which no threshold of ``diagnose`` was set."""

from typing import Any

import gymnasium as gym
import numpy as np

_Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Thermostat(gym.Env):
    """A radiator warms a room, which should be at a temperature that differs in each episode. It observes all three."""

    observation_space, action_space = gym.spaces.Box(-50, 150, (3,)), gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, self._steps = self.np_random.uniform([10, 10, 12], [25, 40, 28]), 0
        return self._state.copy(), {}

    def step(self, action: Any) -> _Step:
        room, radiator, wanted = self._state
        self._state[:2] += (
            0.05 * (radiator - room) - 0.05 * (room - 5),
            0.15 * (5 + 60 * self._power(action) - radiator),
        )
        self._steps += 1
        return self._state.copy(), float(1 - abs(self._state[0] - wanted) / 20), False, self._steps == 100, {}

    def _power(self, action: Any) -> float:
        return action / 2


class Furnace(Thermostat):
    """The same, with a continuous power."""

    action_space = gym.spaces.Box(0, 1, (1,))

    def _power(self, action: Any) -> float:
        return action[0]


class Maze(gym.Env):
    """An open grid of 6 × 6, which pays 1 for reaching a goal within 30 steps. It observes its place and the goal."""

    observation_space, action_space = gym.spaces.Box(0, 5, (4,)), gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        start, goal = self.np_random.choice(36, 2, replace=False)
        self._state, self._steps = np.array([*divmod(start, 6), *divmod(goal, 6)], np.float32), 0
        return self._state.copy(), {}

    def step(self, action: Any) -> _Step:
        self._state[action // 2] = min(max(self._state[action // 2] + 2 * (action % 2) - 1, 0), 5)
        self._steps, has_arrived = self._steps + 1, bool((self._state[:2] == self._state[2:]).all())
        return self._state.copy(), float(has_arrived), has_arrived, self._steps == 30, {}


class PacedCheetah(gym.Wrapper):
    """HalfCheetah should run at a speed that differs in each episode, and which comes last in the observation."""

    def __init__(self) -> None:
        super().__init__(gym.make("HalfCheetah-v5", max_episode_steps=100))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (18,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed)
        self._speed = self.np_random.uniform(-2, 2)
        return np.append(observation, self._speed), info

    def step(self, action: Any) -> _Step:
        observation, _, terminated, truncated, info = self.env.step(action)
        reward = info["reward_ctrl"] - abs(info["x_velocity"] - self._speed)
        return np.append(observation, self._speed), reward, terminated, truncated, info
