"""``Shard``: a group of environments in one process that writes its steps into given arrays.

Nothing here imports torch, so that workers stay small.
"""

import itertools
import mmap
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from alf_lite import nest
from alf_lite.data_structures import LOST_OBSERVATION, StepType, TimeStep
from alf_lite.environments import boundary
from alf_lite.environments.access import Request, layers_of
from alf_lite.environments.spaces import Leaf, RoundingCheck, assembler, leaves_of
from alf_lite.environments.vector import autoreset
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.padding import padded
from alf_lite.system.seeds import seed_generators

Env = gym.Env[Any, Any]


class Description(NamedTuple):
    """What all the environments of a batch have in common."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    reward_shape: tuple[int, ...]
    info_keys: tuple[str, ...]
    mirror_map: Any
    render_fps: float | None
    #: Whether the call of ``step`` after any LAST only starts those episodes, while the other environments wait.
    pauses: bool = False

    def leaves(self) -> tuple[Nest, Nest]:
        """The observation and the action, as nests of ``Leaf``."""
        return leaves_of(self.observation_space, "observation"), leaves_of(self.action_space, "action")

    def padded_to(self, lengths: Mapping[str, int] | None) -> "Description":
        return self._replace(observation_space=padded(self.observation_space, lengths))


def describe(env: Any, info_keys: Sequence[str]) -> Description:
    """Of one environment, or of a vector environment with next-step reset."""

    def declared(name: str) -> Any:
        if isinstance(env, gym.Env):
            return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
        return getattr(env.unwrapped, name, None)

    is_one, mode = isinstance(env, gym.Env), env.mode if isinstance(env, autoreset.NextStepReset) else None
    return Description(
        padded(env.observation_space if is_one else env.single_observation_space),
        env.action_space if is_one else env.single_action_space,
        getattr(declared("reward_space"), "shape", ()),
        (*info_keys, LOST_OBSERVATION) if mode is gym.vector.AutoresetMode.SAME_STEP else tuple(info_keys),
        declared("mirror_map"),
        env.metadata.get("render_fps"),
        pauses=mode is not None and env.num_envs > 1,
    )


def common_description(descriptions: Sequence[Description]) -> Description:
    """The first description, after checking that the others have its layout and actions."""

    def layout(description: Description) -> Any:
        leaves = nest.flatten(leaves_of(description.observation_space, "observation"))
        return [(leaf.name, leaf.shape, leaf.dtype) for leaf in leaves], description.action_space

    for other in descriptions[1:]:
        if layout(other) != layout(descriptions[0]):
            raise UserError(f"the environments' spaces differ: {descriptions[0][:2]} and {other[:2]}.")
    return descriptions[0]


def shared_step(description: Description, descriptor: int, batch_size: int) -> TimeStep:
    """One step of a batch, as arrays in the memory of an open file, which processes can share."""
    number, whole = np.zeros((), np.float32), np.zeros((), np.int32)
    reward, info = np.zeros(description.reward_shape, np.float32), dict.fromkeys(description.info_keys, number)
    parts = TimeStep(whole, reward, number, *description.leaves(), env_id=whole, env_info=info)
    fields = [(str(i), part.dtype, (batch_size, *part.shape)) for i, part in enumerate(nest.flatten(parts))]
    dtype = np.dtype(fields, align=True)
    os.ftruncate(descriptor, dtype.itemsize)
    block: Any = np.ndarray((), dtype, mmap.mmap(descriptor, dtype.itemsize))
    return nest.pack_sequence_as(parts, [block[name] for name, *_ in fields])


class Shard:
    """Steps its environments with next-step reset: the call after LAST returns FIRST."""

    def __init__(self, description: Description, seeds: Sequence[int]) -> None:
        self.description = description
        self._seeds: Sequence[int] | None = seeds

    def attach(self, descriptor: int, batch_size: int, env_ids: range, lengths: Mapping[str, int] | None) -> None:
        """From now on, write these environments' part of the ``shared_step``, whose lists have those lengths."""
        self.description = self.description.padded_to(lengths)
        self._observation_leaves, self._action_leaves = self.description.leaves()
        whole = shared_step(self.description, descriptor, batch_size)
        self._arrays: TimeStep = nest.map_structure(lambda array: array[env_ids.start : env_ids.stop], whole)
        self._arrays.env_id[:] = env_ids
        self._observations = [
            *zip(*map(nest.flatten, (self._observation_leaves, self._arrays.observation)), strict=True)
        ]

    def check_rounding(self) -> None:
        """Refuse observations that lose their digits as float32, once the first steps show that."""
        for leaf, array in self._observations:
            leaf.rounding = RoundingCheck(leaf.name, leaf.shape, len(array))

    def reseed(self, seeds: Sequence[int]) -> None:
        """Use these seeds at the next ``reset``."""
        self._seeds = seeds

    def reset(self) -> None:
        seeds, self._seeds = self._seeds, None
        try:
            self._reset(seeds)
        except (TypeError, ValueError) as error:
            boundary.explain_old_api(error, "reset")
            raise

    def step(self) -> None:
        leaves, given = self._action_leaves, self._arrays.prev_action
        actions = leaves.members(given) if type(leaves) is Leaf else nest.map_structure(Leaf.members, leaves, given)
        try:
            self._step(actions)
        except (TypeError, ValueError) as error:
            boundary.explain_old_api(error, "step")
            raise

    def render(self) -> Any:
        """The first environment's frame, as it gives it."""
        raise NotImplementedError

    def reach(self, request: Request) -> list[Any]:
        """Each environment's answer."""
        raise UserError(f"{request.kind} cannot reach an environment behind a server.")

    def judge_goals(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a goal task: the reward of each ``[N, ...]`` pair, and whether it ends the episode."""
        raise UserError("hindsight needs a plain Gymnasium environment on this machine, to call its compute_reward.")

    def let_go(self) -> None:
        """Let another client use what lies behind a server, until the next ``reset``."""

    def close(self) -> None:
        raise NotImplementedError

    def _reset(self, seeds: Sequence[int] | None) -> None:
        raise NotImplementedError

    def _step(self, actions: Nest) -> None:
        raise NotImplementedError


class ListShard(Shard):
    """Separate Gymnasium environments. Whatever one returns is copied before the next one runs."""

    def __init__(self, makers: Sequence[Callable[[], Env]], seeds: Sequence[int], info_keys: Sequence[str]) -> None:
        seed_generators(seeds[0])
        self._envs = [make() for make in makers]
        if len({id(layers_of(env)[-1]) for env in self._envs}) < len(self._envs):
            raise UserError(
                "the function returned the same environment twice. Have it make a new one each time, or give the "
                "instance itself, which is copied."
            )
        super().__init__(common_description([describe(env, info_keys) for env in self._envs]), seeds)
        self._assemble = assembler(self.description.action_space)
        self.reseed(seeds)

    def reseed(self, seeds: Sequence[int]) -> None:
        super().reseed(seeds)
        seed_generators(seeds[0])
        for env, seed in zip(self._envs, seeds, strict=True):
            env.action_space.seed(seed + 1)
            env.observation_space.seed(seed + 2)

    def render(self) -> Any:
        return self._envs[0].render() if self._envs[0].render_mode else None

    def reach(self, request: Request) -> list[Any]:
        return [request.answered_by(env) for env in self._envs]

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def judge_goals(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outermost wrapper that has a method is the one that knows the goals as they are observed."""
        env = self._envs[0]
        if not env.has_wrapper_attr("compute_reward"):
            raise UserError(f"hindsight needs compute_reward(achieved, desired, info), which {env} lacks.")
        if env.has_wrapper_attr("compute_terminated"):
            ended = env.get_wrapper_attr("compute_terminated")(achieved, desired, {})
        else:
            # panda-gym ends on success, and keeps that test in its task.
            is_success = getattr(getattr(env.unwrapped, "task", None), "is_success", None)
            ended = is_success(achieved, desired) if is_success else False
        reward = np.empty((len(achieved), *self.description.reward_shape), np.float32)
        boundary.store(reward, env.get_wrapper_attr("compute_reward")(achieved, desired, {}), "compute_reward's result")
        outside = itertools.takewhile(lambda layer: not hasattr(layer, "compute_reward"), layers_of(env))
        for wrapper in reversed([layer for layer in outside if isinstance(layer, gym.RewardWrapper)]):
            values, places = np.unique(reward, axis=0, return_inverse=True)  # A wrapper takes one reward at a time.
            reward[...] = np.reshape([wrapper.reward(each) for each in values], values.shape)[places.ravel()]
        return reward, np.broadcast_to(ended, len(achieved))

    def _reset(self, seeds: Sequence[int] | None) -> None:
        for index in range(len(self._envs)):
            self._start_episode(index, seeds[index] if seeds else None)

    def _step(self, actions: Nest) -> None:
        for index, step_type in enumerate(self._arrays.step_type.tolist()):
            if step_type == StepType.LAST:
                self._start_episode(index, None)
                continue
            result = self._envs[index].step(self._assemble(actions, index))
            observation, reward, terminated, truncated, info = boundary.step_result(result)
            terminated, truncated = boundary.flag(terminated, "terminated"), boundary.flag(truncated, "truncated")
            step_type = StepType.LAST if terminated or truncated else StepType.MID
            self._write(index, step_type, reward, not terminated, observation, info)

    def _start_episode(self, index: int, seed: int | None) -> None:
        self._write(index, StepType.FIRST, 0.0, True, *boundary.reset_result(self._envs[index].reset(seed=seed)))

    def _write(self, index: int, step_type: int, reward: Any, discount: bool, observation: Any, info: Any) -> None:
        arrays = self._arrays
        arrays.step_type[index], arrays.discount[index] = step_type, discount
        if isinstance(reward, float) and (arrays.reward.ndim == 1 or step_type == StepType.FIRST):
            arrays.reward[index] = reward
        else:
            boundary.store(arrays.reward[index, ...], reward, "reward")
        for leaf, array in self._observations:
            boundary.store_observation(array[index, ...], observation, leaf)
        for key, array in arrays.env_info.items():
            boundary.store_info(array[index, ...], info, key)


class VectorShard(Shard):
    """A native Gymnasium vector environment. ``seed_each`` says that it takes one seed per environment."""

    def __init__(self, env: Any, seeds: Sequence[int], info_keys: Sequence[str], seed_each: bool) -> None:
        self._env, self._seed_each = autoreset.with_next_step_reset(env), seed_each
        super().__init__(describe(self._env, info_keys), seeds)

    def render(self) -> Any:
        return first_frame(self._env)

    def reach(self, request: Request) -> list[Any]:
        inner = self._env.unwrapped
        if isinstance(inner, gym.vector.SyncVectorEnv):
            return [request.answered_by(env) for env in inner.envs]
        if isinstance(inner, gym.vector.AsyncVectorEnv):
            if not all(inner.call("has_wrapper_attr", request.name)):
                raise UserError(f"the environments of {inner} have no attribute {request.name!r}.")
            if request.kind == "call":
                return list(inner.call(request.name, *request.arguments, **request.keywords))
            method = "get_wrapper_attr" if request.kind == "get_attr" else "set_wrapper_attr"
            return list(inner.call(method, request.name, *request.arguments))
        return [request.answered_by(self._env)] * len(self._arrays.step_type)

    def close(self) -> None:
        self._env.close()

    def _reset(self, seeds: Sequence[int] | None) -> None:
        result = self._env.reset(seed=seeds and (list(seeds) if self._seed_each else seeds[0]))
        self._arrays.step_type[:], self._arrays.reward[:], self._arrays.discount[:] = StepType.FIRST, 0, 1
        self._write(*boundary.reset_result(result))

    def _step(self, actions: Nest) -> None:
        arrays = self._arrays
        starting = arrays.step_type == StepType.LAST if StepType.LAST in arrays.step_type.tolist() else None
        observation, reward, terminated, truncated, info = boundary.step_result(self._env.step(actions))
        terminated = boundary.flags(terminated, "terminated", arrays.discount.shape)
        arrays.step_type[:] = terminated | boundary.flags(truncated, "truncated", terminated.shape)
        arrays.step_type[:] += StepType.MID
        arrays.discount[:] = ~terminated
        boundary.store(arrays.reward, reward, "reward")
        if starting is not None:
            arrays.step_type[starting], arrays.reward[starting], arrays.discount[starting] = StepType.FIRST, 0, 1
        self._write(observation, info)

    def _write(self, observation: Any, info: Any) -> None:
        for leaf, array in self._observations:
            boundary.store_observation(array, observation, leaf)
        info = self._arrays.env_info and boundary.batch_info(info)
        for key, array in self._arrays.env_info.items():
            boundary.store_info(array, info, key)


def first_frame(env: Any) -> Any:
    """Gymnasium asks a vector environment for a frame of each environment, but some draw one of them all."""
    frames = env.render() if env.render_mode else None
    frames = nest.map_structure(lambda each: each.numpy(force=True) if boundary.is_tensor(each) else each, frames)
    is_one = isinstance(frames, np.ndarray) and frames.ndim == 3 and frames.shape[2] <= 4
    return frames if frames is None or is_one else frames[0]
