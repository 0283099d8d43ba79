"""``ListShard``: separate Gymnasium environments, stepped one by one."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from alf_lite.checks.errors import UserError
from alf_lite.data.nest import Nest
from alf_lite.data.steps import StepType
from alf_lite.environments import boundary
from alf_lite.environments.access import Request, layers_of
from alf_lite.environments.shards import Shard, common_description, describe
from alf_lite.environments.spaces import assembler
from alf_lite.processes.seeds import seed_generators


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
