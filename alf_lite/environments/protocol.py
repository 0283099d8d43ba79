"""What the framework asks of an environment."""

from typing import Protocol

from alf_lite.data.mirror import MirrorMap
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.data.steps import TimeStep

__all__ = ["Environment", "MirrorMap"]


class Environment(Protocol):
    """A batch of environments. Any object with these members works, whatever it inherits from.

    It may also have ``render()``, which returns the first environment's ``[H, W, 3]`` picture, and a
    ``mirror_map``.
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
    """Reset ``env`` and return its FIRST step."""
    return env.reset()
