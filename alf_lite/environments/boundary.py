"""The boundary: what ``reset``, ``step`` and ``render`` return is checked here, and converted to what was declared."""

import re
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from alf_lite.data_structures import ACTION_MASK
from alf_lite.environments.spaces import Leaf, stray_value
from alf_lite.errors import UserError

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
        views, sizes = (
            [env.observation_space[name]["observation"] for name in names],
            {name: _size_of(actions[name]) for name in names},
        )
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


_RESET = "the environment's reset must take seed and options, and return (observation, info), as in Gymnasium"
_STEP = "the environment's step must return (observation, reward, terminated, truncated, info), as in Gymnasium"


def reset_result(result: Any) -> tuple[Any, Mapping[str, Any]]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and (isinstance(result[1], Mapping | None) or _lists_infos(result[1]))):
        raise UserError(f"{_RESET}. It returned {_sketch(result)}.")
    return result[0], batch_info(result[1])


def batch_info(info: Any) -> Mapping[str, Any]:
    """An info as a dict. A vector environment may list one for each environment, as ``DictInfoToList`` does."""
    if info is None or isinstance(info, Mapping):
        return info or {}
    if not _lists_infos(info):
        raise UserError(f"the environment's info must be a dict, not {_sketch(info)}.")
    columns: dict[str, np.ndarray] = {}
    for index, own in enumerate(info):
        for key, value in (own or {}).items():
            if key not in columns:
                columns[key] = np.full(len(info), None)
            columns[key][index] = value
    return columns


def step_result(result: Any) -> Any:
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise UserError(f"{_STEP}. It returned {_sketch(result)}.")
    return result


def explain_old_api(error: Exception, method: str) -> None:
    """Raise ``UserError`` if a wrapper has met the old Gym API before this module could."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_a_wrapper = frame.f_globals.get("__name__", "").startswith(("gymnasium.", "alf_lite."))
    if (
        in_a_wrapper
        and not isinstance(error, UserError)
        and re.search("unpack|unexpected keyword argument '(seed|options)'", str(error))
    ):
        raise UserError(f"{_STEP if method == frame.f_code.co_name == 'step' else _RESET} ({error}).") from None


def store(target: np.ndarray, value: Any, name: str, leaf: Leaf | None = None) -> None:
    """Copy ``value`` into ``target``. Their shapes may differ only by dimensions of size 1."""
    if type(value) is not np.ndarray or value.dtype.kind not in "biuf":
        value = _numbers(value, name)
    if value.shape != target.shape:
        if value.squeeze().shape != target.squeeze().shape:
            raise UserError(f"the environment returned {name} of shape {value.shape}; it declares {target.shape}.")
        value = value.reshape(target.shape)
    if leaf and leaf.may_reject(value.dtype) and (stray := stray_value(value, leaf.low, leaf.high)):
        raise UserError(f"the environment returned {name} with the value {stray}.")
    if leaf and leaf.rounding:
        leaf.rounding = leaf.rounding.see(value)
    target[...] = value


def store_observation(target: np.ndarray, observation: Any, leaf: Leaf) -> None:
    store(target, part_of(observation, leaf), leaf.name, leaf)


def part_of(observation: Any, leaf: Leaf) -> Any:
    try:
        value = leaf.read(observation)
    except UserError:
        raise
    except (KeyError, IndexError, TypeError, ValueError):
        raise UserError(
            f"the environment returned no {leaf.name}: its observation is {_sketch(observation)}."
        ) from None
    if value is None:
        raise UserError(f"the environment returned None as {leaf.name}.")
    return value


def store_info(target: np.ndarray, info: Any, key: str) -> None:
    """NaN stands for a missing value. In a vector environment's info, ``_key`` says which ones are there."""
    if not isinstance(info, Mapping | None):
        raise UserError(f"the environment's info must be a dict, not {_sketch(info)}.")
    info = info or {}
    value = info.get(key)
    if value is None and (values := values_of_agents(info.get(AGENT_INFOS, {}), key)):
        value = _numbers(values, f"info[{key!r}]").mean(0)
    if value is None or (target.ndim and np.isscalar(value)):
        target[...] = _numbers(value, f"info[{key!r}]")
    else:
        store(target, value, f"info[{key!r}]")
    if target.ndim and f"_{key}" in info:
        target[~np.asarray(info[f"_{key}"], bool)] = np.nan


def flag(value: Any, name: str) -> bool:
    """One environment's ``terminated`` or ``truncated``."""
    return value if type(value) is bool else value is not None and bool(flags(value, name, ()))


def flags(value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype == bool and value.shape == shape:
        return value
    store(converted := np.empty(shape), value, name)
    return without_nan(converted, name) != 0


def without_nan(flags: Any, name: str) -> Any:
    """An array or tensor of flags. NaN would count as true. Only floats are read, which on a device is a wait."""
    if (not is_tensor(flags) or flags.is_floating_point()) and (flags != flags).any():
        raise UserError(f"the environment returned NaN as {name}; it must be True or False.")
    return flags


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_picture(frame: Any) -> np.ndarray:
    """A new ``[H, W, 3]`` array of bytes. Floats run from 0 to 1, unless some are larger."""
    given = _numbers(frame, "a picture")
    picture = given[..., None] if given.ndim == 2 else given
    if picture.ndim != 3 or picture.shape[2] not in (1, 3, 4) or not picture.size:
        raise UserError(f"render() must return a picture of shape [H, W, 3], not one of shape {given.shape}.")
    if picture.dtype != np.uint8:
        low, high = picture.min(), picture.max()
        if not -0.5 < low <= high < 255.5:
            raise UserError(f"render() must return values from 0 to 255, or floats up to 1, not {low} to {high}.")
        picture = np.rint(picture * (255.0 if picture.dtype.kind in "fb" and high < 1.001 else 1.0)).clip(0, 255)
    return (picture.repeat(3, 2) if picture.shape[2] == 1 else picture[..., :3]).astype(np.uint8)


def _lists_infos(info: Any) -> bool:
    is_list = isinstance(info, list | tuple) or (isinstance(info, np.ndarray) and info.ndim == 1)
    return is_list and all(isinstance(each, Mapping | None) for each in info)


def _numbers(value: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(value)
        array = array.astype(float) if array.dtype == object else array
        if array.dtype.kind in "biuf":
            return array
    except (TypeError, ValueError, RuntimeError):
        pass
    raise UserError(f"the environment returned {name} as {value!r:.80}; it must be numbers.")


def _sketch(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    return f"{len(value)} values" if isinstance(value, tuple | list) else f"one {type(value).__name__}"
