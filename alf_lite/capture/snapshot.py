"""``Snapshot``: whether the Python values that a recording read have changed since."""

import collections
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from alf_lite.capture.traceable import is_users

_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}


_REQUIRES_GRAD = operator.attrgetter("requires_grad")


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
    own, users = vars(part), is_users(type(part))
    inner = [(name, each) for name, each in own.items() if isinstance(each, dict | list | set | collections.deque)]
    return [own, *(each for name, each in inner if (each if name in _OF_EVERY_MODULE else users))]


def _keys_of(container: Any) -> Iterable[Any]:
    if isinstance(container, dict):
        return [key for key in container if key not in _OF_EVERY_MODULE]
    return () if isinstance(container, set) else range(len(container))
