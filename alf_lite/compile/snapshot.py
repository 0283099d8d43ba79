"""``Snapshot``: whether the Python values that a trace read have changed since."""

import collections
import inspect
import operator
import types
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from alf_lite.config.parameters import is_users

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}
_MEMBERS = ("_parameters", "_buffers", "_modules")
_CONTAINERS = (dict, list, set, collections.deque)
# A larger container holds data, not settings, and only its length is watched.
MOST_ENTRIES = 1000
# Far enough for a class, its method, a few functions that call each other, and a dict of settings that one reads.
DEPTH = 6
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_LAYOUT = operator.attrgetter("shape", "dtype", "device")


class Snapshot:
    """The attributes of some objects, and of all the modules inside them, as they are now.

    Where the code is the user's, it also holds what that code can reach: containers and objects of settings, class
    attributes, and the variables that its functions name.
    """

    def __init__(self, parts: Sequence[Any]) -> None:
        parts = [each for part in parts for each in (part.modules() if isinstance(part, nn.Module) else [part])]
        self._places: list[tuple[str, Any, Any]] = []
        self._owned: list[tuple[str, Any]] = []
        self._empty: list[Any] = []
        # For each object that has been followed, how far.
        self._seen = {id(each): DEPTH for part in parts for each in (part, vars(part).get("env"))}
        for part in parts:
            self._add_part(part)
        _, self._holders, self._keys = map(list, zip(*self._places, strict=True))
        self._containers = [container for _, container in self._owned]
        self._values, self._sizes = [*map(operator.getitem, self._holders, self._keys)], [*map(len, self._containers)]
        self._weights: list[Any] = [each for each in self._values if isinstance(each, nn.Parameter)]
        self._flags, self._addresses = [*map(_REQUIRES_GRAD, self._weights)], [*map(Tensor.data_ptr, self._weights)]
        self._layouts = self._present_layouts()

    def is_current(self) -> bool:
        if any(self._empty) or [*map(len, self._containers)] != self._sizes:
            return False
        if [*map(_REQUIRES_GRAD, self._weights)] != self._flags:
            return False
        if (addresses := [*map(Tensor.data_ptr, self._weights)]) != self._addresses:  # Somebody has set ``data``.
            if self._present_layouts() != self._layouts:
                return False
            self._addresses = addresses
        try:
            now = map(operator.getitem, self._holders, self._keys)
            return all(map(operator.is_, now, self._values)) or self.change() is None
        except KeyError:
            return False

    def change(self) -> str | None:
        """The name of something that differs. A tensor differs from an equal one, since a trace holds only one."""
        for (owner, container), size in zip(self._owned, self._sizes, strict=True):
            if len(container) != size:
                return f"what {owner} holds"
        for (owner, holder, key), old in zip(self._places, self._values, strict=True):
            new = holder.get(key) if isinstance(holder, dict | types.MappingProxyType) else holder[key]
            if new is not old and not (type(new) is type(old) and isinstance(new, int | float | str) and new == old):
                return f"{owner}.{key}" if isinstance(key, str) else f"what {owner} holds"
        return None

    def _present_layouts(self) -> list[Any]:
        return [(_LAYOUT(each), each.stride()) for each in self._weights]

    def _add_part(self, part: Any) -> None:
        """A module keeps its parameters, buffers and children in dicts."""
        name, own = type(part).__name__, vars(part)
        self._watch(name, own, [key for key in own if key not in _OF_EVERY_MODULE])
        for key, value in own.items():
            if key in _OF_EVERY_MODULE:
                if key in _MEMBERS:
                    self._watch(name, value, value) if value else self._empty.append(value)
            # A function of no arguments is a schedule, which each compiled run calls anyway.
            elif value.__code__.co_argcount if _is_code(value) else is_users(type(part)):
                self._follow(name, value)
        for kind in type(part).__mro__:
            self._follow(name, kind)

    def _watch(self, owner: str, container: Any, keys: Iterable[Any]) -> None:
        self._owned.append((owner, container))
        self._places += [(owner, container, key) for key in keys]

    def _follow(self, owner: str, value: Any, depth: int = DEPTH) -> None:
        if depth <= self._seen.get(id(value), 0):
            return
        self._seen[id(value)] = depth
        if isinstance(value, property | staticmethod | classmethod):
            self._follow(owner, value.fget if isinstance(value, property) else value.__func__, depth)
        elif _is_code(value):
            self._follow_variables(value, depth)
        elif (container := _entries_of(value)) is not None:
            is_listed = len(container) <= MOST_ENTRIES and not isinstance(container, set)
            keys = () if not is_listed else container if hasattr(container, "keys") else range(len(container))
            keys = [key for key in keys if not _is_pythons_own(value, key)]
            self._watch(owner, container, keys)
            for key in keys:
                self._follow(owner, container[key], depth - 1)

    def _follow_variables(self, function: Any, depth: int) -> None:
        places = [(function.__globals__, name) for name in _names_in(function.__code__) & function.__globals__.keys()]
        cells = _Cells(function)
        places += [(cells, name) for name in function.__code__.co_freevars]
        for holder, name in places:
            self._places.append((function.__name__, holder, name))
            self._follow(function.__name__, holder[name], depth - 1)


class _Cells:
    """The variables of a closure, by name."""

    def __init__(self, function: Any) -> None:
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents
        except ValueError:  # It has not been assigned yet.
            return None


def _is_code(value: Any) -> bool:
    return inspect.isfunction(value) and is_users(value)


def _is_pythons_own(value: Any, key: Any) -> bool:
    """Such as a class's ``__doc__``. Its ``__call__`` is the user's code, but its constructor is never traced."""
    return isinstance(value, type) and key.startswith("__") and (key == "__init__" or not _is_code(vars(value)[key]))


def _entries_of(value: Any) -> Any:
    if isinstance(value, (*_CONTAINERS, tuple)):
        return value
    if isinstance(value, type):
        return vars(value) if is_users(value) else None
    is_settings = hasattr(value, "__dict__") and not callable(value) and not inspect.ismodule(value)
    return vars(value) if is_settings and is_users(type(value)) else None


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if inspect.iscode(each)))


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it or a module inside it, or taking a gradient, runs functions that were registered for that."""
    tables = nn.modules.module
    return (
        any(getattr(tables, f"_global{kind}") for kind in _MODULE_HOOKS)
        or any(getattr(each, kind) for each in module.modules() for kind in _MODULE_HOOKS)
        or any(each._backward_hooks or each._post_accumulate_grad_hooks for each in module.parameters())
    )
