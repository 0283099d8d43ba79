"""``ShardFactory``: how to build a shard of one task, in whichever process it is sent to."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from alf_lite.environments import resolve
from alf_lite.environments.access import layers_of
from alf_lite.environments.suites import bullet, console_games
from alf_lite.environments.vector import autoreset
from alf_lite.environments.vector.shards import ListShard, Shard, VectorShard
from alf_lite.environments.wrappers import with_masks_from_infos
from alf_lite.errors import UserError
from alf_lite.system import copying

_OBSERVATIONS = (
    "normalises observations with running statistics, which would not go with the policy. Remove it, and put "
    "ObservationNormalizer in TrainerConfig.data_transformer_ctor."
)
_REWARDS = (
    "scales rewards with running statistics, so reported returns would not be the task's. Remove it, and put "
    "RewardNormalizer in TrainerConfig.data_transformer_ctor."
)
# Gymnasium's wrappers, and those written after them or after Stable-Baselines3's, keep the statistics by these names.
_FAULTS = {"obs_rms": _OBSERVATIONS, "return_rms": _REWARDS, "ret_rms": _REWARDS}
# Vector entry points that are the same task as the single environment: whether each takes a seed per
# environment, the smallest batch on which it is the faster, and the env_kwargs that it takes.
_NATIVE = {
    "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv": (False, 8, set[str]()),
    bullet.VECTOR_ENTRY_POINT: (True, 1, set[str]()),
    bullet.MOTION_ENTRY_POINT: (True, 1, {"clip"}),
}
_NO_LIMIT = 2**31 - 1

Kwargs = Mapping[str, Any]


@dataclasses.dataclass
class ShardFactory:
    spec: EnvSpec
    max_episode_steps: int | None
    wrappers: Sequence[Callable[..., Any]]
    info_keys: Sequence[str]
    render_mode: str | None
    action_bounds: tuple[float, float] | None
    model_version: int

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        resolve.import_entry_point(self.spec)

    def make_shard(self, kwargs: Sequence[Kwargs], seeds: Sequence[int], caps: Sequence[int | None]) -> Shard:
        """A native vector environment where that changes nothing but the speed, else a list.

        Where an environment has a cap, its time limit is at most that.
        """
        copying.reseed_arrived(seeds[0])
        limits = [min(self.time_limit or _NO_LIMIT, cap) if cap else self.time_limit for cap in caps]
        alike = not (self.wrappers or self.action_bounds) and all(each is kwargs[0] for each in kwargs)
        if self.spec.entry_point is None:
            return VectorShard(self.make_vector(kwargs), seeds, self.info_keys, seed_each=False)
        if console_games.is_atari(self.spec) and alike:
            games = console_games.AtariVectorEnv(self.spec, len(seeds), self.time_limit, self.render_mode, **kwargs[0])
            return VectorShard(games, seeds, self.info_keys, seed_each=True)
        entry_point = str(self.spec.vector_entry_point)
        seed_each, smallest, keywords = _NATIVE.get(entry_point, (False, _NO_LIMIT, set()))
        if len(seeds) >= smallest and alike and kwargs[0].keys() <= keywords and not self.render_mode:
            limit = np.array([each or _NO_LIMIT for each in limits]) if any(caps) else self.time_limit or _NO_LIMIT
            arguments = {**self.spec.kwargs, **kwargs[0], "num_envs": len(seeds), "max_episode_steps": limit}
            vector = load_env_creator(entry_point)(**arguments)
            return VectorShard(vector, seeds, self.info_keys, seed_each)
        makers = [functools.partial(self.make_one, *each) for each in zip(kwargs, limits, strict=True)]
        return ListShard(makers, seeds, self.info_keys)

    @property
    def time_limit(self) -> int | None:
        return self.spec.max_episode_steps if self.max_episode_steps is None else self.max_episode_steps

    def make_vector(self, kwargs: Sequence[Kwargs]) -> Any:
        """For a task that has only a vector environment."""
        differ = any(each is not kwargs[0] for each in kwargs)
        refuse_options_of_one(f"{self.spec.id} is a vector environment", self.wrappers, self.max_episode_steps, differ)
        creator: Any = self.spec.vector_entry_point
        creator = creator if callable(creator) else load_env_creator(creator)
        # One that takes no render_mode may have set its own.
        rendering = {"render_mode": self.render_mode} if self.render_mode and resolve.takes_render_mode(creator) else {}
        arguments = {**self.spec.kwargs, **kwargs[0], **rendering}
        with resolve.reporting_mistakes(self.spec.id, arguments):
            return self.finished(creator(num_envs=len(kwargs), **arguments))

    def finished(self, env: Any) -> Any:
        """The last that is done to an environment or a vector environment."""
        if self.model_version >= 3:
            refuse_running_statistics(env)
        return with_action_bounds(autoreset.without_pauses(env), self.action_bounds)

    def make_one(self, kwargs: Kwargs, limit: int | None) -> gym.Env[Any, Any]:
        rendering = {"render_mode": self.render_mode} if self.render_mode else {}
        if self.max_episode_steps is not None and console_games.is_atari(self.spec):
            kwargs = {"max_num_frames_per_episode": None, **kwargs}  # The emulator has a limit of its own.
        env = resolve.make(self.spec, **{"max_episode_steps": limit or -1, **kwargs, **rendering})
        if self.max_episode_steps is not None and isinstance(self.spec.entry_point, resolve.Factory):
            for layer in layers_of(env)[bool(limit) :]:  # Ours takes the place of a limit that it was made with.
                if isinstance(layer, gym.wrappers.TimeLimit):
                    layer._max_episode_steps = _NO_LIMIT
        if self.spec.id in bullet.ROBOTS and not env.has_wrapper_attr("mirror_map"):
            env.set_wrapper_attr("mirror_map", bullet.ROBOTS[self.spec.id].mirror_map)
        for wrap in self.wrappers:
            env = wrap(env)
        return self.finished(with_masks_from_infos(env) if self.model_version >= 3 else env)


def refuse_running_statistics(env: Any) -> None:
    """Statistics that are frozen are a fixed part of the task, and pass."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        if getattr(env, "update_running_mean", True):
            for name in filter(vars(env).__contains__, _FAULTS):
                raise UserError(f"the wrapper {type(env).__name__} {_FAULTS[name]}")
        env = env.env
    if isinstance(env, gym.vector.SyncVectorEnv):
        for each in env.envs:
            refuse_running_statistics(each)
    if isinstance(env, gym.vector.AsyncVectorEnv):
        for name, fault in _FAULTS.items():
            if any(env.call("has_wrapper_attr", name)):
                raise UserError(f"a wrapper inside {env} {fault}")


