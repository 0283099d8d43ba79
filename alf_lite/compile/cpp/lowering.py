"""``lowered``: a trace as steps, with a loop for each operation that has a rule, and a call of torch for any other.

A rule gets ``out``, arrays that are laid out as the traced results were, and then the operation's arguments. It returns
the values for ``out``, or ``None`` once it has written them. An in-place or ``_foreach_`` form uses the same rule.
"""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from alf_lite.compile.cpp import elementwise, indexing, products, reductions
from alf_lite.compile.cpp.arrays import Array, apply, empty, span, widened, written
from alf_lite.compile.cpp.steps import Buffer, Repeat, Step, TorchCall, UnsupportedError
from alf_lite.compile.tracer import Layout, Repeated, Trace, written_by

RULES = {**elementwise.RULES, **reductions.RULES, **indexing.RULES, **products.RULES}
_signature = functools.cache(inspect.signature)


@dataclasses.dataclass(eq=False)
class _Storage:
    """``start`` is where its buffer began in torch's storage. It gets a new buffer when it is overwritten whole."""

    buffer: Buffer
    start: int


@dataclasses.dataclass(frozen=True)
class _Tensor:
    storage: _Storage
    layout: Layout

    @staticmethod
    def new(layout: Layout, slot: int | None = None) -> "_Tensor":
        return _Tensor(_Storage(Buffer(span(layout.shape, layout.strides, layout.dtype), slot), layout.offset), layout)

    @property
    def array(self) -> Array:
        (shape, strides, dtype, offset, _), buffer = self.layout, self.storage.buffer
        offset -= self.storage.start
        if (nbytes := span(shape, strides, dtype)) and not 0 <= offset <= buffer.nbytes - nbytes:
            raise UnsupportedError("it reaches beyond the memory of a tensor")
        return Array(buffer, dtype, shape, strides, offset)


def lowered(trace: Trace) -> tuple[list[Step], list[Array]]:
    """Also the outputs, whose slots follow those of the inputs."""
    known: dict[fx.Node, Any] = {}
    token, outputs = written.set(steps := list[Step]()), list[Array]()
    try:
        for slot, node in enumerate(trace.graph.nodes):
            if node.op == "placeholder":
                known[node] = _Tensor.new(node.meta["layout"], slot)
            elif node.op == "output":
                for values in _arrays(fx.node.map_arg(node.args[0], known.__getitem__)):
                    outputs.append(result := empty(values.shape, values.dtype))
                    result.buffer.slot = len(trace.layouts) + len(outputs) - 1
                    result.assign(values)
            else:
                known[node] = _lower(node, known)
    finally:
        written.reset(token)
    return steps, outputs


