"""``Program``: a trace as the source of a library, and the plan by which its kernels and torch's calls then run."""

import collections
import copy
import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from alf_lite.compile.cpp.arrays import Array
from alf_lite.compile.cpp.fusion import fused
from alf_lite.compile.cpp.lowering import lowered
from alf_lite.compile.cpp.source import Kernel, kernel_of
from alf_lite.compile.cpp.steps import Buffer, Repeat, Step, TorchCall
from alf_lite.compile.tracer import Trace

_LINE = 64
# With less work than this, waking a thread takes longer than it saves.
_CYCLES_A_THREAD = 1500
_FAULTS = {1: (IndexError, "an index is out of range"), 2: (ZeroDivisionError, "an integer is divided by zero")}


class Program:
    """Steps that do the same share a kernel, so ``source`` does not grow with the length of a sequence."""

    def __init__(self, trace: Trace) -> None:
        steps, self.outputs = lowered(trace)
        loops = [each if isinstance(each, Repeat) else Repeat(1, [each]) for each in fused(steps)]
        self.offsets, self.nbytes = _arranged([step for loop in loops for step in loop.steps])
        made = {step: step if isinstance(step, TorchCall) else kernel_of(step) for loop in loops for step in loop.steps}
        #: The kernels and torch's calls, each once; and their indices in the order in which they run.
        self.steps, places = [*made.values()], {step: place for place, step in enumerate(made)}
        self.order = [place for loop in loops for place in [places[step] for step in loop.steps] * loop.count]
        self.layouts, self.arguments = trace.layouts, len(trace.used)
        bodies = sorted({each.body for each in self.steps if isinstance(each, Kernel)})
        self.bodies = {body: index for index, body in enumerate(bodies)}
        self.cycles = sum(getattr(self.steps[place], "cycles", 0) for place in self.order)

    @functools.cached_property
    def source(self) -> str:
        signature = "static void kernel_{}(char* const* p, long from, long to)"
        functions = [f"{signature.format(index)} {{\n{body}\n}}" for body, index in self.bodies.items()]
        table = f"Kernel* const kernels[] = {{{''.join(f'kernel_{index}, ' for index in self.bodies.values())}0}};\n"
        return "\n".join([Path(__file__).with_name("prelude.h").read_text(), *functions, table])


