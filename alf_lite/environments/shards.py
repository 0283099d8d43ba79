"""Shards: groups of environments in one process that write their steps into given arrays.

Nothing here imports torch, so that workers stay small.
"""

import mmap
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.steps import StepType
from alf_lite.environments.spaces import assembler, leaves_of


class Description(NamedTuple):
    """What all the environments of a batch have in common."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    reward_shape: tuple[int, ...]
    info_keys: tuple[str, ...]
    mirror_map: Any
    render_fps: float | None


class StepArrays(NamedTuple):
    """One step of a batch, as views of a block of memory that processes can share."""

    step_type: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    observation: Nest
    action: Nest
    info: dict[str, np.ndarray]

    @classmethod
    def layout(cls, description: Description, batch_size: int) -> tuple[np.dtype[Any], Callable[[Any], "StepArrays"]]:
        """The block's dtype, and a function from a buffer of that size to its views."""
        scalar, unit = np.zeros((), np.float32), np.zeros((), np.int32)
        parts: Nest = (
            unit,
            np.zeros(description.reward_shape, np.float32),
            scalar,
            leaves_of(description.observation_space, "observation"),
            leaves_of(description.action_space, "action"),
            dict.fromkeys(description.info_keys, scalar),
        )
        fields = [(str(i), part.dtype, (batch_size, *part.shape)) for i, part in enumerate(nest.flatten(parts))]
        dtype = np.dtype(fields, align=True)

        def views(buffer: Any) -> StepArrays:
            block: Any = np.ndarray((), dtype, buffer)
            return cls(*nest.pack_sequence_as(parts, [block[name] for name, *_ in fields]))

        return dtype, views


