"""What the machine offers: cores, memory and a device."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from alf_lite.errors import UserError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_of(device: torch.device) -> int:
    """In bytes: the free memory of a GPU, or as much of the host's memory as this process may take."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    page = os.sysconf("SC_PAGE_SIZE")
    limits = [os.sysconf("SC_PHYS_PAGES") * page]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # With no limit, the file is missing or says "max".
            limits.append(int(Path(file).read_text()))
    if sys.platform == "linux":
        import resource

        if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(max(0, address_space - page * int(Path("/proc/self/statm").read_text().split()[0])))
    return min(limits)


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
