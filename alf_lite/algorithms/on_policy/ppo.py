"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alf_lite import nest, summary
from alf_lite.algorithms.on_policy.actor_critic import ActorCriticAlgorithm, ActorCriticInfo, Normalizing
from alf_lite.config.arguments import NonNegative, PositiveSchedule, configurable
from alf_lite.data_structures import AlgStep, Experience, LossInfo, Probe, TimeStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops import distributions, losses
from alf_lite.optimizers.from_torch import OptimizerLike, as_optimizer
from alf_lite.schedules import value_of
from alf_lite.sources import BatchSource
from alf_lite.system.learners import batch_mean
from alf_lite.training.building import refuse_idle

_LR_SCALE_RANGE = (0.01, 10.0)
_KL_PENALTY_RANGE = (1e-4, 1e4)


class PPOTargets(NamedTuple):
    """What stays fixed through an iteration's epochs."""

    action_distribution: Nest
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor


@configurable
class PPOAlgorithm(ActorCriticAlgorithm):
    """Epochs of minibatches on the clipped objective. Other arguments are ``ActorCriticAlgorithm``'s.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        importance_ratio_clipping: the clip range; ``None`` leaves the ratio unclipped.
        kl_penalty: the starting weight of a penalty on ``KL(old || new)``; 0 is none.
        kl_target: the mean KL that an iteration should end at. The penalty doubles above 1.5 times
            this and halves below 1 / 1.5 of it; ``None`` keeps it fixed.
        adaptive_lr: also divide or multiply the actor's learning rate by 1.2 when that KL is 30%
            above or below ``kl_target``.
        actor_optimizer: for the actor; by default it shares ``optimizer``.
        normalize_advantages: standardise the advantages of each unroll.
    """

    general_conf = "ppo"
    bootstrap_rows = 0
    lr_scale: Tensor
    kl_scale: Tensor

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        importance_ratio_clipping: PositiveSchedule | None = 0.2,
        kl_penalty: NonNegative = 0.0,
        kl_target: PositiveSchedule | None = None,
        adaptive_lr: bool = False,
        actor_optimizer: OptimizerLike | None = None,
        normalize_advantages: Normalizing = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, normalize_advantages=normalize_advantages, **kwargs)
        self.importance_ratio_clipping = importance_ratio_clipping
        self.kl_penalty, self.kl_target, self._adaptive_lr = kl_penalty, kl_target, adaptive_lr
        self.register_buffer("lr_scale", torch.ones(()))
        self.register_buffer("kl_scale", torch.ones(()))
        # One call on the whole unroll is quicker, unless it would repeat a shared encoder or lose a state.
        self._values_each_step = self.encoder is not None or not nest.is_empty(self.train_state_spec.value)
        if kl_target is not None and not (kl_penalty or adaptive_lr):
            refuse_idle(self, f"{self.name}.kl_target would steer nothing. Set adaptive_lr = True, or a kl_penalty.")
        if adaptive_lr:
            optimizer = as_optimizer(actor_optimizer or self.default_optimizer)
            if kl_target is None or optimizer is None:
                raise UserError("PPOAlgorithm.adaptive_lr needs a kl_target and an optimizer.")
            actor_optimizer = optimizer.scaled(lambda: self.lr_scale)
        if actor_optimizer:
            self.add_optimizer(actor_optimizer, [self.actor])

    def is_on_policy(self) -> bool:
        return False

    def batch_sources(self) -> Sequence[str | type[BatchSource]]:
        """Advantages run to the end of an unroll, so sequences that were sampled from replay would cut them short."""
        return [each for each in super().batch_sources() if each not in ("replay", "dataset")]

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        info, state = self.evaluate(time_step.observation, state, value=self._values_each_step)
        return AlgStep(distributions.sample(info.action_distribution), state, info)

    def probe_step(self, experience: Experience) -> Probe:
        return super().probe_step(experience)._replace(clip_range=self.importance_ratio_clipping)

    @torch.no_grad()
    def preprocess_experience(self, experience: Experience) -> Experience:
        policy, value = experience.rollout_info
        if not self._values_each_step:
            value = self.evaluate_unroll(experience, policy=False).value
        advantage, target = (torch.cat([each, value[-1:]]) for each in self.advantages_and_returns(experience, value))
        log_prob = distributions.log_prob(policy, experience.action)
        return experience._replace(rollout_info=PPOTargets(policy, log_prob, advantage, target))

    def calc_loss(self, experience: Experience, train_info: ActorCriticInfo) -> LossInfo:
        old, policy = experience.rollout_info, train_info.action_distribution
        log_ratio = distributions.log_prob(policy, experience.action) - old.log_prob
        ratio = log_ratio.clamp(max=20).exp()
        if self.importance_ratio_clipping is None:
            policy_loss = -ratio * old.advantage
        else:
            policy_loss = losses.clipped_surrogate_loss(ratio, old.advantage, value_of(self.importance_ratio_clipping))
        if self.kl_penalty:
            kl = distributions.kl_divergence(old.action_distribution, policy)
            policy_loss = policy_loss + self.kl_penalty * self.kl_scale * kl
        return self.total_loss(train_info, policy_loss, old.value_target)

    @torch.no_grad()
    def after_train_iter(self, experience: Experience, train_info: Nest = None) -> None:
        super().after_train_iter(experience, train_info)
        if self.kl_target is None:
            return
        policy = self.evaluate_unroll(experience, value=False).action_distribution
        divergence = distributions.kl_divergence(experience.rollout_info.action_distribution, policy)
        kl, target = batch_mean(divergence, experience.valid), value_of(self.kl_target)
        if self.kl_penalty:
            factor = torch.where(kl > 1.5 * target, 2.0, torch.where(kl < target / 1.5, 0.5, 1.0))
            self.kl_scale.mul_(factor).clamp_(*_KL_PENALTY_RANGE)
        if self._adaptive_lr:
            factor = torch.where(kl > 1.3 * target, 1 / 1.2, torch.where(kl < 0.7 * target, 1.2, 1.0))
            self.lr_scale.mul_(factor).clamp_(*_LR_SCALE_RANGE)
        for name, number in (("kl", kl), ("kl_penalty", self.kl_penalty * self.kl_scale), ("lr_scale", self.lr_scale)):
            summary.scalar(f"ppo/{name}", number)
