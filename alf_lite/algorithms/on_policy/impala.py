"""IMPALA (Espeholt et al., 2018) and asynchronous PPO: learning from steps that an older policy took."""

from typing import Any

import torch
from torch import Tensor

from alf_lite.algorithms.on_policy.actor_critic import ActorCriticAlgorithm, ActorCriticInfo
from alf_lite.algorithms.on_policy.ppo import PPOAlgorithm, PPOTargets
from alf_lite.config.arguments import NonNegative, Positive, configurable
from alf_lite.data_structures import Experience, LossInfo
from alf_lite.nest import Nest
from alf_lite.ops import distributions, losses, returns
from alf_lite.schedules import value_of


@configurable
class ImpalaAlgorithm(ActorCriticAlgorithm):
    """Actor-critic on V-trace's advantages and targets. Other arguments are ``ActorCriticAlgorithm``'s.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        rho_clip: the largest importance weight of a step's own error.
        c_clip: the largest weight with which later errors pass back through a step.
    """

    general_conf = "impala"

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        rho_clip: Positive = 1.0,
        c_clip: NonNegative = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self.rho_clip, self.c_clip = rho_clip, c_clip

    def calc_loss(self, experience: Experience, train_info: ActorCriticInfo) -> LossInfo:
        log_prob = distributions.log_prob(train_info.action_distribution, experience.action)
        advantage, target = _corrected(self, experience, log_prob, train_info.value)
        return self.total_loss(train_info, -advantage * log_prob[:-1], target)


@configurable
class AsyncPPOAlgorithm(PPOAlgorithm):
    """PPO that clips around the policy at the start of the iteration, not the one that acted.

    V-trace makes up for the gap between those two (Hilton et al., 2022); with no gap this is PPO.
    Other arguments are ``PPOAlgorithm``'s.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        rho_clip, c_clip: V-trace's limits on the importance weight: of a step's own error, and of later ones.
    """

    general_conf = "appo"

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        rho_clip: Positive = 1.0,
        c_clip: NonNegative = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self.rho_clip, self.c_clip = rho_clip, c_clip

    @torch.no_grad()
    def preprocess_experience(self, experience: Experience) -> Experience:
        policy, value = self.evaluate_unroll(experience)
        log_prob = distributions.log_prob(policy, experience.action)
        corrected = _corrected(self, experience, log_prob, value)
        advantage, target = (torch.cat([each, value[-1:]]) for each in corrected)
        return experience._replace(rollout_info=PPOTargets(policy, log_prob, advantage, target))


@torch.no_grad()
def _corrected(
    algorithm: ImpalaAlgorithm | AsyncPPOAlgorithm, experience: Experience, log_prob: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    """``[T-1, B]`` advantages, standardised if asked, and the value targets."""
    log_ratio = log_prob - distributions.log_prob(experience.rollout_info.action_distribution, experience.action)
    steps = returns.total_reward(experience.reward), experience.discount, experience.is_last()
    decay = value_of(algorithm.gamma), value_of(algorithm.td_lambda)
    # The weight comes last. If the mean were taken off afterwards, an action that the policy has since ruled out would
    # keep that shift as its advantage, and its log-probability would be pushed down without end.
    rescale = (lambda each: losses.standardize(each, experience.valid)) if algorithm.normalize_advantages else None
    return returns.vtrace(*steps, value, log_ratio, *decay, algorithm.rho_clip, algorithm.c_clip, rescale)
