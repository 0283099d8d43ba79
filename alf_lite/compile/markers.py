"""The marks for Python that a compiled function still needs at each call, and for a loop that is traced only once."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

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


def repeat(count: int, function: Callable[[Tensor], None], device: torch.device) -> None:
    """Call ``function`` so many times, with the turn's number in a tensor of shape ``[1]``. A trace holds one turn.

    So each turn must do the same, and take the same branches. It hands on what it makes by writing into older tensors.
    """
    turn = torch.zeros(1, dtype=torch.int64, device=device)

    def call() -> None:
        function(turn)
        turn.add_(1)

    if tracer is not None and count > 1:
        return tracer.repeat(count, call, turn)
    for _ in range(count):
        call()
