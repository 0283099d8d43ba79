"""``VectorShard``: a Gymnasium vector environment, stepped in one call."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from alf_lite.checks.errors import UserError
from alf_lite.data.nest import Nest
from alf_lite.data.steps import StepType
from alf_lite.environments import autoreset, boundary
from alf_lite.environments.access import Request
from alf_lite.environments.shards import Shard, describe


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
