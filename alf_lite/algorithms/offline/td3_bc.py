"""TD3+BC (Fujimoto and Gu, 2021)."""

from typing import Any

import torch
from torch import Tensor

from alf_lite import nest
from alf_lite.algorithms.off_policy.ddpg import Td3Algorithm
from alf_lite.config.arguments import NonNegativeSchedule, configurable
from alf_lite.data_structures import Experience
from alf_lite.nest import Nest
from alf_lite.schedules import value_of
from alf_lite.system.learners import batch_mean


@configurable
class Td3BcAlgorithm(Td3Algorithm):
    """TD3 whose actor climbs ``q_weight * Q / mean |Q| - (mu(s) - a)^2``, and so stays near the recorded actions.

    The distance is a mean over the action's dimensions, each scaled to ±1. Other arguments are ``Td3Algorithm``'s.

    Args:
        q_weight: the paper's alpha. 0 is plain cloning.
    """

    general_conf = "td3_bc"

    def __init__(
        self, observation_spec: Nest, action_spec: Nest, q_weight: NonNegativeSchedule = 2.5, **kwargs: Any
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self.q_weight = q_weight

    def actor_objective(self, experience: Experience, own_action: Nest, q: Tensor) -> Tensor:
        parts = zip(self.ranges, nest.flatten(own_action), nest.flatten(experience.action), strict=True)
        gaps = [((own - taken[: len(q)]) / bounds.radius).reshape(*q.shape, -1) for bounds, own, taken in parts]
        size = batch_mean(q.detach().abs(), experience.valid).clamp(min=1e-6)
        return value_of(self.q_weight) * q / size - torch.cat(gaps, -1).square().mean(-1)
