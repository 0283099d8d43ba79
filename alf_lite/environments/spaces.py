"""Gymnasium spaces as nests of fixed-size arrays, and checks of the values that go into those."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from alf_lite import nest
from alf_lite.errors import TooLongError, UserError
from alf_lite.nest import Nest
from alf_lite.padding import (
    LAST_CODE_POINT,
    PaddedGraph,
    PaddedSequence,
    PaddedText,
    check_length,
    has_no_fixed_size,
    padded,
)


def stray_value(values: np.ndarray, low: Any, high: Any) -> str | None:
    """Words for the first value that is not a whole number within its bounds, if there is one."""
    fits = (values >= low) & (values <= high)
    if values.dtype.kind == "f":
        fits &= values == np.round(values)
    if fits.all():
        return None
    value, low, high = (np.broadcast_to(each, fits.shape)[~fits][0] for each in (values, low, high))
    return f"{value!s}, but its space holds whole numbers from {low} to {high}"


def code_points(text: Any, length: int, name: str, can_grow: bool = False) -> np.ndarray:
    """One string or a batch of them as ``[..., length]`` Unicode code points, padded with 0."""
    strings = np.asarray(text)
    if can_grow and strings.dtype.kind == "U":
        check_length(name, int(np.char.str_len(strings).max(initial=0)), length)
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
    """One array of a space: where it lies, its bounds, and the dtype in which we hold it.

    In a list, ``space`` and the bounds are those of one item, and ``shape`` has the list's length in front.
    """

    #: Whether its last dimension holds the code points of a text, padded with 0.
    is_text = False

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

    def blank(self) -> np.ndarray:
        """Zeros, or for an integer space that lacks 0, its nearest member."""
        zeros = np.zeros(self.shape, self.dtype)
        return np.asarray(self.members(zeros)) if self._is_whole else zeros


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
        return _TextLeaf(space.max_length, ord(max(space.characters)), keys, name)
    if has_no_fixed_size(space) and not name.startswith("action"):
        space = padded(space, root=name)
        if isinstance(space, PaddedText):
            return _TextLeaf(space.length, LAST_CODE_POINT, keys, name, can_grow=True)
        if isinstance(space, PaddedGraph):
            return _graph_leaves(space, name, keys)
        assert isinstance(space, PaddedSequence)
        return _List(space.feature_space, space.stack, space.length, name, keys, lambda items: items).leaves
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


def blank_of(space: spaces.Space[Any]) -> Any:
    """An observation that says nothing: its arrays are blank, and its lists and strings are empty."""
    if isinstance(space, spaces.Dict):
        return {key: blank_of(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(blank_of, space))
    if isinstance(space, spaces.Sequence):
        return create_empty_array(space.feature_space, 0) if space.stack else ()
    if isinstance(space, spaces.Graph):
        return spaces.GraphInstance(create_empty_array(space.node_space, 0), None, None)  # type: ignore[arg-type]
    if has_no_fixed_size(space):
        return ""
    return assembler(space)(nest.map_structure(lambda leaf: leaf.blank()[None], leaves_of(space, "observation")), 0)


class _TextLeaf(Leaf):
    """Text, as the code points of its characters."""

    is_text = True

    def __init__(self, length: int, highest: int, keys: tuple[Any, ...], name: str, can_grow: bool = False) -> None:
        super().__init__(spaces.MultiDiscrete(np.full(length, highest + 1)), keys, name)
        self._can_grow = can_grow

    def read(self, value: Any) -> Any:
        text = super().read(value)
        # A vector environment gives a tuple of strings. What is numbers already stays.
        if np.asarray(text).dtype.kind in "iu":
            return text
        text = text.tolist() if isinstance(text, np.ndarray) and text.dtype == object else text
        return code_points(text, self.shape[0], self.name, self._can_grow)


class _AlternativeLeaf(Leaf):
    """A leaf under ``OneOf``: it holds a neutral value while another alternative is chosen."""

    def __init__(self, leaf: Leaf, keys: tuple[Any, ...], choice: int) -> None:
        super().__init__(leaf.space, keys, leaf.name)
        self._leaf, self._choice, self.is_text = leaf, choice, leaf.is_text

    def read(self, value: Any) -> Any:
        chosen, member = super().read(value)
        is_chosen = np.asarray(chosen).item() == self._choice  # A batch is refused here.
        return self._leaf.read(member) if is_chosen else self.members(np.zeros(self.shape))


def _alternative(space: spaces.OneOf, choice: int, name: str, keys: tuple[Any, ...]) -> Nest:
    inner = leaves_of(space.spaces[choice], f"{name}[1][{choice}]")
    return nest.map_structure(lambda leaf: _AlternativeLeaf(leaf, keys, choice), inner)


#: From one member of a ``Sequence`` or a ``Graph`` to an array with a row for each of its items.
_Rows = Callable[[Any], np.ndarray]


class _List:
    """The ``leaves`` of a padded list. ``items_of`` finds its items in a member of the space at ``keys``."""

    def __init__(
        self,
        item_space: spaces.Space[Any],
        is_stacked: bool,
        length: int,
        name: str,
        keys: tuple[Any, ...],
        items_of: Callable[[Any], Any],
    ) -> None:
        self.length, self.name, self.keys = length, name, keys
        self._is_stacked, self._items_of, self._columns = is_stacked, items_of, list[_Rows]()
        present = Leaf(spaces.Discrete(2), (), f"{name}.present")
        self.leaves = {
            "items": self._item_leaves(item_space, f"{name}.items", ()),
            "present": _ListLeaf(present, self, lambda member: np.ones(self.count(member), np.int64)),
        }

    def count(self, member: Any) -> int:
        if len(counts := {len(rows(member)) for rows in self._columns}) > 1:
            raise ValueError(f"its parts have the lengths {sorted(counts)}")
        return max(counts, default=0)

    def _item_leaves(self, space: spaces.Space[Any], name: str, path: tuple[Any, ...]) -> Nest:
        if isinstance(space, spaces.Dict):
            return {key: self._item_leaves(part, f"{name}.{key}", (*path, key)) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._item_leaves(part, f"{name}[{at}]", (*path, at)) for at, part in enumerate(space))

        def listed(item: Leaf) -> Leaf:
            self._columns.append(functools.partial(self._rows, item, path))
            return _ListLeaf(item, self, self._columns[-1])

        return nest.map_structure(listed, leaves_of(space, name))

    def _rows(self, item: Leaf, path: tuple[Any, ...], member: Any) -> np.ndarray:
        column = self._items_of(member)
        for key in path:
            column = column[key] if self._is_stacked else [each[key] for each in column]
        if not len(column):
            return np.zeros((0, *item.shape), item.dtype)
        rows = np.asarray(column if type(item) is Leaf and not item.keys else [item.read(each) for each in column])
        if rows.dtype.kind not in "biuf" or rows.shape[1:] != item.shape:
            raise ValueError(f"each of {item.name} must be numbers of shape {item.shape}")
        return rows


class _ListLeaf(Leaf):
    """One leaf of a list's items, or its flags, for all of the list."""

    def __init__(self, item: Leaf, owner: _List, rows: _Rows) -> None:
        super().__init__(item.space, owner.keys, item.name)
        self.shape, self.is_text = (owner.length, *item.shape), item.is_text
        self._owner, self._rows, self._blank = owner, rows, self.blank().astype(self.dtype)

    def read(self, value: Any) -> Any:
        """A batch is a tuple of members, and so may be a member. Only the shapes of the items tell them apart."""
        given = super().read(value)
        try:
            return self._padded(given)
        except _MisfitError as misfit:
            if isinstance(given, tuple | list | np.ndarray) and np.iterable(given) and len(given):
                with contextlib.suppress(_MisfitError):
                    return np.stack([self._padded(member) for member in given])
            raise UserError(f"{self._owner.name} does not fit its space: {misfit}.") from None

    def _padded(self, member: Any) -> np.ndarray:
        try:
            rows = self._rows(member)
        except TooLongError:
            raise
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            lacks = "it lacks " * isinstance(error, KeyError)
            raise _MisfitError(lacks + str(error).rstrip(".")) from None
        check_length(self._owner.name, len(rows), self._owner.length)
        # The values keep their own precision until they have been checked.
        whole = self._blank.astype(np.result_type(rows, self._blank))
        whole[: len(rows)] = rows
        return whole


