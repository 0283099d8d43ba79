"""A tanh from whose flat ends gradient descent can come back."""

from typing import Any

import torch
from torch import Tensor

_LEAST_SLOPE = 0.1


class _RecoveringTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        squashed = values.tanh()
        ctx.save_for_backward(squashed)
        return squashed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (squashed,) = ctx.saved_tensors
        slope = 1 - squashed.square()
        return gradient * torch.where(gradient * squashed > 0, slope.clamp(min=_LEAST_SLOPE), slope)


def recovering_tanh(values: Tensor) -> Tensor:
    """``tanh``, whose slope counts as at least 0.1 for a step towards 0, and as it is for a step away from 0.

    A deterministic actor has no entropy to keep it off the ends, where the true slope is too small to bring it back.
    Hausknecht and Stone (2016) also scale an action's gradient by its direction.
    """
    return _RecoveringTanh.apply(values) if values.requires_grad else values.tanh()
