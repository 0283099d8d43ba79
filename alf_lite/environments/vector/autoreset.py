"""``NextStepReset``: a vector environment that resets in the same step, or not at all, made to reset in the next.

It works on NumPy arrays and on tensors alike, and imports no torch.
"""

import copy
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from alf_lite import nest
from alf_lite.data_structures import LOST_OBSERVATION
from alf_lite.environments import boundary
from alf_lite.environments.boundary import is_tensor
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.padding import has_no_fixed_size


def with_next_step_reset(env: gym.vector.VectorEnv[Any, Any, Any]) -> Any:
    given = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    try:
        mode = AutoresetMode(given)
    except ValueError:
        raise UserError(f"{type(env).__name__}'s autoreset_mode must be an AutoresetMode, not {given!r}.") from None
    return env if mode is AutoresetMode.NEXT_STEP else NextStepReset(env, mode)


def without_pauses(env: Any) -> Any:
    """Gymnasium's plain list of environments can step each by itself. The caller's keeps its mode."""
    if type(env) is gym.vector.SyncVectorEnv and env.autoreset_mode is not AutoresetMode.NEXT_STEP:
        env = copy.copy(env)
        env.autoreset_mode = AutoresetMode.NEXT_STEP
        env.metadata = {**env.metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}
    return env


class AlreadyReset(gym.vector.VectorWrapper):
    """One that was reset to see what it returns. That result serves as its first reset with the same seed."""

    def __init__(self, env: gym.vector.VectorEnv[Any, Any, Any], seed: int) -> None:
        super().__init__(env)
        self._seed = seed
        self.first: Any = boundary.reset_result(env.reset(seed=seed))

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        first, self.first = self.first, None
        if first and seed == self._seed:
            return first
        return self.env.reset(seed=seed) if options is None else self.env.reset(options=options)


class NextStepReset(gym.vector.VectorWrapper):
    """The batch steps as one, so the call after any episode's end is a pause, which executes no action.

    It gives the first observations of the new episodes. The other environments repeat theirs, with no reward.
    """

    def __init__(self, env: gym.vector.VectorEnv[Any, Any, Any], mode: AutoresetMode) -> None:
        super().__init__(env)
        self.mode, self._ended = mode, None

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        observation, info = boundary.reset_result(self.env.reset(seed=seed))
        self._observation, self._ended = self._kept(observation), None
        return observation, {**info, LOST_OBSERVATION: 0.0}

    def step(self, actions: Any) -> Any:
        if self._ended is not None:
            return self._start_episodes()
        observation, reward, terminated, truncated, info = boundary.step_result(self.env.step(actions))
        terminated, truncated = self._flags(terminated, "terminated"), self._flags(truncated, "truncated")
        before, self._observation = self._observation, self._kept(observation)
        ended, info, lost = terminated | truncated, boundary.batch_info(info), 0.0
        if ended.any():
            self._ended, self._reward, self._info = ended, reward, info
            if self.mode is AutoresetMode.SAME_STEP:
                final = self._final_observation(info)
                observation = _where(ended, before if final is None else final, self._observation)
                info = _merged(ended, boundary.batch_info(info.get("final_info")), info)
                lost = ended & ~terminated if final is None else lost
        return observation, reward, terminated, truncated, {**info, LOST_OBSERVATION: lost}

    def _start_episodes(self) -> Any:
        ended: Any = self._ended
        self._ended, info = None, self._info
        if self.mode is AutoresetMode.DISABLED:
            info = copied(info)
            first, first_info = boundary.reset_result(self.env.reset(options={"reset_mask": copied(ended)}))
            self._observation = _where(ended, self._kept(first), self._observation)
            info = _merged(ended, first_info, info)
        reward = _library(self._reward).zeros_like(self._reward)
        return self._observation, reward, ended ^ ended, ended ^ ended, {**info, LOST_OBSERVATION: 0.0}

    def _kept(self, observation: Any) -> Nest:
        return copied(_in_arrays(self.single_observation_space, observation))

    def _flags(self, value: Any, name: str) -> Any:
        if is_tensor(value):
            return boundary.without_nan(value, name).reshape(-1) != 0
        return _like(boundary.flags(value, name, (self.num_envs,)), self._observation)

    def _final_observation(self, info: Mapping[str, Any]) -> Nest:
        """The observations in which episodes have just ended, as a batch; or ``None`` if ``info`` lacks them."""
        final = info.get("final_obs", info.get("final_observation"))
        if not (isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)):
            return None if final is None else _in_arrays(self.single_observation_space, final)
        batch = copied(self._observation)  # Gymnasium lists them one by one, with None for the others.
        for index, one in enumerate(final):
            if one is not None:
                leaves = nest.structure(batch).flatten_up_to(one)
                for whole, leaf in zip(nest.flatten(batch), leaves, strict=True):
                    whole[index] = _like(leaf, whole)
        return batch


def copied(values: Nest) -> Nest:
    """A simulator may write its next step over this one."""

    def copy_of(leaf: Any) -> Any:
        return leaf.clone() if is_tensor(leaf) else leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return nest.map_structure(copy_of, values)


def _in_arrays(space: Any, batch: Any) -> Nest:
    """A batch of lists, graphs or strings is a tuple. As an array of objects, it is one leaf like any other."""
    if not has_no_fixed_size(space):
        return batch
    if isinstance(space, gym.spaces.Dict):
        return {**batch, **{key: _in_arrays(part, batch[key]) for key, part in space.items() if key in batch}}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(_in_arrays, space, batch))
    return np.fromiter(copy.deepcopy(batch), object)


def _library(value: Any) -> Any:
    return sys.modules["torch"] if is_tensor(value) else np


def _like(value: Any, example: Nest) -> Any:
    """An array, as a tensor beside ``example`` if that is made of tensors."""
    leaf = nest.flatten(example)[0]
    return sys.modules["torch"].as_tensor(value, device=leaf.device) if is_tensor(leaf) else value


def _where(mask: Any, chosen: Nest, otherwise: Nest) -> Nest:
    def choose(first: Any, second: Any) -> Any:
        own = mask.numpy(force=True) if is_tensor(mask) and not is_tensor(first) else _like(mask, first)
        return _library(first).where(own.reshape(-1, *[1] * (first.ndim - 1)), first, second)

    return nest.map_structure(choose, chosen, otherwise)


def _merged(mask: Any, chosen: Mapping[str, Any], otherwise: Mapping[str, Any]) -> dict[str, Any]:
    """An info with ``chosen``'s entries for the environments in ``mask``."""
    info = {**chosen, **otherwise}
    for key in chosen.keys() & otherwise.keys():
        shape = getattr(chosen[key], "shape", ())
        is_alike = shape[:1] == mask.shape and shape == getattr(otherwise[key], "shape", ())
        info[key] = _where(mask, chosen[key], otherwise[key]) if is_alike else chosen[key]
    return info