class _MisfitError(Exception):
    pass


def _graph_leaves(space: PaddedGraph, name: str, keys: tuple[Any, ...]) -> Nest:
    """Two lists. An edge is its ``links``, the places of its two nodes, and any ``features``."""
    nodes = _List(space.node_space, True, space.num_nodes, f"{name}.nodes", keys, operator.attrgetter("nodes"))
    parts: dict[str, spaces.Space[Any]] = {"links": spaces.MultiDiscrete([space.num_nodes] * 2)}
    edge = spaces.Dict(parts if space.edge_space is None else {**parts, "features": space.edge_space})
    no_edges = create_empty_array(edge, 0)

    def edges_of(graph: Any) -> Any:
        # Links to nodes that do not fit would be taken for values out of bounds.
        check_length(nodes.name, count := nodes.count(graph), nodes.length)
        if graph.edge_links is None and graph.edges is None:
            return no_edges
        if graph.edge_links is None or (graph.edges is None and space.edge_space is not None):
            raise ValueError("it must have both edges and edge_links, or neither")
        if stray := stray_value(np.asarray(graph.edge_links), 0, count - 1):
            raise ValueError(f"its edge_links name the node {stray}")
        return {"links": graph.edge_links, "features": graph.edges}

    return {"nodes": nodes.leaves, "edges": _List(edge, True, space.num_edges, f"{name}.edges", keys, edges_of).leaves}