class Shard:
    """Steps its environments with next-step reset: the call after LAST returns FIRST."""

    def __init__(self, description: Description, seeds: Sequence[int]) -> None:
        self.description = description
        self._seeds: Sequence[int] | None = seeds
        self._observation_leaves = nest.flatten(leaves_of(description.observation_space, "observation"))
        self._action_leaves = leaves_of(description.action_space, "action")

    def attach(self, arrays: StepArrays, rows: range) -> None:
        """Use these rows of ``arrays`` from now on."""
        self._arrays: StepArrays = nest.map_structure(lambda array: array[rows.start : rows.stop], arrays)
        self._observations = list(zip(self._observation_leaves, nest.flatten(self._arrays.observation), strict=True))

    def attach_file(self, descriptor: int, batch_size: int, rows: range) -> None:
        """In a worker: use these rows of the arrays that an open file holds."""
        dtype, views = StepArrays.layout(self.description, batch_size)
        self.attach(views(mmap.mmap(descriptor, dtype.itemsize)), rows)

    def reseed(self, seeds: Sequence[int]) -> None:
        """Use these seeds at the next ``reset``."""
        self._seeds = seeds

    def reset(self) -> None:
        seeds, self._seeds = self._seeds, None
        self._reset(seeds)

    def step(self) -> None:
        self._step(
            nest.map_structure(lambda leaf, batch: leaf.members(batch), self._action_leaves, self._arrays.action)
        )

    def render(self) -> Any:
        """The first environment's picture."""
        raise NotImplementedError

    def judge_goals(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a goal task: the reward of each ``[N, ...]`` pair, and whether it ends the episode."""
        raise UserError("hindsight needs a plain Gymnasium environment on this machine, to call its compute_reward.")

    def close(self) -> None:
        raise NotImplementedError

    def _reset(self, seeds: Sequence[int] | None) -> None:
        raise NotImplementedError

    def _step(self, actions: Nest) -> None:
        raise NotImplementedError


class ListShard(Shard):
    """Separate Gymnasium environments. Whatever one returns is copied before the next one runs."""

    def __init__(
        self, makers: Sequence[Callable[[], gym.Env[Any, Any]]], seeds: Sequence[int], info_keys: Sequence[str]
    ) -> None:
        _seed_global_generators(seeds[0])
        self._envs = [make() for make in makers]
        descriptions = [_describe(env, env.observation_space, env.action_space, info_keys) for env in self._envs]
        super().__init__(common_description(descriptions), seeds)
        self._assemble = assembler(self.description.action_space)
        self.reseed(seeds)

    def reseed(self, seeds: Sequence[int]) -> None:
        super().reseed(seeds)
        _seed_global_generators(seeds[0])
        for env, seed in zip(self._envs, seeds, strict=True):
            env.action_space.seed(seed + 1)
            env.observation_space.seed(seed + 2)

    def render(self) -> Any:
        return self._envs[0].render() if self._envs[0].render_mode else None

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def judge_goals(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        env: Any = self._envs[0].unwrapped
        if not hasattr(env, "compute_reward"):
            raise UserError(f"hindsight needs compute_reward(achieved, desired, info), which {env} lacks.")
        if hasattr(env, "compute_terminated"):
            ended = env.compute_terminated(achieved, desired, {})
        else:
            # panda-gym ends on success, and keeps that test in its task.
            ended = env.task.is_success(achieved, desired) if hasattr(env, "task") else False
        return env.compute_reward(achieved, desired, {}), np.broadcast_to(ended, len(achieved))

    def _reset(self, seeds: Sequence[int] | None) -> None:
        for index in range(len(self._envs)):
            self._start_episode(index, seeds[index] if seeds else None)

    def _step(self, actions: Nest) -> None:
        for index, step_type in enumerate(self._arrays.step_type.tolist()):
            if step_type == StepType.LAST:
                self._start_episode(index, None)
                continue
            observation, reward, terminated, truncated, info = self._envs[index].step(self._assemble(actions, index))
            step_type = StepType.LAST if terminated or truncated else StepType.MID
            self._write(index, step_type, reward, not terminated, observation, info)

    def _start_episode(self, index: int, seed: int | None) -> None:
        observation, info = self._envs[index].reset(seed=seed)
        self._write(index, StepType.FIRST, 0.0, True, observation, info)

    def _write(self, index: int, step_type: int, reward: Any, discount: bool, observation: Any, info: Any) -> None:
        arrays = self._arrays
        arrays.step_type[index], arrays.discount[index] = step_type, discount
        if isinstance(reward, float) and (arrays.reward.ndim == 1 or step_type == StepType.FIRST):
            arrays.reward[index] = reward
        else:
            _store(arrays.reward, index, reward, "reward")
        for leaf, array in self._observations:
            _store(array, index, leaf.read(observation), leaf.name)
        for key, array in arrays.info.items():
            _store(array, index, info.get(key, np.nan), f"info[{key!r}]")


class VectorShard(Shard):
    """A native Gymnasium vector environment. ``seed_each`` says that it takes one seed per environment."""

    def __init__(
        self, make: Callable[[], Any], seeds: Sequence[int], info_keys: Sequence[str], seed_each: bool
    ) -> None:
        self._env, self._seed_each = make(), seed_each
        env, next_step = self._env, gym.vector.AutoresetMode.NEXT_STEP
        if env.metadata.get("autoreset_mode", next_step) != next_step:
            raise UserError(f"{env} must reset on the step after an episode ends: AutoresetMode.NEXT_STEP.")
        super().__init__(_describe(env, env.single_observation_space, env.single_action_space, info_keys), seeds)

    def render(self) -> Any:
        return self._env.render()[0] if self._env.render_mode else None

    def close(self) -> None:
        self._env.close()

    def _reset(self, seeds: Sequence[int] | None) -> None:
        observation, info = self._env.reset(seed=seeds and (list(seeds) if self._seed_each else seeds[0]))
        arrays = self._arrays
        arrays.step_type[:], arrays.reward[:], arrays.discount[:] = StepType.FIRST, 0, 1
        self._write(observation, info)

    def _step(self, actions: Nest) -> None:
        arrays = self._arrays
        going = arrays.step_type != StepType.LAST
        observation, reward, terminated, truncated, info = self._env.step(actions)
        arrays.step_type[:] = going * (StepType.MID + (terminated | truncated))
        arrays.reward[:], arrays.discount[:] = reward * going, ~(terminated & going)
        self._write(observation, info)

    def _write(self, observation: Any, info: dict[str, Any]) -> None:
        for leaf, array in self._observations:
            array[:] = leaf.read(observation)
        for key, array in self._arrays.info.items():
            array[:] = info.get(key, np.nan)


def common_description(descriptions: Sequence[Description]) -> Description:
    """The first description, after checking that the others have its layout and actions."""

    def layout(description: Description) -> Any:
        leaves = nest.flatten(leaves_of(description.observation_space, "observation"))
        return [(leaf.name, leaf.shape, leaf.dtype) for leaf in leaves], description.action_space

    for other in descriptions[1:]:
        if layout(other) != layout(descriptions[0]):
            raise UserError(f"the environments' spaces differ: {descriptions[0][:2]} and {other[:2]}.")
    return descriptions[0]


def _describe(env: Any, observation_space: Any, action_space: Any, info_keys: Sequence[str]) -> Description:
    def declared(name: str) -> Any:
        if isinstance(env, gym.Env):
            return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
        return getattr(env.unwrapped, name, None)

    reward_shape = getattr(declared("reward_space"), "shape", ())
    fps = env.metadata.get("render_fps")
    return Description(observation_space, action_space, reward_shape, tuple(info_keys), declared("mirror_map"), fps)


def _store(array: np.ndarray, index: int, value: Any, name: str) -> None:
    value = np.asarray(value)
    if value.shape != array.shape[1:]:
        if value.size != array[index].size or value.squeeze().shape != array[index].squeeze().shape:
            raise UserError(f"the environment returned {name} of shape {value.shape}; it declares {array.shape[1:]}.")
        value = value.reshape(array.shape[1:])
    array[index] = value


def _seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
