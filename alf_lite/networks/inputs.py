"""How each tensor of a network's input becomes a vector: flattened, one-hot, or through convolutions."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from torch import Tensor, nn

from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import Count, Kind
from alf_lite.data.specs import BoundedTensorSpec, TensorSpec
from alf_lite.networks.layers import Activation, initialized

ConvParams = Annotated[
    Sequence[Sequence[Count]],
    Kind(
        "a list of (filters, kernel, stride) or (filters, kernel, stride, padding)",
        lambda layers: all(len(layer) in (3, 4) and all(layer[:3]) for layer in layers),
    ),
]

_DEFAULT_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALLEST_DEFAULT_IMAGE = 36
_MOST_ONE_HOT = 10_000


class _Flat(nn.Module):
    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.size, self._ndim = spec.numel, spec.ndim

    def forward(self, values: Tensor) -> Tensor:
        values = _floats(values)
        return values if self._ndim == 1 else values.flatten(-self._ndim) if self._ndim else values.unsqueeze(-1)


class _OneHot(nn.Module):
    levels: Tensor

    def __init__(self, spec: TensorSpec, lowest: int, highest: int) -> None:
        super().__init__()
        self.register_buffer("levels", torch.arange(lowest, highest + 1), persistent=False)
        self.size, self._ndim = spec.numel * len(self.levels), spec.ndim

    def forward(self, values: Tensor) -> Tensor:
        return (values.unsqueeze(-1) == self.levels).flatten(-1 - self._ndim).float()


class _Image(nn.Module):
    def __init__(self, spec: TensorSpec, params: ConvParams, activation: Activation, gain: float | None) -> None:
        super().__init__()
        self._activation, self._channels_last = activation, _has_channels_last(spec)
        channels, *sides = (spec.shape[2], *spec.shape[:2]) if self._channels_last else spec.shape
        self.layers = nn.ModuleList()
        for filters, kernel, stride, *rest in params:
            padding = rest[0] if rest else 0
            self.layers.append(initialized(nn.Conv2d(channels, filters, kernel, stride, padding), gain))
            channels, sides = filters, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
            if min(sides) < 1:
                raise UserError(f"an image of shape {spec.shape} is too small for conv_layer_params {params}.")
        self.size = channels * math.prod(sides)

    def forward(self, images: Tensor) -> Tensor:
        batch = images.reshape(-1, *images.shape[-3:])
        batch = batch.permute(0, 3, 1, 2) if self._channels_last else batch
        features = _floats(batch.contiguous(memory_format=torch.channels_last))
        for layer in self.layers:
            features = self._activation(layer(features))
        return features.permute(0, 2, 3, 1).reshape(*images.shape[:-3], self.size)


def input_encoder(
    spec: TensorSpec, convolutions: ConvParams | None, activation: Activation, gain: float | None
) -> _Flat | _OneHot | _Image:
    if spec.ndim == 3:
        sides = spec.shape[:2] if _has_channels_last(spec) else spec.shape[1:]
        if convolutions is None and min(sides) >= _SMALLEST_DEFAULT_IMAGE:
            convolutions = _DEFAULT_CONVOLUTIONS
        if convolutions:
            return _Image(spec, convolutions, activation, gain)
    if isinstance(spec, BoundedTensorSpec) and spec.is_discrete and spec.dtype != torch.uint8:
        lowest, highest = int(spec.minimum.min()), int(spec.maximum.max())
        is_bits = spec.ndim > 0 and (lowest, highest) == (0, 1)
        if not is_bits and (highest - lowest + 1) * spec.numel <= _MOST_ONE_HOT:
            return _OneHot(spec, lowest, highest)
    return _Flat(spec)


def _has_channels_last(spec: TensorSpec) -> bool:
    return spec.shape[2] <= 4 and spec.shape[2] < spec.shape[0]


def _floats(values: Tensor) -> Tensor:
    if values.dtype == torch.float32:
        return values
    return values.float().div_(255) if values.dtype == torch.uint8 else values.float()
