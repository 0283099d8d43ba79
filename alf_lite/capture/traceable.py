"""Which code may be recorded."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

_TRUSTED = {"alf_lite", "torch", "gin", "abc", "builtins", "dataclasses", "typing"}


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
    return not any(is_users(type(part)) for part in parts)


def is_declared(part: Any) -> bool:
    """Whether a class of the user's has declared it traceable."""
    return is_users(type(part)) and getattr(part, "traceable", None) is True and not _undeclared(type(part))


def _objection(part: Any, is_covered: bool) -> str | None:
    is_covered = is_covered and not hasattr(part, "rollout_step")
    if getattr(part, "traceable", None) is False:
        return f"{type(part).__name__} is not traceable"
    if not is_covered and (kind := _undeclared(type(part))):
        return f"{kind.__name__} does not declare traceable = True"
    if not isinstance(part, nn.Module):
        return None
    if any(_is_replaced(part, name) for name in vars(part)):
        return f"a {type(part).__name__} has a method that was replaced"
    is_covered = is_covered or is_declared(part)
    return next(filter(None, (_objection(child, is_covered) for child in part.children())), None)


def _undeclared(kind: type) -> type | None:
    """The class nearest to ``kind`` that has methods by the user, unless a declaration comes first."""
    for base in kind.__mro__:
        if is_users(base) and "traceable" in vars(base):
            return None
        members = [
            each.fget if isinstance(each, property) else each for name, each in vars(base).items() if name != "__init__"
        ]
        if any(inspect.isroutine(each) and (is_users(base) or _is_patch(each, base)) for each in members):
            return base
    return None


def _is_patch(member: Any, kind: type) -> bool:
    """Whether the user has put it into one of our classes."""
    return kind.__module__.startswith("alf_lite") and inspect.isfunction(member) and is_users(member)


def is_users(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in _TRUSTED


def _is_replaced(part: Any, name: str) -> bool:
    return callable(vars(part)[name]) and inspect.isfunction(getattr(type(part), name, None))
