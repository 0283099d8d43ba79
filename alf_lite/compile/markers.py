"""The two marks for Python that a compiled function still needs at each call. Otherwise they just call it."""

from collections.abc import Callable
from typing import Any, TypeVar

Choice = TypeVar("Choice")

#: The ``Tracer`` that is watching, if there is one.
tracer: Any = None


def on_host(function: Callable[[], Any]) -> Any:
    """Call ``function`` now, and before each compiled run. It may count, or return a number or a tensor of fixed shape.

    While tracing, a number comes back as a tensor. The function must not read what the traced call computes.
    """
    return function() if tracer is None else tracer.on_host(function)


def branch(function: Callable[[], Choice], eager: bool = False) -> Choice:
    """What ``function`` returns, for an ``if``. Each answer gets a trace of its own, so there must be few.

    A compiled run asks it before the functions of ``on_host``. With ``eager``, a true answer keeps the call eager.
    """
    return function() if tracer is None else tracer.branch(function, eager)
