"""Run a function of one time step over ``[T, B]`` rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from alf_lite import nest
from alf_lite.nest import Nest
from alf_lite.ops import tensors
from alf_lite.ops.tensors import reset_state_if_necessary

__all__ = ["scan", "select_rows"]


def scan(
    step: Callable[[Nest, Nest], tuple[Nest, Nest]],
    inputs: Nest,
    state: Nest,
    is_first: Tensor,
    initial_state: Nest = None,
) -> Nest:
    """The stacked outputs of ``step(row, state) -> (output, state)``.

    The state returns to ``initial_state`` (zeros by default) wherever ``is_first``. With no state,
    ``step`` is called once, on all rows as one batch.

    Args:
        step: the function of one ``[B, ...]`` row.
        inputs: a nest of ``[T, B, ...]`` tensors.
        state, initial_state: the state at row 0, and at the start of an episode.
    """
    leaves, build = tensors.take_apart(inputs)
    if nest.is_empty(state):
        output, _ = step(build([leaf.flatten(0, 1) for leaf in leaves]), state)
        return tensors.map_tensors(lambda leaf: leaf.unflatten(0, is_first.shape), output)
    if initial_state is None:
        initial_state = nest.map_structure(torch.zeros_like, state)
    outputs = []
    for row, first in enumerate(is_first):
        state = reset_state_if_necessary(state, initial_state, first)
        output, state = step(build([leaf[row] for leaf in leaves]), state)
        outputs.append(output)
    return tensors.stack(outputs)


def episode_start_rows(is_first: Tensor) -> Tensor:
    """For each ``[T, B]`` entry, the row of the latest FIRST at or before it, or 0."""
    rows = torch.arange(len(is_first), device=is_first.device)[:, None]
    return (rows * is_first).cummax(0).values


def select_rows(values: Nest, rows: Tensor | slice | int) -> Nest:
    """Some rows of ``[T, B, ...]`` leaves: one, a slice, or ``[N, B]`` row numbers for each column.

    Args:
        values, rows: a nest, and the rows to take.
    """
    if not isinstance(rows, Tensor):
        return tensors.map_tensors(lambda leaf: leaf[rows], values)
    columns = torch.arange(rows.shape[1], device=rows.device)
    return tensors.map_tensors(lambda leaf: leaf[rows, columns], values)


def take_rows(leaves: list[Tensor], index: Tensor) -> list[Tensor]:
    """``leaf[index]`` for each leaf, in the calls that are fastest."""
    flat, shape = index.flatten(), index.shape
    return [leaf.index_select(0, flat).view(shape + leaf.shape[1:]) for leaf in leaves]


def episode_ends_within(is_last: Tensor) -> Tensor:
    """``[T, B]``: the rows whose episode ends before the rows do."""
    return is_last.flip(0).cumsum(0).flip(0) > 0
