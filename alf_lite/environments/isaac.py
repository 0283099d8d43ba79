"""Simulators with Isaac Lab's API, such as Isaac Lab itself and mjlab, as Gymnasium vector environments."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from alf_lite.checks.errors import UserError, did_you_mean


def has_isaac_api(env: Any) -> bool:
    """Whether an environment, or a class of them, is such a simulator."""
    inner = env if isinstance(env, type) else getattr(env, "unwrapped", env)
    return getattr(inner, "is_vector_env", False) is True and not isinstance(inner, gym.vector.VectorEnv)


class IsaacLabAdapter(gym.vector.VectorEnv[Any, Any, Any]):
    """Each observation group is a key of the observation."""

    def __init__(self, env: Any) -> None:
        self.simulator, self._inner = env, getattr(env, "unwrapped", env)
        inner, self.num_envs = self._inner, self._inner.num_envs
        self.single_observation_space = _as_gymnasium(inner.single_observation_space)
        self.single_action_space = _as_gymnasium(inner.single_action_space)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, self.num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, self.num_envs)
        self.render_mode, mode = getattr(inner, "render_mode", None), AutoresetMode.SAME_STEP
        if hasattr(inner.cfg, "auto_reset"):  # Without it, an episode's last observation is there to be read.
            inner.cfg.auto_reset, mode = False, AutoresetMode.DISABLED
        # A curriculum judges each episode as it is reset, and would take one of a single step for a failure.
        has_curriculum = bool(getattr(getattr(inner, "curriculum_manager", None), "active_terms", ()))
        resets_again = "env_ids" in inspect.signature(inner.reset).parameters and not has_curriculum
        fps = getattr(inner, "metadata", {}).get("render_fps")
        self.metadata = {"autoreset_mode": mode, "resets_again": resets_again, "render_fps": fps}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if not options:
            self._latest = self.simulator.reset(seed=seed)
        # This API takes a list of environments, whose length only the device knows. Its own step reads that too.
        elif len(env_ids := options["reset_mask"].nonzero().squeeze(1)):
            self._latest = self._inner.reset(env_ids=env_ids)
        return self._latest

    def step(self, actions: Any) -> Any:
        observation, reward, terminated, truncated, extras = self.simulator.step(actions)
        if getattr(self._inner.cfg, "is_finite_horizon", False):  # The time limit is then a part of the task.
            terminated = terminated | truncated
        self._latest = observation, extras
        return observation, reward, terminated, truncated, {**extras.get("log", {}), **extras}

    def render(self) -> Any:
        return self.simulator.render()

    def close_extras(self, **kwargs: Any) -> None:
        self.simulator.close()


def mjlab_task(name: str) -> Callable[..., Any]:
    """The factory of a task that mjlab has registered."""
    try:
        from mjlab.tasks import registry
    except ModuleNotFoundError:
        raise UserError(f"{name} needs mjlab. docs/gpu.md says how to install it.") from None
    if name not in registry.list_tasks():
        raise UserError(f"mjlab has no task {name!r}.{did_you_mean(name, registry.list_tasks())}")
    return functools.partial(_make_mjlab, name)


def _make_mjlab(
    name: str, num_envs: int = 1, seed: int | None = None, render_mode: str | None = None, device: str = "auto"
) -> Any:
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks import registry

    from alf_lite.processes.machine import resolve_device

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
