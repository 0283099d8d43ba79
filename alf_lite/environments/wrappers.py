"""Wrappers for ``create_environment.gym_env_wrappers``; a conf sets their arguments by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from PIL import Image

from alf_lite.config.arguments import Size, configurable
from alf_lite.data_structures import ACTION_MASK
from alf_lite.errors import UserError

__all__ = [
    "ActionMaskFromInfo",
    "DiscretizeAction",
    "DiscretizeButtons",
    "FlattenObservation",
    "GlobalState",
    "Privileged",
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
        max_episode_steps: in steps of the environment that it wraps.
    """
    return gym.wrappers.TimeLimit(env, max_episode_steps)


@configurable
def FlattenObservation(env: Env, keys: Sequence[str] = ()) -> Env:
    """One vector in place of a dict or tuple observation.

    Args:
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
        min_action, max_action: the new bounds.
    """
    _require("RescaleAction", "a Box action", env.action_space, isinstance(env.action_space, spaces.Box))
    return gym.wrappers.RescaleAction(env, np.float32(min_action), np.float32(max_action))


@configurable
def DiscretizeAction(env: Env, bins: Size = 5, multidiscrete: bool = False) -> Env:
    """Choose among ``bins`` levels of each ``Box`` dimension: one joint choice, or one a dimension.

    Args:
        bins: the levels of each dimension.
        multidiscrete: make one choice for each dimension, and not one of all combinations.
    """
    _require("DiscretizeAction", "a Box action with finite bounds", env.action_space, _is_bounded(env.action_space))
    return gym.wrappers.DiscretizeAction(env, bins, multidiscrete)


@configurable
def DiscretizeButtons(env: Env, combinations: Sequence[Sequence[str]]) -> Env:
    """Choose among these sets of a console's buttons, such as ``[[], ['LEFT'], ['LEFT', 'B']]``.

    Args:
        combinations: for each choice, the names of the buttons that it presses.
    """
    buttons = env.get_wrapper_attr("buttons") if env.has_wrapper_attr("buttons") else []
    has_them = isinstance(env.action_space, spaces.MultiBinary) and env.action_space.shape == (len(buttons),)
    _require("DiscretizeButtons", "one player's buttons as a MultiBinary action", env.action_space, has_them)
    if not combinations or any(name not in buttons for each in combinations for name in each):
        raise UserError(
            f"DiscretizeButtons.combinations must be lists of {[*filter(None, buttons)]}, not {combinations}."
        )
    pressed = np.array([[name in each for name in buttons] for each in combinations], np.int8)
    return gym.wrappers.TransformAction(env, pressed.__getitem__, spaces.Discrete(len(pressed)))


@configurable
def RenderObservation(env: Env) -> Env:
    """Observe the rendered ``[H, W, 3]`` picture and nothing else."""
    if env.render_mode != "rgb_array":
        raise UserError("RenderObservation needs create_environment.render_mode = 'rgb_array'.")
    return gym.wrappers.AddRenderObservation(env, render_only=True)


@configurable
def ResizeImage(env: Env, height: Size = 84, width: Size = 84, grayscale: bool = True) -> Env:
    """Turn an ``[H, W, 3]`` byte picture into ``[channels, height, width]``, as convolutions take it.

    Args:
        height, width: in pixels.
        grayscale: make one channel, and not three.
    """
    given = env.observation_space
    is_picture = given.dtype == np.uint8 and len(given.shape or ()) in (2, 3)
    _require("ResizeImage", "an observation that is a picture of bytes", given, is_picture)

    def resize(picture: np.ndarray) -> np.ndarray:
        image = Image.fromarray(picture).resize((width, height), Image.Resampling.BOX)
        return np.asarray(image.convert("L"))[None] if grayscale else np.asarray(image).transpose(2, 0, 1)

    return gym.wrappers.TransformObservation(
        env, resize, spaces.Box(0, 255, (1 if grayscale else 3, height, width), np.uint8)
    )


