"""The tasks that are taught by demonstrations and by limits."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from alf_lite.environments.randomization import ActionDelay, ObservationNoise, RandomParameters

#: Those of Safety-Gymnasium's velocity tasks, version 1, in metres a second.
SPEED_LIMITS = {"Hopper-v5": 0.7402, "HalfCheetah-v5": 3.2096}
_META_WORLD_STEPS = 200
#: What varies while Hopper trains, and the one robot that it must then drive.
VARIATIONS = [
    partial(RandomParameters, factors={"model.body_mass": (0.8, 1.3)}),
    partial(ActionDelay, steps=(0, 3)),
    partial(ObservationNoise, std=0.005),
]
CHANGES = [partial(RandomParameters, factors={"model.body_mass": (1.15, 1.15)}), partial(ActionDelay, steps=2)]


class SpeedLimit(gym.Wrapper[Any, Any, Any, Any]):
    """``info["cost"]`` is 1 on each step that is faster than the task's limit."""

    def __init__(self, task: str) -> None:
        super().__init__(gym.make(task))
        self._limit = SPEED_LIMITS[task]

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        return *result, {**info, "cost": float(info["x_velocity"] > self._limit)}


class MetaWorld(gym.Env[Any, Any]):
    """Each episode draws a new object and goal. It ends with a reward of 1 at its first success, or after 200 steps."""

    def __init__(self, task: str) -> None:
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS

        self._env = env = ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
        env._set_task_called, env.seeded_rand_vec = True, True
        env._freeze_rand_vec = env._partially_observable = False
        vars(env).pop("sawyer_observation_space", None)
        self.action_space, self.observation_space = env.action_space, gym.spaces.Box(-np.inf, np.inf, (39,), np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._env.seed(seed)
        return self._env.reset()[0], {}

    def step(self, action: Any) -> Any:
        observation, *_, info = self._env.step(action)
        success = bool(info["success"])
        return observation, float(success), success, self._env.curr_path_length >= _META_WORLD_STEPS, {}


def scripted_controller(task: str) -> Any:
    """Meta-World's own. It writes into the observation that it gets."""
    from metaworld.policies import ENV_POLICY_MAP

    policy = ENV_POLICY_MAP[f"{task}-v3"]()
    return lambda observation: policy.get_action(observation.copy())
