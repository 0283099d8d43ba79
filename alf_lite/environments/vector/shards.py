"""``Shard``: a group of environments in one process that writes its steps into given arrays.

Nothing here imports torch, so that workers stay small.
"""

import mmap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from alf_lite import nest
from alf_lite.data_structures import StepType
from alf_lite.environments import boundary
from alf_lite.environments.access import Request, layers_of
from alf_lite.environments.spaces import Leaf, RoundingCheck, assembler, leaves_of
from alf_lite.environments.vector import autoreset
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.system.seeds import seed_generators
from alf_lite.system.worker import Portable


class Description(NamedTuple):
    """What all the environments of a batch have in common."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    reward_shape: tuple[int, ...]
    info_keys: tuple[str, ...]
    mirror_map: Any
    render_fps: float | None
    pauses: bool = False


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
        leaves, given = self._action_leaves, self._arrays.action
        actions = leaves.members(given) if type(leaves) is Leaf else nest.map_structure(Leaf.members, leaves, given)
        try:
            self._step(actions)
        except (TypeError, ValueError) as error:
            boundary.explain_old_api(error, "step")
            raise

    def render(self) -> np.ndarray | None:
        """The first environment's picture."""
        frame = self._render()
        return None if frame is None else boundary.as_picture(frame)

    def reach(self, request: Request) -> list[Any]:
        """Each environment's answer."""
        raise UserError(f"{request.kind} cannot reach an environment behind a server.")

    def reach_from_afar(self, request: Request) -> Portable:
        return Portable(self.reach(request))

    def judge_goals(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a goal task: the reward of each ``[N, ...]`` pair, and whether it ends the episode."""
        raise UserError("hindsight needs a plain Gymnasium environment on this machine, to call its compute_reward.")

    def let_go(self) -> None:
        """Let another client use what lies behind a server, until the next ``reset``."""

    def close(self) -> None:
        raise NotImplementedError

    def _render(self) -> Any:
        raise NotImplementedError

    def _reset(self, seeds: Sequence[int] | None) -> None:
        raise NotImplementedError

    def _step(self, actions: Nest) -> None:
        raise NotImplementedError


def common_description(descriptions: Sequence[Description]) -> Description:
    """The first description, after checking that the others have its layout and actions."""

    def layout(description: Description) -> Any:
        leaves = nest.flatten(leaves_of(description.observation_space, "observation"))
        return [(leaf.name, leaf.shape, leaf.dtype) for leaf in leaves], description.action_space

    for other in descriptions[1:]:
        if layout(other) != layout(descriptions[0]):
            first, second = ((each.observation_space, each.action_space) for each in (descriptions[0], other))
            raise UserError(f"the environments' spaces differ: {first} and {second}.")
    return descriptions[0]


def describe(env: Any, observation_space: Any, action_space: Any, info_keys: Sequence[str]) -> Description:
    def declared(name: str) -> Any:
        if isinstance(env, gym.Env):
            return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
        return getattr(env.unwrapped, name, None)

    reward_shape = getattr(declared("reward_space"), "shape", ())
    fps = env.metadata.get("render_fps")
    return Description(observation_space, action_space, reward_shape, tuple(info_keys), declared("mirror_map"), fps)


class ListShard(Shard):
    """Separate Gymnasium environments. Whatever one returns is copied before the next one runs."""

    def __init__(
        self, makers: Sequence[Callable[[], gym.Env[Any, Any]]], seeds: Sequence[int], info_keys: Sequence[str]
    ) -> None:
        seed_generators(seeds[0])
        self._envs = [make() for make in makers]
        if len({id(layers_of(env)[-1]) for env in self._envs}) < len(self._envs):
            raise UserError(
                "the function returned the same environment twice. Have it make a new one each time, or give the "
                "instance itself, which is copied."
            )
        descriptions = [describe(env, env.observation_space, env.action_space, info_keys) for env in self._envs]
        super().__init__(common_description(descriptions), seeds)
        self._assemble = assembler(self.description.action_space)
        self.reseed(seeds)

    def reseed(self, seeds: Sequence[int]) -> None:
        super().reseed(seeds)
        seed_generators(seeds[0])
        for env, seed in zip(self._envs, seeds, strict=True):
            env.action_space.seed(seed + 1)
            env.observation_space.seed(seed + 2)

    def _render(self) -> Any:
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
        for wrapper in reversed(_reward_wrappers(env)):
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
        for key, array in arrays.info.items():
            boundary.store_info(array[index, ...], info, key)


def _reward_wrappers(env: Any) -> list[Any]:
    """Those that change what ``compute_reward`` gives, from the outside in."""
    if not isinstance(env, gym.Wrapper) or hasattr(env, "compute_reward"):
        return []
    return [env] * isinstance(env, gym.RewardWrapper) + _reward_wrappers(env.env)


class VectorShard(Shard):
    """A native Gymnasium vector environment. ``seed_each`` says that it takes one seed per environment."""

    def __init__(
        self, make: Callable[[], Any], seeds: Sequence[int], info_keys: Sequence[str], seed_each: bool
    ) -> None:
        self._env, self._seed_each = autoreset.with_next_step_reset(make()), seed_each
        env, info_keys = self._env, autoreset.info_keys_of(self._env, info_keys)
        description = describe(env, env.single_observation_space, env.single_action_space, info_keys)
        super().__init__(description._replace(pauses=autoreset.pauses(env)), seeds)

    def _render(self) -> Any:
        frames = self._env.render() if self._env.render_mode else None
        return None if frames is None else first_picture(frames)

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
        observation, info = boundary.reset_result(result)
        arrays = self._arrays
        arrays.step_type[:], arrays.reward[:], arrays.discount[:] = StepType.FIRST, 0, 1
        self._write(observation, info)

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
        info = self._arrays.info and boundary.batch_info(info)
        for key, array in self._arrays.info.items():
            boundary.store_info(array, info, key)


def first_picture(frames: Any) -> Any:
    """Gymnasium asks for a picture of each environment, but some draw one of them all."""
    return frames if isinstance(frames, np.ndarray) and frames.ndim == 3 and frames.shape[2] <= 4 else frames[0]
