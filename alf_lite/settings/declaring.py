"""``configurable``: how a class or function declares settings."""

from collections.abc import Callable
from typing import Any

import gin

from alf_lite.checks.arguments import Function, checking_arguments


def configurable(target: Function) -> Function:
    """``gin.configurable``, which also checks each argument against its annotation, from a conf or from Python.

    It knows numbers, booleans, strings, ``None``, callables, schedules, and lists, tuples and unions of those.
    ``Annotated[float, Range(0, 1)]`` adds a range.

    Args:
        target: a class or a function.
    """
    return configurable_in(target.__module__)(target)


def configurable_in(module: str) -> Callable[[Function], Function]:
    """The same, for one whose full name in a conf starts with another module's."""

    def register(target: Any) -> Any:
        if not isinstance(target, type):
            target = checking_arguments(target)
        elif "__init__" in vars(target):
            target.__init__ = checking_arguments(target.__init__)  # type: ignore[misc]
        return gin.configurable(module=module)(target)

    return register
