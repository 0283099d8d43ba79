"""The layers, dense blocks and combiners that the networks are made of."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_lite import nest
from alf_lite.config.arguments import configurable, one_of
from alf_lite.errors import UserError
from alf_lite.nest import Nest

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
Block = Annotated[str, one_of("plain", "layer_norm", "batch_norm", "residual")]
_EXPANSION = 4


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
        plain = super().forward(input)
        return torch.addcmul(plain, functional.linear(input * before, self.weight_sigma, self.bias_sigma), after)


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


@configurable
class NestConcat:
    """Joins the leaves, in the order of ``nest.flatten``. A scalar counts as one entry.

    Args:
        dim: the dimension along which they are joined.
    """

    def __init__(self, dim: int = -1) -> None:
        self._dim = dim

    def __call__(self, features: Nest) -> Tensor:
        return torch.cat(torch.atleast_1d(nest.flatten(features)), self._dim)


@configurable
class NestSum:
    """Adds the leaves, whose shapes broadcast.

    Args:
        average: take their mean instead.
        activation: applied to the result.
    """

    def __init__(self, average: bool = False, activation: ActivationName | Activation | None = None) -> None:
        self._average, self._activation = average, activation and activation_named(activation)

    def __call__(self, features: Nest) -> Tensor:
        leaves = nest.flatten(features)
        try:
            total: Any = sum(leaves)  # It starts from 0, so an activation that works in place gets a new tensor.
        except RuntimeError:
            sizes = {path: leaf.shape[-1] for path, leaf in nest.flatten_with_paths(features) if leaf.ndim}
            remedy = "Give each an EmbeddingPreprocessor."
            raise UserError(f"NestSum needs features of one size, not {sizes}. {remedy}") from None
        total = total / len(leaves) if self._average else total
        return self._activation(total) if self._activation else total
