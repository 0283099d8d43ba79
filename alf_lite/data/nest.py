"""Nests: tuples, namedtuples, lists and dicts of leaves. ``()`` and ``None`` hold no leaf.

Dicts are walked in sorted key order, so two dicts with the same keys always line up.
"""

from collections.abc import Callable, Iterable
from typing import Any

import optree

Nest = Any


def flatten(nest: Nest) -> list[Any]:
    """The leaves, in order."""
    return optree.tree_leaves(nest)


def is_empty(nest: Nest) -> bool:
    """Whether there is no leaf at all."""
    return (type(nest) is tuple and len(nest) == 0) or not optree.tree_leaves(nest)


def structure(nest: Nest) -> optree.PyTreeSpec:
    """The layout alone; its ``unflatten(leaves)`` is the quick way to build many like nests."""
    return optree.tree_structure(nest)


def pack_sequence_as(like: Nest, leaves: Iterable[Any]) -> Nest:
    """The inverse of ``flatten``.

    Args:
        like, leaves: a nest with the wanted layout, and what fills it, in order.
    """
    return structure(like).unflatten(leaves)


def map_structure(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Apply ``function`` to matching leaves.

    Args:
        function: gets one leaf of each nest.
    """
    return optree.tree_map(function, nest, *others)


def flatten_with_paths(nest: Nest, root: str = "") -> list[tuple[str, Any]]:
    """``(path, leaf)`` pairs, with paths such as ``state.lstm[0]``.

    Args:
        root: what each path starts with.
    """
    accessors, leaves, _ = optree.tree_flatten_with_accessor(nest)
    return [(_path(root, accessor), leaf) for accessor, leaf in zip(accessors, leaves, strict=True)]


def map_structure_with_paths(function: Callable[[str, Any], Any], nest: Nest) -> Nest:
    """Apply ``function(path, leaf)`` to each leaf.

    Args:
        function: returns the new leaf.
    """
    return pack_sequence_as(nest, [function(path, leaf) for path, leaf in flatten_with_paths(nest)])


def get_field(nest: Nest, name: str, default: Any = None) -> Any:
    """A dict's key or a namedtuple's field, or ``default`` where the nest has no such part.

    Args:
        name, default: the key or field, and the result if it is absent.
    """
    if isinstance(nest, dict):
        return nest.get(name, default)
    return getattr(nest, name) if name in getattr(nest, "_fields", ()) else default


def assert_same_structure(first: Nest, second: Nest) -> None:
    """Raise ``ValueError`` unless both nests have the same layout.

    Args:
        first, second: two nests.
    """
    layouts = optree.tree_structure(first), optree.tree_structure(second)
    if layouts[0] != layouts[1]:
        raise ValueError(f"nests differ: {layouts[0]} and {layouts[1]}")


def _path(root: str, accessor: optree.PyTreeAccessor) -> str:
    keys = (getattr(entry, "field", entry.entry) for entry in accessor)
    return (root + "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in keys)).lstrip(".")
