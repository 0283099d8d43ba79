"""The locomotion task: run towards a point a kilometre along x, upright and at little cost.

It is the task of ``pybullet_envs_gymnasium``, quirks included, with the arithmetic done over the batch.
"""

import numpy as np

from alf_lite.environments.suites.bullet.batch import Info, OneRobot, RobotBatch
from alf_lite.environments.suites.bullet.camera import Capsule
from alf_lite.environments.suites.bullet.robots import BODY_VALUES, ROBOTS
from alf_lite.environments.suites.bullet.world import STEP_SECONDS, World

_TARGET_X = 1000.0
_METADATA = {"render_modes": ["rgb_array"], "render_fps": 60}


class LocomotionVectorEnv(RobotBatch):
    metadata = _METADATA | RobotBatch.metadata

    def __init__(self, task: str, num_envs: int = 1, max_episode_steps: float = 1000) -> None:
        self._robot = robot = ROBOTS[task]
        self.mirror_map, joints = robot.mirror_map, len(robot.gears)
        worlds = [World(robot) for _ in range(num_envs)]
        super().__init__(worlds, BODY_VALUES + 2 * joints + len(robot.feet), joints, max_episode_steps)
        self._torque_scale = robot.power * np.array(robot.gears, np.float64)
        self._lowest, highest = self.worlds[0].joint_limits
        self._range = highest - self._lowest
        self._contacts = np.zeros((num_envs, len(robot.feet)), bool)
        self._base_height, self._distance = np.zeros(num_envs), np.zeros(num_envs)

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

    def scene(self) -> tuple[list[Capsule], np.ndarray]:
        capsules = self.worlds[0].capsules()
        return capsules, capsules[0].ends.mean(axis=0)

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


class LocomotionEnv(OneRobot):
    metadata = _METADATA

    def __init__(self, task: str, render_mode: str | None = None, width: int = 640, height: int = 480) -> None:
        super().__init__(LocomotionVectorEnv(task, max_episode_steps=np.inf), render_mode, width, height)
