"""Observations of no fixed size: their spaces with the lengths that they are padded to, and the names of those.

Stored specs name the three classes. Nothing here imports torch.
"""

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from alf_lite import nest
from alf_lite.errors import TooLongError, UserError, did_you_mean
from alf_lite.nest import Nest

PADDED_LENGTHS = "create_environment.padded_lengths"
#: The upper bound of a string whose space names no characters.
LAST_CODE_POINT = sys.maxunicode

# Cost grows with the padding, so these start small.
_ITEMS, _EDGES, _CHARACTERS = 16, 64, 64
_LONGEST = 2**20
# What the adapters of games put in front of an agent's own observation.
_AGENT = re.compile(r"^observation\.(views\[\d+\]|.+?\.observation\b)")


class PaddedSequence(spaces.Sequence):
    def __init__(self, feature_space: Space[Any], stack: bool, length: int) -> None:
        super().__init__(_of_fixed_size(feature_space, "a Sequence"), stack=stack)
        self.length = _checked(length)

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        return super().sample(mask or (int(self.np_random.integers(self.length)) + 1, None), probability)


class PaddedGraph(spaces.Graph):
    def __init__(self, node_space: Space[Any], edge_space: Space[Any] | None, num_nodes: int, num_edges: int) -> None:
        super().__init__(_of_fixed_size(node_space, "a Graph"), _of_fixed_size(edge_space, "a Graph"))
        self.num_nodes, self.num_edges = _checked(num_nodes), _checked(num_edges)

    def sample(self, *arguments: Any, **options: Any) -> Any:
        options.setdefault("num_nodes", self.num_nodes)
        options.setdefault("num_edges", None if self.edge_space is None else self.num_edges)
        return super().sample(*arguments, **options)


class PaddedText(Space[str]):
    """Takes the place of a space of strings that is no ``Text``, such as MiniGrid's missions."""

    def __init__(self, length: int) -> None:
        super().__init__(dtype=str)
        self.length = _checked(length)

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        return ""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PaddedText)

    def __repr__(self) -> str:
        return f"PaddedText({self.length})"


def padded(space: Space[Any], lengths: Mapping[str, int] | None = None, root: str = "observation") -> Any:
    """The space with a length for each part that varies: the stated one, else the one that it has, else the default."""
    lengths, names = lengths or {}, set[str]()

    def length(path: str, own: int) -> int:
        names.add(name := length_name(path))
        return lengths.get(name, own)

    def walk(part: Any, path: str) -> Any:
        if not has_no_fixed_size(part):
            return part
        if isinstance(part, spaces.Dict):
            return spaces.Dict([(key, walk(each, f"{path}.{key}")) for key, each in part.items()])
        if isinstance(part, spaces.Tuple):
            return spaces.Tuple([walk(each, f"{path}[{index}]") for index, each in enumerate(part)])
        if isinstance(part, spaces.OneOf):
            return _of_fixed_size(part, "a OneOf")
        if isinstance(part, spaces.Sequence):
            return PaddedSequence(part.feature_space, part.stack, length(path, getattr(part, "length", _ITEMS)))
        if isinstance(part, spaces.Graph):
            nodes = length(f"{path}.nodes", part.num_nodes if isinstance(part, PaddedGraph) else _ITEMS)
            edges = length(f"{path}.edges", part.num_edges if isinstance(part, PaddedGraph) else _EDGES)
            return PaddedGraph(part.node_space, part.edge_space, nodes, edges)
        return PaddedText(length(path, part.length if isinstance(part, PaddedText) else _CHARACTERS))

    result = walk(space, root)
    for name in lengths.keys() - names:
        hint = did_you_mean(str(name), names, nearest=True) or " The observation has a fixed size."
        raise UserError(f"{PADDED_LENGTHS} names {name!r}, which is no list or string of the observation.{hint}")
    return result


def has_no_fixed_size(space: Any) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple | spaces.OneOf):
        return any(map(has_no_fixed_size, space.values() if isinstance(space, spaces.Dict) else space.spaces))
    is_text = isinstance(space, Space) and space.dtype is not None and space.dtype.kind == "U"
    return isinstance(space, spaces.Sequence | spaces.Graph) or (is_text and not isinstance(space, spaces.Text))


def length_name(path: str) -> str:
    """An entry's key in ``padded_lengths``. A game's agents share theirs, so that they can share weights."""
    return _AGENT.sub("observation", path)


def check_length(path: str, size: int, length: int) -> None:
    """Raise ``TooLongError`` unless ``size`` items fit. It asks for the length doubled until they do."""
    if size > length:
        longer = {length_name(path): length << ((size - 1) // length).bit_length()}
        raise TooLongError(f"{path} has a length of {size}, but is padded to {length}", PADDED_LENGTHS, longer)


def padded_leaves(observation_spec: Nest) -> dict[str, str]:
    """The path of each leaf whose first dimension is a padded length, with the path of its list or string."""
    named, found = dict(nest.flatten_with_paths(observation_spec, "observation")), dict[str, str]()
    for path, spec in named.items():
        if path.endswith(".present"):
            entry = path.removesuffix(".present")
            items = [each for each in named if re.match(rf"{re.escape(entry)}\.items($|[.\[])", each)]
            found |= dict.fromkeys([*items, path] if items and spec.ndim == 1 else (), entry)
        elif spec.ndim == 1 and spec.is_discrete and np.all(getattr(spec, "maximum", 0) == LAST_CODE_POINT):
            found.setdefault(path, path)
    return found


def _of_fixed_size(space: Any, holder: str) -> Any:
    if has_no_fixed_size(space):
        raise UserError(f"the parts of {holder} must have a fixed size, which {space} has not.")
    return space


def _checked(length: Any) -> int:
    if isinstance(length, bool) or not (isinstance(length, int | np.integer) and 1 <= length <= _LONGEST):
        raise UserError(f"each of {PADDED_LENGTHS} must be a whole number from 1 to {_LONGEST:,}, not {length!r}.")
    return int(length)
