"""``trace_call``: run a function as usual, and write down each tensor operation, those of its backward pass too."""

import dataclasses
import functools
import itertools
import operator
import os
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from alf_lite.compile import markers
from alf_lite.flattening import Build, take_apart
from alf_lite.nest import Nest

_aten = torch.ops.aten
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These reach a tensor's memory without an operation that the tracer would see.
_UNSEEN_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_NOT_A_CALLER = (os.path.dirname(torch.__file__), os.path.dirname(__file__))


class Layout(NamedTuple):
    """``offset`` is in bytes, from the start of the storage. A view has that of its operation's first argument."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    is_view: bool


class Repeated:
    """What a node calls to run ``graph``, which has no result, ``count`` times on the node's arguments."""

    def __init__(self, graph: fx.Graph, count: int) -> None:
        self.graph, self.count, self.__name__ = graph, count, "repeated"

    def __call__(self, *inputs: Tensor) -> None:
        for _ in range(self.count):
            self._module.forward(*inputs)

    @functools.cached_property
    def _module(self) -> fx.GraphModule:
        return fx.GraphModule({}, self.graph)


def size_of(graph: fx.Graph, as_run: bool) -> int:
    """Its operations: as they are written down, or as often as they are run."""
    loops = [node.target for node in graph.nodes if isinstance(node.target, Repeated)]
    return len(graph.nodes) + sum(size_of(each.graph, as_run) * (each.count if as_run else 1) for each in loops)


def _text_of(graph: fx.Graph) -> str:
    loops = [node.target for node in graph.nodes if isinstance(node.target, Repeated)]
    return graph.python_code("self").src + "".join(f"{each.count} times {_text_of(each.graph)}" for each in loops)


@dataclasses.dataclass
class Trace:
    """``graph`` takes the arguments numbered ``used``, then what is ``fed``, then the ``held`` tensors.

    A node's ``meta["layout"]`` is the ``Layout`` of its result, or a list of them.
    """

    graph: fx.Graph = dataclasses.field(default_factory=fx.Graph)
    used: list[int] = dataclasses.field(default_factory=list)
    #: The functions of ``on_host``, in order, each with the tensor that receives its result, or ``None``.
    fed: list[tuple[Callable[[], Any], Tensor | None]] = dataclasses.field(default_factory=list)
    #: The tensors that outlive a call, such as weights, moments and replay.
    held: list[Tensor] = dataclasses.field(default_factory=list)
    branches: list[tuple[Callable[[], Any], Any]] = dataclasses.field(default_factory=list)
    #: For each tensor of the result, its place among all arguments, then ``held``, then the graph's outputs.
    returned: list[int] = dataclasses.field(default_factory=list)
    #: Makes the result from those tensors, and ``rest`` is what else it holds.
    build: Build = list
    rest: list[Any] = dataclasses.field(default_factory=list)
    #: The shape, strides and dtype of each of the graph's inputs.
    layouts: list[tuple[torch.Size, tuple[int, ...], torch.dtype]] = dataclasses.field(default_factory=list)
    #: All that the graph does, with those layouts. Equal texts compile to equal code.
    text: str = ""
    #: The values of the tensors that the function made from Python numbers, by their place in ``held``.
    literals: dict[int, Any] = dataclasses.field(default_factory=dict)
    #: Why it cannot be run compiled, if it cannot.
    refusal: str | None = None
    #: Whether a ``branch`` has asked that this one call stay eager.
    is_special: bool = False

    def repeats(self, other: "Trace") -> bool:
        """Whether both did the same to the same tensors."""
        pairs = enumerate(zip(self.held, other.held, strict=False))
        same = all(mine is theirs or place in self.literals for place, (mine, theirs) in pairs)
        fields = operator.attrgetter("text", "literals", "returned")
        return same and fields(self) == fields(other) and self.rest == other.rest


def trace_call(
    function: Callable[[Sequence[Tensor]], Nest], arguments: Sequence[Tensor], device: torch.device
) -> tuple[Nest, Trace]:
    """The result of ``function(arguments)``, which must need no gradient, and how it was reached."""
    # Each gets an object of its own, since the next call may pass two tensors where this one passes one twice.
    aliases = [each.contiguous().detach() for each in arguments]
    markers.tracer = tracer = Tracer(aliases, device)
    try:
        with _ReadWatcher(), tracer:
            result = function(aliases)
    finally:
        markers.tracer = None
    leaves, trace = tracer.finish(result)
    own = {id(alias): each for alias, each in zip(aliases, arguments, strict=True)}
    return trace.build([own.get(id(leaf), leaf) for leaf in leaves]), trace


