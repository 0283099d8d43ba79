"""Copies of an environment that keep what was changed in it, and share no random stream with it.

Gymnasium's ``EzPickle`` builds a copy from the constructor's arguments alone. Here the copy then gets every attribute
that can be copied. Nothing here imports torch.
"""

import copy
import io
import pickle
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle

# The random generators that this process was sent. Each other worker was sent the same ones.
_arrived: list[Any] = []


def why_not_copyable(value: Any) -> str | None:
    try:
        _Trial(io.BytesIO()).dump(value)
    except (TypeError, ValueError, RuntimeError, NotImplementedError, pickle.PicklingError) as error:
        return str(error)
    return None


def independent_copy(env: Any) -> Any:
    """Each random generator in it gets a new seed, from NumPy's global one."""
    memo: dict[int, Any] = {}
    result = copy.deepcopy(env, memo)
    # deepcopy lists the originals under the memo's own id, and the list grows as their attributes are copied.
    for original in memo[id(memo)]:
        if is_rebuilt(original):
            _take_over(memo[id(original)], copy.deepcopy(_copyable_attributes(original), memo))
    _reseed(filter(_is_generator, memo.values()), np.random.randint)
    return result


def unpickled(content: bytes) -> Any:
    """In a worker: a value whose random generators ``reseed_arrived`` will set apart from the other workers'."""
    result = (reader := pickle.Unpickler(io.BytesIO(content))).load()
    _arrived.extend(filter(_is_generator, reader.memo.copy().values()))
    return result


def reseed_arrived(seed: int) -> None:
    _reseed(_arrived, np.random.default_rng([seed, 1]).integers)
    _arrived.clear()


def is_rebuilt(value: Any) -> bool:
    return isinstance(value, EzPickle) and type(value).__getstate__ is EzPickle.__getstate__


def reduced(env: Any) -> tuple[Any, ...]:
    """What a pickler writes for one that ``is_rebuilt``."""
    return _built, (type(env), env.__getstate__()), _copyable_attributes(env), None, None, _take_over


class _Trial(cloudpickle.Pickler):
    """What frees something when it is deleted, as pybullet's client does, holds a handle that copies would share."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if hasattr(kind, "__del__") and not isinstance(value, gym.Env | gym.vector.VectorEnv):
            ways = "__reduce__", "__reduce_ex__", "__getstate__"
            if all(getattr(kind, name) is getattr(object, name) for name in ways):
                raise TypeError(f"its copies would share one {kind.__name__}")
        return super().reducer_override(value)


def _built(kind: Any, arguments: Any) -> Any:
    env = kind.__new__(kind)
    env.__setstate__(arguments)
    return env


def _copyable_attributes(env: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(env).items() if why_not_copyable(value) is None}


def _take_over(env: Any, attributes: dict[str, Any]) -> None:
    """What stays as the constructor made it, such as a renderer, must refer to the new attributes too."""
    replaced = {
        id(old): attributes[name] for name, old in vars(env).items() if name in attributes and _has_identity(old)
    }
    for name, part in vars(env).items():
        if name not in attributes and isinstance(held := getattr(part, "__dict__", None), dict):
            held.update({key: replaced[id(value)] for key, value in held.items() if id(value) in replaced})
    vars(env).update(attributes)


def _has_identity(value: Any) -> bool:
    return not isinstance(value, int | float | str | tuple | None)


def _is_generator(value: Any) -> bool:
    torchs = (sys.modules["torch"].Generator,) if "torch" in sys.modules else ()
    return isinstance(value, (np.random.Generator, np.random.RandomState, random.Random, *torchs))


def _reseed(generators: Iterable[Any], draw: Callable[[int], Any]) -> None:
    for each in generators:
        seed = int(draw(2**31))
        if isinstance(each, np.random.Generator):
            each.bit_generator.state = type(each.bit_generator)(seed).state
        else:
            getattr(each, "manual_seed", each.seed)(seed)
