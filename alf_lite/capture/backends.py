"""The ways to run a recorded graph: as compiled C++, as a CUDA graph, or one operation after another."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from alf_lite.capture import compiler
from alf_lite.capture.recording import Recording
from alf_lite.ops import torch_private

#: Takes the graph's inputs, and returns outputs that the next call leaves alone.
Runner = Callable[[list[Tensor]], Sequence[Tensor]]

_uncompiled = [False]


def needs_compiler(device: torch.device) -> bool:
    return device.type == "cpu" and not _uncompiled[-1]


@contextlib.contextmanager
def without_compiler() -> Iterator[None]:
    """Within the block, a CPU replays graphs uncompiled. That is no quicker than eager code, but shows what they do."""
    _uncompiled.append(True)
    try:
        yield
    finally:
        _uncompiled.pop()


def runner_for(
    recording: Recording, device: torch.device, waiting: Callable[[], contextlib.AbstractContextManager[Any]]
) -> Runner:
    """``waiting`` is entered if the compiler has to run."""
    if needs_compiler(device):
        if not (library := compiler.library_of(recording)).exists():
            with waiting():
                compiler.compile_library(recording)
        return torch_private.load_library(str(library))
    module = fx.GraphModule({}, recording.graph)
    if device.type == "cuda":
        return _CudaGraph(module, len(recording.used), device)
    return torch.no_grad()(lambda inputs: module.forward(*inputs))


class _CudaGraph:
    """The first ``count`` inputs are copied to fixed addresses; the others never move."""

    def __init__(self, module: fx.GraphModule, count: int, device: torch.device) -> None:
        self._module, self._count, self._device = module, count, device
        self._graph: torch.cuda.CUDAGraph | None = None

    @torch.no_grad()
    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        with torch.cuda.device(self._device):
            if self._graph is None:
                return self._run_and_capture(inputs)
            for fixed, given in zip(self._arguments, inputs, strict=False):
                fixed.copy_(given)
            self._graph.replay()
            return [each.clone() for each in self._outputs]

    def _run_and_capture(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Libraries allocate their workspaces for a stream when they first run on it. Capturing executes nothing."""
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._arguments = [each.clone() for each in inputs[: self._count]]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            results = self._module.forward(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        # Other threads, such as a simulator's, may use the device meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = self._module.forward(*self._arguments, *inputs[self._count :])
        self._graph = graph
        return results
