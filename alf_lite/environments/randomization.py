"""Wrappers that make a simulator as unsure as a real machine: noisy readings, late actions and unknown parameters."""

import collections
import copy
import numbers
import types
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from alf_lite import nest
from alf_lite.config.arguments import Count, Interval, NonNegative, configurable
from alf_lite.environments.access import layers_of
from alf_lite.environments.spaces import assembler, leaves_of
from alf_lite.errors import UserError, did_you_mean

Env = gym.Env[Any, Any]


class _Randomized(gym.Wrapper[Any, Any, Any, Any]):
    """It has a generator of its own, so that a seed starts the same episode with it as without it."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._generator = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._generator = np.random.default_rng([seed, len(layers_of(self))])
        self._begin()
        return self.env.reset(seed=seed, options=options)

    def _begin(self) -> None:
        """Draw what holds for an episode."""


@configurable
class ObservationNoise(_Randomized):
    """Add Gaussian noise to a ``Box`` of floats, or to some keys of a dict. The result stays within its bounds.

    Args:
        env: the environment to wrap.
        std: in the observation's own units: one number, or one for each entry. For a dict, those by key.
    """

    def __init__(self, env: Env, std: NonNegative | Sequence[NonNegative] | Mapping[str, Any]) -> None:
        super().__init__(env)
        whole: Any = env.observation_space
        self._parts: dict[str | None, tuple[Any, np.ndarray]] = {}
        for key, size in std.items() if isinstance(std, Mapping) else [(None, std)]:
            space = whole if key is None else whole.spaces.get(key) if isinstance(whole, spaces.Dict) else None
            if not (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
                wanted = "a Box of floats, or a dict by the keys of such"
                raise UserError(f"ObservationNoise.std must be for {wanted}, but the observation is {whole}.")
            if np.shape(size) not in ((), space.shape) or not (np.asarray(size) >= 0).all():
                raise UserError(
                    f"ObservationNoise.std must be 0 or more, once or in the shape {space.shape}; not {size}."
                )
            self._parts[key] = space, np.asarray(size)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = super().reset(seed=seed, options=options)
        return self._noisy(observation), info

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        return self._noisy(observation), *rest

    def _noisy(self, observation: Any) -> Any:
        def part(key: str | None, values: Any) -> np.ndarray:
            space, size = self._parts[key]
            noisy = values + size * self._generator.standard_normal(space.shape)
            # A reading that lies outside its declared bounds is not pulled in.
            return np.clip(noisy, np.minimum(space.low, values), np.maximum(space.high, values)).astype(space.dtype)

        if None in self._parts:
            return part(None, observation)
        return {key: part(key, values) if key in self._parts else values for key, values in observation.items()}


@configurable
class ActionDelay(_Randomized):
    """Execute each action some steps after it is given. Until the first one arrives, the action is the nearest to 0.

    Args:
        env: the environment to wrap.
        steps: the delay, or the least and the most that is drawn for each episode.
    """

    def __init__(self, env: Env, steps: Count | tuple[Count, Count] = 1) -> None:
        super().__init__(env)
        self._least, self._most = (steps, steps) if isinstance(steps, int) else steps
        if self._least > self._most:
            raise UserError(f"ActionDelay.steps must be a number, or the least and then the most; not {steps}.")
        zeros = nest.map_structure(lambda leaf: leaf.members(leaf.blank()[None]), leaves_of(env.action_space, "action"))
        self._idle, self._waiting = assembler(env.action_space)(zeros, 0), collections.deque[Any]()

    def _begin(self) -> None:
        delay = self._generator.integers(self._least, self._most, endpoint=True)
        self._waiting = collections.deque(copy.deepcopy(self._idle) for _ in range(delay))

    def step(self, action: Any) -> Any:
        self._waiting.append(copy.deepcopy(action))
        return self.env.step(self._waiting.popleft())


@configurable
class RandomParameters(_Randomized):
    """Before each episode, set attributes of the environment to their first values times factors that are drawn evenly.

    Args:
        env: the environment to wrap.
        factors: the least and the greatest, by the attribute's path, such as ``{"model.body_mass": (0.7, 1.3)}``. Each
            entry of an array gets its own.
    """

    def __init__(self, env: Env, factors: Mapping[str, Interval]) -> None:
        super().__init__(env)
        self._factors = dict(factors)
        self._firsts = {path: copy.copy(getattr(*self._place_of(path))) for path in factors}

    def _begin(self) -> None:
        for path, first in self._firsts.items():
            owner, name = self._place_of(path)
            value = first * self._generator.uniform(*self._factors[path], np.shape(first))
            if isinstance(first, np.ndarray):  # A simulator may read that very memory.
                getattr(owner, name)[...] = value
            else:
                setattr(owner, name, float(value))

    def _place_of(self, path: str) -> tuple[Any, str]:
        """A path may come from somebody else's run, so it reaches no code and nothing that is private."""
        owner, value = None, self.env.unwrapped
        for name in path.split("."):
            if (
                name.startswith("_")
                or isinstance(value, types.ModuleType)
                or callable(value)
                or not hasattr(value, name)
            ):
                hint = did_you_mean(name, [each for each in dir(value) if not each.startswith("_")])
                raise UserError(f"RandomParameters.factors names {path!r}, which {self.env.unwrapped} lacks.{hint}")
            owner, value = value, getattr(value, name)
        is_array = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if not is_array and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
            raise UserError(f"RandomParameters.factors names {path!r}, which is no number or array of floats.")
        return owner, name
