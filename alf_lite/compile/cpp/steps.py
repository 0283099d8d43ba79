"""What a program is made of: memory, and four kinds of step that read and write it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

Sizes = tuple[int, ...]
_PLAIN = {torch.float32: "float", torch.float64: "double"} | {
    getattr(torch, name): f"{name}_t" for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")
}
#: The class of prelude.h for each dtype.
C_TYPES = {dtype: f"Type<{name}>" for dtype, name in _PLAIN.items()}
C_TYPES |= {torch.bool: "Bool", torch.float16: "Half", torch.bfloat16: "Bfloat"}


class UnsupportedError(NotImplementedError):
    """There is no loop for this use of an operation."""


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    """The memory of the input or output at ``slot``, or of a ``number``, or else some of the program's own."""

    nbytes: int
    slot: int | None = None
    number: bytes | None = None
    #: Whether it is known both inside and outside a ``Repeat``.
    is_shared: bool = False

    @property
    def is_temporary(self) -> bool:
        return self.slot is None and self.number is None and not self.is_shared


#: It takes no memory, and holds 0, 1, 2, ... as int64.
COUNTER = Buffer(0, number=b"")


@dataclasses.dataclass(eq=False, slots=True)
class Expression:
    """One number in a loop: C++ ``code`` over the operands, or else an element of ``buffer``.

    That lies ``offset`` bytes in, and then as many elements as the ``strides`` of the loop and the operands add up to.
    """

    dtype: torch.dtype
    code: str = ""
    operands: tuple["Expression", ...] = ()
    buffer: Buffer | None = None
    offset: int = 0
    strides: Sizes = ()
    #: For the operand that an index gives an element: how many values the index has, and the stride of each.
    picks: tuple[int, int] | None = None

    @property
    def place(self) -> tuple[Any, ...]:
        return self.buffer, self.dtype, self.offset, self.strides, self.operands


@dataclasses.dataclass(eq=False, slots=True)
class Loop:
    """Sets ``target`` to ``value`` at each index within ``sizes``.

    With ``combine``, a function of prelude.h, the values that meet in one element are combined. They start from its
    identity, or from what is there already if the target is picked by operands.
    """

    sizes: Sizes
    target: Expression
    value: Expression
    combine: str = ""

    def expressions(self) -> list[Expression]:
        """All but the target, each once."""
        found: dict[Expression, None] = {}
        waiting = [self.value, *self.target.operands]
        while waiting:
            if (each := waiting.pop()) not in found:
                found[each] = None
                waiting += each.operands
        return list(found)

    def reads(self) -> Iterator[Buffer]:
        return (each.buffer for each in self.expressions() if each.buffer)

    def writes(self) -> list[Any]:
        return [self.target.buffer]


@dataclasses.dataclass(eq=False, slots=True)
class Routine:
    """A function of prelude.h that writes the first of ``arrays``. It has ``parts`` that threads can share."""

    code: str
    arrays: list[Any]
    parts: int
    cycles: float

    def reads(self) -> list[Buffer]:
        return [each.buffer for each in self.arrays[1:]]

    def writes(self) -> list[Buffer]:
        return [self.arrays[0].buffer]


@dataclasses.dataclass(eq=False, slots=True)
class TorchCall:
    """An operation that is left to torch. ``given`` are its arguments and keywords, and ``arrays`` those among them."""

    operation: Any
    given: Any
    arrays: list[Any]
    changed: list[Any]
    results: list[Any]

    def reads(self) -> list[Buffer]:
        return [each.buffer for each in self.arrays]

    def writes(self) -> list[Buffer]:
        """Batch normalisation changes its statistics without declaring that."""
        outer = [each for each in self.arrays if not each.buffer.is_temporary]
        return [each.buffer for each in (*outer, *self.changed, *self.results) if each]


@dataclasses.dataclass(eq=False, slots=True)
class Repeat:
    """Runs ``steps`` so many times."""

    count: int
    steps: list[Any]

    def reads(self) -> list[Buffer]:
        return [each for step in self.steps for each in step.reads() if not each.is_temporary]

    def writes(self) -> list[Buffer]:
        return [each for step in self.steps for each in step.writes() if not each.is_temporary]


Step = Loop | Routine | TorchCall | Repeat


def merged(sizes: Sizes, strides: list[Sizes]) -> list[tuple[int, int]]:
    """The size and the index of each dimension that is left, once those that continue another have joined it."""
    left = {index: size for index, size in enumerate(sizes) if size > 1}
    for inner in sorted(left, key=lambda index: sum(each[index] for each in strides)):
        for outer in sorted(left, key=lambda index: sum(each[index] for each in strides)):
            is_pair = inner in left and outer != inner
            if is_pair and all(each[outer] == each[inner] * left[inner] for each in strides):
                left[inner] *= left.pop(outer)
    return [(size, index) for index, size in left.items()]
