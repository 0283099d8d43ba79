"""``scan``: that of ``ops.sequences``, in a trace that does not grow with the sequence.

The trace gets two loops. The first has one step, and copies all that autograd saves of it into a row for each turn.
The second has that step's backward pass, which reads those rows. The call that is traced takes its own values and
gradients from the real steps, which run unwatched.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite import nest
from alf_lite.compile import markers
from alf_lite.nest import Nest
from alf_lite.ops import sequences, tensors

# Fewer steps than this run faster written out.
_FEWEST_TURNS = 6

#: From the tensors of a step's inputs and of the state, to those of its output and of the next state.
_Step = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[list[Tensor], list[Tensor]]]


def scan(
    step: Callable[[Nest, Nest], tuple[Nest, Nest]], inputs: Nest, state: Nest, is_first: Tensor, initial: Nest = None
) -> Nest:
    """Steps are written out until one leaves the state's kind as it was. That one stands for the rest."""
    if markers.tracer is None or nest.is_empty(state) or len(is_first) <= _FEWEST_TURNS:
        return sequences.scan(step, inputs, state, is_first, initial)
    initial = nest.map_structure(torch.zeros_like, state) if initial is None else initial
    (leaves, build), builders = tensors.take_apart((inputs, is_first)), []

    def advance(row: Sequence[Tensor], before: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        nonlocal state
        one, first = build(row)
        output, state = step(
            one, tensors.reset_state_if_necessary(nest.pack_sequence_as(state, before), initial, first)
        )
        outputs, builder = tensors.take_apart(output)
        builders.append(builder)
        return outputs, nest.flatten(state)

    pieces, carried, is_worth_trying = list[list[Tensor]](), nest.flatten(state), False
    for time in range(len(is_first)):
        if is_worth_trying and len(is_first) - time >= _FEWEST_TURNS:
            loop = _Loop(advance, [leaf[time:] for leaf in leaves], carried)
            if (rest := loop.folded()) is not None:
                pieces.append(rest)
                break
            outputs, after = loop.outputs, loop.after
        else:
            outputs, after = advance([leaf[time] for leaf in leaves], carried)
        is_worth_trying, carried = not time or _kinds(after) != _kinds(carried), after
        pieces.append([each[None] for each in outputs])
    return builders[0]([torch.cat(column) for column in zip(*pieces, strict=True)])


class _Gate(torch.autograd.Function):
    """``value``, whose gradient goes on to ``real`` while the loop is open."""

    @staticmethod
    def forward(context: Any, is_open: list[bool], real: Tensor, value: Tensor) -> Tensor:
        context.is_open = is_open
        context.set_materialize_grads(False)
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor | None, None]:
        return None, gradient if context.is_open[0] else None, None


class _Saved:
    """What autograd saves of one step. While ``time`` is set, it is read from that row of ``wholes``."""

    def __init__(self) -> None:
        self.own: list[Tensor] = []
        self.wholes: list[Tensor] = []
        self.time: Tensor | None = None

    def pack(self, tensor: Tensor) -> Any:
        """A view of a parameter is the same at every turn."""
        if isinstance(whole := tensor if tensor._base is None else tensor._base, nn.Parameter):
            return whole, tensor.shape, tensor.stride(), tensor.storage_offset()
        self.own.append(tensor.detach())
        return len(self.own) - 1

    def unpack(self, packed: Any) -> Tensor:
        if not isinstance(packed, int):
            return packed[0].detach().as_strided(*packed[1:])
        return self.own[packed] if self.time is None else _row(self.wholes[packed], self.time)


