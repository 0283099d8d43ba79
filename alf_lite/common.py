"""Small functions for code that drives an environment or an algorithm by hand."""

from alf_lite.context import get_env, is_warming_up
from alf_lite.environments.base import get_initial_time_step
from alf_lite.ops.tensors import detach, reset_state_if_necessary, where
from alf_lite.summary import run_under_record_context
from alf_lite.system.learners import batch_mean, mean_over_learners

__all__ = [
    "batch_mean",
    "detach",
    "get_env",
    "get_initial_time_step",
    "is_warming_up",
    "mean_over_learners",
    "reset_state_if_necessary",
    "run_under_record_context",
    "where",
]
