"""The kinds of dense block that a network's ``fc_layer_params`` can stand for."""

import itertools
from collections.abc import Sequence
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_lite.checks.ranges import one_of
from alf_lite.networks.layers import Activation, initialized

Block = Annotated[str, one_of("plain", "layer_norm", "batch_norm", "residual")]

_EXPANSION = 4


def normalized_stack(kind: str, widths: Sequence[int], activation: Activation, gain: float | None) -> nn.Sequential:
    """From ``[N, widths[0]]`` to ``[N, widths[-1]]``."""
    layers: list[nn.Module] = [BatchRenorm(widths[0])] if kind == "batch_norm" else []
    for index, (before, after) in enumerate(itertools.pairwise(widths)):
        if kind != "residual" or index == 0 or before != after:
            layers.append(layer := nn.Linear(before, after))
            if gain is not None:  # Its bias stays random, since a layer norm would turn an equal one into zeros.
                nn.init.orthogonal_(layer.weight, gain)
        if kind == "residual":
            layers.append(Residual(after, activation, gain))
        elif kind == "layer_norm":
            layers += [nn.LayerNorm(after), _Activated(activation)]
        else:
            layers += [_Activated(activation), BatchRenorm(after)]
    return nn.Sequential(*layers, *[nn.LayerNorm(widths[-1])] * (kind == "residual"))


class Residual(nn.Module):
    """SimBa's block (Lee et al., 2024): ``x + W2 f(W1 LayerNorm(x))``, four times as wide inside."""

    def __init__(self, width: int, activation: Activation, gain: float | None) -> None:
        super().__init__()
        self.norm, self.activation = nn.LayerNorm(width), activation
        self.widen = initialized(nn.Linear(width, _EXPANSION * width), gain)
        self.narrow = initialized(nn.Linear(_EXPANSION * width, width), gain)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.narrow(self.activation(self.widen(self.norm(features))))


class BatchRenorm(nn.Module):
    """Batch normalisation that, after ``warm_up`` updates, corrects towards its running statistics (Ioffe, 2017).

    Training and acting then see nearly the same function, while the gradient still passes through the batch's own
    statistics.
    """

    mean: Tensor
    variance: Tensor
    updates: Tensor

    def __init__(self, width: int, momentum: float = 0.01, warm_up: int = 100_000, eps: float = 1e-3) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))
        self._momentum, self._warm_up, self._eps = momentum, warm_up, eps

    def forward(self, features: Tensor) -> Tensor:
        features = features.float()
        if not self.training:  # The statistics are copied, since an update moves them before its backward pass.
            statistics = self.mean.clone(), self.variance.clone()
            return functional.batch_norm(features, *statistics, self.weight, self.bias, eps=self._eps)
        mean = features.mean(0)
        variance = (features - mean).square().mean(0)
        deviation = (variance + self._eps).sqrt()
        with torch.no_grad():
            usual, corrects = (self.variance + self._eps).sqrt(), self.updates >= self._warm_up
            scale = torch.where(corrects, (deviation / usual).clamp(1 / 3, 3), 1.0)
            shift = torch.where(corrects, ((mean - self.mean) / usual).clamp(-5, 5), 0.0)
            self.mean.lerp_(mean, self._momentum)
            self.variance.lerp_(variance, self._momentum)
            self.updates.add_(1)
        return (features - mean) * (self.weight * scale / deviation) + (self.weight * shift + self.bias)


class _Activated(nn.Module):
    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(features)
