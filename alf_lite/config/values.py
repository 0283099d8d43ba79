"""Python values as literals that a conf can hold, and back. docs/run-folder.md gives the format.

``{'@': 'module:Name'}`` is that object. With ``'args'`` or ``'kwargs'`` it is the result of calling it, and
``{'@': None, 'was': ...}`` stands for an object that has no importable name.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import math
import operator
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import gin
import numpy as np
from gymnasium import spaces

from alf_lite.config.arguments import CheckedSchedule, public_module
from alf_lite.config.parameters import parameters_of
from alf_lite.config.reading import Reference, parts_of
from alf_lite.errors import UserError
from alf_lite.padding import PaddedGraph, PaddedSequence, PaddedText

TAG = "@"
_SPACE_ARGUMENTS: dict[type, tuple[str, ...]] = {
    spaces.Discrete: ("n", "start", "dtype"),
    spaces.MultiDiscrete: ("nvec", "start", "dtype"),
    spaces.MultiBinary: ("n",),
    spaces.Box: ("low", "high", "shape", "dtype"),
    spaces.Tuple: ("spaces",),
    spaces.OneOf: ("spaces",),
    PaddedSequence: ("feature_space", "stack", "length"),
    PaddedGraph: ("node_space", "edge_space", "num_nodes", "num_edges"),
    PaddedText: ("length",),
}
# The most numbers in all the arrays and shapes of one value. A ``Box`` counts three times: two bounds and a shape.
_MOST_NUMBERS = 2**27
_DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"
_TORCH_DTYPES = {f"torch:{name}" for name in _DTYPES.split()}


class Held:
    """A value to bind in gin, which would otherwise hand out deep copies. ``literal`` is how a run records it."""

    def __init__(self, value: Any, literal: Any) -> None:
        self.value, self.literal = value, literal

    def __deepcopy__(self, memo: Any) -> Any:
        if isinstance(self.value, Missing) and not self.value.was_callable:
            self.value()
        return self.value


class Missing:
    """Stands for an object that cannot be had. A run opens until something needs it."""

    def __init__(self, key: str, cause: str, was_callable: bool, remedy: str = "") -> None:
        how = f"as params={{{key!r}: ...}} in Python, or with --conf_param"
        if key in ("create_environment.env_name", "TrainerConfig.environment_ctor"):
            how = "as env= in Python, or as --env module:Name"
        elif key == "TrainerConfig.callbacks":
            how = "as callbacks= in Python, or drop it: --conf_param TrainerConfig.callbacks=[]"
        self.message, self.was_callable = f"{key} was {cause}. Pass it again, {how}.{remedy}", was_callable

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        raise UserError(self.message)


def encode(value: Any) -> Any:
    """A literal from which ``decode`` builds an equal value, or which says that it cannot."""
    if isinstance(value, Held):
        return value.literal
    if isinstance(value, CheckedSchedule):
        return encode(value.function)
    if isinstance(value, enum.Enum):
        return _call(type(value), value.value)
    if isinstance(value, np.generic | os.PathLike):
        return encode(value.item() if isinstance(value, np.generic) else os.fspath(value))
    if isinstance(value, float) and math.isnan(value):
        return _call(float, "nan")
    if isinstance(value, bool | int | float | str | bytes | Reference | None):
        return value
    if isinstance(value, gin.config.ConfigurableReference):
        return Reference(repr(value))
    if type(value) in (list, tuple):
        return type(value)(map(encode, value))
    if isinstance(value, dict):
        return {encode(key): encode(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        uniform = value.size > 1 and (value == value.flat[0]).all()
        return _call(*(np.full, value.shape, value.flat[0]) if uniform else (np.array, value.tolist()), value.dtype)
    if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
        return {TAG: "torch:tensor", "args": [encode(value.tolist())], "kwargs": {"dtype": encode(value.dtype)}}
    if isinstance(value, np.dtype):
        return value.name
    if type(value) is functools.partial:
        return _call(functools.partial, value.func, *value.args, **value.keywords)
    if type(value) is range:
        return _call(range, value.start, value.stop, value.step)
    if type(value) in (set, frozenset):
        return _call(type(value), [*value])
    if name := importable_name(value):
        return {TAG: name}
    arguments = _arguments_of(value)
    return unnamed(value) if arguments is None else _call(type(value), **arguments)


def unnamed(value: Any) -> dict[str, Any]:
    """The literal for an object that has no importable name."""
    was = getattr(value, "__qualname__", None) or f"an instance of {type(value).__qualname__}"
    return {TAG: None, "was": str(was), "callable": callable(value)}


def decode(literal: Any, key: str, missing: list[Missing]) -> Any:
    """The value of the binding ``key``. What cannot be had is added to ``missing``, and stands in its own place."""
    if isinstance(literal, list | tuple):
        return type(literal)(decode(item, key, missing) for item in literal)
    if not isinstance(literal, dict):
        return literal
    if TAG not in literal:
        return {decode(name, key, missing): decode(item, key, missing) for name, item in literal.items()}
    name, called = literal[TAG], is_call(literal)
    try:
        found = name and pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        found, cause = None, f"{name}, which cannot be imported ({error})"
    if not name or (found is None and name.startswith("__main__:")):
        found, cause = None, f"{literal.get('was') or name.partition(':')[2]}, which has no importable name"
    if literal.get("secret"):
        found, cause = None, f"given {literal.get('was')}, and a run stores no secret"
    if found is None:
        missing.append(Missing(key, cause, literal.get("callable", not called)))
        return missing[-1]
    if not called:
        return found
    before = len(missing)
    arguments, named = decode((literal.get("args", []), literal.get("kwargs", {})), key, missing)
    return next((each for each in missing[before:] if not each.was_callable), None) or found(*arguments, **named)


def is_call(literal: dict[str, Any]) -> bool:
    return "args" in literal or "kwargs" in literal


def names_in(literal: Any) -> list[str | None]:
    """The ``module:Name`` of each Python object in a literal; ``None`` for one that has no name."""
    return [part[TAG] for part in parts_of(literal) if isinstance(part, dict) and TAG in part]


def _call(function: Any, /, *arguments: Any, **named: Any) -> dict[str, Any]:
    if not (name := importable_name(function)):
        return {**unnamed(function), "was": f"an instance of {function.__qualname__}", "callable": False}
    parts = {"args": encode(list(arguments)), "kwargs": encode(named)}
    return {TAG: name, **({key: part for key, part in parts.items() if part} or {"args": []})}


def importable_name(value: Any) -> str | None:
    """For an object of this package it is the public name, which outlives a move of its module."""
    if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        return str(value).replace(".", ":")
    name, module = getattr(value, "__qualname__", None), getattr(value, "__module__", None)
    if not (isinstance(name, str) and isinstance(module, str)):
        return None
    candidates = [(module, name), (module, getattr(value, "__name__", name))]
    if module.startswith("alf_lite."):
        homes = map(importlib.import_module, ("alf_lite", public_module(module), "alf_lite.environments"))
        candidates[:0] = [(home.__name__, name) for home in homes if name in getattr(home, "__all__", ())]
    for home, path in candidates:
        with contextlib.suppress(AttributeError):
            if operator.attrgetter(path)(sys.modules.get(home)) is value:
                return f"{home}:{path}"
    return None


def _arguments_of(value: Any) -> dict[str, Any] | None:
    """The arguments that build an instance again, where they are known to be its attributes of the same names."""
    kind, names = type(value), None
    if kind is spaces.Dict:  # Pairs keep their order, where Gymnasium would sort a dict.
        return {"spaces": list(value.items())}
    if kind is spaces.Text:
        return {"max_length": value.max_length, "min_length": value.min_length, "charset": value.characters}
    if kind in _SPACE_ARGUMENTS:
        names = _SPACE_ARGUMENTS[kind]
    elif isinstance(value, tuple):
        names = getattr(value, "_fields", None)
    elif dataclasses.is_dataclass(kind):
        names = tuple(field.name for field in dataclasses.fields(kind) if field.init)
    elif kind.__module__.startswith("alf_lite.") and not hasattr(value, "state_dict"):
        names = tuple(parameters_of(kind)[0])
    elif getattr(value, "__dict__", None) == {} and inspect.getattr_static(kind, "__init__") is object.__init__:
        names = None if inspect.isroutine(value) or inspect.isclass(value) else ()
    if names is None or not all(hasattr(value, name) for name in names):
        return None
    return {name: getattr(value, name) for name in names}


def is_data(name: str) -> bool:
    """Whether ``module:Name`` is on the closed list."""
    return name in _DataReader().makers or name in _TORCH_DTYPES


def decode_data(literal: Any) -> Any:
    """Like ``decode``, for a literal from anywhere. What is not data raises ``ValueError``."""
    try:
        with np.errstate(all="ignore"):
            return _DataReader().read(literal)
    except (TypeError, AssertionError, AttributeError, LookupError, ArithmeticError, RuntimeError) as error:
        raise ValueError(error) from None  # Gymnasium, NumPy and torch each refuse arguments in their own way.


class _DataReader:
    def __init__(self) -> None:
        import torch

        from alf_lite.data_structures import MirrorMap
        from alf_lite.specs import BoundedTensorSpec, TensorSpec

        self._torch, self._numbers = torch, 0
        kinds = [*_SPACE_ARGUMENTS, spaces.Dict, spaces.Text]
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
        if name in _TORCH_DTYPES:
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
        if min(sizes, default=0) < 0 or self._numbers > _MOST_NUMBERS:
            raise ValueError(f"a shape is negative, or they hold more than {_MOST_NUMBERS:,} numbers in all")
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
