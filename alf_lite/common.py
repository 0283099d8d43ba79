"""Small functions for code that drives an environment or an algorithm by hand."""

from alf_lite.environments.protocol import get_initial_time_step
from alf_lite.ops.choosing import reset_state_if_necessary, where
from alf_lite.ops.tensors import detach
from alf_lite.processes.learners import batch_mean, mean_over_learners
from alf_lite.runtime.run import get_env, is_warming_up
from alf_lite.runtime.summary import run_under_record_context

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