class _ReadWatcher(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in _UNSEEN_READS and markers.tracer is not None:
            markers.tracer.refuse("it reads a tensor's values")
        return function(*arguments, **keywords or {})


class Tracer(TorchDispatchMode):
    """Within ``with``, it sees every operation, those of autograd too."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports the compiler, which takes seconds.

    def __init__(self, arguments: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        self._trace, self._arguments, self._device = Trace(), arguments, device
        self.thread = threading.get_ident()
        self._nodes: Any = WeakIdKeyDictionary()
        self._inputs: dict[fx.Node, Tensor] = {}
        # The storages that the call has made, and those that it has written into.
        self._computed: Any = WeakIdKeyDictionary()
        self._written: Any = WeakIdKeyDictionary()
        self._literals: set[int] = set()
        # Within ``repeat``: the number of turns, and the tensor that counts them.
        self._turns: tuple[int, Tensor] | None = None

    def on_host(self, function: Callable[[], Any]) -> Tensor | None:
        def call() -> Tensor | None:
            value = function()
            return None if value is None else torch.as_tensor(value, device=self._device).clone()

        if not self._turns:
            self._trace.fed.append((function, value := self.unwatched(call)))
            return value
        (count, turn), value = self._turns, self.unwatched(call)
        if value is None:
            self._trace.fed += [(function, None)] * count
            return None
        each_turn = self.unwatched(lambda: value.expand(count, *value.shape).clone())
        self._trace.fed.append((functools.partial(_for_each_turn, function, count), each_turn))
        return each_turn.index_select(0, turn)[0]

    def repeat(self, count: int, function: Callable[[], None], turn: Tensor) -> None:
        """Trace the first turn into a graph of its own."""
        if outer := self._turns:
            self.refuse("it has one loop inside another")
        earlier, self._turns = self.operations(), (count, turn)
        function()
        self._turns = outer
        self.fold(earlier, count)
        for _ in range(count - 1):
            self.unwatched(function)

    def operations(self) -> set[fx.Node]:
        return set(self._trace.graph.nodes)

    def older_than_now(self) -> Callable[[Any], bool]:
        """A test of whether a node of autograd was made before this call."""
        first = torch.autograd._get_sequence_nr()
        return lambda node: node._sequence_nr() < first

    def can_fold(self, earlier: set[fx.Node]) -> bool:
        """Whether the operations since those would be a loop that is neither in nor around another."""
        loops = (node for node in self.operations() - earlier if isinstance(node.target, Repeated))
        return not (self._turns or self._trace.refusal or any(loops))

    def fold(self, outside: set[fx.Node], count: int) -> None:
        """Make all other operations the body of a loop, after those."""
        if self._trace.refusal:
            return
        graph, body = self._trace.graph, fx.Graph()
        nodes = [node for node in graph.nodes if node not in outside and node.op != "placeholder"]
        inside = set(nodes)
        given = [*dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside)]
        copies = {node: body.placeholder(f"input_{index}") for index, node in enumerate(given)}
        for node in nodes:
            copies[node] = body.node_copy(node, copies.__getitem__)
        body.output(None)
        for node in reversed(nodes):
            graph.erase_node(node)
        for tensor in [tensor for tensor, node in self._nodes.items() if node in inside]:
            del self._nodes[tensor]
        graph.call_function(Repeated(body, count), tuple(given))

    def branch(self, function: Callable[[], Any], eager: bool) -> Any:
        self._trace.branches.append((function, choice := self.unwatched(function)))
        if choice and eager:
            self._trace.is_special = True
            self.refuse("this call needs its Python")
        return choice

    def refuse(self, reason: str) -> None:
        if not self._trace.refusal:
            # On a GPU, the backward pass runs in a thread of its own, which has no caller.
            callers = [each for each in traceback.extract_stack() if not each.filename.startswith(_NOT_A_CALLER)]
            places = [f"{each.name} ({os.path.basename(each.filename)}:{each.lineno})" for each in callers[-1:]]
            self._trace.refusal = f"{reason}, in {places[0] if places else 'the backward pass'}"

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if markers.tracer is None or self._trace.refusal:
            return operation(*arguments, **keywords)
        if operation is _aten.lift_fresh.default:  # As by torch.tensor(1.0): a compiled run starts from a copy.
            self._literals.add(id(arguments[0]))
            operation = _aten.clone.default
        if operation.namespace != "aten":  # Each step of a torch.optim class reports itself to the profiler.
            is_optimizer = "Optimizer.step" in str(arguments[:1])
            self.refuse("it steps an optimizer of torch.optim" if is_optimizer else f"it calls {operation}")
        elif _reads(operation, arguments):
            self.refuse("it reads a tensor's values")
        node = self._trace.graph.call_function(operation, *fx.node.map_aggregate((arguments, keywords), self._stand_in))
        for each in written_by(operation, arguments, keywords):
            self._written[each.untyped_storage()] = True
        first = arguments[0] if arguments and isinstance(arguments[0], Tensor) and not self._trace.refusal else None
        storage = None if first is None else first.untyped_storage()
        result = operation(*arguments, **keywords)
        self._name(result, node, is_new=not operation.is_view)
        node.meta["layout"] = None if self._trace.refusal else _layout_of(result, storage)
        return result

    def finish(self, result: Nest) -> tuple[list[Tensor], Trace]:
        """Order the graph's inputs, and give it its outputs."""
        trace, graph = self._trace, self._trace.graph
        leaves, trace.build = take_apart(result, trace.rest)
        nodes = [self._stand_in(leaf) for leaf in leaves]
        if any(leaf.grad_fn is not None for leaf in leaves):
            self.refuse("its result needs a gradient")
        if trace.refusal:
            return leaves, trace
        given = [self._nodes.get(each) for each in self._arguments]
        fed = [self._stand_in(each) for _, each in trace.fed if each is not None]
        held = [node for node in self._inputs if node not in given and node not in fed]
        outputs = list(dict.fromkeys(node for node in nodes if node not in given and node not in held))
        graph.output(tuple(outputs))
        trace.used = [index for index, node in enumerate(given) if node and node.users]
        trace.returned = [[*given, *held, *outputs].index(node) for node in nodes]
        trace.held = [self._inputs[node] for node in held]
        trace.literals = {i: each.tolist() for i, each in enumerate(trace.held) if id(each) in self._literals}
        inputs = [*(given[index] for index in trace.used), *fed, *held]
        self._refuse_unsafe_writes([self._inputs[node] for node in inputs])
        for node in self._inputs.keys() - inputs:
            graph.erase_node(node)
        for node in reversed(inputs):
            if node is not (first := next(iter(graph.nodes))):
                first.prepend(node)
        trace.layouts = [(each.shape, each.stride(), each.dtype) for each in (self._inputs[node] for node in inputs)]
        trace.text = f"{_text_of(graph)}\n{trace.layouts}"
        return leaves, trace

    def _stand_in(self, value: Any) -> Any:
        """The node of a tensor. One that is met for the first time is an input."""
        if isinstance(value, torch.Generator):
            self.refuse("it draws from a generator of its own")
        elif isinstance(value, torch.UntypedStorage):  # As cuDNN does with the weights of an nn.LSTM.
            self.refuse("it makes a tensor from a storage")
        if not isinstance(value, Tensor):
            return value
        if value not in self._nodes:
            self._check_device(value)
            if value.layout != torch.strided or value.untyped_storage() in self._computed:
                self.refuse("it uses a tensor that the trace cannot follow")
            self._nodes[value] = node = self._trace.graph.placeholder(f"input_{len(self._inputs)}")
            self._inputs[node] = value
            node.meta["layout"] = None if self._trace.refusal else _layout_of(value)
        return self._nodes[value]

    def _name(self, result: Any, node: fx.Node, is_new: bool) -> None:
        if isinstance(result, tuple | list):
            for index, part in enumerate(result):
                if part is not None:
                    self._name(part, self._trace.graph.call_function(operator.getitem, (node, index)), is_new)
        elif isinstance(result, Tensor) and result.layout != torch.strided:
            self.refuse("it makes a sparse tensor")
        elif isinstance(result, Tensor) and (result.is_conj() or result.is_neg()):
            self.refuse("it takes a complex conjugate")
        elif isinstance(result, Tensor) and result not in self._nodes:  # One that was written in place keeps its node.
            self._check_device(result)
            self._nodes[result] = node
            if is_new:
                self._computed[result.untyped_storage()] = True

    def _check_device(self, tensor: Tensor) -> None:
        if tensor.device != self._device:
            self.refuse(f"it uses a tensor on {tensor.device}")

    def _refuse_unsafe_writes(self, inputs: Sequence[Tensor]) -> None:
        """A compiled run may get copies of its arguments, and compiled code takes its inputs to lie apart."""
        # The weights of a recurrent layer share one storage on a GPU, but do not overlap.
        spans = sorted(_span_of(each) for each in inputs if each.numel() and each.untyped_storage() in self._written)
        if any(each.untyped_storage() in self._written for each in self._arguments):
            self._trace.refusal = "it writes into its arguments"
        elif any(start < end for (_, end), (start, _) in itertools.pairwise(spans)):
            self._trace.refusal = "it writes into memory that two of its tensors share"

    def unwatched(self, function: Callable[[], Any]) -> Any:
        markers.tracer = None
        try:
            with _disable_current_modes():
                return function()
        finally:
            markers.tracer = self


def _for_each_turn(function: Callable[[], Any], count: int) -> Tensor:
    values = [function() for _ in range(count)]
    return torch.stack(values) if isinstance(values[0], Tensor) else torch.tensor(values)


def _layout_of(result: Any, storage: Any = None) -> Any:
    if not isinstance(result, Tensor):
        return [_layout_of(each, storage) for each in result] if isinstance(result, tuple | list) else None
    offset = int(result.storage_offset()) * result.itemsize
    return Layout(tuple(result.shape), result.stride(), result.dtype, offset, result.untyped_storage() is storage)


def written_by(operation: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    """The tensors that a call of an operation changes in place."""
    declared = operation._schema.arguments
    given = {**{each.name: value for each, value in zip(declared, arguments, strict=False)}, **keywords}
    written = [given.get(each.name) for each in declared if each.is_write]
    return [tensor for each in written if each is not None for tensor in (each if isinstance(each, list) else [each])]


def _span_of(tensor: Tensor) -> tuple[int, int]:
    """The address of its first byte, and the one past its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _reads(operation: Any, arguments: Any) -> bool:
    """Whether its result, or the shape of that, is known to Python only from a tensor's values."""
    if operation is _aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return not _READS.isdisjoint(operation.tags)
