"""Wrappers that normalise with running statistics, which no checkpoint, evaluation or policy would have."""

from typing import Any

import gymnasium as gym

from alf_lite.checks.errors import UserError

_OBSERVATIONS = (
    "normalises observations with running statistics, which would not go with the policy. Remove it, and put "
    "ObservationNormalizer in TrainerConfig.data_transformer_ctor."
)
_REWARDS = (
    "scales rewards with running statistics, so reported returns would not be the task's. Remove it, and put "
    "RewardNormalizer in TrainerConfig.data_transformer_ctor."
)
# Gymnasium's wrappers, and those written after them or after Stable-Baselines3's, keep the statistics by these names.
_FAULTS = {"obs_rms": _OBSERVATIONS, "return_rms": _REWARDS, "ret_rms": _REWARDS}


def refuse_running_statistics(env: Any) -> None:
    """Statistics that are frozen are a fixed part of the task, and pass."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        if getattr(env, "update_running_mean", True):
            for name in filter(vars(env).__contains__, _FAULTS):
                raise UserError(f"the wrapper {type(env).__name__} {_FAULTS[name]}")
        env = env.env
    if isinstance(env, gym.vector.SyncVectorEnv):
        for each in env.envs:
            refuse_running_statistics(each)
    if isinstance(env, gym.vector.AsyncVectorEnv):
        for name, fault in _FAULTS.items():
            if any(env.call("has_wrapper_attr", name)):
                raise UserError(f"a wrapper inside {env} {fault}")
