"""Layers that the networks are made of."""

import math
from collections.abc import Callable
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_lite.capture import host
from alf_lite.checks.arguments import checking_arguments
from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import one_of
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.ops.sequences import episode_start_rows, scan

Activation = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Activation] = {
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "elu": functional.elu_,
    "silu": functional.silu,
    "gelu": functional.gelu,
}

ActivationName = Annotated[str, one_of(*_ACTIVATIONS)]
Cell = Annotated[str, one_of("lstm", "gru")]


def activation_named(activation: str | Activation) -> Activation:
    return activation if callable(activation) else _ACTIVATIONS[activation]


def initialized(layer: nn.Linear | nn.Conv2d, gain: float | None, bias: float = 0.0) -> nn.Module:
    """``layer`` with orthogonal weights of that gain, and that bias; ``None`` keeps torch's initialisation."""
    if gain is not None and layer.bias is not None:
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.constant_(layer.bias, bias)
    return layer


class NoisyLinear(nn.Linear):
    """Factorised Gaussian weight noise (Fortunato et al., 2018), drawn anew at each call in training."""

    def __init__(self, in_features: int, out_features: int, sigma: float = 0.5) -> None:
        super().__init__(in_features, out_features)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, sigma / math.sqrt(in_features)))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, sigma / math.sqrt(in_features)))

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        noise = torch.randn(self.in_features + self.out_features, device=input.device)
        before, after = (noise.sign() * noise.abs().sqrt()).split([self.in_features, self.out_features])
        return torch.addcmul(
            super().forward(input), functional.linear(input * before, self.weight_sigma, self.bias_sigma), after
        )


class Recurrent(nn.Module):
    """One LSTM or GRU layer. Its state is ``(h, c)`` or ``h``."""

    @checking_arguments
    def __init__(self, input_size: int, hidden_size: int, cell: Cell) -> None:
        super().__init__()
        self.rnn = (nn.LSTM if cell == "lstm" else nn.GRU)(input_size, hidden_size)
        hidden = TensorSpec((hidden_size,))
        self.state_spec = (hidden, hidden) if cell == "lstm" else hidden

    def forward(self, inputs: Tensor, state: Nest, is_first: Tensor | None = None) -> tuple[Tensor, Nest]:
        if nest.is_empty(state):
            raise UserError("a recurrent network was called without its state; pass on its state_spec and its state.")
        if is_first is not None and inputs.is_cpu and not host.is_recording():
            return self._sequence(inputs, state, is_first), ()
        if is_first is not None:  # Row by row, no shape depends on where episodes end.
            return scan(self.forward, inputs, state, is_first), ()
        if host.is_recording() or not inputs.is_cpu:
            return self._cell(inputs, state)
        output, state = self.rnn(inputs[None], nest.map_structure(lambda leaf: leaf[None], state))
        return output[0], nest.map_structure(lambda leaf: leaf[0], state)

    def _cell(self, inputs: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        """One step in plain operations, which a compiler can join and a graph can replay."""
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
        row = torch.arange(len(starts), device=starts.device)[:, None] - episode_start_rows(is_first)
        pieces = int(column[-1, -1]) + 1
        padded = inputs.new_zeros(int(row.max()) + 1, pieces, inputs.shape[-1]).index_put((row, column), inputs)

        def spread(leaf: Tensor) -> Tensor:
            return leaf.new_zeros(pieces, leaf.shape[-1]).index_put((column[0],), leaf * ~is_first[0, :, None])[None]

        return self.rnn(padded, nest.map_structure(spread, state))[0][row, column]
