"""Behaviour cloning, by itself and as the term that TD3+BC (Fujimoto and Gu, 2021) adds to TD3."""

from typing import Any

import torch
from torch import Tensor

from alf_lite import nest
from alf_lite.algorithms.off_policy.ddpg import Td3Algorithm
from alf_lite.algorithms.on_policy.actor_critic import ActorCriticInfo
from alf_lite.algorithms.on_policy.policy_gradient import PolicyAlgorithm
from alf_lite.config.arguments import NonNegativeSchedule, configurable
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.data_structures import Experience, LossInfo
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops import distributions
from alf_lite.schedules import value_of
from alf_lite.system.learners import batch_mean


@configurable
class BehaviorCloningAlgorithm(PolicyAlgorithm):
    """Minimises ``-log pi(a)`` on ``TrainerConfig.demonstrations``. Its own episodes only measure it.

    Args:
        observation_spec, action_spec: the specs of one observation and of one action.
        actor_network_ctor, encoder_ctor: make the actor, and a network whose features it reads.
        actor_observation_keys: what it reads of a dict observation: one key, or a list. By default it reads all.
    """

    general_conf = "bc"
    bootstrap_rows = 0

    def check_config(self, config: TrainerConfig) -> None:
        if not (config.dataset or (config.demonstrations and config.demonstration_share == 1)):
            raise UserError(
                "behaviour cloning needs TrainerConfig.demonstrations, a folder that play --out wrote or a Minari "
                "dataset, and TrainerConfig.demonstration_share = 1; or such a folder as TrainerConfig.dataset."
            )

    def is_on_policy(self) -> bool:
        return False

    def calc_loss(self, experience: Experience, train_info: ActorCriticInfo) -> LossInfo:
        return LossInfo(-distributions.log_prob(train_info.action_distribution, experience.action))


@configurable
class Td3BcAlgorithm(Td3Algorithm):
    """TD3 whose actor climbs ``q_weight * Q / mean |Q| - (mu(s) - a)^2``, and so stays near the recorded actions.

    The distance is a mean over the action's dimensions, each scaled to ±1. Other arguments are ``Td3Algorithm``'s.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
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