def refuse_options_of_one(reason: str, wrappers: Sequence[Any], time_limit: int | None, kwargs_differ: bool) -> None:
    """These apply to each environment by itself, which is out of reach inside a batch."""
    if wrappers or time_limit or kwargs_differ:
        raise UserError(f"{reason}: it takes no gym_env_wrappers, max_episode_steps or list of env_kwargs.")


def with_action_bounds(env: Any, bounds: tuple[float, float] | None) -> Any:
    """An environment or a vector environment, with these bounds where its action has none."""
    if not bounds:
        return env
    is_vector = isinstance(env, gym.vector.VectorEnv)
    space = env.single_action_space if is_vector else env.action_space
    if not isinstance(space, gym.spaces.Box) or space.is_bounded():
        raise UserError(f"action_bounds is for a Box action that lacks bounds, not for {space}.")
    low = np.where(space.bounded_below, space.low, bounds[0]).astype(space.dtype)
    high = np.where(space.bounded_above, space.high, bounds[1]).astype(space.dtype)
    if not (low < high).all():
        raise UserError(f"action_bounds of {bounds} leave no range in {space}.")
    env = gym.vector.VectorWrapper(env) if is_vector else gym.Wrapper(env)
    setattr(env, "single_action_space" if is_vector else "action_space", gym.spaces.Box(low, high, dtype=space.dtype))
    return env
