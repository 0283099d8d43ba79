"""``Array``: a tensor of the program that is being written. Arithmetic on it adds a loop to that program."""

import contextvars
import dataclasses
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from alf_lite.compile.cpp.steps import C_TYPES, COUNTER, Buffer, Expression, Loop, Sizes, Step, UnsupportedError

_PIECES, _MANY_ROWS = 4, 512
#: The steps so far.
written = contextvars.ContextVar[list[Step]]("written")


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Array:
    """``offset`` is in bytes."""

    buffer: Buffer
    dtype: torch.dtype
    shape: Sizes
    strides: Sizes
    offset: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it covers its buffer, each element once."""
        return self.numel * self.dtype.itemsize == self.buffer.nbytes == span(self.shape, self.strides, self.dtype)

    def viewed(self, shape: Iterable[int], strides: Iterable[int], skipped: int = 0) -> "Array":
        offset = self.offset + skipped * self.dtype.itemsize
        return Array(self.buffer, self.dtype, tuple(shape), tuple(strides), offset)

    def permuted(self, *order: int) -> "Array":
        return self.viewed((self.shape[each] for each in order), (self.strides[each] for each in order))

    def sliced(self, dim: int, start: int, size: int, step: int = 1) -> "Array":
        shape, strides = [*self.shape], [*self.strides]
        shape[dim], strides[dim] = size, step * strides[dim]
        return self.viewed(shape, strides, start * self.strides[dim])

    def unsqueezed(self, dim: int, count: int = 1) -> "Array":
        dim %= len(self.shape) + 1
        shape, strides = ((*each[:dim], *[1] * count, *each[dim:]) for each in (self.shape, self.strides))
        return self.viewed(shape, strides)

    def in_pieces(self, count: int) -> "Array":
        """With its first dimension split in two."""
        size = self.shape[0] // count
        return self.viewed((count, size, *self.shape[1:]), (size * self.strides[0], *self.strides))

    def fitted(self, shape: Sizes) -> "Array":
        """Broadcast to ``shape``, or with dimensions of size 1 taken out and put in."""
        if shape == self.shape:
            return self
        own = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        if [size for size, _ in own] == [size for size in shape if size != 1]:
            return self.viewed(shape, [own.pop(0)[1] if size != 1 else 0 for size in shape])
        strides = [stride * (size != 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.viewed(shape, ([0] * len(shape) + strides)[len(strides) :])

    def element(self, *picks: Expression) -> Expression:
        if self.dtype not in C_TYPES:
            raise UnsupportedError
        strides = tuple(stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return Expression(self.dtype, "", picks, self.buffer, self.offset, strides)

    def assign(self, values: "Array | float") -> "Array":
        """Write those values into it. Any that share its buffer are all read first."""
        if not isinstance(values, Array):
            values = number(values, self.dtype)
        values = (values.copied() if values.buffer is self.buffer else values).fitted(self.shape)
        add_loop(self.shape, self.element(), converted(values.element(), self.dtype))
        return self

    def copied(self) -> "Array":
        return empty(self.shape, self.dtype, self).assign(self)

    def to(self, dtype: torch.dtype) -> "Array":
        return self if dtype == self.dtype else empty(self.shape, dtype, self).assign(self)

    def reduced(self, combine: str, dims: int | Sequence[int] | None) -> "Array":
        """The dimensions stay, with size 1. None at all means all, as in torch."""
        if not self.numel:
            raise UnsupportedError
        listed = [dims] if isinstance(dims, int) else dims or range(len(self.shape))
        gone = {dim % max(len(self.shape), 1) for dim in listed}
        if gone == {0} and len(self.shape) == 2 and (pieces := pieces_of(*self.shape)) > 1 and self.strides[1] == 1:
            return self.in_pieces(pieces).reduced(combine, 1).reduced(combine, 0).fitted((1, self.shape[1]))
        result = empty(tuple(1 if dim in gone else size for dim, size in enumerate(self.shape)), self.dtype, self)
        add_loop(self.shape, result.fitted(self.shape).element(), self.element(), combine * (result.numel < self.numel))
        return result

    def sum(self, dims: int | Sequence[int] | None) -> "Array":
        return self.reduced("Sum", dims)

    def mean(self, dims: int | Sequence[int] | None) -> "Array":
        return (total := self.sum(dims)) / (self.numel // total.numel)

    def __add__(self, other: "Array | float") -> "Array":
        return apply("{0} + {1}", self.dtype, self, other)

    def __sub__(self, other: "Array | float") -> "Array":
        return apply("{0} - {1}", self.dtype, self, other)

    def __mul__(self, other: "Array | float") -> "Array":
        return apply("{0} * {1}", self.dtype, self, other)

    def __truediv__(self, other: "Array | float") -> "Array":
        return apply("{0} / {1}", self.dtype, self, other)


def pieces_of(rows: int, width: int) -> int:
    """A sum over many rows is taken in pieces, so that each thread reads the rows that it has written itself.

    Their number does not depend on the threads, and so neither does the result.
    """
    return math.gcd(rows, _PIECES) if rows >= max(_MANY_ROWS, 2 * _PIECES * width) else 1


def span(shape: Sizes, strides: Sizes, dtype: torch.dtype) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return (last + 1) * dtype.itemsize * all(shape)


def empty(shape: Sizes, dtype: torch.dtype, like: Array | None = None) -> Array:
    """Its dimensions lie in memory in the order of those of ``like``, unless that is broadcast."""
    order, strides, count = [*reversed(range(len(shape)))], [0] * len(shape), 1
    if like and all(stride or size == 1 for size, stride in zip(like.shape, like.strides, strict=True)):
        order.sort(key=like.strides.__getitem__)
    for dim in order:
        strides[dim], count = count, count * shape[dim]
    return Array(Buffer(count * dtype.itemsize), dtype, shape, tuple(strides))


def number(value: float, dtype: torch.dtype) -> Array:
    """It is read when the program runs, so that the code does not depend on it."""
    if not isinstance(value, int | float) or (isinstance(value, int) and value.bit_length() > 63):
        raise UnsupportedError
    kind, code = (torch.float64, "d") if isinstance(value, float) else (torch.int64, "q")
    return Array(Buffer(8, number=struct.pack(code, value)), kind, (), ()).to(dtype)


def counted(shape: Sizes, dim: int) -> Array:
    """Each element's index along ``dim``."""
    return Array(COUNTER, torch.int64, shape, tuple(int(each == dim % len(shape)) for each in range(len(shape))))


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type in which a result of ``dtype`` is computed."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def broadcast(*shapes: Sizes) -> Sizes:
    count = max(map(len, shapes))
    columns = zip(*((1,) * (count - len(each)) + each for each in shapes), strict=True)
    return tuple(max(sizes) * all(sizes) for sizes in columns)


def converted(value: Expression, dtype: torch.dtype) -> Expression:
    return value if value.dtype == dtype else Expression(dtype, "{0}", (value,))


def apply(code: str, dtype: torch.dtype, *operands: Any, result: torch.dtype | None = None, masks: int = 0) -> Array:
    """``code`` at each element, of operands that are converted to ``dtype``, apart from the first ``masks``."""
    arrays = [each if isinstance(each, Array) else number(each, dtype) for each in operands]
    shape = broadcast(*(each.shape for each in arrays))
    values = [each.fitted(shape).element() for each in arrays]
    values[masks:] = [converted(each, dtype) for each in values[masks:]]
    made = empty(shape, result or dtype, max(arrays, key=lambda each: each.numel).fitted(shape))
    add_loop(shape, made.element(), Expression(made.dtype, code, tuple(values)))
    return made


def add_loop(sizes: Sizes, target: Expression, value: Expression, combine: str = "") -> None:
    if all(sizes):
        written.get().append(Loop(sizes, target, value, combine))
