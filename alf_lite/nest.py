"""Nests: tuples, namedtuples, lists and dicts of leaves. ``()`` and ``None`` hold no leaf.

Dicts are walked in sorted key order, so two dicts with the same keys always line up.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import optree

Nest = Any


def flatten(nest: Nest) -> list[Any]:
    """The leaves, in order.

    Args:
        nest: tuples, namedtuples, lists and dicts, nested in any way.
    """
    return optree.tree_leaves(nest)


def is_empty(nest: Nest) -> bool:
    """Whether there is no leaf at all.

    Args:
        nest: any nest.
    """
    return (type(nest) is tuple and len(nest) == 0) or not optree.tree_leaves(nest)


def structure(nest: Nest) -> optree.PyTreeSpec:
    """The layout alone; its ``unflatten(leaves)`` is the quick way to build many like nests.

    Args:
        nest: any nest.
    """
    return optree.tree_structure(nest)


def pack_sequence_as(like: Nest, leaves: Iterable[Any]) -> Nest:
    """The inverse of ``flatten``.

    Args:
        like, leaves: a nest with the wanted layout, and what fills it, in order.
    """
    return structure(like).unflatten(leaves)


def map_structure(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Apply ``function`` to matching leaves. Raises ``ValueError`` unless all nests have the same layout.

    Args:
        function, nest, others: it gets one leaf of each of the nests.
    """
    if not others:
        return optree.tree_map(function, nest)

    def on_leaves(first: Any, *rest: Any) -> Any:
        for part in rest:  # Where the first nest has a leaf, optree hands over whatever the others have.
            if not optree.tree_is_leaf(part):
                raise ValueError(f"nests differ: {' and '.join(str(structure(each)) for each in (nest, *others))}")
        return function(first, *rest)

    return optree.tree_map(on_leaves, nest, *others)


def flatten_with_paths(nest: Nest, root: str = "") -> list[tuple[str, Any]]:
    """``(path, leaf)`` pairs, with paths such as ``state.lstm[0]``.

    Args:
        nest, root: any nest, and what each path starts with.
    """
    accessors, leaves, _ = optree.tree_flatten_with_accessor(nest)
    return [(_path(root, accessor), leaf) for accessor, leaf in zip(accessors, leaves, strict=True)]


def map_structure_with_paths(function: Callable[[str, Any], Any], nest: Nest) -> Nest:
    """Apply ``function(path, leaf)`` to each leaf.

    Args:
        function, nest: it returns each new leaf of the nest.
    """
    return pack_sequence_as(nest, [function(path, leaf) for path, leaf in flatten_with_paths(nest)])


def get_field(nest: Nest, name: str, default: Any = None) -> Any:
    """The part at a key, a field or a path such as ``state.lstm[0]``, or ``default`` where the nest has no such part.

    Args:
        nest, name, default: any nest, the key, field or path, and the result if it is absent.
    """
    if isinstance(nest, dict):
        if name in nest:
            return nest[name]
    elif name in getattr(nest, "_fields", ()):
        return getattr(nest, name)
    if not isinstance(name, str) or ("." not in name and "[" not in name):
        return default
    # Keys may hold dots themselves, so the paths that exist are compared, and the name is not split.
    for accessor in optree.tree_accessors(nest, is_leaf=is_empty, none_is_leaf=True):
        for prefix in (accessor[:depth] for depth in range(1, len(accessor) + 1)):
            if name in (_path("", prefix), ".".join(str(key) for key in _keys(prefix))):
                return prefix(nest)
    return default


def assert_same_structure(first: Nest, second: Nest) -> None:
    """Raise ``ValueError`` unless both nests have the same layout.

    Args:
        first, second: two nests.
    """
    layouts = optree.tree_structure(first), optree.tree_structure(second)
    if layouts[0] != layouts[1]:
        raise ValueError(f"nests differ: {layouts[0]} and {layouts[1]}")


def _keys(accessor: optree.PyTreeAccessor) -> list[Any]:
    return [getattr(entry, "field", entry.entry) for entry in accessor]


def _path(root: str, accessor: optree.PyTreeAccessor) -> str:
    below = "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in _keys(accessor))
    return root + below if root else below.removeprefix(".")


def stack_nests(nests: Sequence[Nest]) -> Nest:
    """Stack like nests of tensors and distributions along a new first dimension.

    Args:
        nests: they must have the same layout.
    """
    from alf_lite.flattening import stack  # It imports torch, which an environment's worker does without.

    return stack(nests)


__all__ = [
    "Nest",
    "assert_same_structure",
    "flatten",
    "flatten_with_paths",
    "get_field",
    "is_empty",
    "map_structure",
    "map_structure_with_paths",
    "pack_sequence_as",
    "stack_nests",
    "structure",
]
