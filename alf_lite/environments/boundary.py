"""The boundary: what ``reset``, ``step`` and ``render`` return is checked here, and converted to what was declared."""

import numbers
import re
import sys
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from alf_lite.environments.spaces import Leaf, stray_value
from alf_lite.errors import UserError

#: The key of a game's info that holds each agent's latest info, by its name.
AGENT_INFOS = "agent_infos"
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
    looks_old = re.search("unpack|unexpected keyword argument '(seed|options)'", str(error))
    if in_a_wrapper and looks_old and not isinstance(error, UserError):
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
        raise UserError(f"the environment returned no {leaf.name}: it observes {_sketch(observation)}.") from None
    if value is None:
        raise UserError(f"the environment returned None as {leaf.name}.")
    return value


def store_info(target: np.ndarray, info: Any, key: str) -> None:
    """NaN stands for a missing value. In a vector environment's info, ``_key`` says which ones are there."""
    if not isinstance(info, Mapping | None):
        raise UserError(f"the environment's info must be a dict, not {_sketch(info)}.")
    info = info or {}
    if (value := info.get(key)) is None and AGENT_INFOS in info:  # The agents' mean, or for "agent/key" that one's.
        values = [own.get(key.removeprefix(f"{name}/")) for name, own in info[AGENT_INFOS].items()]
        values = [each for each in values if each is not None]
        value = _numbers(values, f"info[{key!r}]").mean(0) if values else None
    if value is None or (target.ndim and np.isscalar(value)):
        target[...] = _numbers(value, f"info[{key!r}]")
    else:
        store(target, value, f"info[{key!r}]")
    if target.ndim and f"_{key}" in info:
        target[~np.asarray(info[f"_{key}"], bool)] = np.nan


def numbers_in(info: Any) -> dict[str, float]:
    """The entries of one environment's info that are single numbers."""
    return {key: float(value) for key, value in (info or {}).items() if _is_number(value)}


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


def as_frame(rendered: Any) -> np.ndarray:
    """A new ``[H, W, 3]`` array of bytes. Floats run from 0 to 1, unless some are larger."""
    given = _numbers(rendered, "a frame")
    frame = given[..., None] if given.ndim == 2 else given
    if frame.ndim != 3 or frame.shape[2] not in (1, 3, 4) or not frame.size:
        raise UserError(f"render() must return a frame of shape [H, W, 3], not one of shape {given.shape}.")
    if frame.dtype != np.uint8:
        low, high = frame.min(), frame.max()
        if not -0.5 < low <= high < 255.5:
            raise UserError(f"render() must return values from 0 to 255, or floats up to 1, not {low} to {high}.")
        frame = np.rint(frame * (255.0 if frame.dtype.kind in "fb" and high < 1.001 else 1.0)).clip(0, 255)
    return (frame.repeat(3, 2) if frame.shape[2] == 1 else frame[..., :3]).astype(np.uint8)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) or (
        isinstance(value, np.ndarray) and not value.ndim and value.dtype.kind in "biuf"
    )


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
