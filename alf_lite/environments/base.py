"""What the framework asks of an environment."""

import dataclasses
from typing import Any, Protocol, Self

from alf_lite.data_structures import MirrorMap, TimeStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.specs import TensorSpec

__all__ = ["Environment", "MirrorMap"]


class Environment(Protocol):
    """A batch of environments. Any object with these members works, whatever it inherits from.

    It may also have ``render()``, which returns the first environment's ``[H, W, 3]`` frame, and a ``mirror_map``.
    """

    @property
    def batch_size(self) -> int: ...

    def observation_spec(self) -> Nest: ...

    def action_spec(self) -> Nest: ...

    def reward_spec(self) -> TensorSpec: ...

    def reset(self) -> TimeStep:
        """Start a new episode everywhere."""

    def step(self, action: Nest) -> TimeStep:
        """Execute ``action``, except where the last step was LAST: reset there, and return FIRST."""

    def current_time_step(self) -> TimeStep: ...

    def close(self) -> None: ...


def get_initial_time_step(env: Environment) -> TimeStep:
    """Reset ``env`` and return its FIRST step.

    Args:
        env: a batch of environments.
    """
    return env.reset()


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
