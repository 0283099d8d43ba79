"""The recorded values that are data: specs, spaces and arrays. Reading them imports and calls nothing else."""

import collections
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_lite.checks.errors import UserError
from alf_lite.settings.values import SPACE_ARGUMENTS, TAG

#: The most numbers in all the arrays and shapes of one value. A ``Box`` counts three times: two bounds and a shape.
MOST_NUMBERS = 2**27

_DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"


def is_data(name: str) -> bool:
    """Whether ``module:Name`` is on the closed list."""
    return name in _Reader().makers or name in _dtypes()


def decode(literal: Any) -> Any:
    """Like ``values.decode``, for a literal from anywhere. What is not data raises ``ValueError``."""
    try:
        with np.errstate(all="ignore"):
            return _Reader().read(literal)
    except (TypeError, AssertionError, AttributeError, LookupError, ArithmeticError, RuntimeError) as error:
        raise ValueError(error) from None  # Gymnasium, NumPy and torch each refuse arguments in their own way.


def _dtypes() -> set[str]:
    return {f"torch:{name}" for name in _DTYPES.split()}


class _Reader:
    def __init__(self) -> None:
        import torch

        from alf_lite.data.mirror import MirrorMap
        from alf_lite.data.specs import BoundedTensorSpec, TensorSpec

        self._torch, self._numbers = torch, 0
        kinds = [*SPACE_ARGUMENTS, spaces.Dict, spaces.Text]
        self.makers: dict[str, Callable[..., Any]] = {
            **{f"{kind.__module__}:{kind.__name__}": kind for kind in kinds},
            "alf_lite:TensorSpec": TensorSpec,
            "alf_lite:BoundedTensorSpec": BoundedTensorSpec,
            "alf_lite.environments:MirrorMap": MirrorMap,
            "numpy:array": lambda values, dtype: np.array(_plain(values), _numeric(dtype)),
            "numpy:full": lambda shape, value, dtype: np.full(self._counted(shape), _plain(value), _numeric(dtype)),
            "torch:tensor": lambda values, dtype: torch.tensor(_plain(values), dtype=dtype),
            "builtins:range": self._range,
            "builtins:float": float,
            "builtins:set": set,
            "builtins:frozenset": frozenset,
        }

    def read(self, literal: Any) -> Any:
        if isinstance(literal, list | tuple):
            return type(literal)(map(self.read, literal))
        if not isinstance(literal, dict):
            return literal
        if TAG not in literal:
            return {key: self.read(item) for key, item in literal.items()}
        name = literal[TAG]
        if name in _dtypes():
            return getattr(self._torch, name.partition(":")[2])
        if name not in self.makers:
            kind = _named_tuple(name, literal)
            return tuple.__new__(kind, [self.read(literal["kwargs"][field]) for field in kind._fields])
        arguments, named = self.read((literal.get("args", []), literal.get("kwargs", {})))
        if isinstance(make := self.makers[name], type) and not name.startswith("builtins:"):
            if arguments or (name.endswith(":Box") and named["shape"] is None):
                raise ValueError(f"{name} must have each of its arguments by name")
            self._counted(named["n"] if make is spaces.MultiBinary else named.get("shape", named.get("max_length", ())))
            if isinstance(named.get("dtype"), str):
                _numeric(named["dtype"])
        return make(*arguments, **named)

    def _counted(self, shape: Any) -> Any:
        sizes = [shape] if isinstance(shape, int) else shape
        if not (isinstance(sizes, list | tuple) and len(sizes) <= 32 and all(type(size) is int for size in sizes)):
            raise ValueError("a shape must be a few whole numbers")
        self._numbers += math.prod(max(size, 1) for size in sizes)
        if min(sizes, default=0) < 0 or self._numbers > MOST_NUMBERS:
            raise ValueError(f"a shape is negative, or they hold more than {MOST_NUMBERS:,} numbers in all")
        return shape

    def _range(self, *arguments: int) -> range:
        self._counted(32 * len(numbers := range(*arguments)))  # In a list, each is a Python object.
        return numbers


def _named_tuple(name: Any, literal: dict[str, Any]) -> Any:
    """A nest may be a user's namedtuple. Where its module has not been imported, one with the same fields serves."""
    module, _, short = str(name).partition(":")
    fields = list(literal.get("kwargs", ()))
    if fields and "args" not in literal:
        if module not in sys.modules or (kind := vars(sys.modules[module]).get(short)) is None:
            return collections.namedtuple(short.rpartition(".")[2], fields)
        if isinstance(kind, type) and issubclass(kind, tuple) and list(getattr(kind, "_fields", ())) == fields:
            return kind
    raise UserError(f"it names {name!r}, which is code and not data")


def _numeric(dtype: str) -> np.dtype[Any]:
    if dtype not in (*_DTYPES.split(), "float128"):
        raise ValueError(f"{dtype!r} is no dtype of numbers")
    return np.dtype(dtype)


def _plain(values: Any) -> Any:
    """Numbers, or lists of them, whose size is bounded by that of their text."""
    if isinstance(values, list):
        return [_plain(each) for each in values]
    if not isinstance(values, int | float):
        raise ValueError("an array must hold numbers")
    return values
