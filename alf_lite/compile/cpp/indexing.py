"""Rules for the operations that move elements: joining, padding, picking and scattering."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from alf_lite.compile.cpp.arrays import Array, add_loop, broadcast, converted, number
from alf_lite.compile.cpp.steps import Expression, Sizes, UnsupportedError


class _Picked(NamedTuple):
    """Some elements of an array, arranged in ``shape``."""

    shape: Sizes
    element: Expression

    def read(self, out: Array) -> None:
        add_loop(self.shape, out.fitted(self.shape).element(), self.element)

    def write(self, values: Array | float, adds: bool) -> None:
        values = values.copied() if isinstance(values, Array) else number(values, self.element.dtype)
        value = converted(values.fitted(self.shape).element(), self.element.dtype)
        add_loop(self.shape, self.element, value, "Sum" * adds)


def _pick(values: Array, dim: int, index: Array, shape: Sizes, wraps: bool) -> Expression:
    """How many elements further the indexed one lies. The size of a replay buffer does not enter the code."""
    if index.dtype not in (torch.int32, torch.int64) or not values.numel:
        raise UnsupportedError
    numbers = [number(each, torch.int64) for each in (values.shape[dim], values.strides[dim])]
    code = "checked({0} < 0 ? {0} + {1} : {0}, {1}) * {2}" if wraps else "checked({0}, {1}) * {2}"
    operands = tuple(each.fitted(shape).element() for each in (index.copied(), *numbers))
    return Expression(torch.int64, code, operands, picks=(values.shape[dim], values.strides[dim]))


def _indexed(values: Array, indices: Sequence[Array | None], wraps: bool = True) -> _Picked:
    """``values[indices]``, where the indices are neighbours."""
    given = {dim: index for dim, index in enumerate(indices) if index}
    first, end = min(given), max(given) + 1
    if len(given) < end - first or not values.shape:
        raise UnsupportedError
    middle, after = broadcast(*(each.shape for each in given.values())), values.shape[end:]
    shape = *values.shape[:first], *middle, *after
    spread = {dim: index.fitted(middle).unsqueezed(0, first).unsqueezed(-1, len(after)) for dim, index in given.items()}
    picks = [_pick(values, dim, index, shape, wraps) for dim, index in spread.items()]
    strides = *values.strides[:first], *[0] * len(middle), *values.strides[end:]
    return _Picked(shape, values.viewed(shape, strides).element(*picks))


def _selected(values: Array, dim: int, index: Array) -> _Picked:
    return _indexed(values, [*[None] * (dim % max(len(values.shape), 1)), index], wraps=False)


def _gathered(values: Array, dim: int, index: Array) -> _Picked:
    if not (values.shape and index.shape):
        raise UnsupportedError
    pick = _pick(values, dim, index, index.shape, wraps=False)
    return _Picked(index.shape, values.viewed(index.shape, values.sliced(dim, 0, 1, 0).strides).element(pick))


def _scatter(adds: bool, target: Array, dim: int, index: Array, values: Array | float) -> None:
    picked = _gathered(target, dim, index)
    if isinstance(values, Array) and values.shape:
        values = values.viewed(index.shape, values.strides)
    picked.write(values, adds)


def _embedding_backward(out: Array, gradient: Array, index: Array, count: int, padding: int, by_use: bool) -> None:
    if padding >= 0 or by_use:
        raise UnsupportedError
    _selected(out.assign(0), 0, index).write(gradient, adds=True)


def _cat(out: Array, parts: Sequence[Array], dim: int = 0) -> None:
    start = 0
    for part in parts:
        if part.numel:
            out.sliced(dim, start, part.shape[dim]).assign(part)
            start += part.shape[dim]


def _pad(out: Array, values: Array, widths: list[int], value: float = 0) -> None:
    """A negative width cuts."""
    inside = out.assign(value) if max(widths, default=0) > 0 else out
    for dim, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        size = max(values.shape[-dim] + min(before, 0) + min(after, 0), 0)
        inside, values = inside.sliced(-dim, max(before, 0), size), values.sliced(-dim, max(-before, 0), size)
    inside.assign(values)


def _slice_backward(out: Array, gradient: Array, shape: list[int], dim: int, *bounds: int) -> None:
    places = range(shape[dim])[slice(*bounds)]
    out.assign(0).sliced(dim, places.start, len(places), places.step).assign(gradient)


def _select_backward(out: Array, gradient: Array, shape: list[int], dim: int, index: int) -> None:
    out.assign(0).sliced(dim, index % shape[dim], 1).assign(gradient)


RULES: dict[str, Callable[..., Any]] = {
    "cat": _cat,
    "stack": lambda out, parts, dim=0: _cat(out, [part.unsqueezed(dim) for part in parts], dim),
    "constant_pad_nd": _pad,
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
    "index": lambda out, values, indices: _indexed(values, indices).read(out),
    "index_select": lambda out, values, dim, index: _selected(values, dim, index).read(out),
    "gather": lambda out, values, dim, index, sparse_grad=False: _gathered(values, dim, index).read(out),
    "embedding": lambda out, table, index, *_: _selected(table, 0, index).read(out),
    "embedding_dense_backward": _embedding_backward,
}
#: These change a part of their first argument. For the form that is not in place, that is a copy.
SCATTERS: dict[str, Callable[..., Any]] = {
    "scatter": functools.partial(_scatter, False),
    "scatter_add": functools.partial(_scatter, True),
    "index_put": lambda target, indices, values, adds=False: _indexed(target, indices).write(values, adds),
    "index_add": lambda target, dim, index, values: _selected(target, dim, index).write(values, adds=True),
    "index_copy": lambda target, dim, index, values: _selected(target, dim, index).write(values, adds=False),
}
