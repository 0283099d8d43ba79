"""Run a function of one time step over ``[T, B]`` sequences, and index those."""

from collections.abc import Callable

import torch
from torch import Tensor

from alf_lite import nest
from alf_lite.nest import Nest
from alf_lite.ops import tensors

__all__ = ["scan", "select_rows"]

_Step = Callable[[Nest, Nest], tuple[Nest, Nest]]


def scan(step: _Step, inputs: Nest, state: Nest, is_first: Tensor, initial_state: Nest = None) -> Nest:
    """The stacked outputs of ``step`` over time. With no state, it is called once, on all time steps as one batch.

    Args:
        step: from one time step's ``[B, ...]`` inputs and the state, to ``(output, state)``.
        inputs, is_first: a nest of ``[T, B, ...]`` tensors, and which of those steps start an episode.
        state, initial_state: the state at step 0, and at the start of an episode, where it is zeros by default.
    """
    leaves, build = tensors.take_apart(inputs)
    if nest.is_empty(state):
        output, _ = step(build([leaf.flatten(0, 1) for leaf in leaves]), state)
        return tensors.map_tensors(lambda leaf: leaf.unflatten(0, is_first.shape), output)
    if initial_state is None:
        initial_state = nest.map_structure(torch.zeros_like, state)
    outputs = []
    for time, first in enumerate(is_first):
        state = tensors.reset_state_if_necessary(state, initial_state, first)
        output, state = step(build([leaf[time] for leaf in leaves]), state)
        outputs.append(output)
    return tensors.stack(outputs)


def episode_starts(is_first: Tensor) -> Tensor:
    """For each ``[T, B]`` entry, the index in time of the latest FIRST at or before it, or 0."""
    return (torch.arange(len(is_first), device=is_first.device)[:, None] * is_first).cummax(0).values


def select_rows(values: Nest, rows: Tensor | slice | int) -> Nest:
    """Some time steps of ``[T, B, ...]`` leaves.

    Args:
        values, rows: a nest, and the steps to take: one, a slice, or ``[N, B]`` indices for each column.
    """
    if not isinstance(rows, Tensor):
        return tensors.map_tensors(lambda leaf: leaf[rows], values)
    columns = torch.arange(rows.shape[1], device=rows.device)
    return tensors.map_tensors(lambda leaf: leaf[rows, columns], values)


def gathered(leaves: list[Tensor], index: Tensor) -> list[Tensor]:
    """``leaf[index]`` for each leaf, in the calls that are fastest."""
    flat, shape = index.flatten(), index.shape
    return [leaf.index_select(0, flat).view(shape + leaf.shape[1:]) for leaf in leaves]


def episode_ends_within(is_last: Tensor) -> Tensor:
    """``[T, B]``: the steps whose episode ends within the sequence."""
    return is_last.flip(0).cumsum(0).flip(0) > 0
