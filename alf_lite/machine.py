"""What the machine offers: cores, memory, a device and its random generators."""

import contextlib
import os
import sys
from collections.abc import Iterator

import torch

from alf_lite.errors import UserError


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_bytes(device: torch.device) -> int:
    """The free memory of a GPU, or all the memory of the host."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def resolve_device(name: str) -> torch.device:
    """``"auto"`` is CUDA where there is one, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"device {name!r} cannot be used ({str(error).splitlines()[0]}). Try 'auto'.") from None


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Run torch on ``count`` threads, but at most one a core; 0 means one a core."""
    before, count = torch.get_num_threads(), 1 if count == 1 else min(count or sys.maxsize, available_cores())
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def generators_kept() -> contextlib.AbstractContextManager[None]:
    """Whatever the block draws from torch, what is drawn after it stays the same."""
    return torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])
