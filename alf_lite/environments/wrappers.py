"""Wrappers for ``create_environment.gym_env_wrappers``; a conf sets their arguments by name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from PIL import Image

from alf_lite.config.arguments import Size, configurable
from alf_lite.data_structures import ACTION_MASK
from alf_lite.environments.boundary import AGENT_INFOS
from alf_lite.environments.randomization import ActionDelay, ObservationNoise, RandomParameters
from alf_lite.environments.suites.pettingzoo_games import ParallelEnvAdapter
from alf_lite.errors import UserError

__all__ = [
    "ActionDelay",
    "ActionMaskFromInfo",
    "DiscretizeAction",
    "DiscretizeButtons",
    "FlattenObservation",
    "GlobalState",
    "ObservationNoise",
    "Privileged",
    "RandomParameters",
    "RenderObservation",
    "RepeatAction",
    "RescaleAction",
    "ResizeImage",
    "SelectObservation",
    "TimeLimit",
]

Env = gym.Env[Any, Any]


@configurable
def TimeLimit(env: Env, max_episode_steps: Size) -> Env:
    """Cut episodes off at this point of the wrapper stack.

    Args:
        env: the environment to wrap.
        max_episode_steps: in steps of the environment that it wraps.
    """
    return gym.wrappers.TimeLimit(env, max_episode_steps)


@configurable
def FlattenObservation(env: Env, keys: Sequence[str] = ()) -> Env:
    """One vector in place of a dict or tuple observation.

    Args:
        env: the environment to wrap.
        keys: keep only these entries, in this order.
    """
    if keys:
        whole: Any = env.observation_space
        has_them = isinstance(whole, spaces.Dict) and all(key in whole.spaces for key in keys)
        _require("FlattenObservation", f"a Dict observation that has the keys {[*keys]}", whole, has_them)
        chosen = spaces.Tuple([whole[key] for key in keys])
        env = gym.wrappers.TransformObservation(env, lambda entries: tuple(entries[key] for key in keys), chosen)
    return gym.wrappers.FlattenObservation(env)


@configurable
def RescaleAction(env: Env, min_action: float = -1.0, max_action: float = 1.0) -> Env:
    """Present a ``Box`` action in another range.

    Args:
        env: the environment to wrap.
        min_action, max_action: the new bounds.
    """
    _require("RescaleAction", "a Box action", env.action_space, isinstance(env.action_space, spaces.Box))
    return gym.wrappers.RescaleAction(env, np.float32(min_action), np.float32(max_action))


@configurable
def DiscretizeAction(env: Env, bins: Size = 5, multidiscrete: bool = False) -> Env:
    """Choose among ``bins`` levels of each ``Box`` dimension: one joint choice, or one a dimension.

    Args:
        env: the environment to wrap.
        bins: the levels of each dimension.
        multidiscrete: make one choice for each dimension, and not one of all combinations.
    """
    is_bounded = isinstance(env.action_space, spaces.Box) and env.action_space.is_bounded()
    _require("DiscretizeAction", "a Box action with finite bounds", env.action_space, is_bounded)
    return gym.wrappers.DiscretizeAction(env, bins, multidiscrete)


@configurable
def DiscretizeButtons(env: Env, combinations: Sequence[Sequence[str]]) -> Env:
    """Choose among these sets of a console's buttons, such as ``[[], ['LEFT'], ['LEFT', 'B']]``.

    Args:
        env: the environment to wrap.
        combinations: for each choice, the names of the buttons that it presses.
    """
    buttons = env.get_wrapper_attr("buttons") if env.has_wrapper_attr("buttons") else []
    has_them = isinstance(env.action_space, spaces.MultiBinary) and env.action_space.shape == (len(buttons),)
    _require("DiscretizeButtons", "one player's buttons as a MultiBinary action", env.action_space, has_them)
    if not combinations or any(name not in buttons for each in combinations for name in each):
        known = [*filter(None, buttons)]
        raise UserError(f"DiscretizeButtons.combinations must be lists of {known}, not {combinations}.")
    pressed = np.array([[name in each for name in buttons] for each in combinations], np.int8)
    return gym.wrappers.TransformAction(env, pressed.__getitem__, spaces.Discrete(len(pressed)))


@configurable
def RenderObservation(env: Env) -> Env:
    """Observe the rendered ``[H, W, 3]`` frame and nothing else.

    Args:
        env: the environment to wrap.
    """
    if env.render_mode != "rgb_array":
        raise UserError("RenderObservation needs create_environment.render_mode = 'rgb_array'.")
    return gym.wrappers.AddRenderObservation(env, render_only=True)


@configurable
def ResizeImage(env: Env, height: Size = 84, width: Size = 84, grayscale: bool = True) -> Env:
    """Turn an ``[H, W, 3]`` image of bytes into ``[channels, height, width]``, as convolutions take it.

    Args:
        env: the environment to wrap.
        height, width: in pixels.
        grayscale: make one channel, and not three.
    """
    given = env.observation_space
    is_image = given.dtype == np.uint8 and len(given.shape or ()) in (2, 3)
    _require("ResizeImage", "an observation that is an image of bytes", given, is_image)

    def resize(frame: np.ndarray) -> np.ndarray:
        image = Image.fromarray(frame).resize((width, height), Image.Resampling.BOX)
        return np.asarray(image.convert("L"))[None] if grayscale else np.asarray(image).transpose(2, 0, 1)

    space = spaces.Box(0, 255, (1 if grayscale else 3, height, width), np.uint8)
    return gym.wrappers.TransformObservation(env, resize, space)


@configurable
def SelectObservation(env: Env, indices: list[int]) -> Env:
    """Keep only some entries of a vector observation.

    Args:
        env: the environment to wrap.
        indices: those to keep.
    """
    box: Any = env.observation_space
    has_them = isinstance(box, spaces.Box) and _has_entries(box, indices)
    _require("SelectObservation", f"a Box observation that has the entries {indices}", box, has_them)
    space = spaces.Box(box.low[list(indices)], box.high[list(indices)], dtype=box.dtype)
    return gym.wrappers.TransformObservation(env, lambda observation: observation[list(indices)], space)


@configurable
def Privileged(env: Env, indices: list[int]) -> Env:
    """A dict in place of a vector observation: these entries as ``own``, and all of it as ``privileged``.

    Args:
        env: the environment to wrap.
        indices: the entries that are not privileged.
    """
    part: Any = SelectObservation(env, indices)
    space = spaces.Dict(own=part.observation_space, privileged=env.observation_space)
    return gym.wrappers.TransformObservation(env, lambda whole: {"own": part.func(whole), "privileged": whole}, space)


@configurable
def GlobalState(env: Env, from_others: list[int] | None = None) -> Env:
    """Add a PettingZoo environment's ``state()`` to each agent's observation, as ``state``.

    An observation that is no dict moves under the key ``own``.

    Args:
        env: the environment to wrap.
        from_others: in place of ``state()``, an agent gets these entries of each other agent's vector, in the order of
            their names. A critic learns faster from the little that its agent lacks than from all of the state again.
    """
    game: Any = env.unwrapped.pettingzoo_env if isinstance(env.unwrapped, ParallelEnvAdapter) else None
    if game is None or not (from_others or hasattr(game, "state_space")):
        raise UserError("GlobalState needs a PettingZoo parallel environment that has a state_space.")
    agents: Any = env.observation_space
    for name, each in agents.items() if from_others else ():
        shape = each["observation"].shape
        if len(agents) < 2 or len(shape or ()) != 1 or not _has_entries(each["observation"], from_others or ()):
            raise UserError(f"GlobalState.from_others needs several agents with those entries; {name} sees {shape}.")

    def with_state(whole: Any) -> Any:
        def state_of(agent: str) -> Any:
            if not from_others:
                return game.state()
            return np.concatenate(
                [np.take(whole[name]["observation"], from_others) for name in agents if name != agent]
            )

        return _with_entry(whole, list(agents), "state", state_of, "own")

    state = spaces.Box(-np.inf, np.inf, (len(from_others) * (len(agents) - 1),)) if from_others else game.state_space
    space = _with_entry(agents, list(agents), "state", lambda _: state, "own")
    return gym.wrappers.TransformObservation(env, with_state, space)


@configurable
class RepeatAction(gym.Wrapper[Any, Any, Any, Any]):
    """Take each action ``times`` times, or until the episode ends, and sum the rewards.

    Args:
        env: the environment to wrap.
        times: the simulator's steps in one step.
    """

    def __init__(self, env: Env, times: Size = 2) -> None:
        super().__init__(env)
        self._times = times
        if rate := self.metadata.get("render_fps"):
            self.metadata = {**self.metadata, "render_fps": rate / times}

    def step(self, action: Any) -> Any:
        total: Any = 0.0
        for _ in range(self._times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total = total + reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class _SeeingInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Makes each observation from the inner one and its info."""

    _seen: Callable[[Any, Any], Any]

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        return self._seen(observation, info), info

    def step(self, action: Any) -> Any:
        observation, *outcome, info = self.env.step(action)
        return self._seen(observation, info), *outcome, info