def _lower(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    operation: Any = node.target
    given: Any = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
    arguments, keywords = given
    if operation is operator.getitem:
        return arguments[0][arguments[1]]
    if isinstance(operation, Repeated):
        return _lower_repeated(operation, arguments)
    layouts, changed = node.meta["layout"], written_by(operation, arguments, keywords)
    listed = layouts if isinstance(layouts, list) else [layouts]
    if torch.Tag.inplace_view in operation.tags:
        if not layouts.is_view:
            raise UnsupportedError(f"it calls {operation}")
        known[node.all_input_nodes[0]] = result = _Tensor(arguments[0].storage, layouts)
        return result
    if changed:
        if any(each and each.shape != own.layout.shape for each, own in zip(listed, changed, strict=False)):
            raise UnsupportedError(f"{operation} resizes a tensor")
        results = changed
    else:
        results = [
            each and (_Tensor(arguments[0].storage, each) if each.is_view else _Tensor.new(each)) for each in listed
        ]
    if changed or not all(each and each.is_view for each in listed):
        steps, before = written.get(), [(each.storage, each.storage.buffer) for each in results if each]
        count = len(steps)
        try:
            _by_rule(operation, results, isinstance(layouts, list), arguments, keywords)
        except UnsupportedError:
            del steps[count:]
            for storage, buffer in before:
                storage.buffer = buffer
            arrays: list[Any] = []
            fx.node.map_aggregate(own := _arrays(given), lambda each: isinstance(each, Array) and arrays.append(each))
            steps.append(TorchCall(operation, own, arrays, _arrays(changed), [] if changed else _arrays(results)))
    return results if isinstance(layouts, list) or not results else results[0]


def _lower_repeated(loop: Repeated, given: Sequence[_Tensor]) -> None:
    for each in given:
        each.storage.buffer.is_shared = True
    nodes, steps = [*loop.graph.nodes], written.get()
    known, count = dict[fx.Node, Any](zip(nodes, given, strict=False)), len(steps)
    for node in nodes[len(given) : -1]:
        known[node] = _lower(node, known)
    steps[count:] = [Repeat(loop.count, steps[count:])]


def _by_rule(operation: Any, results: list[Any], are_several: bool, arguments: Any, keywords: Any) -> None:
    full, declared = operation.overloadpacket.__name__, operation._schema.arguments
    name, is_in_place = full.removeprefix("_foreach_").removesuffix("_"), full.endswith("_")
    if any(each.is_out for each in declared) or operation.__name__ in _OTHER_MEANINGS:
        raise UnsupportedError
    if name in ("_fused_adam", "_fused_adamw"):
        _called(_adam, name.endswith("w"), *_arrays(arguments), **_arrays(keywords))
    elif name in indexing.SCATTERS:
        target = results[0].array if is_in_place else results[0].array.assign(arguments[0].array)
        _called(indexing.SCATTERS[name], target, *_arrays(arguments[1:]), **_arrays(keywords))
    elif name not in RULES:
        raise UnsupportedError
    elif full.startswith("_foreach_"):
        for index, result in enumerate(results):
            own = [each[index] if isinstance(each, list) else each for each in arguments]
            _store([result], RULES[name], result.array, own, keywords)
    else:
        _store(results, RULES[name], _arrays(results if are_several else results[0]), arguments, keywords)


_OTHER_MEANINGS = {"max.other", "min.other", "_foreach_addcmul_.Tensor", "_foreach_addcdiv_.Tensor"}


def _called(rule: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        _signature(rule).bind(*arguments, **keywords)
    except TypeError as error:
        raise UnsupportedError from error
    return rule(*arguments, **keywords)


def _store(results: Sequence[Any], rule: Callable[..., Any], out: Any, arguments: Any, keywords: Any) -> None:
    if (found := _called(rule, out, *_arrays(arguments), **_arrays(keywords))) is not None:
        for result, values in zip(results, found if isinstance(found, tuple) else [found], strict=True):
            if result:
                if (old := result.array).buffer.is_temporary and old.is_whole:
                    result.storage.buffer = Buffer(old.buffer.nbytes)
                result.array.assign(values)


def _arrays(values: Any) -> Any:
    return fx.node.map_aggregate(values, lambda each: each.array if isinstance(each, _Tensor) else each)


def _adam(
    is_decoupled: bool, *lists: list[Array], lr: Any, beta1: float, beta2: float, weight_decay: float, **rest: Any
) -> None:
    if rest.get("amsgrad") or rest.get("maximize") or rest.get("grad_scale") or rest.get("found_inf"):
        raise UnsupportedError
    for parameter, gradient, mean, square, step in zip(*lists[:4], lists[5], strict=True):
        dtype = widened(parameter.dtype)
        if not is_decoupled:
            gradient = apply("{0} + {1} * {2}", dtype, gradient, weight_decay, parameter)
        mean.assign(apply("{0} + {2} * ({1} - {0})", dtype, mean, gradient, 1 - beta1))
        square.assign(apply("{0} + {2} * ({1} * {1} - {0})", dtype, square, gradient, 1 - beta2))
        rate = apply("{0} / (1 - pow_of({1}, {2}))", torch.float64, lr, beta1, step)
        scale = apply("1 / (1 - pow_of({0}, {1}))", torch.float64, beta2, step)
        change = apply("{0} * {1} / (sqrt_of({2} * {3}) + {4})", dtype, rate, mean, scale, square, rest["eps"])
        kept = apply("1 - {0} * {1}", torch.float64, lr, weight_decay * is_decoupled)
        parameter.assign(apply("{0} * {1} - {2}", dtype, parameter, kept, change))
