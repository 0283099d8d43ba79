"""``Recurrent``: an LSTM or a GRU, over one step or over sequences in which episodes begin."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_lite import nest
from alf_lite.compile import markers
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.layers import Cell
from alf_lite.ops import devices
from alf_lite.ops.sequences import episode_starts, scan
from alf_lite.specs import TensorSpec


class Recurrent(nn.Module):
    """One LSTM or GRU layer. Its state is ``(h, c)`` or ``h``."""

    def __init__(self, input_size: int, hidden_size: int, cell: Cell) -> None:
        super().__init__()
        self.rnn = (nn.LSTM if cell == "lstm" else nn.GRU)(input_size, hidden_size)
        hidden = TensorSpec((hidden_size,))
        self.state_spec = (hidden, hidden) if cell == "lstm" else hidden

    def forward(self, inputs: Tensor, state: Nest, is_first: Tensor | None = None) -> tuple[Tensor, Nest]:
        if nest.is_empty(state):
            raise UserError("a recurrent network was called without its state; pass on its state_spec and its state.")
        if is_first is not None and devices.is_free_to_read(inputs):
            return self._sequence(inputs, state, is_first), ()
        if is_first is not None and markers.tracer is not None:
            from_inputs, from_state, bias, state_bias = self.rnn.all_weights[0]
            given = functional.linear(inputs, from_inputs, bias)
            return _Recurrence.apply(is_first[..., None], given, from_state, state_bias, *nest.flatten(state)), ()
        if is_first is not None:  # Step by step, no shape depends on where episodes end.
            return scan(self.forward, inputs, state, is_first), ()
        if not devices.is_free_to_read(inputs):
            return self._cell(inputs, state)
        output, state = self.rnn(inputs[None], nest.map_structure(lambda leaf: leaf[None], state))
        return output[0], nest.map_structure(lambda leaf: leaf[0], state)

    def _cell(self, inputs: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        """One step in plain operations, which neither read values nor call cuDNN."""
        (weights,) = self.rnn.all_weights
        if isinstance(self.rnn, nn.LSTM):
            state = tuple(torch.lstm_cell(inputs, state, *weights))
            return state[0], state
        return (state := torch.gru_cell(inputs, state, *weights)), state

    def _sequence(self, inputs: Tensor, state: Nest, is_first: Tensor) -> Tensor:
        """Give each piece of an episode a column of its own, so that one call needs no reset."""
        starts = is_first.clone()
        starts[0] = True
        column = starts.T.flatten().cumsum(0).view(starts.T.shape).T - 1
        time = torch.arange(len(starts), device=starts.device)[:, None] - episode_starts(is_first)
        pieces = int(column[-1, -1]) + 1
        padded = inputs.new_zeros(int(time.max()) + 1, pieces, inputs.shape[-1]).index_put((time, column), inputs)

        def spread(leaf: Tensor) -> Tensor:
            return leaf.new_zeros(pieces, leaf.shape[-1]).index_put((column[0],), leaf * ~is_first[0, :, None])[None]

        return self.rnn(padded, nest.map_structure(spread, state))[0][time, column]


def _advanced(given: Tensor, recalled: Tensor, *state: Tensor) -> list[Tensor]:
    """The next state, from what the input and ``h`` add to the gates. An LSTM's has two tensors, and a GRU's one."""
    if len(state) == 2:
        enter, keep, new, leave = (given + recalled).chunk(4, 1)
        cell = keep.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
        return [leave.sigmoid() * cell.tanh(), cell]
    (reset, keep, new), (old_reset, old_keep, old) = given.chunk(3, 1), recalled.chunk(3, 1)
    return [(new + (reset + old_reset).sigmoid() * old).tanh().lerp(state[0], (keep + old_keep).sigmoid())]


class _Recurrence(torch.autograd.Function):
    """``h`` at each step. Both passes are a ``markers.repeat``, so a trace does not grow with the sequence."""

    @staticmethod
    def forward(context: Any, is_first: Tensor, given: Tensor, weight: Tensor, bias: Tensor, *state: Tensor) -> Tensor:
        outputs, *befores = (each.new_empty((len(given), *each.shape)) for each in (state[0], *state))
        recalls, carried, turned = torch.empty_like(given), [each.clone() for each in state], weight.T.contiguous()

        def step(time: Tensor) -> None:
            before = [each.masked_fill(_row(is_first, time), 0) for each in carried]
            after = _advanced(_row(given, time), recalled := torch.addmm(bias, before[0], turned), *before)
            _write([outputs, recalls, *befores], time, [after[0], recalled, *before])
            for held, new in zip(carried, after, strict=True):
                held.copy_(new)

        markers.repeat(len(given), step, given.device)
        context.save_for_backward(is_first, given, weight, bias, *state)
        context.steps = recalls, befores
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        is_first, given, weight, _, *state = context.saved_tensors
        if torch.is_grad_enabled():
            return _differentiable_gradients(gradient, *context.saved_tensors)
        (recalls, befores), carried = context.steps, [torch.zeros_like(each) for each in state]
        of_given, of_recalls = torch.empty_like(given), torch.empty_like(given)

        def step(turn: Tensor) -> None:
            time = len(given) - 1 - turn
            inputs = [_row(each, time).requires_grad_() for each in (given, recalls, *befores)]
            with torch.enable_grad():
                after = _advanced(*inputs)
            arriving = [carried[0] + _row(gradient, time), *carried[1:]]
            found = torch.autograd.grad(after, inputs, arriving, materialize_grads=True)
            _write([of_given, of_recalls], time, found[:2])
            for held, new in zip(carried, [found[2] + found[1] @ weight, *found[3:]], strict=True):
                held.copy_(new.masked_fill(_row(is_first, time), 0))

        markers.repeat(len(given), step, given.device)
        rows = of_recalls.flatten(0, 1)
        return None, of_given, rows.T @ befores[0].flatten(0, 1), rows.sum(0), *carried


def _differentiable_gradients(gradient: Tensor, is_first: Tensor, *inputs: Tensor) -> tuple[Tensor | None, ...]:
    """For a second derivative, such as TRPO's, autograd must see every step."""

    def step(given: Tensor, state: Any) -> tuple[Tensor, list[Tensor]]:
        after = _advanced(given, functional.linear(state[0], *inputs[1:3]), *state)
        return after[0], after

    outputs, wanted = (
        scan(step, inputs[0], [*inputs[3:]], is_first[..., 0]),
        [each for each in inputs if each.requires_grad],
    )
    found = iter(torch.autograd.grad(outputs, wanted, gradient, create_graph=True))
    return None, *(next(found) if each.requires_grad else None for each in inputs)


def _row(values: Tensor, time: Tensor) -> Tensor:
    return values.index_select(0, time)[0]


def _write(sequences: list[Tensor], time: Tensor, rows: Any) -> None:
    for whole, row in zip(sequences, rows, strict=True):
        whole.index_copy_(0, time, row[None])
