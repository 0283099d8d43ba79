"""Choose between two nests, for each environment."""

import torch
from torch import Tensor

from alf_lite.data import nest
from alf_lite.data.nest import Nest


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
