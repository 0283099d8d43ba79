"""Index, stack and move nests that may hold ``torch.distributions`` objects.

A distribution is taken apart into the batched tensors among its constructor's arguments, each read
from the attribute of the same name, and is built again from new ones.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from alf_lite.checks.errors import UserError
from alf_lite.data.nest import Nest

__all__ = ["concat", "detach", "map_tensors", "split", "stack", "take_apart", "tensor_extend_zero"]

Builder = Callable[[Any], Any]

_ATTRIBUTES = {"base_distribution": "base_dist"}
# Of arguments that say the same thing, the one that is kept and those that it replaces.
_ALTERNATIVES = {"logits": ("probs",), "scale_tril": ("covariance_matrix", "precision_matrix")}
# torch.compile reads a plain dict, where it would look through functools.cache.
_ARGUMENTS: dict[type, tuple[list[tuple[str, bool]], dict[str, bool]]] = {}


def take_apart(nest: Nest) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Nest]]:
    """Every tensor in ``nest``, and a function that builds such a nest from others."""
    leaves, layout = optree.tree_flatten(nest)
    if all(type(leaf) is Tensor for leaf in leaves):
        return leaves, layout.unflatten
    tensors: list[Tensor] = []
    builders = [_split(leaf, tensors, None) for leaf in leaves]

    def build(new_tensors: Sequence[Tensor]) -> Nest:
        supply = iter(new_tensors)
        return layout.unflatten([builder(supply) for builder in builders])

    return tensors, build


def map_tensors(function: Callable[[Tensor], Tensor], nest: Nest) -> Nest:
    """Apply ``function`` to every tensor, the parameters of distributions included.

    Args:
        function: from a tensor to a tensor.
    """
    tensors, build = take_apart(nest)
    return build([function(tensor) for tensor in tensors])


def detach(nest: Nest) -> Nest:
    """The same nest, cut from its graph."""
    return map_tensors(Tensor.detach, nest)


def stack(nests: Sequence[Nest]) -> Nest:
    """Stack like nests along a new first dimension."""
    return _join(torch.stack, nests)


def concat(nests: Sequence[Nest], dim: int) -> Nest:
    """Concatenate like nests."""
    return nests[0] if len(nests) == 1 else _join(lambda column: torch.cat(column, dim), nests)


def split(nest: Nest, count: int, dim: int) -> list[Nest]:
    """The inverse of ``concat``, for ``count`` equal parts.

    Args:
        count: the number of parts.
    """
    if count <= 1:
        return [nest] * count
    tensors, build = take_apart(nest)
    return [build(part) for part in zip(*(tensor.tensor_split(count, dim) for tensor in tensors), strict=True)]


def tensor_extend_zero(values: Tensor) -> Tensor:
    """``[T, ...]`` in, ``[T+1, ...]`` out, with zeros in the last row.

    Args:
        values: a tensor whose first dimension is time.
    """
    return torch.cat([values, values.new_zeros((1, *values.shape[1:]))])


def sum_past(terms: Tensor, outer_rank: int) -> Tensor:
    return terms.sum(tuple(range(outer_rank, terms.ndim))) if terms.ndim > outer_rank else terms


def _join(join: Callable[[Any], Tensor], nests: Sequence[Nest]) -> Nest:
    leaves, layout = optree.tree_flatten(nests[0])
    columns = zip(leaves, *map(optree.tree_leaves, nests[1:]), strict=True)
    return layout.unflatten([join(each) if type(each[0]) is Tensor else _join_parts(join, each) for each in columns])


def _join_parts(join: Callable[[Any], Tensor], leaves: Sequence[Any]) -> Any:
    tensors, build = take_apart(leaves[0])
    # Most distributions hold their tensors as attributes, which spares taking each one apart.
    own = vars(leaves[0])
    names = [next((name for name in own if own[name] is each), None) for each in tensors]
    if None in names or len(set(names)) < len(names) or any(vars(each).keys() != own.keys() for each in leaves):
        rows = [take_apart(each)[0] for each in leaves]
    else:
        rows = [[vars(each)[name] for name in names] for each in leaves]
    return build([join(column) for column in zip(*rows, strict=True)])


def _split(value: Any, tensors: list[Tensor], batched_ndim: int | None) -> Builder:
    """Append ``value``'s batched tensors: inside a distribution, those of ``batched_ndim`` or more dimensions."""
    if isinstance(value, Tensor) and value.ndim >= (batched_ndim or 0):
        tensors.append(value)
        return next
    if isinstance(value, Distribution):
        return _split_object(value, tensors, max(1, len(value.batch_shape) + len(value.event_shape)))
    if batched_ndim is None:
        raise UserError(f"a step's output, state and info may hold tensors and distributions, not {value!r}.")
    if isinstance(value, list):
        builders = [_split(item, tensors, batched_ndim) for item in value]
        return lambda supply: [builder(supply) for builder in builders]
    if isinstance(value, Transform) and any(
        isinstance(part, Tensor) and part.ndim >= batched_ndim for part in vars(value).values()
    ):
        return _split_object(value, tensors, batched_ndim)
    return lambda supply: value


def _split_object(value: Any, tensors: list[Tensor], batched_ndim: int) -> Builder:
    kind: Any = type(value)
    if kind not in _ARGUMENTS:
        _ARGUMENTS[kind] = _constructor_arguments(kind)
    arguments, fixed = _ARGUMENTS[kind]
    parameters = getattr(value, "arg_constraints", ())
    builders = {}
    for name, required in arguments:
        part = getattr(value, _ATTRIBUTES.get(name, name), None)
        if part is not None:
            builders[name] = _split(part, tensors, 1 if name in parameters else batched_ndim)
        elif required:
            raise UserError(f"{kind.__name__} must keep its argument {name!r} as an attribute, to be batched.")
    return lambda supply: kind(**{name: builder(supply) for name, builder in builders.items()}, **fixed)


def _constructor_arguments(kind: type) -> tuple[list[tuple[str, bool]], dict[str, bool]]:
    found = dict(inspect.signature(kind).parameters)
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in found.values()):
        named = {name: each for name, each in found.items() if each.kind is each.POSITIONAL_OR_KEYWORD}
        if not named:
            return _constructor_arguments(kind.__mro__[1])
        found = named
    fixed = {"validate_args": False} if found.pop("validate_args", None) else {}
    replaced = {name for kept, names in _ALTERNATIVES.items() if kept in found for name in names}
    return [(name, each.default is each.empty) for name, each in found.items() if name not in replaced], fixed
