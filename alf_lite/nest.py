"""The public functions over nests."""

from alf_lite.data.nest import (
    Nest,
    assert_same_structure,
    flatten,
    flatten_with_paths,
    get_field,
    is_empty,
    map_structure,
    map_structure_with_paths,
    pack_sequence_as,
    structure,
)
from alf_lite.ops.tensors import stack as stack_nests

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
