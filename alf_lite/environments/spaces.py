"""Gymnasium spaces as nests of fixed-size arrays, and checks of the values that go into those."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_lite import nest
from alf_lite.errors import UserError
from alf_lite.nest import Nest


def stray_value(values: np.ndarray, low: Any, high: Any) -> str | None:
    """Words for the first value that is not a whole number within its bounds, if there is one."""
    fits = (values >= low) & (values <= high)
    if values.dtype.kind == "f":
        fits &= values == np.round(values)
    if fits.all():
        return None
    value, low, high = (np.broadcast_to(each, fits.shape)[~fits][0] for each in (values, low, high))
    return f"{value!s}, but its space holds whole numbers from {low} to {high}"


def code_points(text: Any, length: int, name: str) -> np.ndarray:
    """One string or a batch of them as ``[..., length]`` Unicode code points, padded with 0."""
    strings = np.asarray(text)
    if strings.dtype.kind != "U" or (np.char.str_len(strings) > length).any():
        raise UserError(f"{name} must be text of at most {length} characters, not {text!r:.80}.")
    return strings.astype(f"U{length}", order="C")[..., None].view(np.uint32).astype(np.int64)


_STEPS = 32
# An entry whose whole range has fewer float32 values than this has lost what it says.
_FEWEST_LEVELS = 4
# A smaller entry that barely moves is at rest, as a quaternion's 1 is. A smaller share of one is float64's own error.
_LARGE, _NOISE = 256, 1e-14


class RoundingCheck:
    """Sees one leaf's float64 values in the first steps of ``width`` environments."""

    def __init__(self, name: str, shape: tuple[int, ...], width: int) -> None:
        self._name, self._size, self._left = name, math.prod(shape), _STEPS * width
        self._low, self._high = np.full(self._size, np.inf), np.full(self._size, -np.inf)

    def see(self, values: np.ndarray) -> "RoundingCheck | None":
        """Returns itself while it wants more, and raises ``UserError`` if float32 is too coarse."""
        if values.dtype != np.float64 or not self._size:
            return None
        seen = values.reshape(-1, self._size)
        self._low, self._high = np.fmin(self._low, seen.min(0)), np.fmax(self._high, seen.max(0))
        self._left -= len(seen)
        if self._left > 0:
            return self
        with np.errstate(all="ignore"):
            size, span = abs(self._high), self._high - self._low
            is_lost = (size > _LARGE) & (span > _NOISE * size) & (span < _FEWEST_LEVELS * np.spacing(np.float32(size)))
        for index in np.flatnonzero(is_lost):
            raise UserError(
                f"entry {index} of {self._name} varies by {span[index]:.2g} around {self._high[index]:.6g}, which "
                "float32 cannot hold. Subtract that offset in the environment, or in a wrapper."
            )
        return None


_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Leaf:
    """One array of a space: where it lies, its bounds, and the dtype in which we hold it."""

    def __init__(self, space: Any, keys: tuple[Any, ...], name: str) -> None:
        self.space, self.keys, self.name = space, keys, name
        self.shape: tuple[int, ...] = space.shape
        if isinstance(space, spaces.Box):
            low, high = space.low, space.high
        elif isinstance(space, spaces.MultiBinary):
            low, high = np.array(0), np.array(1)
        else:
            low = np.array(space.start, np.int64)
            high = low + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
        is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8
        self.dtype = np.dtype(np.float32 if space.dtype.kind == "f" else np.uint8 if is_bytes else np.int64)
        self._own_bounds = low, high
        if space.dtype == np.uint64:
            high = np.minimum(high, np.iinfo(np.int64).max)
        with np.errstate(over="ignore"):
            self.low, self.high = low.astype(self.dtype), high.astype(self.dtype)
        self.rounding: RoundingCheck | None = None
        self._is_whole = self.dtype.kind != "f"
        self._takes_any_byte = is_bytes and not self.low.any() and bool((self.high == 255).all())

    def may_reject(self, dtype: np.dtype[Any]) -> bool:
        """Whether values of that dtype need checking. Floats may leave their bounds, which are often only guesses."""
        return self._is_whole and not (self._takes_any_byte and dtype == np.uint8)

    def short_bounds(self) -> list[Any]:
        """The lower and upper bound, each as one number if it is the same throughout."""
        return [each.flat[0] if each.size and each.min() == each.max() else each for each in (self.low, self.high)]

    def read(self, value: Any) -> Any:
        """This leaf's part of a value of the whole space."""
        for key in self.keys:
            value = value[key]
        return value

    def members(self, batch: np.ndarray) -> np.ndarray:
        """A new array of the space's own dtype, clipped to its bounds."""
        low, high = self._own_bounds
        return np.minimum(np.maximum(batch, low), high).astype(self.space.dtype, copy=False)


