"""The locomotion task: run towards a point a kilometre along x, upright and at little cost.

It is the task of ``pybullet_envs_gymnasium``, quirks included, with the arithmetic done over the batch.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from alf_lite.environments.suites.bullet.robots import BODY_VALUES, ROBOTS
from alf_lite.environments.suites.bullet.world import STEP_SECONDS, Camera, World

_TARGET_X = 1000.0
_METADATA = {"render_modes": ["rgb_array"], "render_fps": 60}

Info = dict[str, Any]


class LocomotionVectorEnv(gym.vector.VectorEnv[Any, Any, Any]):
    """``num_envs`` robots, each in its own world, with next-step reset."""

    metadata = {**_METADATA, "autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, task: str, num_envs: int = 1, max_episode_steps: float = 1000) -> None:
        self._robot = robot = ROBOTS[task]
        self.num_envs, self.mirror_map, self._max_episode_steps = num_envs, robot.mirror_map, max_episode_steps
        self.worlds = [World(robot) for _ in range(num_envs)]
        joints = len(robot.gears)
        self.single_action_space = gym.spaces.Box(-1, 1, (joints,))
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (BODY_VALUES + 2 * joints + len(robot.feet),))
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self._torque_scale = robot.power * np.array(robot.gears, np.float64)
        self._lowest, highest = self.worlds[0].joint_limits
        self._range = highest - self._lowest
        self._generators = [np.random.default_rng() for _ in self.worlds]
        self._contacts = np.zeros((num_envs, len(robot.feet)), bool)
        self._base_height, self._distance = np.zeros(num_envs), np.zeros(num_envs)
        self._steps, self._ended = np.zeros(num_envs, np.int64), np.ones(num_envs, bool)

    def reset(self, *, seed: int | Sequence[int] | None = None, options: Any = None) -> tuple[np.ndarray, Info]:
        if seed is not None:
            seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed
            self._generators = [np.random.default_rng(each) for each in seeds]
        self._ended[:] = True
        return self.step(np.zeros((self.num_envs, len(self._range)), np.float32))[0], {}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        robot, starting = self._robot, self._ended
        torques = (self._torque_scale * np.minimum(np.maximum(actions, -1), 1)).tolist()
        readings, contacts = [], []
        for index, (world, starts) in enumerate(zip(self.worlds, starting.tolist(), strict=True)):
            contacts.append(self._start_episode(index) if starts else world.step(torques[index]))
            readings.append(world.read())
            if starts:
                self._base_height[index] = robot.base_height or readings[-1][2]
        state = np.array(readings)

        before = self._distance
        observation, joints = self._observe(state)
        # Contacts reach the observation and the upright test one step late.
        upright = robot.is_upright(observation[:, 0] + self._base_height, state[:, 4], self._contacts)
        self._contacts = np.array(contacts)
        energy = (2.0 * np.abs(actions * joints[:, :, 1]) + 0.1 * np.square(actions)).sum(axis=1) / len(self._range)
        at_limit = (np.abs(joints[:, :, 0]) > 0.99).sum(axis=1)
        progress = (before - self._distance) / STEP_SECONDS
        reward = np.where(upright, robot.upright_bonus, -1.0) + progress - robot.energy_scale * energy - 0.1 * at_limit

        self._steps += 1
        terminated = ~(upright | starting) & robot.ends_on_fall
        truncated = self._steps >= self._max_episode_steps
        self._ended = terminated | truncated
        return np.minimum(np.maximum(observation, -5), 5), reward * ~starting, terminated, truncated, {}

    def close_extras(self, **kwargs: Any) -> None:
        for world in self.worlds:
            world.close()

    def _start_episode(self, index: int) -> list[bool]:
        self.worlds[index].reset(self._generators[index].uniform(-0.1, 0.1, len(self._range)).tolist())
        self._steps[index], self._contacts[index] = -1, False
        return [False] * len(self._robot.feet)

    def _observe(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The unclipped observation, and its ``[B, joints, 2]`` positions and speeds."""
        count = len(self._range)
        _, _, height, roll, pitch, yaw, speed_x, speed_y, speed_z, x, y = state.T[:11]
        self._distance = np.hypot(_TARGET_X - x, y)
        heading = np.arctan2(-y, _TARGET_X - x) - yaw
        cos, sin = 0.3 * np.cos(yaw), 0.3 * np.sin(yaw)
        observation = np.empty((self.num_envs, BODY_VALUES + 2 * count + self._contacts.shape[1]), np.float32)
        observation.T[:BODY_VALUES] = (
            height - self._base_height,
            np.sin(heading),
            np.cos(heading),
            cos * speed_x + sin * speed_y,
            cos * speed_y - sin * speed_x,
            0.3 * speed_z,
            roll,
            pitch,
        )
        joints = observation[:, BODY_VALUES : BODY_VALUES + 2 * count].reshape(-1, count, 2)
        joints[:, :, 0] = 2 * (state[:, 11 : 11 + count] - self._lowest) / self._range - 1
        joints[:, :, 1] = 0.1 * state[:, 11 + count :]
        observation[:, BODY_VALUES + 2 * count :] = self._contacts
        return observation, joints


class LocomotionEnv(gym.Env[Any, Any]):
    """One robot, for wrappers and for rendering; the camera follows it."""

    metadata = _METADATA

    def __init__(self, task: str, render_mode: str | None = None, width: int = 640, height: int = 480) -> None:
        self._batch = LocomotionVectorEnv(task, max_episode_steps=np.inf)
        self.observation_space = self._batch.single_observation_space
        self.action_space = self._batch.single_action_space
        self.render_mode, self.mirror_map = render_mode, self._batch.mirror_map
        self._camera = Camera(self._batch.worlds[0], width, height) if render_mode else None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        return self._batch.reset(seed=seed)[0][0], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Info]:
        observation, reward, terminated, _, info = self._batch.step(np.asarray(action)[None])
        return observation[0], float(reward[0]), bool(terminated[0]), False, info

    def render(self) -> Any:
        return self._camera.frame() if self._camera else None

    def close(self) -> None:
        self._batch.close()