@configurable
def SelectObservation(env: Env, indices: list[int]) -> Env:
    """Keep only some entries of a vector observation.

    Args:
        indices: those to keep.
    """
    box: Any = env.observation_space
    has_them = (
        isinstance(box, spaces.Box) and box.shape and all(-box.shape[0] <= each < box.shape[0] for each in indices)
    )
    _require("SelectObservation", f"a Box observation that has the entries {indices}", box, has_them)
    space = spaces.Box(box.low[list(indices)], box.high[list(indices)], dtype=box.dtype)
    return gym.wrappers.TransformObservation(env, lambda observation: observation[list(indices)], space)


@configurable
def Privileged(env: Env, indices: list[int]) -> Env:
    """A dict in place of a vector observation: these entries as ``own``, and all of it as ``privileged``.

    Args:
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
        from_others: in place of ``state()``, an agent gets these entries of each other agent's vector, in the order of
            their names. A critic learns faster from the little that its agent lacks than from all of the state again.
    """
    game: Any = getattr(env.unwrapped, "parallel_env", None)
    if game is None or not (from_others or hasattr(game, "state_space")):
        raise UserError("GlobalState needs a PettingZoo parallel environment that has a state_space.")
    agents: Any = env.observation_space
    for name, each in agents.items() if from_others else ():
        shape = each["observation"].shape
        if len(agents) < 2 or len(shape or ()) != 1 or not all(-shape[0] <= i < shape[0] for i in from_others or ()):
            raise UserError(f"GlobalState.from_others needs several agents with those entries; {name} sees {shape}.")

    def state_of(agent: str, entries: Any) -> Any:
        if not from_others:
            return game.state()
        return np.concatenate([np.take(entries[name]["observation"], from_others) for name in agents if name != agent])

    def with_state(entries: Any, state: Any, kind: Any) -> Any:
        def added(name: str, own: Any) -> Any:
            return kind({**(own if isinstance(own, Mapping) else {"own": own}), "state": state(name, entries)})

        return kind(
            {name: kind({**each, "observation": added(name, each["observation"])}) for name, each in entries.items()}
        )

    own_space = (
        spaces.Box(-np.inf, np.inf, (len(from_others) * (len(agents) - 1),)) if from_others else game.state_space
    )
    space = with_state(agents, lambda *_: own_space, spaces.Dict)
    return gym.wrappers.TransformObservation(env, lambda entries: with_state(entries, state_of, dict), space)


@configurable
class RepeatAction(gym.Wrapper[Any, Any, Any, Any]):
    """Take each action ``times`` times, or until the episode ends, and sum the rewards.

    Args:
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


@configurable
class ActionMaskFromInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Move ``info["action_mask"]``, where Taxi has it, into the observation, where networks look."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        actions: Any = env.action_space
        is_discrete = isinstance(actions, spaces.Discrete | spaces.MultiDiscrete)
        _require("ActionMaskFromInfo", "a Discrete or MultiDiscrete action", actions, is_discrete)
        mask = spaces.MultiBinary(int(actions.n if isinstance(actions, spaces.Discrete) else actions.nvec.sum()))
        self.observation_space = spaces.Dict({"observation": env.observation_space, ACTION_MASK: mask})

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        return _with_mask(observation, info), info

    def step(self, action: Any) -> Any:
        observation, *outcome, info = self.env.step(action)
        return _with_mask(observation, info), *outcome, info


def _with_mask(observation: Any, info: dict[str, Any]) -> dict[str, Any]:
    """For ``MultiDiscrete``, Gymnasium has a tuple of masks, which are joined."""
    if ACTION_MASK not in info:
        raise UserError(f"ActionMaskFromInfo needs {ACTION_MASK!r} in each info, but one has only {list(info)}.")
    mask = info[ACTION_MASK]
    return {"observation": observation, ACTION_MASK: np.hstack(mask) if isinstance(mask, tuple) else mask}


def _require(wrapper: str, wanted: str, space: gym.Space[Any], holds: Any) -> None:
    if not holds:
        raise UserError(f"{wrapper} needs {wanted}, not {space}.")


def _is_bounded(space: gym.Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and space.is_bounded()
