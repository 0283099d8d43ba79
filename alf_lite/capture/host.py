"""The Python that a captured function still needs at each call. Outside a recording, these only call their function."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Choice = TypeVar("Choice")

#: The ``Recorder`` that is watching, if there is one.
recorder: Any = None


def is_recording() -> bool:
    """Whether this call is being recorded, by ``capture`` or by ``torch.compile``."""
    return recorder is not None or torch.compiler.is_compiling()


def on_host(function: Callable[[], Any]) -> Any:
    """Call ``function`` now, and before each replay. It may count, or return a number or a tensor of a fixed shape.

    In a recording, a number comes back as a tensor. The function must not read what the recorded call computes.
    """
    return function() if recorder is None else recorder.on_host(function)


def branch(function: Callable[[], Choice]) -> Choice:
    """What ``function`` returns, for an ``if``. Each answer gets a recording of its own, so there must be few.

    A replay asks it first of all, before the functions of ``on_host``.
    """
    return function() if recorder is None else recorder.branch(function)


def refuse(reason: str) -> None:
    """Mark what is being recorded as something that cannot be replayed. The call itself goes on."""
    if recorder is not None:
        recorder.refuse(reason)


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether Python may look at its values without waiting for a device or spoiling a recording."""
    return tensor.is_cpu and not is_recording()
