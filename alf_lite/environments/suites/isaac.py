"""Simulators with Isaac Lab's API, such as Isaac Lab itself and mjlab, as Gymnasium vector environments."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from alf_lite import nest
from alf_lite.environments.vector.autoreset import copied
from alf_lite.errors import UserError, did_you_mean


def has_isaac_api(env: Any) -> bool:
    """Whether an environment, or a class of them, is such a simulator."""
    inner = env if isinstance(env, type) else getattr(env, "unwrapped", env)
    return getattr(inner, "is_vector_env", False) is True and not isinstance(inner, gym.vector.VectorEnv)


class IsaacLabAdapter(gym.vector.VectorEnv[Any, Any, Any]):
    """Each observation group is a key of the observation. It resets in the same step, as they do by default."""

    def __init__(self, env: Any) -> None:
        self.simulator, self._inner = env, getattr(env, "unwrapped", env)
        inner, self.num_envs = self._inner, self._inner.num_envs
        self.single_observation_space = _as_gymnasium(inner.single_observation_space)
        self.single_action_space = _as_gymnasium(inner.single_action_space)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, self.num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, self.num_envs)
        self.render_mode, fps = getattr(inner, "render_mode", None), getattr(inner, "metadata", {}).get("render_fps")
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_fps": fps}
        if hasattr(inner.cfg, "compute_final_obs"):
            inner.cfg.compute_final_obs = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.simulator.reset(seed=seed)

    def step(self, actions: Any) -> Any:
        settings = self._inner.cfg
        step = self._step_and_reset if hasattr(settings, "auto_reset") else self.simulator.step
        observation, reward, terminated, truncated, extras = step(actions)
        if getattr(settings, "is_finite_horizon", False):  # The time limit is then a part of the task.
            terminated = terminated | truncated
        info = {**extras.get("log", {}), **extras}
        if "final_obs" in info and terminated.any():
            # A task may terminate because its physics gave NaN. No value is bootstrapped from that observation.
            def finite(final: Any, first: Any) -> Any:
                return final.where(final.isfinite() | ~terminated.reshape(-1, *[1] * (final.ndim - 1)), first)

            info["final_obs"] = nest.map_structure(finite, info["final_obs"], observation)
        return observation, reward, terminated, truncated, info

    def _step_and_reset(self, actions: Any) -> Any:
        """mjlab shows an episode's last observation only if the reset, which writes its logs, is left to the caller."""
        settings = self._inner.cfg
        own, settings.auto_reset = settings.auto_reset, False
        try:
            result = self.simulator.step(actions)
        finally:
            settings.auto_reset = own
        if not len(env_ids := (result[2] | result[3]).nonzero().squeeze(1)):
            return result
        final, *outcome, extras = copied(result)
        observation, after = self._inner.reset(env_ids=env_ids)

        def started(last: Any, first: Any) -> Any:
            return last.index_copy(0, env_ids, first[env_ids])

        extras |= {"final_obs": final, "log": {**extras.get("log", {}), **after.get("log", {})}}
        return nest.map_structure(started, final, observation), *outcome, extras

    def render(self) -> Any:
        return self.simulator.render()

    def close_extras(self, **kwargs: Any) -> None:
        self.simulator.close()


def mjlab_task(name: str) -> Callable[..., Any]:
    """The factory of a task that mjlab has registered."""
    try:
        from mjlab.tasks import registry
    except ModuleNotFoundError:
        raise UserError(f"{name} needs mjlab. docs/simulators.md says how to install it.") from None
    if name not in registry.list_tasks():
        raise UserError(f"mjlab has no task {name!r}.{did_you_mean(name, registry.list_tasks())}")
    return functools.partial(_make_mjlab, name)


def _make_mjlab(
    name: str, num_envs: int = 1, seed: int | None = None, render_mode: str | None = None, device: str = "auto"
) -> Any:
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks import registry

    from alf_lite.system.machine import resolve_device

    settings = registry.load_env_cfg(name)
    settings.scene.num_envs, settings.seed = num_envs, seed
    return ManagerBasedRlEnv(settings, str(resolve_device(device)), render_mode)


def _as_gymnasium(space: Any) -> gym.Space[Any]:
    """mjlab has space classes of its own."""
    if isinstance(space, gym.Space):
        return space
    if hasattr(space, "spaces"):
        return gym.spaces.Dict({key: _as_gymnasium(part) for key, part in space.spaces.items()})
    low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high, dtype=space.dtype)
