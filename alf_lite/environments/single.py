"""``single_environment``: one environment as its user knows it, for a function from observations to actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from alf_lite.config.trainer_config import LATEST_MODEL_VERSION
from alf_lite.data_structures import StepType
from alf_lite.environments import resolve
from alf_lite.environments.factory import ShardFactory
from alf_lite.environments.suites import console_games
from alf_lite.environments.suites.pettingzoo_games import ParallelEnvAdapter, TurnsAdapter
from alf_lite.errors import UserError


def single_environment(given: Any, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> Any:
    """It is made as training would make it, and has Gymnasium's ``reset``, ``step`` and ``close``."""
    found = resolve.resolve(given, kwargs, {"num_envs": 1})
    if not isinstance(found, EnvSpec) or found.entry_point is None:
        getattr(found, "close", lambda: None)()
        raise UserError("a batch cannot start each episode from a seed of its own. Give one environment, or use play.")
    factory = ShardFactory(found, max_episode_steps, (), (), None, None, LATEST_MODEL_VERSION)
    if console_games.is_atari(found):
        return _OneGame(console_games.AtariVectorEnv(found, 1, factory.time_limit, None, **kwargs))
    env = factory.make_one(kwargs, factory.time_limit)
    if isinstance(env.unwrapped, TurnsAdapter):
        env.close()
        raise UserError("a game of turns has no one return. Use play, or give the game's parallel_env.")
    return _ByAgent(env) if isinstance(env.unwrapped, ParallelEnvAdapter) else env


class _OneGame:
    """Atari's frames are prepared by its vector environment."""

    def __init__(self, games: Any) -> None:
        self._games, self.close = games, games.close

    def reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        return self._games.reset([seed])[0][0], {}

    def step(self, action: Any) -> tuple[Any, ...]:
        *parts, _ = self._games.step(np.asarray(action)[None])
        return *(each[0] for each in parts), {}


class _ByAgent:
    """Observations, rewards and actions are dicts of the agents that act."""

    def __init__(self, env: Any) -> None:
        self._env, self.close = env, env.close

    def reset(self, seed: int) -> tuple[Any, Any]:
        entries, info = self._env.reset(seed=seed)
        return self._seen(entries), info

    def step(self, action: Any) -> tuple[Any, ...]:
        if not (isinstance(action, Mapping) and action.keys() >= self._acting.keys()):
            raise UserError(f"the action must be a dict with an entry for each of {list(self._acting)}.")
        entries, reward, *rest = self._env.step(action)
        return self._seen(entries), dict(zip(sorted(entries), reward, strict=True)), *rest

    def _seen(self, entries: Any) -> dict[str, Any]:
        self._acting = {name: own["observation"] for name, own in entries.items() if own["step_type"] != StepType.LAST}
        return self._acting