def leaves_of(space: spaces.Space[Any], name: str, keys: tuple[Any, ...] = ()) -> Nest:
    """A nest of ``Leaf`` with the structure of ``space``."""
    if isinstance(space, spaces.Dict):
        return {key: leaves_of(part, f"{name}.{key}", (*keys, key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(leaves_of(part, f"{name}[{index}]", (*keys, index)) for index, part in enumerate(space))
    if isinstance(space, spaces.OneOf):
        # A member is (index, value): the index, and one slot for each alternative.
        index = Leaf(spaces.Discrete(len(space.spaces)), (*keys, 0), f"{name}[0]")
        return index, tuple(_alternative(space, choice, name, keys) for choice in range(len(space.spaces)))
    if isinstance(space, spaces.Text) and not name.startswith("action"):
        return _TextLeaf(space, keys, name)
    if not isinstance(space, _LEAVES):
        raise UserError(
            f"{name} is a {type(space).__name__} space, which has no fixed size. "
            "Wrap the environment so that it uses Box, Discrete, MultiDiscrete or MultiBinary."
        )
    return Leaf(space, keys, name)


def assembler(space: spaces.Space[Any]) -> Callable[[Nest, Any], Any]:
    """A function from ``(nest of batches, index)`` to that member of ``space``."""
    if isinstance(space, spaces.Dict):
        named = {key: assembler(part) for key, part in space.items()}
        return lambda batch, index: {key: pick(batch[key], index) for key, pick in named.items()}
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        picks = [assembler(part) for part in space.spaces]
        if isinstance(space, spaces.Tuple):
            return lambda batch, index: tuple(pick(part, index) for pick, part in zip(picks, batch, strict=True))
        return lambda batch, index: (chosen := batch[0][index], picks[chosen](batch[1][chosen], index))
    if isinstance(space, spaces.Discrete):
        return lambda batch, index: batch[index]
    return lambda batch, index: batch[index, ...]


class _TextLeaf(Leaf):
    """Text, as the code points of its characters."""

    def __init__(self, space: spaces.Text, keys: tuple[Any, ...], name: str) -> None:
        super().__init__(spaces.MultiDiscrete(np.full(space.max_length, ord(max(space.characters)) + 1)), keys, name)

    def read(self, value: Any) -> Any:
        text = super().read(value)
        # A vector environment gives a tuple of strings. What is numbers already stays.
        return text if np.asarray(text).dtype.kind in "iu" else code_points(text, self.shape[0], self.name)


class _AlternativeLeaf(Leaf):
    """A leaf under ``OneOf``: it holds a neutral value while another alternative is chosen."""

    def __init__(self, leaf: Leaf, keys: tuple[Any, ...], choice: int) -> None:
        super().__init__(leaf.space, keys, leaf.name)
        self._leaf, self._choice = leaf, choice

    def read(self, value: Any) -> Any:
        chosen, member = super().read(value)
        return self._leaf.read(member) if chosen == self._choice else self.members(np.zeros(self.shape))


def _alternative(space: spaces.OneOf, choice: int, name: str, keys: tuple[Any, ...]) -> Nest:
    inner = leaves_of(space.spaces[choice], f"{name}[1][{choice}]")
    return nest.map_structure(lambda leaf: _AlternativeLeaf(leaf, keys, choice), inner)