@configurable
class ActionMaskFromInfo(_SeeingInfo):
    """Move ``info["action_mask"]``, where Taxi has it, into the observation, where networks look.

    Args:
        env: the environment to wrap.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        size = _mask_size(env.action_space)
        _require("ActionMaskFromInfo", "a Discrete or MultiDiscrete action", env.action_space, size)
        self.observation_space = spaces.Dict(
            {"observation": env.observation_space, ACTION_MASK: spaces.MultiBinary(size)}
        )

    def _seen(self, observation: Any, info: Any) -> Any:
        """For ``MultiDiscrete``, Gymnasium has a tuple of masks, which are joined."""
        if ACTION_MASK not in info:
            raise UserError(f"ActionMaskFromInfo needs {ACTION_MASK!r} in each info, but one has only {list(info)}.")
        mask = info[ACTION_MASK]
        return {"observation": observation, ACTION_MASK: np.hstack(mask) if isinstance(mask, tuple) else mask}


def with_masks_from_infos(env: Any) -> Any:
    """A game whose infos hold the masks gets them in its observations, where networks look. It is reset to see."""
    space, names = env.observation_space, getattr(env.unwrapped, "agent_names", ())
    keys = space.keys() if names and isinstance(space, spaces.Dict) else {}.keys()
    if "views" in keys - names:
        agents = [(name, view, env.action_space) for name, view in zip(names, space["views"], strict=True)]
    else:
        agents = [(name, space[name]["observation"], env.action_space[name]) for name in names if keys == set(names)]
    sizes = {
        name: _mask_size(action)
        for name, view, action in agents
        if _mask_size(action) and not (isinstance(view, spaces.Dict) and ACTION_MASK in view.spaces)
    }
    return _MasksFromInfos(env, names, sizes) if sizes else env


class _MasksFromInfos(_SeeingInfo):
    """The agents in ``sizes`` get masks. One whose info has none may take any action."""

    def __init__(self, env: Env, names: Sequence[str], sizes: dict[str, int]) -> None:
        super().__init__(env)
        self._names, self._anything = names, {name: np.ones(size, np.int8) for name, size in sizes.items()}
        self._has_masks = bool(self._masks_in(env.reset()[1]))
        if self._has_masks:
            masks = {name: spaces.MultiBinary(size) for name, size in sizes.items()}
            self.observation_space = _with_entry(env.observation_space, names, ACTION_MASK, masks.get, "observation")

    def _masks_in(self, info: Any) -> dict[str, np.ndarray]:
        masks = ((name, info[AGENT_INFOS].get(name, {}).get(ACTION_MASK)) for name in self._anything)
        return {name: np.ravel(m) if isinstance(m, np.ndarray) else np.hstack(m) for name, m in masks if m is not None}

    def _seen(self, observation: Any, info: Any) -> Any:
        masks = self._masks_in(info)
        if self._has_masks:
            return _with_entry(observation, self._names, ACTION_MASK, (self._anything | masks).get, "observation")
        if masks:
            raise UserError(f"the agents' infos have an {ACTION_MASK}, but had none at the reset. Give it there too.")
        return observation


def _with_entry(whole: Any, names: Sequence[str], key: str, value_of: Callable[[str], Any], own_key: str) -> Any:
    """A game's observation, or its space, with ``value_of(name)`` in each agent's view, unless that is ``None``.

    A view that is no dict moves under ``own_key``.
    """
    as_dict: Any = spaces.Dict if isinstance(whole, gym.Space) else dict
    as_tuple: Any = spaces.Tuple if isinstance(whole, gym.Space) else tuple

    def extended(name: str, view: Any) -> Any:
        if (value := value_of(name)) is None:
            return view
        return as_dict({**(view if isinstance(view, Mapping) else {own_key: view}), key: value})

    if whole.keys() != set(names):
        return as_dict({**whole, "views": as_tuple(map(extended, names, whole["views"]))})
    entries = {name: {**own, "observation": extended(name, own["observation"])} for name, own in whole.items()}
    return as_dict({name: as_dict(entry) for name, entry in entries.items()})


def _mask_size(action: gym.Space[Any]) -> int:
    if isinstance(action, spaces.MultiDiscrete):
        return int(action.nvec.sum())
    return int(action.n) if isinstance(action, spaces.Discrete) else 0


def _has_entries(space: Any, indices: Sequence[int]) -> bool:
    return bool(space.shape) and all(-space.shape[0] <= index < space.shape[0] for index in indices)


def _require(wrapper: str, wanted: str, space: gym.Space[Any], holds: Any) -> None:
    if not holds:
        raise UserError(f"{wrapper} needs {wanted}, not {space}.")
