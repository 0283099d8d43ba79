"""Rules for products and convolutions. Torch's libraries suit large ones, and are slow to start on small ones."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from alf_lite.compile.cpp.arrays import Array, empty, pieces_of, written
from alf_lite.compile.cpp.steps import Routine, UnsupportedError

# prelude.h works on rows of at least _LANES numbers, and threads share a product in blocks of _ROWS rows.
_LANES, _ROWS = 16, 24
# A product of bfloat16 with a shorter side than this is computed in floats, which gives the same.
_FEWEST_PAIRED = 8
# Up to so many terms are written out, so that the loop which uses their sum can compute it.
_MOST_WRITTEN_OUT = 2
# The least of a product's three matrices must fit in a core's cache.
_MOST_ELEMENTS = 2**18
# A convolution copies out each patch that it reads, if they all have at most so many elements.
_MOST_IN_PATCHES = 2**21
# Rough costs, in cycles: a multiplication, an element that is moved in a block or alone, and the end of a dot product.
_MULTIPLYING, _TURNING, _MOVING, _FOLDING = 1 / 28, 0.4, 1.0, 8


def _turned(matrices: Array) -> Array:
    return matrices.permuted(0, 2, 1)


def _has_rows(matrices: Array) -> bool:
    return matrices.strides[2] == 1 and matrices.shape[2] >= _LANES


def _turns_in_blocks(matrices: Array) -> bool:
    return matrices.strides[1] == 1 and min(matrices.shape[1:]) >= _LANES


def _cost_of_rows(matrices: Array) -> float:
    return 0 if _has_rows(matrices) else matrices.numel * (_TURNING if _turns_in_blocks(matrices) else _MOVING)


def _in_rows(matrices: Array) -> Array:
    """The same ``[count, rows, columns]`` with each row in one piece, padded with zeros if it is short."""
    if _has_rows(matrices):
        return matrices
    count, rows, columns = matrices.shape
    result = empty((count, rows, max(columns, _LANES)), matrices.dtype)
    if _turns_in_blocks(matrices):
        sizes = f"{rows}, {columns}, {matrices.strides[0]}, {matrices.strides[2]}"
        parts = count * math.ceil(columns / _LANES)
        written.get().append(Routine(f"transpose<{sizes}>", [result, matrices], parts, _cost_of_rows(matrices)))
    else:
        (result.assign(0) if columns < _LANES else result).sliced(2, 0, columns).assign(matrices)
    return result


def _cycles(left: Array, right: Array) -> float:
    return left.numel * max(right.shape[2], _LANES) * _MULTIPLYING + _cost_of_rows(right)


def _by_tiles(left: Array, right: Array, is_paired: bool) -> Array:
    (count, rows, inner), columns, right = left.shape, right.shape[2], _in_rows(right)
    result = empty((count, rows, right.shape[2]), left.dtype)
    sizes = ", ".join(map(str, (int(is_paired), rows, inner, right.shape[2], *left.strides, *right.strides[:2])))
    parts = count * math.ceil(rows / _ROWS)
    written.get().append(Routine(f"product<{sizes}>", [result, left, right], parts, _cycles(left, right)))
    return result.sliced(2, 0, columns)


def _in_pairs(matrices: Array) -> Array:
    """Of bfloat16 ``[count, rows, inner]``: half as many floats, each with the bits of two neighbours in a row."""
    (count, rows, inner), (each, row, step) = matrices.shape, matrices.strides
    if step == 1 and not (each % 2 * (count > 1) or row % 2 or matrices.offset % 4):
        return Array(
            matrices.buffer, torch.float32, (count, rows, inner // 2), (each // 2, row // 2, 1), matrices.offset
        )
    if row != 1:
        return _in_pairs(empty(matrices.shape, matrices.dtype).assign(matrices))
    result = empty((count, inner // 2, rows), torch.float32)
    code = f"interleave<{inner // 2}, {rows}, {each}, {step}>"
    written.get().append(Routine(code, [result, matrices], count * inner // 2, result.numel * _TURNING))
    return _turned(result)


def _takes_bfloat16() -> bool:
    """A processor with AMX, or with Arm's instructions for bfloat16, is quicker in torch's library."""
    return not any(map(torch.cpu.get_capabilities().get, ("amx_bf16", "bf16")))


def product(left: Array, right: Array) -> Array:
    """Of matrices or of batches of them. Sums are in float32."""
    left, right = (each.unsqueezed(0, 3 - len(each.shape)) for each in (left, right))
    sizes, is_paired = sorted((*left.shape[1:], right.shape[2])), False
    if {left.dtype, right.dtype} == {torch.bfloat16} and _takes_bfloat16():
        has_pairs = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        if is_paired := has_pairs and sizes[0] >= _FEWEST_PAIRED and not left.shape[2] % 2:
            left, right = _in_pairs(left), _turned(_in_pairs(_turned(right)))
        left, right = left.to(torch.float32), right.to(torch.float32)
    (count, rows, inner), columns = left.shape, right.shape[2]
    if {left.dtype, right.dtype} != {torch.float32} or not 0 < sizes[0] * sizes[1] <= _MOST_ELEMENTS:
        raise UnsupportedError
    if inner <= _MOST_WRITTEN_OUT and not is_paired and min(rows, columns) >= _LANES:
        right = _in_rows(right)
        return functools.reduce(operator.add, (left.sliced(2, k, 1) * right.sliced(1, k, 1) for k in range(inner)))
    if count == 1 and (pieces := pieces_of(inner, max(rows, columns))) > 1:
        left, right = (each.fitted(each.shape[1:]) for each in (_turned(left), right))
        return _quickest(_turned(left.in_pieces(pieces)), right.in_pieces(pieces), is_paired).sum(0)
    return _quickest(left, right, is_paired)


def _quickest(left: Array, right: Array, is_paired: bool) -> Array:
    (count, rows, inner), columns = left.shape, right.shape[2]
    results = count * rows * columns
    is_dot = left.strides[2] == right.strides[1] == 1 and inner >= _LANES // 2
    plain = results * (inner * 2 * _MULTIPLYING + _FOLDING if is_dot else inner * _MOVING)
    plain *= 2 * _MULTIPLYING if inner == 1 else 1
    straight = _cycles(left, right)
    turned = _cycles(_turned(right), _turned(left)) + results * _MOVING * (min(rows, columns) > 1)
    if plain <= min(straight, turned) and not is_paired:
        return (left.unsqueezed(3) * right.unsqueezed(1)).sum(2).fitted((count, rows, columns))
    if straight <= turned:
        return _by_tiles(left, right, is_paired)
    result = _turned(_by_tiles(_turned(right), _turned(left), is_paired))
    return _in_rows(result) if _turns_in_blocks(result) else result


def _product_plus(out: Array, bias: Array, left: Array, right: Array) -> Array:
    return product(left, right) + bias.to(torch.float32)


def _matrix(values: Array, row_dims: int) -> Array:
    """A copy, with the first dimensions as rows and the others as columns."""
    copy, columns = empty(values.shape, values.dtype).assign(values), math.prod(values.shape[row_dims:])
    return copy.viewed((copy.numel // columns, columns), (columns, 1))


class _Patches:
    """A convolution of ``[B, channels, height, width]`` images, as the product of their patches with the filters."""

    def __init__(self, images: Array, filters: Array, result: Array, *settings: Any) -> None:
        self._steps, padding, spacing, is_transposed, _, groups = settings
        self._shape = (images.shape[0], *result.shape[2:]), filters.shape[1:]
        is_plain = len(self._steps) == 2 and not (any(padding) or is_transposed) and {*spacing, groups} == {1}
        if not (is_plain and 0 < math.prod((*self._shape[0], *self._shape[1])) <= _MOST_IN_PATCHES):
            raise UnsupportedError
        #: That of a patch's channels, rows and columns, which follows the images' memory.
        self._order = sorted((1, 2, 3), key=lambda dim: -images.strides[dim])
        self.patches = _matrix(self.of(images), 3)
        self.filters = _matrix(filters.permuted(0, *self._order), 1)

    def of(self, images: Array) -> Array:
        """``[B, rows, columns, ...]``: the patch for each place of the result."""
        each, _, row, column = images.strides
        strides = each, row * self._steps[0], column * self._steps[1], *(images.strides[dim] for dim in self._order)
        return images.viewed((*self._shape[0], *(self._shape[1][dim - 1] for dim in self._order)), strides)

    def unflattened(self, rows: Array, leading: tuple[int, ...]) -> Array:
        """A row for each filter or patch, as ``[*leading, channels, height, width]``."""
        sizes = [self._shape[1][dim - 1] for dim in self._order]
        places = (len(leading) + self._order.index(dim) for dim in (1, 2, 3))
        return _split(rows, leading, tuple(sizes)).permuted(*range(len(leading)), *places)


def _split(matrix: Array, rows: tuple[int, ...], columns: tuple[int, ...]) -> Array:
    """The rows and the columns of a product, each as several dimensions."""
    parts = zip((rows, columns), matrix.strides[1:], strict=True)
    strides = [stride * math.prod(sizes[dim + 1 :]) for sizes, stride in parts for dim in range(len(sizes))]
    return matrix.viewed(rows + columns, strides)


def _convolution(out: Array, images: Array, filters: Array, bias: Array | None, *settings: Any) -> Array:
    own = _Patches(images, filters, out, *settings)
    result = _split(product(own.patches, own.filters.permuted(1, 0)), (out.shape[0], *out.shape[2:]), out.shape[1:2])
    return (result if bias is None else result + bias).permuted(0, 3, 1, 2)


def _convolution_backward(out: Any, gradient: Array, images: Array, filters: Array, *rest: Any) -> tuple[Array, ...]:
    own, places = _Patches(images, filters, gradient, *rest[1:-1]), (gradient.shape[0], *gradient.shape[2:])
    rows, of_images = _matrix(gradient.permuted(0, 2, 3, 1), 3), empty(images.shape, images.dtype, images).assign(0)
    of_patches, steps = own.unflattened(product(rows, own.filters), places), rest[1]
    for row, column in itertools.product(*map(range, filters.shape[2:])):
        reached = of_images.sliced(2, row, places[1], steps[0]).sliced(3, column, places[2], steps[1])
        part = of_patches.sliced(4, row, 1).sliced(5, column, 1).permuted(0, 3, 1, 2, 4, 5).fitted(reached.shape)
        reached.assign(reached + part)
    return of_images, own.unflattened(product(rows.permuted(1, 0), own.patches), filters.shape[:1]), rows.sum(0)


RULES: dict[str, Callable[..., Any]] = {
    "mm": lambda out, left, right: product(left, right),
    "bmm": lambda out, left, right: product(left, right),
    "mv": lambda out, left, right: product(left, right.unsqueezed(1)),
    "dot": lambda out, left, right: product(left, right.unsqueezed(1)),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "addmm": _product_plus,
    "baddbmm": _product_plus,
}
