"""``fused``: the same steps, without those that nothing needs, with values computed in the loop that uses them."""

import bisect
import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

from alf_lite.compile.cpp.steps import Buffer, Expression, Loop, Repeat, Sizes, Step, TorchCall, merged

# A copy or a conversion is repeated in every loop that reads it, and so are these where their operands are in memory.
_COPY, _CHEAP = "{0}", ("{0} + {1}", "{0} - {1}")
_MOST_OPERATIONS, _MOST_SLICES, _SHORTEST_ROW = 48, 4, 8
# A copy that is read so many times over is worth keeping, if it is quicker to read than its source.
_MANY_VISITS = 16
#: From an element in one loop to its offset, its strides and its further operands in another.
_Move = Callable[[Expression], tuple[int, Sizes, tuple[Expression, ...]]]


def fused(steps: Sequence[Step]) -> list[Step]:
    steps = [Repeat(each.count, fused(each.steps)) if isinstance(each, Repeat) else each for each in steps]
    fusion = _Fusion(steps)
    return [step for place in reversed(range(len(steps))) if (step := fusion.kept(place))][::-1]


class _Fusion:
    """It goes from the last step to the first, so all that read a step's result are settled when that is reached."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._writers: dict[Any, list[int]] = collections.defaultdict(list)
        for place, step in enumerate(steps):
            for buffer in step.writes():
                self._writers[buffer].append(place)
        # The elements that the kept loops read of each buffer, and the buffers that are needed whole.
        self._readers: dict[Any, dict[tuple[Loop, Any], Expression]] = collections.defaultdict(dict)
        self._needed: set[Any] = set()
        self._places: dict[Loop, int] = {}
        self._operations: dict[Loop, int] = collections.Counter()

    def kept(self, place: int) -> Step | None:
        step = self._steps[place]
        is_wanted = (each in self._needed or self._readers[each] or not each.is_temporary for each in step.writes())
        if not (isinstance(step, TorchCall | Repeat) or any(is_wanted)):
            return None
        if not isinstance(step, Loop):
            self._needed.update(step.reads())
        elif self._moves_into_its_readers(step, place):
            return None
        else:
            self._places[step] = place
            step.value = self._adopted(step.value, step, _unmoved)
            step.target.operands = tuple(self._adopted(each, step, _unmoved) for each in step.target.operands)
        return step

    def _adopted(self, value: Expression, loop: Loop, move: _Move) -> Expression:
        """A copy for ``loop``, which reads each element only once."""
        operands = tuple(self._adopted(each, loop, move) for each in value.operands)
        if not value.buffer:
            self._operations[loop] += value.code != _COPY
            return Expression(value.dtype, value.code, operands, picks=value.picks)
        offset, strides, further = move(value)
        copy = Expression(value.dtype, "", operands + further, value.buffer, offset, strides)
        return self._readers[value.buffer].setdefault((loop, copy.place), copy)

    def _is_movable(self, buffer: Any) -> bool:
        """Whether one loop gives each of its elements a value of its own."""
        if not buffer.is_temporary or len(self._writers[buffer]) != 1:
            return False
        step = self._steps[self._writers[buffer][0]]
        if not isinstance(step, Loop) or step.combine or step.target.operands:
            return False
        return math.prod(step.sizes) * step.target.dtype.itemsize == buffer.nbytes

    def _moves_into_its_readers(self, loop: Loop, place: int) -> bool:
        buffer: Buffer = loop.writes()[0]
        if buffer in self._needed or not self._is_movable(buffer):
            return False
        elements = [each for each in loop.expressions() if each.buffer]
        uses = [(reader, element) for (reader, _), element in self._readers[buffer].items()]
        if not self._is_worth_moving(loop, elements, [reader for reader, _ in uses]):
            return False
        dims = merged(loop.sizes, [each.strides for each in (loop.target, *elements)])
        dims.sort(key=lambda dim: -loop.target.strides[dim[1]])
        moves = []
        for reader, element in uses:
            move = _move_of(loop.target, dims, element, reader.sizes)
            if not (move and all(self._stays(each, place, reader, move) for each in elements)):
                return False
            moves.append(move)
        for (reader, element), move in zip(uses, moves, strict=True):
            element.code, element.operands, element.buffer = _COPY, (self._adopted(loop.value, reader, move),), None
        return True

    def _is_worth_moving(self, loop: Loop, elements: list[Expression], readers: list[Loop]) -> bool:
        visits = sum(math.prod(each.sizes) for each in readers)
        if _picks(loop):  # Of a sequence from replay, an update may use only the first and the last observation.
            is_of_rows = loop.sizes[-1] >= _SHORTEST_ROW and not any(each.strides[-1] for each in elements[1:])
            return is_of_rows and 2 * visits <= math.prod(loop.sizes)
        if any(element.operands for element in self._readers[loop.target.buffer].values()):
            return False
        if (code := loop.value.code) in ("", _COPY):
            is_rearranged = elements[0].dtype.itemsize == 2 or elements[0].strides != loop.target.strides
            if is_rearranged and any(elements[0].strides) and visits >= _MANY_VISITS * math.prod(loop.sizes):
                return False
            is_narrowed = bool(code) and loop.value.operands[0].dtype.itemsize > loop.value.dtype.itemsize
            if not is_narrowed or not any(elements[0].strides):
                return True
        if any(self._operations[each] > _MOST_OPERATIONS or _picks(each) for each in readers):
            return False
        if len(readers) <= _MOST_SLICES and visits <= math.prod(loop.sizes):
            return True
        if math.prod(loop.sizes) == 1:
            return len(readers) == 1
        whole = [
            each for each in elements if all(s or size == 1 for s, size in zip(each.strides, loop.sizes, strict=True))
        ]
        return code in _CHEAP and len(whole) == 1 and not self._is_movable(whole[0].buffer)

    def _stays(self, element: Expression, place: int, reader: Loop, move: _Move) -> bool:
        """Whether it still holds the same when ``reader`` comes to it."""
        writers, target = self._writers[element.buffer], reader.target
        following = writers[bisect.bisect(writers, place) :][:1]
        if not following or following[0] > self._places[reader]:
            return True
        is_same = target.place == (element.buffer, element.dtype, *move(element))
        return (
            following[0] == self._places[reader]
            and is_same
            and not (reader.combine or element.operands or target.operands)
        )


def _unmoved(element: Expression) -> tuple[int, Sizes, tuple[Expression, ...]]:
    return element.offset, element.strides, ()


def _picks(loop: Loop) -> bool:
    """Such a loop takes one element at a time."""
    return bool(loop.target.operands or (loop.value.buffer and loop.value.operands))


def _move_of(target: Expression, dims: list[tuple[int, int]], read: Expression, sizes: Sizes) -> _Move | None:
    """How a loop over ``sizes`` that reads ``read`` steps through the loop that wrote it, if it does so evenly."""
    picks = [each.picks for each in read.operands if each.picks]
    if len(picks) < len(read.operands) or read.dtype != target.dtype:
        return None
    starts, rest = {}, read.offset // read.dtype.itemsize
    for _, dim in dims:
        starts[dim], rest = divmod(rest, target.strides[dim])
    last, steps = dict(starts), []
    for size, stride in [*zip(sizes, read.strides, strict=True), *picks]:
        along = next((dim for _, dim in dims if target.strides[dim] <= stride), None)
        step, left = (0, 0) if along is None else divmod(stride, target.strides[along])
        if left:
            return None
        if along is not None:
            last[along] += step * (size - 1)
        steps.append((along, step))
    if any(last[dim] >= size for size, dim in dims):
        return None

    indices = [*zip(read.operands, (stride for _, stride in picks), strict=True)]

    def move(element: Expression) -> tuple[int, Sizes, tuple[Expression, ...]]:
        skipped = sum(start * element.strides[dim] for dim, start in starts.items())
        strides = tuple(0 if along is None else step * element.strides[along] for along, step in steps)
        further = zip(indices, strides[len(sizes) :], strict=True)
        own = (Expression(index.dtype, f"{{0}} / {old} * {new}", (index,)) for (index, old), new in further if new)
        return element.offset + skipped * element.dtype.itemsize, strides[: len(sizes)], tuple(own)

    return move
