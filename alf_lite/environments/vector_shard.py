"""``VectorShard``: a Gymnasium vector environment, stepped in one call."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from alf_lite.checks.errors import UserError
from alf_lite.data.nest import Nest
from alf_lite.data.steps import StepType
from alf_lite.environments.access import Request
from alf_lite.environments.shards import Shard, describe


class VectorShard(Shard):
    """A native Gymnasium vector environment. ``seed_each`` says that it takes one seed per environment."""

    def __init__(
        self, make: Callable[[], Any], seeds: Sequence[int], info_keys: Sequence[str], seed_each: bool
    ) -> None:
        self._env, self._seed_each = make(), seed_each
        env, next_step = self._env, gym.vector.AutoresetMode.NEXT_STEP
        if env.metadata.get("autoreset_mode", next_step) != next_step:
            raise UserError(f"{env} must reset on the step after an episode ends: AutoresetMode.NEXT_STEP.")
        super().__init__(describe(env, env.single_observation_space, env.single_action_space, info_keys), seeds)

    def render(self) -> Any:
        return self._env.render()[0] if self._env.render_mode else None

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
