"""Small functions for code that drives an environment or an algorithm by hand."""

from typing import Any

import torch
from torch import Tensor

from alf_lite import nest, run
from alf_lite.data_structures import TimeStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest

__all__ = ["batch_mean", "get_env", "get_initial_time_step", "is_warming_up", "reset_state_if_necessary", "where"]


def get_env() -> Any:
    """The current run's training environment."""
    env = run.current().env
    if env is None:
        raise UserError("there is no current environment: build a trainer, or an algorithm with env=, first.")
    return env


def get_initial_time_step(env: Any) -> TimeStep:
    """Reset ``env`` and return its FIRST step."""
    return env.reset()


def is_warming_up() -> bool:
    """Whether the current run is still collecting its ``initial_collect_steps``."""
    # Compiled code runs only after that, and must not depend on a counter.
    return not torch.compiler.is_compiling() and run.current().warming_up


def batch_mean(values: Tensor, valid: Tensor) -> Tensor:
    """The mean of ``values``, which may lack trailing rows, over the valid rows of all learners' batches.

    Each learner gets the same number, and a gradient whose average over learners is that mean's.
    """
    learners, valid = run.current().learners, valid[: values.shape[0]]
    own, count = torch.where(valid, values, 0).sum(), valid.sum()
    if learners.size > 1:
        total, count = learners.total(torch.stack([own, count]))
        own = total + (own - own.detach()) * learners.size
    return own / count.clamp(min=1)


def where(condition: Tensor, chosen: Nest, otherwise: Nest) -> Nest:
    """``torch.where`` over nests, with ``condition`` matching the leaves' leading dimensions."""

    def choose(first: Tensor, second: Tensor) -> Tensor:
        trailing = (1,) * (max(first.ndim, second.ndim) - condition.ndim)
        return torch.where(condition.reshape(*condition.shape, *trailing), first, second)

    return nest.map_structure(choose, chosen, otherwise)


def reset_state_if_necessary(state: Nest, initial_state: Nest, reset_mask: Tensor) -> Nest:
    """``initial_state`` for the environments in ``reset_mask``, and ``state`` for the others."""
    if nest.is_empty(initial_state):
        return state
    initial = nest.pack_sequence_as(state, nest.flatten(initial_state))
    return where(reset_mask, initial, state)
