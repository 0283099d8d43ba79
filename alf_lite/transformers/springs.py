"""``JointSprings``: the action of a simple controller, as a further entry of the observation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from alf_lite.config.arguments import Count, NonNegative, configurable
from alf_lite.data_structures import BASE_ACTION
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.specs import TensorSpec
from alf_lite.transformers.base import DataTransformer


@configurable
class JointSprings(DataTransformer):
    """A vector becomes a dict with itself as ``observation``, and a PD controller's torques as ``base_action``.

    Those are ``stiffness * (rest - position) - damping * speed``. A ``ResidualActor`` adds them to its own, and so
    need not first learn to hold its limbs. Put this in front of any normaliser, and keep that to ``observation``.

    Args:
        observation_spec: the spec of the observation, which is one vector.
        positions, speeds: for each entry of the action, where the observation has its joint's position and speed.
        rest: the positions at which the springs are slack.
        stiffness, damping: in the units of the action and of the observation.
    """

    weights: Tensor
    bias: Tensor

    def __init__(
        self,
        observation_spec: Nest,
        positions: Sequence[Count],
        speeds: Sequence[Count],
        rest: Sequence[float],
        stiffness: NonNegative = 1.0,
        damping: NonNegative = 0.5,
    ) -> None:
        is_vector = isinstance(observation_spec, TensorSpec) and observation_spec.ndim == 1
        if not (
            is_vector
            and 0 < len(positions) == len(speeds) == len(rest)
            and max(*positions, *speeds) < observation_spec.numel
        ):
            raise UserError(
                f"JointSprings needs as many positions, speeds and rest values, in a vector; it got {observation_spec}."
            )
        super().__init__({"observation": observation_spec, BASE_ACTION: TensorSpec((len(rest),))})
        picks = torch.eye(observation_spec.numel)
        self.register_buffer("weights", -stiffness * picks[:, positions] - damping * picks[:, speeds], persistent=False)
        self.register_buffer("bias", stiffness * torch.tensor(rest, dtype=torch.float32), persistent=False)

    def transform(self, steps: Any) -> Any:
        torques = steps.observation.float() @ self.weights + self.bias
        return steps._replace(observation={"observation": steps.observation, BASE_ACTION: torques})
