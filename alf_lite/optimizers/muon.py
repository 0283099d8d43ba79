"""``Muon`` (Jordan et al., 2024): each matrix moves equally far in all the directions that its gradient has."""

import math
from typing import Any

import torch
from torch import Tensor

from alf_lite.config.arguments import NonNegativeSchedule, configurable
from alf_lite.optimizers.base import AdamW, Moments
from alf_lite.schedules import value_of

# A step takes each singular value s to a s + b s^3 + c s^5. Five bring those from 0.002 to 1 within 0.68 and 1.21.
_A, _B, _C, _STEPS = 3.4445, -4.775, 2.0315, 5
# The size of an element of Adam's steps at a rate of 1, roughly.
_USUAL_SIZE = 0.2


def orthogonalized(matrices: Tensor) -> Tensor:
    """With their singular values near 1, by Newton and Schulz's iteration."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalized(matrices.mT).mT
    matrices = matrices / (matrices.square().sum((-2, -1), keepdim=True).sqrt() + 1e-12)
    for _ in range(_STEPS):
        gram = matrices @ matrices.mT
        matrices = _A * matrices + (_B * gram + _C * (gram @ gram)) @ matrices
    return matrices


@configurable
class Muon(AdamW):
    """Matrices follow their orthogonalised momentum, in steps as large as Adam's. All other tensors follow AdamW.

    Args:
        lr, weight_decay: the learning rate, and the share of each weight that a step at a rate of 1 takes off.
    """

    def __init__(self, lr: NonNegativeSchedule = 1e-3, weight_decay: NonNegativeSchedule = 0.0, **kwargs: Any) -> None:
        super().__init__(lr, weight_decay, **kwargs)

    def apply(self, parameters: list[Tensor], gradients: list[Tensor], moments: Moments) -> None:
        lr, beta, decay = map(value_of, (self.lr, self.betas[0], self.weight_decay))
        others = []
        for index, (parameter, gradient, mean) in enumerate(
            zip(parameters, gradients, moments["exp_avg"], strict=True)
        ):
            if parameter.ndim != 2 or min(parameter.shape) < 2:
                others.append(index)
                continue
            direction = orthogonalized(torch.lerp(gradient, mean.lerp_(gradient, 1 - beta), beta))
            parameter.sub_(lr * (_USUAL_SIZE * math.sqrt(max(parameter.shape)) * direction + decay * parameter))
        if others:
            own = {name: [each[index] for index in others] for name, each in moments.items()}
            super().apply([parameters[index] for index in others], [gradients[index] for index in others], own)
