"""The ways to run a traced graph: as compiled C++, as a CUDA graph, or one operation after another."""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from alf_lite.compile.cpp.library import Library, compiler
from alf_lite.compile.cpp.program import LoadedProgram, Program
from alf_lite.compile.tracer import Trace, size_of

# Estimates for a quick core, in seconds: compiling a library and each of its kernels; an eager operation, and a cycle.
_A_LIBRARY, _A_KERNEL, _AN_OPERATION, _A_CYCLE = 0.15, 0.009, 7e-6, 1.1e-9

#: Takes the graph's inputs, and returns outputs that the next call may write into.
Runner = Callable[[list[Tensor]], Sequence[Tensor]]

_uncompiled = [False]
_log = logging.getLogger(__name__)


class Preparation(NamedTuple):
    """``runner`` waits for the compiler. The seconds, of that and of an eager call, come from the trace alone."""

    runner: Callable[[], Runner]
    seconds: float = 0.0
    eager_seconds: float = 0.0


def is_installed() -> bool:
    return compiler() is not None


def needs_compiler(device: torch.device) -> bool:
    return device.type == "cpu" and not _uncompiled[-1]


@contextlib.contextmanager
def without_compiler() -> Iterator[None]:
    """Within the block, a CPU runs graphs uncompiled. That is no quicker than eager code, but shows what they do."""
    _uncompiled.append(True)
    try:
        yield
    finally:
        _uncompiled.pop()


def prepare(trace: Trace, device: torch.device) -> Preparation:
    """Start the compiler, if the device needs one."""
    if needs_compiler(device):
        library = Library((program := Program(trace)).source)
        seconds = _A_LIBRARY + _A_KERNEL * len(program.bodies)
        eager_seconds = _AN_OPERATION * size_of(trace.graph, as_run=True) + _A_CYCLE * program.cycles
        return Preparation(lambda: LoadedProgram(program, library.finished()), seconds, eager_seconds)
    module = fx.GraphModule({}, trace.graph)
    if hasattr(torch.get_device_module(device), "CUDAGraph"):
        return Preparation(lambda: _CudaGraph(module, len(trace.used), device))
    return Preparation(lambda: torch.no_grad()(lambda inputs: module.forward(*inputs)))


class _CudaGraph:
    """The first ``count`` inputs are copied to fixed addresses. If one of the others moves, it is captured again."""

    def __init__(self, module: fx.GraphModule, count: int, device: torch.device) -> None:
        self._module, self._count, self._device = module, count, device
        self._cuda: Any = torch.get_device_module(device)
        self._addresses: list[int] | None = None
        self._has_failed = False

    @torch.no_grad()
    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        if self._has_failed:
            return self._module.forward(*inputs)
        with self._cuda.device(self._device):
            if (addresses := [*map(Tensor.data_ptr, inputs[self._count :])]) != self._addresses:
                self._addresses = addresses
                return self._run_and_capture(inputs)
            for fixed, given in zip(self._arguments, inputs, strict=False):
                fixed.copy_(given)
            self._graph.replay()
            return self._outputs

    def _run_and_capture(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Libraries allocate their workspaces for a stream when they first run on it. Capturing executes nothing."""
        cuda = self._cuda
        stream, self._graph = cuda.Stream(), cuda.CUDAGraph()
        self._arguments = [each.clone() for each in inputs[: self._count]]
        stream.wait_stream(cuda.current_stream())
        # A capture that fails does not switch back from its stream.
        with cuda.stream(stream), contextlib.ExitStack() as stack:
            results = self._module.forward(*inputs)
            if gc.isenabled():  # Freeing another graph, such as an earlier run's, is an error during a capture.
                gc.disable()
                stack.callback(gc.enable)
            try:
                # Other threads, such as a simulator's, may use the device meanwhile.
                with cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                    self._outputs = self._module.forward(*self._arguments, *inputs[self._count :])
            except RuntimeError as error:  # Some kernels wait for the device, as that of torch.normal does.
                _log.warning("a CUDA graph could not be captured, so its operations run one by one: %s", error)
                self._has_failed = True
        cuda.current_stream().wait_stream(stream)
        return results
