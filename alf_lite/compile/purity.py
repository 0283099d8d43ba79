"""Which code may be traced. A trace holds no Python, so none of it may depend on anything that changes unnoticed."""

import builtins
import dis
import enum
import inspect
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.compile.snapshot import DEPTH, MOST_ENTRIES
from alf_lite.config.parameters import is_users
from alf_lite.specs import TensorSpec

_PACKAGES = {"alf_lite", "torch", "math", "functools", "operator", "itertools", "typing"}
_BUILTINS = """abs all any bool dict divmod enumerate filter float int isinstance len list map max min pow range
reversed round slice sorted str sum super tuple type zip"""
# Those packages reach the environment, the metrics, files and memory by these names.
_NAMES = {"env", "get_env", "context", "_run", "_loop", "get_step_metrics", "save", "load", "data_ptr", "__dict__"}
_NAMES |= (_NEVER_TRACED := {"__init__", "render"})
_VALUES = (type(None), int, float, str, bytes, slice, range, enum.Enum, torch.dtype, torch.device, Tensor, TensorSpec)


def objection(root: nn.Module, others: Iterable[Any] = ()) -> str | None:
    """Why a model, with its modules and ``others`` such as its optimizers, may not be traced; or ``None``.

    A class of the user's must be plain, as ``_Reader`` finds it, or declare ``traceable = True``. An algorithm's
    declaration covers its parts, apart from the algorithms inside it. A subclass with methods must declare it again.
    """
    parts = [*root.modules(), *others]
    for part in parts:
        if getattr(part, "traceable", None) is False:
            return f"{type(part).__name__} is not traceable"
        if isinstance(part, nn.Module) and any(_is_replaced(part, name) for name in vars(part)):
            return f"a {type(part).__name__} has a method that was replaced"
    for kind in dict.fromkeys(undeclared_classes(root, others)):
        if doubt := next(_Reader(parts).doubts(kind), None):
            return f"{kind.__name__} {doubt}, and does not declare traceable = True"
    return None


def undeclared_classes(root: Any, others: Iterable[Any] = (), is_covered: bool = False) -> Iterator[type]:
    """Those with methods by the user that no declaration covers."""
    is_covered = is_covered and not hasattr(root, "rollout_step")
    yield from () if is_covered else _undeclared(type(root))
    for part in (*(root.children() if isinstance(root, nn.Module) else ()), *others):
        yield from undeclared_classes(part, (), is_covered or is_declared(root))


def is_declared(part: Any) -> bool:
    """Whether a class of the user's has declared it traceable."""
    return is_users(type(part)) and getattr(part, "traceable", None) is True and not any(_undeclared(type(part)))


def _undeclared(kind: type) -> Iterator[type]:
    """``kind`` and its bases that have methods by the user, up to the first declaration."""
    for base in kind.__mro__:
        if is_users(base) and "traceable" in vars(base):
            return
        if any(is_users(base) or _is_patch(each, base) for each in _methods_of(base)):
            yield base


def _methods_of(kind: type) -> list[Any]:
    defined = (each for name, each in vars(kind).items() if name not in _NEVER_TRACED)
    members = [each.fget if isinstance(each, property) else getattr(each, "__func__", each) for each in defined]
    return [each for each in members if inspect.isroutine(each)]


def _is_patch(member: Any, kind: type) -> bool:
    """Whether the user has put it into one of our classes."""
    return kind.__module__.startswith("alf_lite") and inspect.isfunction(member) and is_users(member)


def _is_replaced(part: Any, name: str) -> bool:
    return callable(vars(part)[name]) and inspect.isfunction(getattr(type(part), name, None))


class _Reader:
    """Code is plain if all that it names is a function of those packages, plain code, or a value that is watched.

    A ``Snapshot`` watches values, and a trace is refused if it reads a tensor or the run's counters.
    """

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts, self._seen, self._names = parts, {id(each) for each in parts}, set[str]()
        self._kinds = {base for part in parts for base in type(part).__mro__}

    def doubts(self, kind: type) -> Iterator[str]:
        if not is_users(kind):
            yield "has a method that was replaced"
        for method in _methods_of(kind):
            yield from self._of_value(getattr(method, "__name__", "a method"), method, DEPTH - 1)

    def _of_value(self, name: str, value: Any, depth: int) -> Iterator[str]:
        if isinstance(value, _VALUES) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        is_container = isinstance(value, tuple | list | dict) and len(value) <= MOST_ENTRIES
        if depth > 0 and is_container:
            for each in value.values() if isinstance(value, dict) else value:
                yield from self._of_value(name, each, depth - 1)
        elif depth > 0 and inspect.isfunction(value) and is_users(value):
            yield from self._of_function(value, depth)
        elif not self._is_inert(value):
            yield f"uses {name}"

    def _is_inert(self, value: Any) -> bool:
        if inspect.ismodule(value):
            return value.__name__.partition(".")[0] in _PACKAGES
        if isinstance(value, type) and value in self._kinds:
            return True
        if isinstance(value, type) and issubclass(value, BaseException | tuple | enum.Enum):
            return not any(inspect.isfunction(each) and _is_written_by_user(each) for each in _methods_of(value))
        if isinstance(value, type) or (inspect.isroutine(value) and not inspect.ismethod(value)):
            is_listed = any(value is getattr(builtins, name) for name in _BUILTINS.split())
            return is_listed or str(getattr(value, "__module__", "")).partition(".")[0] in _PACKAGES
        return type(value).__module__ == "alf_lite.schedules"

    def _of_function(self, function: Any, depth: int) -> Iterator[str]:
        if not _is_written_by_user(function):  # A decorator, such as torch.no_grad(), has taken its name.
            yield from self._of_value(function.__name__, getattr(function, "__wrapped__", object()), depth - 1)
            return
        named = {**vars(builtins), **function.__globals__}
        for instruction in _instructions_of(function.__code__):
            name, operation = instruction.argval, instruction.opname
            if operation in ("IMPORT_NAME", "STORE_GLOBAL") or (instruction.opcode in dis.hasname and name in _NAMES):
                yield f"uses {name}"
            elif operation == "LOAD_GLOBAL":
                yield from self._of_value(name, named.get(name), depth - 1)
            elif instruction.opcode in dis.hasname and name not in self._names:
                self._names.add(name)
                yield from self._of_attribute(name)
        for name, value in inspect.getclosurevars(function).nonlocals.items():
            yield from self._of_value(name, value, depth - 1)
        if not all(isinstance(each, _VALUES) or each == () for each in _defaults_of(function)):
            yield f"gives {function.__name__} a default that can change"

    def _of_attribute(self, name: str) -> Iterator[str]:
        """Any part's attribute of this name may be the one that is read."""
        for part in self._parts:
            holders = [vars(part), *(vars(base) for base in type(part).__mro__ if is_users(base))]
            for value in (each[name] for each in holders if name in each):
                if not (inspect.isroutine(value) or isinstance(value, property)):
                    is_watched = is_users(type(part)) or not isinstance(value, list | dict)
                    yield from self._of_value(name, value, (DEPTH - 1) * is_watched)
                elif value is vars(part).get(name):  # One of no arguments counts as a schedule, and is not watched.
                    takes_arguments = inspect.isfunction(value) and value.__code__.co_argcount > 0
                    yield from self._of_value(name, value, (DEPTH - 1) * takes_arguments)


def _is_written_by_user(function: Any) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return not (package in (*_PACKAGES, "collections", "enum", "gin") or package.startswith("namedtuple_"))


def _defaults_of(function: Any) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _instructions_of(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions_of(inner)
