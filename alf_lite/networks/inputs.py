"""How each tensor of a network's input becomes a vector: flattened, one-hot, or through convolutions."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite import context
from alf_lite.config.arguments import Count, Kind
from alf_lite.errors import UserError
from alf_lite.networks.layers import Activation, initialized
from alf_lite.specs import LARGE_SIDE, BoundedTensorSpec, TensorSpec, side_axes

_LAYERS = "a list of (filters, kernel, stride) or (filters, kernel, stride, padding)"
_ARE_LAYERS = Kind(_LAYERS, lambda layers: all(len(layer) in (3, 4) and all(layer[:3]) for layer in layers))
ConvParams = Annotated[Sequence[Sequence[Count]], _ARE_LAYERS]

_DEFAULT_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_MOST_ONE_HOT = 10_000
# An integer space this wide only says that there is no bound.
_UNBOUNDED = 2**31 - 1


class _Plan(NamedTuple):
    """An input goes through ``convolutions`` over its ``sides``, or is one-hot in so many ``digits``, or is flat.

    Where it is read as a number, that is ``(value - low) / span``.
    """

    low: int = 0
    span: int = 1
    digits: int = 0
    convolutions: ConvParams = ()
    sides: tuple[int, ...] = ()

    def scaled(self, values: Tensor) -> Tensor:
        if self.span == 1 and not self.low:
            return values.float()
        return (values - self.low if self.low else values).to(torch.float32, copy=True).div_(self.span)

    @property
    def base(self) -> int:
        """Of several digits it is a power of two, so that the lowest shows whether a value is even."""
        return self.span + 1 if self.digits == 1 else 2 ** math.ceil(self.span.bit_length() / self.digits)


class _Flat(nn.Module):
    def __init__(self, spec: TensorSpec, plan: _Plan) -> None:
        super().__init__()
        self.size, self._ndim, self._plan = spec.numel, spec.ndim, plan

    def forward(self, values: Tensor) -> Tensor:
        values = values if values.dtype == torch.float32 and self._plan.span == 1 else self._plan.scaled(values)
        return values if self._ndim == 1 else values.flatten(-self._ndim) if self._ndim else values.unsqueeze(-1)


class _OneHot(nn.Module):
    levels: Tensor

    def __init__(self, spec: TensorSpec, plan: _Plan) -> None:
        super().__init__()
        self.register_buffer("levels", torch.arange(plan.base) + plan.low, persistent=False)
        self.size, self._ndim = spec.numel * plan.base, spec.ndim

    def forward(self, values: Tensor) -> Tensor:
        return (values.unsqueeze(-1) == self.levels).flatten(-1 - self._ndim).float()


class _Digits(nn.Module):
    """For integers with too many levels: each digit is one-hot, and the scaled value keeps their order."""

    levels: Tensor
    units: Tensor

    def __init__(self, spec: TensorSpec, plan: _Plan) -> None:
        super().__init__()
        self.register_buffer("levels", torch.arange(plan.base), persistent=False)
        self.register_buffer("units", plan.base ** torch.arange(plan.digits), persistent=False)
        self.size, self._ndim, self._plan = spec.numel * (plan.digits * plan.base + 1), spec.ndim, plan

    def forward(self, values: Tensor) -> Tensor:
        values = values.unsqueeze(-1)
        digits = (values - self._plan.low) // self.units % len(self.levels)
        hot = (digits.unsqueeze(-1) == self.levels).flatten(-2).float()
        return torch.cat([hot, self._plan.scaled(values)], -1).flatten(-1 - self._ndim)


class _Image(nn.Module):
    def __init__(self, spec: TensorSpec, plan: _Plan, activation: Activation, gain: float | None) -> None:
        super().__init__()
        self._activation, self._plan, self._shape = activation, plan, spec.shape
        self._order = 0, *(1 + axis for axis in (*sorted(set(range(spec.ndim)) - set(plan.sides)), *plan.sides))
        sides = [spec.shape[axis] for axis in plan.sides]
        channels = spec.numel // math.prod(sides)
        self._planes = channels, *sides
        self.layers = nn.ModuleList()
        for filters, kernel, stride, *padding in plan.convolutions:
            self.layers.append(initialized(nn.Conv2d(channels, filters, kernel, stride, *padding), gain))  # type: ignore[arg-type]
            channels = filters
        self.size = channels * math.prod(_side_after(plan.convolutions, side) for side in sides)

    def forward(self, images: Tensor) -> Tensor:
        batch = images.reshape(-1, *self._shape).permute(self._order)
        batch = batch if len(self._shape) == 3 else batch.reshape(-1, *self._planes)
        features = self._plan.scaled(batch.contiguous(memory_format=torch.channels_last))
        for layer in self.layers:
            features = self._activation(layer(features))
        return features.permute(0, 2, 3, 1).reshape(*images.shape[: -len(self._shape)], self.size)


def input_encoder(spec: TensorSpec, convolutions: ConvParams | None, activation: Activation, gain: float | None) -> Any:
    """A module with a ``size``. One that model version 1 would build differently has a ``model_version``."""
    version = context.current().model_version
    plan = _plan(spec, convolutions, version)
    if plan.convolutions:
        if not all(_side_after(plan.convolutions, spec.shape[axis]) for axis in plan.sides):
            raise UserError(f"an image of shape {spec.shape} is too small for conv_layer_params {plan.convolutions}.")
        encoder: Any = _Image(spec, plan, activation, gain)
    else:
        encoder = (_Digits if plan.digits > 1 else _OneHot if plan.digits else _Flat)(spec, plan)
    if _plan(spec, convolutions, 1) != _plan(spec, convolutions, 2):
        encoder.model_version = version
    return encoder


def _plan(spec: TensorSpec, convolutions: ConvParams | None, version: int) -> _Plan:
    is_bytes, has_levels = spec.dtype == torch.uint8, False
    number = levels = _Plan(0, 255 if is_bytes else 1)
    if isinstance(spec, BoundedTensorSpec) and spec.is_discrete:
        low = 0 if is_bytes else int(spec.minimum.min())
        has_levels, levels = True, _Plan(low, int(spec.maximum.max()) - low)
    if is_scaled := has_levels and version > 1 and 0 < levels.span < _UNBOUNDED:
        number = levels
    if sides := side_axes(spec.shape, version):
        shortest = min(spec.shape[axis] for axis in sides)
        chosen = _DEFAULT_CONVOLUTIONS if convolutions is None and shortest >= LARGE_SIDE else convolutions
        # A matrix that they do not fit is a table of features, beside the image that they were meant for.
        if chosen and (spec.ndim == 3 or _side_after(chosen, shortest)):
            return number._replace(convolutions=chosen, sides=sides)
    is_bits = spec.ndim > 0 and levels[:2] == (0, 1)
    if has_levels and not (is_bytes or is_bits):
        for digits in range(1, 9 if is_scaled else 2):
            plan = levels._replace(digits=digits)
            if spec.numel * digits * plan.base <= _MOST_ONE_HOT and (digits == 1 or plan.base <= 256):
                return plan
    return number


def _side_after(convolutions: ConvParams, side: int) -> int:
    """0 if the image is too small for them."""
    for _, kernel, stride, *padding in convolutions:
        side = side and max(0, (side + 2 * sum(padding) - kernel) // stride + 1)
    return side
