"""Encoders of single fields of an observation: numbers and categories, images, and text."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_lite.data_structures import Experience
from alf_lite.networks.inputs import input_encoder
from alf_lite.networks.stacked import activated
from alf_lite.specs import LARGE_SIDE, BoundedTensorSpec, TensorSpec, image_axes
from alf_lite.transformers.normalizers import ObservationNormalizer

# Integers with at most so many levels are read as categories too, while that takes at most so many inputs.
_MOST_LEVELS, _MOST_ONE_HOT = 64, 4096
# A single integer with more levels than this is a number alone.
_MOST_STATES = 2**31 - 1
_CELL_SIZE, _IMAGE_SIZE = 8, 128
_PATCH, _SMALL_SIDE = 4, 10
_TEXT_TOKENS, _TOKEN_LENGTH, _TEXT_SIZE = 251, 4, 32


class Sketch(NamedTuple):
    """``[B, n]`` features that no weights produce: ``numbers`` of about unit size, and exact ``symbols``."""

    numbers: list[Tensor]
    symbols: list[Tensor]


class Field(nn.Module):
    """Turns a batch of one part of an observation into ``[B, size]`` features."""

    size: int

    def sketch(self, values: Any) -> Sketch:
        raise NotImplementedError

    def observe(self, values: Any, present: Tensor) -> None:
        """Take ``[T, B, ...]`` collected values into any statistics, where they are ``present``."""


def levels_of(spec: TensorSpec) -> float:
    """How many values an entry can have."""
    if spec.is_discrete and isinstance(spec, BoundedTensorSpec):
        return int(spec.maximum.max()) - int(spec.minimum.min()) + 1
    return 2 if spec.dtype == torch.bool else math.inf


class Vectors(Field):
    """Named leaves, flattened. Numbers are standardised, categories are one-hot, and small counts are both."""

    one_hot: Any

    def __init__(self, specs: Mapping[str, TensorSpec]) -> None:
        super().__init__()
        self._numbers = [name for name, spec in specs.items() if _is_number(spec)]
        self._symbols = [name for name, spec in specs.items() if _is_category(spec)]
        numbers = {name: specs[name] for name in self._numbers}
        self.normalizer = ObservationNormalizer(numbers, self._numbers, 5.0, False) if numbers else None
        self.one_hot = nn.ModuleList(_one_hot(specs[name]) for name in self._symbols)
        self.size = sum(spec.numel for spec in numbers.values()) + sum(each.size for each in self.one_hot)

    def forward(self, values: Mapping[str, Tensor]) -> Tensor:
        parts = [each for kind in self.sketch(values) for each in kind]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def sketch(self, values: Mapping[str, Tensor], without: str = "") -> Sketch:
        numbers = {name: values[name] for name in self._numbers}
        if self.normalizer:
            numbers = self.normalizer.transform(Experience(observation=numbers)).observation
        hot = zip(self._symbols, self.one_hot, strict=True)
        return Sketch(
            [numbers[name].reshape(numbers[name].shape[0], -1) for name in self._numbers if name != without],
            [encode.forward(values[name]) for name, encode in hot if name != without],
        )

    def observe(self, values: Mapping[str, Tensor], present: Tensor) -> None:
        if self.normalizer:
            _observe(self.normalizer, {name: values[name] for name in self._numbers}, present)


def _is_number(spec: TensorSpec) -> bool:
    return levels_of(spec) > (2 if spec.shape else _MOST_STATES)


def _is_category(spec: TensorSpec) -> bool:
    levels = levels_of(spec)
    return not _is_number(spec) or (levels <= _MOST_LEVELS and spec.numel * levels <= _MOST_ONE_HOT)


def _one_hot(spec: TensorSpec) -> nn.Module:
    if isinstance(spec, BoundedTensorSpec):
        spec = BoundedTensorSpec(spec.shape, torch.int64, spec.minimum, spec.maximum)
    return input_encoder(spec, (), torch.relu, None)


def _observe(normalizer: ObservationNormalizer, values: Any, present: Tensor) -> None:
    normalizer.observe(Experience(step_type=present, observation=values, env_id=present.int() - 1))


class Image(Field):
    """Convolutions over a frame or a grid. The integers of a small grid are embedded, since they may be categories."""

    ramp: Tensor
    starts: Tensor
    places: Tensor

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        axes = image_axes(spec)
        assert axes is not None
        self._order = 0, *(1 + axis for axis in (*axes, *sorted(set(range(spec.ndim)) - set(axes))))
        sides = [spec.shape[axis] for axis in axes]
        self._sides, channels, levels = tuple(sides), spec.numel // math.prod(sides), levels_of(spec)
        is_large, self._is_bytes = min(sides) >= LARGE_SIDE, spec.dtype == torch.uint8
        self._levels = int(levels) if levels <= 256 else 256 * self._is_bytes
        self._low = int(spec.minimum.min()) if self._levels and isinstance(spec, BoundedTensorSpec) else 0
        self.normalizer = None if self._levels else ObservationNormalizer({"image": spec}, ["image"], 5.0, False)
        self.embedding: nn.Parameter | None = None
        if self._levels > 2 and not is_large:
            self.embedding = nn.Parameter(0.5 * torch.randn(channels, min(self._levels, _MOST_LEVELS), _CELL_SIZE))
            self.slopes = nn.Parameter(torch.randn(channels, 1, _CELL_SIZE))
            self.register_buffer("ramp", torch.linspace(0, 1, self._levels)[:, None], persistent=False)
            self.register_buffer("starts", torch.arange(channels) * self._levels - self._low, persistent=False)
            self.register_buffer("places", torch.arange(spec.numel) * 78.233, persistent=False)
            channels = _CELL_SIZE
        self.layers = nn.ModuleList()
        filters, kernel, stride = (16, _PATCH, _PATCH) if is_large else (16, 3, 1)
        while not self.layers or (max(sides) > _SMALL_SIDE and min(sides) >= kernel):
            self.layers.append(nn.Conv2d(channels, filters, kernel, stride))
            sides = [(side - kernel) // stride + 1 for side in sides]
            channels, filters, kernel, stride = filters, 32, 3, 2
        self.output, self.size = nn.Linear(channels * math.prod(sides), _IMAGE_SIZE), _IMAGE_SIZE

    def forward(self, values: Tensor) -> Tensor:
        if self.embedding is None:
            cells = self._cells(self._scaled(values))
        else:
            own = functional.pad(self.embedding, (0, 0, 0, self._levels - self.embedding.shape[1]))
            table = (own + self.ramp * self.slopes).flatten(0, 1)
            cells = functional.embedding(self._cells(values).long() + self.starts, table).sum(3).relu()
        features = cells.permute(0, 3, 1, 2)
        for layer in self.layers:
            features = layer(features).relu()
        return activated(self.output(features.permute(0, 2, 3, 1).flatten(1)))

    def sketch(self, values: Tensor) -> Sketch:
        if self.embedding is not None:  # Each value at each place gets a number that looks random.
            return Sketch([], [(values.flatten(1) * 12.9898 + self.places).sin()])
        flat = self._scaled(values).flatten(1)
        return Sketch([], [flat]) if self._levels == 2 else Sketch([flat], [])

    def observe(self, values: Tensor, present: Tensor) -> None:
        if self.normalizer:
            _observe(self.normalizer, {"image": values}, present)

    def _scaled(self, values: Tensor) -> Tensor:
        if self.normalizer:
            return self.normalizer.transform(Experience(observation={"image": values})).observation["image"]
        unit = (values.float() - self._low) / max(self._levels - 1, 1)
        return unit if self._levels <= 2 else 4 * unit - 2

    def _cells(self, values: Tensor) -> Tensor:
        """``[B, height, width, channels]``."""
        return values.permute(self._order).reshape(values.shape[0], *self._sides, -1)


class Text(Field):
    """Each run of four characters is a token, hashed into a small vocabulary. Tokens are counted early and late."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.size = nn.Linear(2 * _TEXT_TOKENS, _TEXT_SIZE), _TEXT_SIZE

    def forward(self, values: Tensor) -> Tensor:
        return activated(self.embedding(self._counts(values)))

    def sketch(self, values: Tensor) -> Sketch:
        return Sketch([], [self._counts(values)])

    def _counts(self, characters: Tensor) -> Tensor:
        """The result does not depend on the padding, which is 0."""
        length, tokens = characters.shape[1], characters
        padded = functional.pad(characters, (0, _TOKEN_LENGTH - 1))
        for ahead in range(1, _TOKEN_LENGTH):
            tokens = tokens * 131 + padded[:, ahead : ahead + length]
        is_there = (characters > 0).float()
        late = is_there * is_there.cumsum(1) / is_there.sum(1, keepdim=True).clamp(min=1)
        index = torch.cat([tokens % _TEXT_TOKENS, tokens % _TEXT_TOKENS + _TEXT_TOKENS], 1)
        counts = late.new_zeros(characters.shape[0], 2 * _TEXT_TOKENS)
        return counts.scatter_add(1, index, torch.cat([is_there - late, late], 1))
