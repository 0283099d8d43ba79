"""What the Bullet tasks share: a batch of robots with next-step reset, and one robot as a plain environment."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from alf_lite.environments.suites.bullet.camera import Camera, Capsule

Info = dict[str, Any]


class RobotBatch(gym.vector.VectorEnv[Any, Any, Any]):
    """Each robot has a world of its own. ``step`` starts a new episode in those that have ``_ended``."""

    metadata: dict[str, Any] = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012
    mirror_map: Any = None

    def __init__(self, worlds: Sequence[Any], observed: int, acted: int, max_episode_steps: Any) -> None:
        self.worlds, self.num_envs, self._max_episode_steps = worlds, len(worlds), max_episode_steps
        self.single_action_space = gym.spaces.Box(-1, 1, (acted,))
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (observed,))
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, len(worlds))
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, len(worlds))
        self._generators = [np.random.default_rng() for _ in worlds]
        self._steps, self._ended = np.zeros(len(worlds), np.int64), np.ones(len(worlds), bool)

    def reset(self, *, seed: int | Sequence[int] | None = None, options: Any = None) -> tuple[np.ndarray, Info]:
        if seed is not None:
            seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed
            self._generators = [np.random.default_rng(each) for each in seeds]
        self._ended[:] = True
        observation, *_, info = self.step(np.zeros(self.action_space.shape or (), np.float32))
        return observation, info

    def scene(self) -> tuple[list[Capsule], np.ndarray]:
        """What to draw of the first robot, and the point to look at."""
        raise NotImplementedError

    def close_extras(self, **kwargs: Any) -> None:
        for world in self.worlds:
            world.close()


class OneRobot(gym.Env[Any, Any]):
    """A batch of one, for wrappers and for rendering. The camera follows it."""

    def __init__(self, batch: RobotBatch, render_mode: str | None, width: int, height: int) -> None:
        self._batch, self.render_mode, self.mirror_map = batch, render_mode, batch.mirror_map
        self.observation_space, self.action_space = batch.single_observation_space, batch.single_action_space
        self._camera = Camera(width, height) if render_mode else None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        observation, info = self._batch.reset(seed=seed)
        return observation[0], _first(info)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self._batch.step(np.asarray(action)[None])
        return observation[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), _first(info)

    def render(self) -> Any:
        return self._camera.frame(*self._batch.scene()) if self._camera else None

    def close(self) -> None:
        self._batch.close()


def _first(info: Info) -> Info:
    return {key: values[0] for key, values in info.items()}
