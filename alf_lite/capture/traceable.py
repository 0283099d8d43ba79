"""Which code may be recorded, and whether the Python values that it read have changed since."""

import collections
import inspect
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from alf_lite.ops import torch_private

_TRUSTED = {"alf_lite", "torch", "gin", "abc", "builtins", "dataclasses", "typing"}
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def objection(root: nn.Module, others: Iterable[Any] = ()) -> str | None:
    """Why an algorithm, with its modules and ``others`` such as its optimizers, may not be recorded; or ``None``.

    A class of the user's needs ``traceable = True``. An algorithm's declaration covers its parts, apart from the
    algorithms inside it, and a subclass that has methods of its own must declare it again.
    """
    return next(
        filter(None, (_objection(each, is_declared(root) and each is not root) for each in (root, *others))), None
    )


def is_built_in(parts: Iterable[Any]) -> bool:
    """Whether none of them is of a class of the user's."""
    return not any(_is_users(type(part)) for part in parts)


def is_declared(part: Any) -> bool:
    """Whether a class of the user's has declared it traceable."""
    return _is_users(type(part)) and getattr(part, "traceable", None) is True and not _undeclared(type(part))


def _objection(part: Any, is_covered: bool) -> str | None:
    is_covered = is_covered and not hasattr(part, "rollout_step")
    if getattr(part, "traceable", None) is False:
        return f"{type(part).__name__} is not traceable"
    if not is_covered and (kind := _undeclared(type(part))):
        return f"{kind.__name__} does not declare traceable = True"
    if not isinstance(part, nn.Module):
        return None
    is_covered = is_covered or is_declared(part)
    if not is_covered and (torch_private.has_hooks(part) or any(_is_replaced(part, name) for name in vars(part))):
        return f"a {type(part).__name__} has a hook, or a method that was replaced"
    return next(filter(None, (_objection(child, is_covered) for child in part.children())), None)


def _undeclared(kind: type) -> type | None:
    """The class nearest to ``kind`` that has methods by the user, unless a declaration comes first."""
    for base in kind.__mro__:
        if _is_users(base) and "traceable" in vars(base):
            return None
        members = [
            each.fget if isinstance(each, property) else each for name, each in vars(base).items() if name != "__init__"
        ]
        if any(inspect.isroutine(each) and (_is_users(base) or _is_patch(each, base)) for each in members):
            return base
    return None


def _is_patch(member: Any, kind: type) -> bool:
    """Whether the user has put it into one of our classes."""
    return kind.__module__.startswith("alf_lite") and inspect.isfunction(member) and _is_users(member)


def _is_users(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in _TRUSTED


def _is_replaced(part: Any, name: str) -> bool:
    return inspect.isfunction(getattr(type(part), name, None))


class Snapshot:
    """The attributes of some objects, and of all the modules inside them, as they are now."""

    def __init__(self, parts: Sequence[Any]) -> None:
        parts = [each for part in parts for each in (part.modules() if isinstance(part, nn.Module) else [part])]
        owned = [(part, container) for part in parts for container in _containers(part)]
        places = [(part, each, key) for part, each in owned for key in _keys_of(each)]
        self._owners, self._holders, self._keys = map(list, zip(*places, strict=True))
        self._owned, self._containers = owned, [container for _, container in owned]
        self._values, self._sizes = [*map(operator.getitem, self._holders, self._keys)], [*map(len, self._containers)]
        self._weights = [each for each in self._values if isinstance(each, nn.Parameter)]
        self._flags = [*map(_REQUIRES_GRAD, self._weights)]

    def is_current(self) -> bool:
        if [*map(len, self._containers)] != self._sizes or [*map(_REQUIRES_GRAD, self._weights)] != self._flags:
            return False
        try:
            now = map(operator.getitem, self._holders, self._keys)
            return all(map(operator.is_, now, self._values)) or self.change() is None
        except KeyError:
            return False

    def change(self) -> str | None:
        """The name of something that differs. A tensor differs from an equal one, since a recording holds only one."""
        for (owner, container), size in zip(self._owned, self._sizes, strict=True):
            if len(container) != size:
                return f"what {type(owner).__name__} holds"
        for owner, holder, key, old in zip(self._owners, self._holders, self._keys, self._values, strict=True):
            new = holder.get(key) if isinstance(holder, dict) else holder[key]
            if new is not old and not (type(new) is type(old) and isinstance(new, int | float | str) and new == old):
                return f"{type(owner).__name__}.{key}" if isinstance(key, str) else f"what {type(owner).__name__} holds"
        return None


def _containers(part: Any) -> list[Any]:
    """A module keeps its parameters, buffers and children in dicts, and a user's may keep anything in a container."""
    own, users = vars(part), _is_users(type(part))
    inner = [(name, each) for name, each in own.items() if isinstance(each, dict | list | set | collections.deque)]
    return [own, *(each for name, each in inner if (each if name in _OF_EVERY_MODULE else users))]


def _keys_of(container: Any) -> Iterable[Any]:
    if isinstance(container, dict):
        return [key for key in container if key not in _OF_EVERY_MODULE]
    return () if isinstance(container, set) else range(len(container))
