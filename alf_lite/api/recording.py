"""``Recording``: one environment, whose episodes are written to a folder in the format of trajectories."""

import copy
import os
import re
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from alf_lite import nest
from alf_lite.config.trainer_config import default_config
from alf_lite.environments import boundary
from alf_lite.environments.spaces import Leaf
from alf_lite.environments.vector.batched import spec_of
from alf_lite.environments.vector.shards import describe
from alf_lite.errors import TooLongError, UserError
from alf_lite.replay import TrajectoryWriter
from alf_lite.specs import TensorSpec
from alf_lite.storage.stored_specs import StoredSpecs

_PLAIN_KEY = r"(?!.*\.\.)[^\x00-\x1f\\]{1,200}"


class Recording:
    """Values are copied as they pass, since an environment or a controller may write into them later."""

    def __init__(self, env: Any, folder: str | os.PathLike[str]) -> None:
        self._env, self.close = env, env.close
        if not hasattr(env, "unwrapped"):
            env.close()
            raise UserError("record takes one Gymnasium environment. For Atari or a game, use: play --out")
        self._description, self._writer = describe(env, ()), TrajectoryWriter(os.path.expanduser(folder))
        self._lengths: dict[str, int] = {}

    def reset(self, seed: int) -> tuple[Any, Any]:
        observation, info = boundary.reset_result(self._env.reset(seed=seed))
        self._observations, self._actions, self._rewards = [copy.deepcopy(observation)], list[Any](), list[Any]()
        self._infos = [boundary.numbers_in(info)]
        return observation, info

    def step(self, action: Any) -> tuple[Any, ...]:
        action = _within(self._description.action_space, action)
        self._actions.append(copy.deepcopy(action))
        observation, reward, terminated, truncated, info = boundary.step_result(self._env.step(action))
        self._observations.append(copy.deepcopy(observation))
        self._rewards.append(np.array(reward, np.float32).reshape(self._description.reward_shape))
        self._infos.append(boundary.numbers_in(info))
        terminated, is_long = (
            boundary.flag(terminated, "terminated"),
            len(self._actions) == default_config().episode_step_limit,
        )
        if terminated or boundary.flag(truncated, "truncated") or is_long:
            outcome = {"reward": np.stack(self._rewards), "terminated": terminated}
            self._writer.write(self._arrays() | outcome | _columns(self._infos))
        return observation, reward, terminated, truncated, info

    def _arrays(self) -> dict[str, Any]:
        """Lists and strings are padded to a length that grows until all fit."""
        description = self._description.padded_to(self._lengths)
        observation, action = description.leaves()
        try:
            arrays = _stacked(observation, self._observations, "observation") | _stacked(
                action, self._actions, "action"
            )
        except TooLongError as error:
            self._lengths |= error.lengths
            return self._arrays()
        observed, acted = nest.map_structure(spec_of, (observation, action))
        specs = StoredSpecs(1, observed, acted, TensorSpec(description.reward_shape), None, description[:2])
        return {**arrays, "specs": specs.text()}


def _columns(infos: list[dict[str, float]]) -> dict[str, np.ndarray]:
    """Each key names a file in the archive, so one with ``..``, a backslash or a control character is left out."""
    keys = dict.fromkeys(key for info in infos for key in info if re.fullmatch(_PLAIN_KEY, str(key)))
    return {f"env_info.{key}": np.array([info.get(key, np.nan) for info in infos]) for key in keys}


def _within(space: gym.Space[Any], action: Any) -> Any:
    """Clipped to its bounds, as in training. A controller's gain often takes it far outside them."""
    if isinstance(space, gym.spaces.Dict) and isinstance(action, Mapping):
        return {key: _within(space[key], each) if key in space.keys() else each for key, each in action.items()}  # noqa: SIM118
    if isinstance(space, gym.spaces.Tuple) and len(action) == len(space):
        return tuple(map(_within, space, action))
    if isinstance(space, gym.spaces.Box) and np.shape(action) == space.shape and np.isfinite(action).all():
        return np.clip(np.asarray(action), space.low, space.high).astype(space.dtype)
    return action


def _stacked(leaves: Any, values: list[Any], root: str) -> dict[str, np.ndarray]:
    def column(path: str, leaf: Leaf) -> np.ndarray:
        array = np.empty((len(values), *leaf.shape), leaf.dtype)
        for index, value in enumerate(values):
            boundary.store_observation(array[index, ...], value, leaf)
        if not np.isfinite(array).all():
            raise UserError(f"{path} holds NaN or infinity, so this episode is not written.")
        return array

    return {path: column(path, leaf) for path, leaf in nest.flatten_with_paths(leaves, root)}
