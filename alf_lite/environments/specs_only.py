"""``SpecsOnly``: all that an algorithm and a ``Policy`` need to know of an environment, without having one."""

import dataclasses
from typing import Any, Self

from alf_lite.checks.errors import UserError
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.data.steps import TimeStep


@dataclasses.dataclass
class SpecsOnly:
    """Has an environment's specs, and cannot be stepped. ``gym_spaces`` are Gymnasium's, where it had any."""

    batch_size: int
    observation: Nest
    action: Nest
    reward: TensorSpec
    mirror_map: Any
    gym_spaces: tuple[Any, Any] | None

    @classmethod
    def of(cls, env: Any) -> Self:
        specs = env.observation_spec(), env.action_spec(), env.reward_spec()
        return cls(env.batch_size, *specs, getattr(env, "mirror_map", None), getattr(env, "gym_spaces", None))

    def observation_spec(self) -> Nest:
        return self.observation

    def action_spec(self) -> Nest:
        return self.action

    def reward_spec(self) -> TensorSpec:
        return self.reward

    def reset(self) -> TimeStep:
        raise UserError("a loaded or copied algorithm has no environment. To train it further, resume its run folder.")
