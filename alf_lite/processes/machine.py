"""What the machine offers: cores, memory, a device and its random generators."""

import contextlib
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from alf_lite.checks.errors import UserError


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_of(device: torch.device) -> int:
    """In bytes: the free memory of a GPU, or all the memory of the host."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_fits(what: str, steps: int, step_bytes: int, device: torch.device, remedy: str) -> None:
    available = memory_of(device)
    if steps * step_bytes > available:
        raise UserError(
            f"{what} needs {steps * step_bytes / 1e9:,.1f} GB ({steps:,} steps of {step_bytes:,} bytes), but "
            f"{device} has {available / 1e9:,.1f} GB. {remedy}"
        )


def resolve_device(name: str) -> torch.device:
    """``"auto"`` is CUDA where there is one, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"device {name!r} cannot be used ({str(error).splitlines()[0]}). Try 'auto'.") from None


def torch_threads(count: int) -> contextlib.AbstractContextManager[None]:
    """Run torch on ``count`` threads, but at most one a core; 0 means one a core."""
    before, count = torch.get_num_threads(), 1 if count == 1 else min(count or sys.maxsize, available_cores())
    return contextlib.nullcontext() if count == before else _threads_within(count, before)


@contextlib.contextmanager
def _threads_within(count: int, before: int) -> Iterator[None]:
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Generators:
    """Within ``with``, Python, NumPy and torch draw from a stream of this object's own, which starts as a copy."""

    def __init__(self) -> None:
        self._state: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *error: object) -> None:
        self._swap()

    def _swap(self) -> None:
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        state, self._state = self._state, (random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda)
        if state:
            random.setstate(state[0])
            np.random.set_state(state[1])
            torch.set_rng_state(state[2])
            torch.cuda.set_rng_state_all(state[3])
