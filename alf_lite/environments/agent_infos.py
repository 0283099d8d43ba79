"""What a PettingZoo game says in its agents' infos: masks of legal actions, and numbers to log."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from alf_lite.checks.errors import UserError
from alf_lite.data.steps import ACTION_MASK

#: The key of a game's info that holds each agent's latest info, by its name.
AGENT_INFOS = "agent_infos"


def names_of(agents: Any) -> dict[str, Any]:
    """The agents by their names, which are their ids as text."""
    named = {str(agent): agent for agent in agents}
    if len(named) != len(agents):
        raise UserError(f"the agents {list(agents)} must have ids that differ as text.")
    return named


def values_of_agents(infos: Mapping[str, Any], key: str) -> list[Any]:
    """Each agent's value of ``key``, or for ``agent/key`` that agent's alone."""
    own = [info.get(key.removeprefix(f"{name}/")) for name, info in infos.items()]
    return [value for value in own if value is not None]


def with_masks_from_infos(env: Any) -> Any:
    """A game whose infos hold the masks gets them in its observations, where networks look. It is reset to see."""
    space, actions = env.observation_space, env.action_space
    names = getattr(env.unwrapped, "agent_names", ())
    if names and isinstance(space, spaces.Dict) and "views" in space.keys() - names:
        views: Any = space["views"]
        sizes = {name: _size_of(actions) for name in names}
    elif names and isinstance(space, spaces.Dict) and space.keys() == set(names):
        views, sizes = [space[name]["observation"] for name in names], {name: _size_of(actions[name]) for name in names}
    else:
        return env
    sizes = {
        name: size for (name, size), view in zip(sizes.items(), views, strict=True) if size and not _has_mask(view)
    }
    return _MasksFromInfos(env, sizes) if sizes else env


class _MasksFromInfos(gym.Wrapper[Any, Any, Any, Any]):
    """An agent whose info has no mask may take any action."""

    def __init__(self, env: Any, sizes: dict[str, int]) -> None:
        super().__init__(env)
        self._sizes, self._names = sizes, list(env.unwrapped.agent_names)
        self._has_masks = self._any_in(env.reset()[1])
        if self._has_masks:
            self.observation_space = self._added(
                env.observation_space, lambda name: spaces.MultiBinary(sizes[name]), spaces.Dict, spaces.Tuple
            )

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        return self._seen(observation, info), info

    def step(self, action: Any) -> Any:
        observation, *outcome, info = self.env.step(action)
        return self._seen(observation, info), *outcome, info

    def _any_in(self, info: Any) -> bool:
        return any(own.get(ACTION_MASK) is not None for name, own in info[AGENT_INFOS].items() if name in self._sizes)

    def _seen(self, observation: Any, info: Any) -> Any:
        def mask_of(name: str) -> np.ndarray:
            mask = info[AGENT_INFOS].get(name, {}).get(ACTION_MASK)
            if mask is None:
                return np.ones(self._sizes[name], np.int8)
            return np.ravel(mask) if isinstance(mask, np.ndarray) else np.hstack(mask)

        if self._has_masks:
            return self._added(observation, mask_of, dict, tuple)
        if self._any_in(info):
            raise UserError(f"the agents' infos have an {ACTION_MASK}, but had none at the reset. Give it there too.")
        return observation

    def _added(self, whole: Any, mask_of: Callable[[str], Any], as_dict: Any, as_tuple: Any) -> Any:
        """An observation, or its space, with the masks."""

        def view(name: str, own: Any) -> Any:
            if name not in self._sizes:
                return own
            return as_dict({**(own if isinstance(own, Mapping) else {"observation": own}), ACTION_MASK: mask_of(name)})

        if whole.keys() != set(self._names):
            return as_dict({**whole, "views": as_tuple(map(view, self._names, whole["views"]))})
        return as_dict(
            {name: as_dict({**own, "observation": view(name, own["observation"])}) for name, own in whole.items()}
        )


def _size_of(action: gym.Space[Any]) -> int:
    if isinstance(action, spaces.MultiDiscrete):
        return int(action.nvec.sum())
    return int(action.n) if isinstance(action, spaces.Discrete) else 0


def _has_mask(view: gym.Space[Any]) -> bool:
    return isinstance(view, spaces.Dict) and ACTION_MASK in view.spaces
