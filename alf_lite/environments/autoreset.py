"""``NextStepReset``: a vector environment that resets in the same step, or not at all, made to reset in the next.

It works on NumPy arrays and on tensors alike, and imports no torch.
"""

import copy
import logging
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.steps import LOST_OBSERVATION
from alf_lite.environments import boundary

_PROBING_STEPS = 3

_log = logging.getLogger(__name__)


def with_next_step_reset(env: gym.vector.VectorEnv[Any, Any, Any]) -> Any:
    given = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    try:
        mode = AutoresetMode(given)
    except ValueError:
        raise UserError(
            f"the autoreset_mode of {type(env).__name__} must be an AutoresetMode, not {given!r}."
        ) from None
    return env if mode is AutoresetMode.NEXT_STEP else NextStepReset(env, mode)


def info_keys_of(env: Any, wanted: Any) -> tuple[str, ...]:
    """The keys that the user wants, and the one that tells the collector of a lost observation."""
    return (*wanted, *[LOST_OBSERVATION] * (isinstance(env, NextStepReset) and env.mode is AutoresetMode.SAME_STEP))


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


class NextStepReset(gym.vector.VectorWrapper):
    """The batch steps as one, so an environment whose episode has just ended takes a step too, which nothing sees.

    It is then reset again, with ``options={"reset_mask": mask}``. Where that cannot be done, or ``metadata`` has
    ``"resets_again": False``, its episode begins after that step.
    """

    def __init__(self, env: gym.vector.VectorEnv[Any, Any, Any], mode: AutoresetMode) -> None:
        super().__init__(env)
        self.mode, self._is_gymnasiums = (
            mode,
            isinstance(env.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv),
        )
        self._resets_again = env.metadata.get("resets_again")
        if self._resets_again is None:
            self._resets_again = mode is AutoresetMode.DISABLED or self._is_gymnasiums or self._heeds_the_mask()
            if not self._resets_again:
                _log.warning(
                    "%s resets in the same step, and does not heed options={'reset_mask': ...}. The first step of each "
                    "episode is therefore neither trained on nor counted.",
                    type(env.unwrapped).__name__,
                )

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        observation, info = boundary.reset_result(self.env.reset(seed=seed))
        self._last, self._ended = _copied(observation), _like(np.zeros(self.num_envs, bool), observation)
        return observation, {**info, LOST_OBSERVATION: self._ended}

    def step(self, actions: Any) -> Any:
        observation, reward, terminated, truncated, info = boundary.step_result(self.env.step(actions))
        terminated, truncated = (each.reshape(-1) != 0 for each in (_array(terminated), _array(truncated)))
        starts, ended, info, reward = self._ended, terminated | truncated, dict(info or {}), _copied(reward)
        self._ended, observation = ended & ~starts, _copied(observation)
        if self.mode is AutoresetMode.DISABLED:
            final, mask = observation, ended | starts if self._resets_again else ended
        else:
            final, mask = self._final_observation(info), starts if self._resets_again else None
            info[LOST_OBSERVATION] = self._ended & ~terminated & (final is None)
            for key, value in dict(info.get("final_info") or {}).items():
                if hasattr(value, "shape") and value.shape[:1] == ended.shape:
                    info[key] = _where(ended, value, info.get(key, value))
        # Reading a mask that lies on a device would wait for it.
        if mask is not None and ((is_tensor(mask) and not mask.is_cpu and not self._is_gymnasiums) or mask.any()):
            info = _copied(info)
            fresh, _ = boundary.reset_result(self.env.reset(options={"reset_mask": mask}))
            observation = _where(mask, fresh, observation)
        self._last = _where(self._ended, self._last if final is None else final, observation)
        return self._last, reward, terminated, truncated, info

    def _final_observation(self, info: Mapping[str, Any]) -> Nest:
        """The observations in which episodes have just ended, as a batch; or ``None`` if ``info`` lacks them."""
        final = info.get("final_obs", info.get("final_observation"))
        if not (isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)):
            return final
        batch = _copied(self._last)  # Gymnasium lists them one by one, with None for the others.
        for index, one in enumerate(final):
            for rows, leaf in zip(nest.flatten(batch), nest.flatten(one), strict=False):
                rows[index] = _like(leaf, rows)
        return batch

    def _heeds_the_mask(self) -> bool:
        """Whether resetting the first environment leaves the others where a few random steps have taken them."""
        start, space = _copied(self.env.reset()[0]), copy.deepcopy(self.action_space)
        space.seed(0)
        for _ in range(_PROBING_STEPS):
            before = _copied(self.env.step(nest.map_structure(lambda leaf: _like(leaf, start), space.sample()))[0])
            if not _others_equal(start, before):
                after = self.env.reset(options={"reset_mask": _like(np.arange(self.num_envs) == 0, start)})[0]
                return _others_equal(before, after)
        return self.num_envs == 1


def _array(value: Any) -> Any:
    return value if is_tensor(value) else np.asarray(value)


def _like(value: Any, example: Nest) -> Any:
    """An array, as a tensor beside ``example`` if that is made of tensors."""
    leaf = nest.flatten(example)[0]
    return sys.modules["torch"].as_tensor(value, device=leaf.device) if is_tensor(leaf) else value


def _copied(values: Nest) -> Nest:
    """A simulator may write its next step over this one."""

    def copied(leaf: Any) -> Any:
        return leaf.clone() if is_tensor(leaf) else leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return nest.map_structure(copied, values)


def _where(mask: Any, chosen: Nest, otherwise: Nest) -> Nest:
    def choose(first: Any, second: Any) -> Any:
        where = sys.modules["torch"].where if is_tensor(first) else np.where
        return where(mask.reshape(-1, *[1] * (first.ndim - 1)), first, second)

    return nest.map_structure(choose, chosen, otherwise)


def _others_equal(first: Nest, second: Nest) -> bool:
    return all(bool((a[1:] == b[1:]).all()) for a, b in zip(nest.flatten(first), nest.flatten(second), strict=True))
