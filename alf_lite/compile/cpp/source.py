"""``kernel_of``: a step as the body of a C++ function, which knows its sizes, but not its memory or its numbers."""

import math
from typing import Any, NamedTuple

from alf_lite.compile.cpp.steps import C_TYPES, COUNTER, Buffer, Expression, Loop, Routine, merged

_LANES, _FEWEST_LANES = 16, 4
# Rough costs, in cycles: an element that is read or written alone, entering a loop, and the end of a sum of vectors.
_ALONE, _ENTERING, _FOLDING = 0.7, 2, 8


class Kernel(NamedTuple):
    """``body`` finds the addresses of ``operands`` in ``p``, and does its ``parts`` from ``from`` to ``to``."""

    body: str
    operands: list[tuple[Buffer, int]]
    parts: int
    cycles: float


def kernel_of(step: Loop | Routine) -> Kernel:
    if isinstance(step, Loop):
        return _Writer(step).kernel()
    operands = [(each.buffer, each.offset) for each in step.arrays]
    return Kernel(f"{step.code}(p, from, to);", operands, step.parts, step.cycles)


class _Writer:
    """The innermost loop is the one that the compiler turns into vector instructions. The rest follow memory."""

    def __init__(self, loop: Loop) -> None:
        self._loop, expressions = loop, loop.expressions()
        self._elements = [loop.target, *(each for each in expressions if each.buffer)]
        self._operations = sum(1 + 9 * each.code.count("_of(") for each in expressions if each.code not in ("", "{0}"))
        self._reduces = bool(loop.combine) and not loop.target.operands
        dims = merged(loop.sizes, [each.strides for each in self._elements])
        dims.sort(key=lambda dim: (self._is_reduced(dim), -sum(each.strides[dim[1]] for each in self._elements)))
        # Values that are scattered to one place stay in order.
        if inner := [dim for dim in reversed(dims) if loop.target.strides[dim[1]] or not loop.target.operands]:
            dims.append(dims.pop(dims.index(min([*inner, dims[-1]], key=self._cost))))
        self._dims = dims
        self._pointers: dict[tuple[Any, ...], str] = {}
        # The lines before the outermost loop, and those at the start of each loop.
        self._lines: list[list[str]] = [[] for _ in range(len(dims) + 1)]
        self._names: dict[Any, tuple[str, int]] = {}

    def kernel(self) -> Kernel:
        loop, dims = self._loop, self._dims
        value, (target, target_depth) = self._named(loop.value)[0], self._element(loop.target)
        kept = sum(not self._is_reduced(dim) for dim in dims[:-1])
        heads = [f"for (long i{depth} = 0; i{depth} < {size}; i{depth}++) {{" for depth, (size, _) in enumerate(dims)]
        parts, tails = 1, ["}"] * len(dims)
        if kept and not loop.target.operands:
            parts, heads[0] = dims[0][0], "for (long i0 = from; i0 < to; i0++) {"
        kind, combine = C_TYPES[loop.target.dtype], loop.combine
        total = f"{kind}::of({combine}::of({kind}::read({target}), {value}))" if combine else value
        statement, held = f"{target} = {kind}::written({total});", f"decltype({kind}::read(0))"
        folds = bool(dims) and self._is_reduced(dims[-1])
        is_picked = any(self._named(pick)[1] == len(dims) for each in self._elements for pick in each.operands)
        if dims and not is_picked and (folds or loop.target.strides[dims[-1][1]]):
            lanes, index, size = self._lanes(), f"i{len(dims) - 1}", dims[-1][0]
            is_in_place = any(each.buffer is loop.target.buffer for each in self._elements[1:])
            if lanes > 1 and (folds or not size % lanes or not (combine or is_in_place)):
                # Where the lanes do not divide the size, the last ones overlap those before them.
                count, first = math.ceil(size / lanes), f"j * {lanes}"
                parts, bounds = (count, ("from", "to")) if len(dims) == 1 and not combine else (parts, (0, count))
                start = f"{first} < {size - lanes} ? {first} : {size - lanes}" if size % lanes else first
                heads[-1] = (
                    f"for (long j = {bounds[0]}; j < {bounds[1]}; j++) {{ const long start = {start};\n"
                    f"VECTOR for (int lane = 0; lane < {lanes}; lane++) {{ const long {index} = start + lane;"
                )
                tails[-1] = "}}"
                if folds and combine == "Sum" and size % lanes:
                    value = f"(lane >= int({first} - start) ? {value} : 0)"
            elif lanes > 1:
                heads[-1] = f"VECTOR {heads[-1]}"
        else:
            lanes = 1
        if folds:
            lane = "lane" if lanes > 1 else "0"
            self._lines[kept].append(f"Lanes<{combine}, {held}, {lanes}> total;")
            statement = f"total.each[{lane}] = {combine}::of(total.each[{lane}], {held}({value}));"
            tails[kept] += f" {target} = total.combined();"
        elif self._reduces:
            index = f"i{target_depth - 1}"
            start = f"{target} = {combine}::identity<{held}>();"
            self._lines[kept].append(f"for (long {index} = 0; {index} < {dims[-1][0]}; {index}++) {start}")
        text = [
            f"auto* {name} = ({C_TYPES[dtype]}::Stored*)p[{index}];"
            for index, ((_, _, dtype), name) in enumerate(self._pointers.items())
        ]
        for head, lines in zip(["", *heads], self._lines, strict=True):
            text += [head, *lines]
        cycles = math.prod(loop.sizes) * (self._cost(dims[-1]) if dims else 1)
        body = "\n".join([*text, statement, *reversed(tails)])
        return Kernel(body, [(buffer, offset) for buffer, offset, _ in self._pointers], parts, cycles)

    def _is_reduced(self, dim: tuple[int, int]) -> bool:
        return self._reduces and not self._loop.target.strides[dim[1]]

    def _cost(self, dim: tuple[int, int]) -> float:
        """The cycles for an element, if this dimension is the innermost."""
        size, index = dim
        strides = [each.strides[index] for each in self._elements if each.buffer is not COUNTER]
        picks = [part for each in self._elements for pick in each.operands for part in pick.operands]
        is_scalar = size < _FEWEST_LANES or any(_varies(each, index) for each in picks)
        together = (self._operations + strides.count(1)) / (1 if is_scalar else min(size, _LANES)) / 2
        ends = _ENTERING + _FOLDING * (self._is_reduced(dim) and not is_scalar)
        return together + _ALONE * sum(each > 1 for each in strides) + ends / size

    def _lanes(self) -> int:
        """A vector holds more of a narrow type, and the compiler wants whole vectors of each."""
        size, index = self._dims[-1]
        narrowest = min((each.dtype.itemsize for each in self._elements if each.strides[index]), default=4)
        lanes = min(_LANES * 4 // min(narrowest, 4), 1 << size.bit_length() - 1)
        return lanes if lanes >= _FEWEST_LANES else 1

    def _named(self, value: Expression) -> tuple[str, int]:
        """Its variable, and the depth of the loop in which that is set: the outermost one that it can be."""
        if value not in self._names:
            if value.buffer:
                code, depth = self._element(value)
            else:
                names, depths = zip(*map(self._named, value.operands), strict=True)
                code, depth = value.code.format(*names), max(depths)
                if value.code == "{0}" and value.dtype == value.operands[0].dtype:
                    return code, depth
            if (key := (code, value.dtype)) not in self._names:
                self._names[key] = name, _ = f"v{sum(map(len, self._lines))}", depth
                function = "read" if value.buffer else "of"
                self._lines[depth].append(f"const auto {name} = {C_TYPES[value.dtype]}::{function}({code});")
            self._names[value] = self._names[key]
        return self._names[value]

    def _element(self, element: Expression) -> tuple[str, int]:
        strides = [(depth, element.strides[index]) for depth, (_, index) in enumerate(self._dims)]
        terms = [(f"i{depth} * {stride}", depth + 1) for depth, stride in strides if stride]
        terms += map(self._named, element.operands)
        place, depth = " + ".join(term for term, _ in terms) or "0", max((depth for _, depth in terms), default=0)
        if element.buffer is COUNTER:
            return f"{place} + {element.offset // element.dtype.itemsize}", depth
        name = self._pointers.setdefault((element.buffer, element.offset, element.dtype), f"p{len(self._pointers)}")
        return f"{name}[{place}]", depth


def _varies(value: Expression, index: int) -> bool:
    return bool(value.buffer and value.strides[index]) or any(_varies(each, index) for each in value.operands)