def _arranged(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """Where each of the program's own buffers lies in one block. One takes the place that was freed last, if it can."""
    used = [dict.fromkeys(each for each in (*step.reads(), *step.writes()) if each.slot is None) for step in steps]
    last = {buffer: place for place, buffers in enumerate(used) for buffer in buffers}
    offsets, free, total = dict[Buffer, int](), collections.defaultdict[int, list[int]](list), 0
    for place, buffers in enumerate(used):
        # An odd number of cache lines keeps buffers from competing for the same ones.
        sizes = {buffer: (-(-buffer.nbytes // _LINE) | 1) * _LINE for buffer in buffers}
        for buffer, size in sizes.items():
            if buffer not in offsets and buffer.is_temporary and free[size]:
                offsets[buffer] = free[size].pop()
            elif buffer not in offsets:
                offsets[buffer], total = total, total + size
        for buffer, size in sizes.items():
            if buffer.is_temporary and last[buffer] == place:
                free[size].append(offsets[buffer])
    return offsets, total


class LoadedProgram:
    """Call it with the trace's inputs. Its memory and its outputs are its own, and the next call writes into them."""

    def __init__(self, program: Program, library: Path) -> None:
        self._run = ctypes.CDLL(str(library)).run
        self._layouts, self._arguments, self._offsets = program.layouts, program.arguments, program.offsets
        self._outputs = [torch.empty(each.shape, dtype=each.dtype) for each in program.outputs]
        self._memory = torch.zeros(program.nbytes, dtype=torch.uint8)
        for buffer, offset in program.offsets.items():
            if buffer.number:
                self._memory.numpy()[offset : offset + buffer.nbytes] = [*buffer.number]
        # The addresses of the inputs, the outputs and that memory.
        self._bases: Any = (ctypes.c_int64 * (len(self._layouts) + len(self._outputs) + 1))()
        self._bases[len(self._layouts) :] = [*map(Tensor.data_ptr, (*self._outputs, self._memory))]
        self._addresses, self._stages = [0] * len(self._layouts), list[Any]()
        parts = [
            self._caller(each) if isinstance(each, TorchCall) else self._plan_of(each, program)
            for each in program.steps
        ]
        for part in map(parts.__getitem__, program.order):
            if isinstance(part, list) and self._stages and isinstance(self._stages[-1], list):
                self._stages[-1] += part
            else:
                self._stages.append(copy.copy(part))
        self._stages = [self._runner(each) if isinstance(each, list) else each for each in self._stages]

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        if (addresses := [*map(Tensor.data_ptr, inputs)]) != self._addresses:
            if addresses[self._arguments :] != self._addresses[self._arguments :]:  # The caller checks its arguments.
                self._check_moved(inputs, addresses)
            self._bases[: len(inputs)] = self._addresses = addresses
        for stage in self._stages:
            if fault := stage(inputs):
                kind, cause = _FAULTS[fault]
                raise kind(f"{cause} in compiled code. With TrainerConfig.compile = False, the traceback shows where.")
        return self._outputs

    def _check_moved(self, inputs: list[Tensor], addresses: list[int]) -> None:
        for given, new, old, (shape, _, dtype) in zip(inputs, addresses, self._addresses, self._layouts, strict=True):
            if new != old and (given.shape != shape or given.dtype != dtype or not given.is_cpu):
                raise RuntimeError(f"a tensor of shape {(*shape,)} that compiled code uses has been given other data.")

    def _plan_of(self, kernel: Kernel, program: Program) -> list[int]:
        """All threads share a kernel, or none do. Each then finds the rows of the last kernel in its own cache."""
        team = torch.get_num_threads()
        threads = min(team, kernel.parts) if kernel.cycles >= team * _CYCLES_A_THREAD else 1
        plan = [program.bodies[kernel.body], kernel.parts, threads, len(kernel.operands)]
        for buffer, offset in kernel.operands:
            plan += len(self._bases) - 1 if buffer.slot is None else buffer.slot, self._offsets.get(buffer, 0) + offset
        return plan

    def _runner(self, plan: list[int]) -> Callable[[list[Tensor]], int]:
        run, table, bases = self._run, np.ctypeslib.as_ctypes(np.array([*plan, -1], np.int64)), self._bases
        return lambda _: run(table, bases)

    def _caller(self, call: TorchCall) -> Callable[[list[Tensor]], None]:
        """Tensors over the program's own memory are made once, and those over the inputs at each call."""

        def own(array: Any) -> Any:
            is_own = isinstance(array, Array) and array.buffer.slot is None
            return _tensor_over(self._memory, self._offsets[array.buffer], array) if is_own else array

        given, results = fx.node.map_aggregate((call.given, call.results), own)
        operation, has_inputs = call.operation, any(each.buffer.slot is not None for each in call.arrays)

        if fill := _in_place(operation, given[0], results):

            def draw(inputs: list[Tensor]) -> None:
                fill()

            return draw

        def run(inputs: list[Tensor]) -> None:
            def outer(array: Any) -> Any:
                slot = array.buffer.slot if isinstance(array, Array) else None
                return array if slot is None else _tensor_over(inputs[slot], 0, array)

            arguments, keywords = fx.node.map_aggregate(given, outer) if has_inputs else given
            found = operation(*arguments, **keywords)
            for result, values in zip(results, found if isinstance(found, tuple | list) else [found], strict=False):
                if result is not None:
                    result.copy_(values)

        return run


def _in_place(operation: Any, arguments: Sequence[Any], results: Sequence[Any]) -> Callable[[], Any] | None:
    """The same random draw straight into its result, which takes a quarter of the time for a few numbers."""
    name, result = str(operation), results[0] if results else None
    if not (isinstance(result, Tensor) and result.is_contiguous()):
        return None
    if name == "aten.randint.default":
        return functools.partial(result.random_, 0, arguments[0])
    if name == "aten.randint.low":
        return functools.partial(result.random_, *arguments[:2])
    kind = name.removesuffix(".default").removesuffix("_like")
    return {"aten.rand": result.uniform_, "aten.randn": result.normal_}.get(kind)


def _tensor_over(memory: Tensor, start: int, array: Array) -> Tensor:
    offset = (memory.storage_offset() * memory.itemsize + start + array.offset) // array.dtype.itemsize
    result: Any = torch.empty(0, dtype=array.dtype)
    return result.set_(memory.untyped_storage(), offset, array.shape, array.strides)
