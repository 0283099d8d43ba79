"""The ways to run a traced graph: as compiled C++, as a CUDA graph, or one operation after another."""

import contextlib
import functools
import gc
import hashlib
import logging
import operator
import os
import pickle
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from alf_lite.compile.tracer import Trace
from alf_lite.errors import WorkerError
from alf_lite.ops import devices

_aten = torch.ops.aten
# A matrix product is thin if one of its three sizes is at most this.
_THIN = 8
# tanh(x) = x P(x^2) / Q(x^2), fitted for the least relative error up to 8. In float32 it is off by at most 3.1e-7.
_TANH_P = (1.52923639e-08, 2.19390585e-05, 0.00357430945, 0.134467921, 1.0)
_TANH_Q = (8.54765603e-07, 0.00034157122, 0.0261747892, 0.467801214, 1.0)
_OPTIONS = {
    # Random numbers come from torch's own generator, so they are the ones that eager code would draw.
    "fallback_random": True,
    "size_asserts": False,
    "cpp.enable_floating_point_contract_flag": "fast",
    # Below this many elements, waking a second thread takes longer than the work.
    "cpp.min_chunk_size": 8192,
}

#: Takes the graph's inputs, and returns outputs that the next call leaves alone.
Runner = Callable[[list[Tensor]], Sequence[Tensor]]

_uncompiled = [False]
_log = logging.getLogger(__name__)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Calling the library costs more than a thin product does."""
    (rows, inner), columns = left.shape, right.shape[1]
    if left.dtype != torch.float32 or min(rows, inner, columns) > _THIN or not inner:
        return left.mm(right)
    if inner <= _THIN < columns:
        laid_out = _stored(right)
        return functools.reduce(operator.add, (left[:, index, None] * laid_out[index] for index in range(inner)))
    if columns <= _THIN:
        return torch.stack([(left * column).sum(1) for column in _stored(right.T)], 1)
    if rows * inner * columns <= 2**17:
        return (left[:, :, None] * right).sum(1)
    return product(right.T, left.T).T.contiguous()


def product_plus(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """The bias is added in the loop that follows, which saves copying it into the result first."""
    return alpha * product(left, right) + beta * bias if beta else alpha * product(left, right)


def tanh(values: Tensor) -> Tensor:
    """The library's takes as long as the layer before it."""
    if values.dtype != torch.float32:
        return values.tanh()
    within = values.clamp(-8, 8)
    return (within * _polynomial(_TANH_P, within * within) / _polynomial(_TANH_Q, within * within)).clamp(-1, 1)


def embedding(table: Tensor, indices: Tensor, *options: Any) -> Tensor:
    """Otherwise the compiler would work out the table and the indices again for each number that it looks up."""
    return _aten.embedding.default(_stored(table), _stored(indices), *options)


def _picking(operation: Any) -> Callable[..., Tensor]:
    """Frames are picked whole. Otherwise the compiler would work out where each byte lies, one byte at a time."""

    def picked(values: Tensor, *indices: Any) -> Tensor:
        result = operation(values, *indices)
        return _stored(result) if values.dtype == torch.uint8 and values.ndim > 2 else result

    return picked


def _polynomial(coefficients: Sequence[Any], values: Tensor) -> Any:
    return functools.reduce(lambda total, each: total * values + each, coefficients)


def _stored(values: Tensor) -> Tensor:
    """as_strided has the compiler lay them out in memory, so that a loop reads them a vector at a time."""
    copy = values.clone(memory_format=torch.contiguous_format)
    return copy.as_strided(copy.shape, copy.stride())


def _adam(decoupled: bool, *lists: list[Tensor], **settings: Any) -> None:
    devices.adam_step(decoupled, *lists[:4], lists[5], fused=False, **settings)


