"""Index, stack and move nests that may hold ``torch.distributions`` objects."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from alf_lite import nest
from alf_lite.flattening import join, stack, take_apart
from alf_lite.nest import Nest

__all__ = ["concat", "detach", "map_tensors", "split", "stack", "take_apart", "tensor_extend_zero"]


def map_tensors(function: Callable[[Tensor], Tensor], nest: Nest) -> Nest:
    """Apply ``function`` to every tensor, the parameters of distributions included.

    Args:
        function, nest: a function from a tensor to a tensor, and a nest of tensors and distributions.
    """
    tensors, build = take_apart(nest)
    return build([function(tensor) for tensor in tensors])


def detach(nest: Nest) -> Nest:
    """The same nest, cut from its graph.

    Args:
        nest: of tensors and distributions.
    """
    return map_tensors(Tensor.detach, nest)


def concat(nests: Sequence[Nest], dim: int) -> Nest:
    """Concatenate nests, tensor by tensor.

    Args:
        nests, dim: nests that have the same layout, and the dimension along which they are joined.
    """
    return nests[0] if len(nests) == 1 else join(lambda column: torch.cat(column, dim), nests)


def split(nest: Nest, count: int, dim: int) -> list[Nest]:
    """The inverse of ``concat``, for ``count`` equal parts.

    Args:
        nest, count, dim: a nest, the number of parts, and the dimension along which each tensor is cut.
    """
    if count <= 1:
        return [nest] * count
    tensors, build = take_apart(nest)
    return [build(part) for part in zip(*(tensor.tensor_split(count, dim) for tensor in tensors), strict=True)]


def tensor_extend_zero(values: Tensor) -> Tensor:
    """``[T, ...]`` in, ``[T+1, ...]`` out, with zeros in the last time step.

    Args:
        values: a tensor whose first dimension is time.
    """
    return torch.cat([values, values.new_zeros((1, *values.shape[1:]))])


def sum_past(terms: Tensor, outer_rank: int) -> Tensor:
    return terms.sum(tuple(range(outer_rank, terms.ndim))) if terms.ndim > outer_rank else terms


def where(condition: Tensor, chosen: Nest, otherwise: Nest) -> Nest:
    """``torch.where`` over nests, with ``condition`` matching the leaves' leading dimensions.

    Args:
        condition: booleans.
        chosen, otherwise: the nests to take from where it is true, and where it is false.
    """

    def choose(first: Tensor, second: Tensor) -> Tensor:
        trailing = (1,) * (max(first.ndim, second.ndim) - condition.ndim)
        return torch.where(condition.reshape(*condition.shape, *trailing), first, second)

    return nest.map_structure(choose, chosen, otherwise)


def reset_state_if_necessary(state: Nest, initial_state: Nest, reset_mask: Tensor) -> Nest:
    """``initial_state`` for the environments in ``reset_mask``, and ``state`` for the others.

    Args:
        state, initial_state: nests of ``[B, ...]`` tensors.
        reset_mask: ``[B]`` booleans.
    """
    if nest.is_empty(initial_state):
        return state
    initial = nest.pack_sequence_as(state, nest.flatten(initial_state))
    return where(reset_mask, initial, state)


def overwrite(fixed: Nest, values: Nest, condition: Tensor | bool = True) -> None:
    """Copy them in. All values are read before any is written, since one may be a view of another's place."""
    targets, sources = nest.flatten(fixed), nest.flatten(values)
    if targets and condition is not False:
        sources = [*map(torch.clone, sources)] if condition is True else where(condition, sources, targets)
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