class _Loop:
    """Making it takes the first of its steps, as an ordinary one, which gives ``outputs`` and the state ``after``."""

    def __init__(self, step: _Step, inputs: list[Tensor], state: list[Tensor]) -> None:
        self._tracer, self._step, self._count, self._is_open = markers.tracer, step, len(inputs[0]), [True]
        self._given, self._is_older = [*inputs, *state], self._tracer.older_than_now()
        self._inputs = [self._gated(each, each.detach()) for each in inputs]
        self._carried = [each.detach().clone() for each in state]
        self._turn = torch.zeros(1, dtype=torch.int64, device=inputs[0].device)
        self._saved, self._earlier = _Saved(), self._tracer.operations()
        with torch.autograd.graph.saved_tensors_hooks(self._saved.pack, self._saved.unpack):
            self._row = [_row(each, self._turn.clone()) for each in self._inputs]
            self._before = [*map(self._gated, state, self._carried)]
            self.outputs, self.after = step(self._row, self._before)

    def folded(self) -> list[Tensor] | None:
        """The outputs of all its steps, or ``None`` if the first cannot stand for them."""
        tracer, weights = self._tracer, self._weights_read()
        if weights is None or _kinds(self.after) != _kinds(self._before) or not tracer.can_fold(self._earlier):
            return None
        self._weights, of_the_step, written = weights, tracer.operations(), [*self.outputs, *self._saved.own]
        wholes = [torch.zeros(self._count, *each.shape, dtype=each.dtype, device=each.device) for each in written]
        results, self._saved.wholes = wholes[: len(self.outputs)], wholes[len(self.outputs) :]
        outside = tracer.operations() - of_the_step
        with torch.no_grad():
            for whole, each in zip(wholes, written, strict=True):
                whole.index_copy_(0, self._turn, each[None])
            tensors.overwrite(self._carried, self.after)
            self._turn.add_(1)
        tracer.fold(self._earlier | outside, self._count)
        self.real = tracer.unwatched(functools.partial(self._take_the_rest, results))
        if not any(each.requires_grad for each in self.real):
            return results
        return [*_Folded.apply(self, results, *self._given, *weights)]

    def gradients(self, arriving: Sequence[Tensor | None]) -> list[Tensor | None]:
        """For its inputs, its state and the weights."""
        tracer, is_differentiable = markers.tracer, torch.is_grad_enabled()
        if tracer and is_differentiable:
            tracer.refuse("it takes a second derivative through a recurrence")
        wanted = [*self._inputs, *self._before, *self._weights]
        real = functools.partial(self._gradients_of, self.real, arriving, wanted, is_differentiable)
        found = tracer.unwatched(real) if tracer else real()
        if not tracer or is_differentiable:
            return found
        traced = self._traced_gradients(arriving)
        pairs = [None if each is None else (target, each) for target, each in zip(traced, found, strict=True)]
        tracer.unwatched(lambda: [target.copy_(each) for target, each in filter(None, pairs)])
        return [pair and pair[0] for pair in pairs]

    def _take_the_rest(self, results: list[Tensor]) -> list[Tensor]:
        steps, state = [self.outputs], self.after
        for time in range(1, self._count):
            outputs, state = self._step([each[time] for each in self._inputs], state)
            steps.append(outputs)
        real = [torch.stack(column) for column in zip(*steps, strict=True)]
        for result, values in zip(results, real, strict=True):
            result.copy_(values.detach())
        return real

    def _traced_gradients(self, arriving: Sequence[Tensor | None]) -> list[Tensor]:
        """Write the second loop into the trace. Its one turn here reads rows that no step has filled."""
        groups = self._inputs, self._carried, self._weights
        of_inputs, of_state, of_weights = ([torch.zeros_like(each) for each in group] for group in groups)
        time = torch.full_like(self._turn, self._count - 1)
        earlier, self._saved.time = self._tracer.operations(), time
        rows = [None if each is None else _row(each, time) for each in arriving]
        wanted = [*self._row, *self._before, *self._weights]
        found = iter(self._gradients_of([*self.outputs, *self.after], [*rows, *of_state], wanted))
        for whole, each in zip(of_inputs, found, strict=False):
            if each is not None:
                whole.index_copy_(0, time, each[None])
        passed = [torch.zeros_like(old) if new is None else new for old, new in zip(of_state, found, strict=False)]
        for total, each in zip(of_weights, found, strict=True):
            if each is not None:
                total.add_(each)
        tensors.overwrite(of_state, passed)
        time.sub_(1)
        self._saved.time = None
        self._tracer.fold(earlier, self._count)
        return [*of_inputs, *of_state, *of_weights]

    def _gradients_of(
        self, outputs: list[Tensor], arriving: Sequence[Any], wanted: list[Tensor], is_differentiable: bool = False
    ) -> list[Any]:
        """The gates are shut, since the steps before the loop may have the same weights."""
        pairs = [pair for pair in zip(outputs, arriving, strict=True) if pair[0].requires_grad and pair[1] is not None]
        if not pairs:
            return [None] * len(wanted)
        (ends, given), sources = zip(*pairs, strict=True), [each for each in wanted if each.requires_grad]
        self._is_open[0] = False
        found = iter(torch.autograd.grad(ends, sources, given, True, is_differentiable, allow_unused=True))
        self._is_open[0] = True
        return [next(found) if each.requires_grad else None for each in wanted]

    def _weights_read(self) -> list[Tensor] | None:
        """``None`` if the step reads anything else that needs a gradient, such as what was computed before it."""
        gates = {each.grad_fn for each in (*self._row, *self._before)}
        waiting: list[Any] = [each.grad_fn for each in (*self.outputs, *self.after)]
        if any(each.requires_grad and each.is_leaf for each in (*self.outputs, *self.after)):
            return None
        seen, weights = {None, *gates}, []
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            if isinstance(getattr(node, "variable", None), nn.Parameter):
                weights.append(node.variable)
            elif hasattr(node, "variable") or self._is_older(node):
                return None
            waiting += [each for each, _ in node.next_functions]
        return weights

    def _gated(self, real: Tensor, value: Tensor) -> Tensor:
        return _Gate.apply(self._is_open, real, value)


class _Folded(torch.autograd.Function):
    """The loop's ``results``, as a function of its inputs, its state and the weights."""

    @staticmethod
    def forward(context: Any, loop: _Loop, results: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        context.loop = loop
        context.set_materialize_grads(False)
        pairs = zip(results, loop.real, strict=True)
        context.mark_non_differentiable(*(each for each, real in pairs if not real.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *arriving: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *context.loop.gradients(arriving)


def _kinds(state: Sequence[Tensor]) -> list[Any]:
    return [(each.shape, each.dtype, each.requires_grad) for each in state]


def _row(values: Tensor, time: Tensor) -> Tensor:
    return values.index_select(0, time)[0]