BY_OPERATION: dict[Any, Any] = {
    **dict.fromkeys((_aten._fused_adam_.default, _aten._fused_adam_.tensor_lr), lambda *a, **k: _adam(False, *a, **k)),
    **dict.fromkeys((_aten._fused_adamw_.default, _aten._fused_adamw_.tensor_lr), lambda *a, **k: _adam(True, *a, **k)),
    _aten._foreach_norm.Scalar: lambda tensors, *_: [each.norm() for each in tensors],
    _aten.mm.default: product,
    _aten.addmm.default: product_plus,
    _aten.embedding.default: embedding,
    **{operation: _picking(operation) for operation in (_aten.index_select.default, _aten.index.Tensor)},
    _aten.tanh.default: tanh,
    _aten.tanh_.default: lambda values: values.copy_(_stored(tanh(values))),
}


@dataclass(frozen=True)
class _Node:
    name: str


def is_installed() -> bool:
    return shutil.which(os.environ.get("CXX", "c++")) is not None


def library_of(trace: Trace) -> Path:
    """Where its code is, or will be, kept. That is made for one processor, release of torch and number of threads."""
    machine = platform.platform(), sorted(torch.cpu.get_capabilities().items())
    made_for = machine, torch.__version__, [Path(each).read_bytes() for each in (__file__, devices.__file__)]
    name = hashlib.sha256(repr((trace.text, torch.get_num_threads(), made_for)).encode()).hexdigest()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "alf_lite", name[:32], "program.so")


def compile_library(trace: Trace) -> None:
    folder = library_of(trace).parent
    folder.parent.mkdir(parents=True, exist_ok=True)
    steps = [
        (each.name, each.op, str(each.target), fx.node.map_aggregate((each.args, each.kwargs), _named))
        for each in trace.graph.nodes
    ]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        done = subprocess.run(
            [sys.executable, "-c", f"from {__name__} import _main; _main()"],
            input=pickle.dumps((steps, trace.layouts, torch.get_num_threads(), Path(scratch))),
            capture_output=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        if done.returncode:
            raise WorkerError(done.stderr.decode(errors="replace")[-600:])
        try:
            Path(scratch, "kept").rename(folder)
        except OSError:
            if not folder.exists():  # Otherwise another process was first.
                raise


def _named(value: Any) -> Any:
    """A memory format would be pickled as a member of whichever module has imported torch, such as a script."""
    if isinstance(value, torch.memory_format):
        return _Node(str(value))
    return _Node(value.name) if isinstance(value, fx.Node) else value


def _main() -> None:
    """The compiler runs in a process of its own, so that a run holds none of its memory."""
    from torch._inductor import aot_compile

    steps, layouts, threads, scratch = pickle.load(sys.stdin.buffer)
    torch.set_num_threads(threads)
    formats = (each for each in vars(torch).values() if isinstance(each, torch.memory_format))
    graph, nodes = fx.Graph(), dict[_Node, Any]({_Node(str(each)): each for each in formats})
    for name, kind, target, given in steps:
        if kind == "call_function":
            is_torch = target.startswith("aten.")
            target = functools.reduce(getattr, target.split("."), torch.ops) if is_torch else operator.getitem
        given = fx.node.map_aggregate(given, lambda each: nodes[each] if isinstance(each, _Node) else each)
        nodes[_Node(name)] = graph.create_node(kind, BY_OPERATION.get(target, target), *given)
    inputs = [torch.empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layouts]
    options = {**_OPTIONS, "aot_inductor.output_path": str(scratch / "built" / "program.so")}
    with torch.no_grad():
        library = Path(str(aot_compile(fx.GraphModule({}, graph), tuple(inputs), options=options)))
    (kept := scratch / "kept").mkdir()
    for calls in library.parent.glob("*.wrapper.json"):  # The operations that the library leaves to torch.
        calls.rename(kept / "program.json")
    library.rename(kept / "program.so")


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


def runner_for(trace: Trace, device: torch.device, waiting: Callable[[], AbstractContextManager[None]]) -> Runner:
    """``waiting`` is entered if the compiler has to run."""
    if needs_compiler(device):
        if not (library := library_of(trace)).exists():
            with waiting():
                compile_library(trace)
        return torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1).run
    module = fx.GraphModule({}, trace.graph)
    if hasattr(torch.get_device_module(device), "CUDAGraph"):
        return _CudaGraph(module, len(trace.used), device)
    return torch.no_grad()(lambda inputs: module.forward(*inputs))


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
            return [each.clone() for each in self._outputs]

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
