"""``configurable``, and the one check of settings: each value is held to its parameter's annotation."""

import collections.abc as abc
import contextlib
import dataclasses
import functools
import inspect
import logging
import math
import os
import types
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar

import gin

from alf_lite.errors import UserError

#: A number, or a function that gives its present value.
Schedule = float | Callable[[], float]


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from ``low`` to ``high``. It holds for each number of a list, and each value of a schedule.

    Args:
        low, high: the ends.
        above, below: leave out the low end, and the high one, though a schedule may reach them.
    """

    low: float = -math.inf
    high: float = math.inf
    above: bool = False
    below: bool = False

    def __contains__(self, number: float) -> bool:
        at_an_open_end = (self.above and number == self.low) or (self.below and number == self.high)
        return self.low <= number <= self.high and not at_an_open_end

    def __str__(self) -> str:
        low, high = (f"{each:,}" for each in (self.low, self.high))
        if math.isfinite(self.high - self.low) and not (self.above or self.below):
            return f"from {low} to {high}"
        ends = [f"above {low}" if self.above else f"of at least {low}"] * math.isfinite(self.low)
        return " and ".join(ends + [f"below {high}" if self.below else f"at most {high}"] * math.isfinite(self.high))


@dataclasses.dataclass(frozen=True)
class Kind:
    """The values that pass ``test``, which ``words`` describe after "must be"."""

    words: str
    test: Callable[[Any], Any]


def one_of(*choices: Any) -> Kind:
    return Kind(f"one of {', '.join(map(repr, choices))}", lambda value: value in choices)


def instance_with(method: str, written: str) -> Kind:
    """An object that has this method, such as a conf makes from ``written``; or nothing."""
    return Kind(
        f"made by {written}, with the parentheses",
        lambda value: not value or (hasattr(value, method) and not isinstance(value, type)),
    )


Count = Annotated[int, Range(0)]
Size = Annotated[int, Range(1)]
Share = Annotated[float, Range(0, 1)]
NonNegative = Annotated[float, Range(0)]
Positive = Annotated[float, Range(0, above=True)]
ShareSchedule = Annotated[Schedule, Range(0, 1)]
NonNegativeSchedule = Annotated[Schedule, Range(0)]
PositiveSchedule = Annotated[Schedule, Range(0, above=True)]
Interval = Annotated[
    tuple[float, float], Kind("two numbers, the lower one first", lambda pair: len(pair) == 2 and pair[0] < pair[1])
]
TdLoss = Annotated[str, one_of("squared", "huber")]
Function = TypeVar("Function", bound=Callable[..., Any])

_ANY_NUMBER = Range()
_WORDS = {int: "a whole number", float: "a number", bool: "True or False", str: "a string", type(None): "None"}

_log = logging.getLogger(__name__)
# For each open ``only_warning`` block: the misfits that it lets pass, and the settings that it has warned of.
_lenient: list[tuple[type[Exception], set[str]]] = []


class _MisfitError(Exception):
    """Its argument, if it has one, describes the value better than ``repr`` does."""


class _RangeError(_MisfitError):
    """The value is of the right kind."""


def checking_arguments(function: Function) -> Function:
    """Check the annotated arguments of a function, or of an ``__init__``, at each call."""
    signature = inspect.signature(function)
    parameters = signature.parameters
    positional = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]

    @functools.wraps(function)
    def checking(*arguments: Any, **named: Any) -> Any:
        owner = type(arguments[0]).__name__ if function.__name__ == "__init__" else function.__name__

        def check(name: str, value: Any) -> Any:
            return checked(f"{owner}.{name}", parameters[name].annotation, value) if name in parameters else value

        given = *map(check, positional, arguments), *arguments[len(positional) :]
        return function(*given, **{name: check(name, value) for name, value in named.items()})

    # gin reads this attribute, and does not follow __wrapped__.
    checking.__signature__ = signature  # type: ignore[attr-defined]
    return typing.cast(Function, checking)


def checked(label: str, annotation: Any, value: Any) -> Any:
    """The value to use, in which ``1e6`` has become a whole number. An annotation that is a class allows anything."""
    try:
        return _fitted(label, annotation, value, _ANY_NUMBER)
    except _MisfitError as misfit:
        shown = misfit.args[0] if misfit.args else _shown(value)
        message = f"{label} must be {_described(annotation, _ANY_NUMBER)}, not {shown}."
        if not (_lenient and isinstance(misfit, _lenient[-1][0])):
            raise UserError(message) from None
        if (name := label.rpartition(".")[2]) not in (warned := _lenient[-1][1]):
            warned.add(name)
            _log.warning("%s", message)
        return value


@contextlib.contextmanager
def only_warning(of_kinds: bool = True) -> Iterator[None]:
    """Within the block, a value out of its range, or ``of_kinds`` any bad one, is used after a warning."""
    _lenient.append((_MisfitError if of_kinds else _RangeError, set()))
    try:
        yield
    finally:
        _lenient.pop()


@dataclasses.dataclass(eq=False)
class CheckedSchedule:
    """A schedule whose course cannot be known at start-up, so each value is checked as it is read."""

    function: Callable[[], float]
    label: str
    allowed: Range

    def __call__(self) -> float:
        if (value := self.function()) not in self.allowed:
            raise UserError(f"{self.label} must be {_described(float, self.allowed)}, but its schedule gave {value}.")
        return value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "function":
            raise AttributeError(name)
        return getattr(self.function, name)


def _fitted(label: str, annotation: Any, value: Any, allowed: Range) -> Any:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        value = _fitted(label, parts[0], value, _range_in(parts, allowed))
        _require(all(each.test(value) for each in parts if isinstance(each, Kind)))
        return value
    if origin in (typing.Union, types.UnionType):
        misfits = []
        for member in sorted(parts, key=lambda each: each is not type(None)):
            try:
                return _fitted(label, member, value, allowed)
            except _MisfitError as misfit:
                misfits.append(misfit)
        raise max(misfits, key=lambda each: isinstance(each, _RangeError))
    if origin is abc.Callable:
        _require(callable(value))
        return _schedule(label, value, allowed) if parts[:1] == ([],) else value
    if origin in (abc.Sequence, list, tuple) and parts:
        _require(isinstance(value, abc.Collection) and not isinstance(value, str | abc.Mapping))
        kinds = parts if origin is tuple and ... not in parts else parts[:1] * len(value)
        _require(len(kinds) == len(value))
        given = list(value)
        items = [_fitted(label, kind, item, allowed) for kind, item in zip(kinds, given, strict=True)]
        return value if all(new is old for new, old in zip(items, given, strict=True)) else tuple(items)
    if origin in (abc.Mapping, dict):
        _require(isinstance(value, abc.Mapping))
    elif annotation in (int, float):
        # NumPy's and torch's scalars count. So does False, for a weight that switches something off.
        is_scalar = hasattr(type(value), "__float__") and math.prod(getattr(value, "shape", ())) == 1
        _require(is_scalar and value is not True)
        if value not in allowed:
            raise _RangeError
        if annotation is int and type(value) is not int:
            _require(float(value).is_integer() and value is not False)
            return int(value)
    elif annotation is bool:
        _require(isinstance(value, abc.Hashable) and value in (True, False, None))
    elif annotation in (str, type(None)):
        _require(isinstance(value, (str, os.PathLike) if annotation is str else annotation))
    return value


def _schedule(label: str, schedule: Any, allowed: Range) -> Any:
    """One of ours has ``extremes()``, the values between which it stays, or ``None`` if there are no such."""
    _require(not isinstance(schedule, type))
    allowed = Range(allowed.low, allowed.high)
    if isinstance(schedule, CheckedSchedule):
        return schedule
    if (extremes := getattr(schedule, "extremes", lambda: None)()) is None:
        return CheckedSchedule(schedule, label, allowed)
    for value in extremes:
        if value not in allowed:
            raise _RangeError(f"a schedule that reaches {value:g}")
    return schedule


def _require(condition: Any) -> None:
    if not condition:
        raise _MisfitError


def _range_in(parts: tuple[Any, ...], outer: Range) -> Range:
    return next((each for each in parts if isinstance(each, Range)), outer)


def _described(annotation: Any, allowed: Range) -> str:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        words = (each.words for each in parts if isinstance(each, Kind))
        return next(words, None) or _described(parts[0], _range_in(parts, allowed))
    if origin in (typing.Union, types.UnionType):
        return ", or ".join(dict.fromkeys(_described(each, allowed) for each in parts))
    if origin is abc.Callable:
        return "a schedule" if parts[:1] == ([],) else "a class or a function"
    if origin in (abc.Sequence, list, tuple):
        size = f" of {len(parts)}" if origin is tuple and ... not in parts else ""
        return f"a list{size} in which each entry is {_described(parts[0], allowed)}"
    if annotation in (int, float):
        return f"{_WORDS[annotation]} {allowed}".rstrip()
    return "a dict" if origin in (abc.Mapping, dict) else _WORDS.get(annotation, "any other value")


def _shown(value: Any) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__}. In a conf, @{value.__name__}() makes one"
    return " ".join(repr(value).split())[:200]


def configurable(target: Function) -> Function:
    """``gin.configurable``, which also checks each argument against its annotation, from a conf or from Python.

    It knows numbers, booleans, strings, ``None``, callables, schedules, and lists, tuples and unions of those.
    ``Annotated[float, Range(0, 1)]`` adds a range.

    Args:
        target: a class or a function.
    """
    checking: Any = target
    if not isinstance(target, type):
        checking = checking_arguments(target)
    elif "__init__" in vars(target):
        checking.__init__ = checking_arguments(checking.__init__)
    return gin.configurable(module=public_module(target.__module__))(checking)


def public_module(module: str) -> str:
    """Where users import what ``module`` defines. A full name in a conf starts with it, and so outlives a move."""
    root, _, rest = module.partition(".")
    if root != "alf_lite" or rest == "environments.wrappers":
        return module
    package = rest.partition(".")[0]
    return root if package in ("", "api", "config", "distributed") else f"{root}.{package}"
