"""Trust region policy optimisation (Schulman et al., 2015)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import grad

from alf_lite import summary
from alf_lite.algorithms.on_policy.actor_critic import ActorCriticAlgorithm, ActorCriticInfo
from alf_lite.config.arguments import Count, NonNegative, PositiveSchedule, Size, configurable
from alf_lite.data_structures import AlgStep, Experience, LossInfo, TimeStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops import devices, distributions, losses, tensors
from alf_lite.schedules import value_of
from alf_lite.system.learners import batch_mean, mean_over_learners
from alf_lite.training.building import refuse_arguments


@configurable
class TrpoAlgorithm(ActorCriticAlgorithm):
    """A natural-gradient step on the actor, shortened until it gains and keeps ``KL <= max_kl``.

    ``optimizer`` fits the value network alone. Other arguments are ``ActorCriticAlgorithm``'s.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        cg_iterations, cg_damping: of the conjugate gradient solve of ``(F + damping) x = g``.
        line_search_steps: how many step lengths are tried, each 0.8 of the last, before the step is dropped.
        value_steps: optimizer steps on the value network, for each of the actor's.
        max_kl: the limit on the mean KL divergence of one update, in nats.
        normalize_advantages: standardise the advantages of each batch.
    """

    general_conf = "trpo"

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        max_kl: PositiveSchedule = 0.01,
        cg_iterations: Size = 10,
        cg_damping: NonNegative = 0.1,
        line_search_steps: Size = 10,
        value_steps: Count = 10,
        normalize_advantages: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, normalize_advantages=normalize_advantages, **kwargs)
        if self.encoder:
            raise UserError("TRPO takes no encoder_ctor: fitting the value would move the policy past max_kl.")
        refuse_arguments(self, kwargs, "td_loss_weight", because="the value network is fitted apart from the actor")
        self.max_kl, self.cg_iterations, self.cg_damping = max_kl, cg_iterations, cg_damping
        self.line_search_steps, self.value_steps = line_search_steps, value_steps
        self.add_optimizer(None, [self.actor])

    @torch.no_grad()
    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        """Keeps no graph, since ``update`` evaluates the networks many times."""
        return super().rollout_step(time_step, state)

    def calc_loss(self, experience: Experience, train_info: ActorCriticInfo) -> LossInfo:
        _, target = self.advantages_and_returns(experience, train_info.value)
        errors = self.evaluate_unroll(experience, policy=False).value[:-1] - target
        return LossInfo(losses.td_loss(errors, self.td_error_loss))

    def update(self, experience: Experience, train_info: ActorCriticInfo, loss_info: LossInfo) -> None:
        # cuDNN's recurrent layers have no second derivative.
        with torch.backends.cudnn.flags(enabled=False):
            self._improve_policy(experience, tensors.detach(train_info))
        for step in range(self.value_steps):
            super().update(experience, train_info, self.calc_loss(experience, train_info) if step else loss_info)

    def _improve_policy(self, experience: Experience, rollout: ActorCriticInfo) -> None:
        advantage, _ = self.advantages_and_returns(experience, rollout.value)
        old_log_prob = distributions.log_prob(rollout.action_distribution, experience.action)
        parameters = [each for each in self.actor.parameters() if each.requires_grad]

        def gain_and_kl() -> tuple[Tensor, Tensor]:
            policy = self.evaluate_unroll(experience, value=False).action_distribution
            gain = (distributions.log_prob(policy, experience.action) - old_log_prob).exp()[:-1] * advantage
            if self.entropy_regularization:
                gain = gain + value_of(self.entropy_regularization) * distributions.entropy(policy)[:-1]
            if self.entropy_target:
                gain = gain + self.entropy_target.bonus(policy)[:-1]
            kl = distributions.kl_divergence(rollout.action_distribution, policy)
            return batch_mean(gain, experience.valid), batch_mean(kl, experience.valid)

        def gradient(output: Tensor, create_graph: bool = False) -> Tensor:
            parts = grad(output, parameters, retain_graph=True, create_graph=create_graph, materialize_grads=True)
            own = torch.cat([part.flatten() for part in parts])
            return own if create_graph else mean_over_learners(own)

        gain, kl = gain_and_kl()
        kl_gradient, max_kl = gradient(kl, create_graph=True), value_of(self.max_kl)

        def curvature(vector: Tensor) -> Tensor:
            return gradient(kl_gradient @ vector) + self.cg_damping * vector

        direction = conjugate_gradient(curvature, gradient(gain), self.cg_iterations)
        full_step = direction * (2 * max_kl / (direction @ curvature(direction)).clamp(min=1e-12)).sqrt()
        with torch.no_grad():
            start = torch.cat([each.flatten() for each in parameters])

            def move(share: Tensor) -> None:
                moved = torch.where(share > 0, start + share * full_step, start)
                for each, values in zip(parameters, moved.split([each.numel() for each in parameters]), strict=True):
                    each.copy_(values.view_as(each))

            # Where a result cannot be read without waiting, all steps are tried, and the longest good one is kept.
            kept, kept_kl = gain.new_zeros(()), kl.new_zeros(())
            for share in (0.8**cuts for cuts in range(self.line_search_steps)):
                move(torch.full_like(kept, share))
                new_gain, kl = gain_and_kl()
                is_first_good = (kept == 0) & (new_gain > gain) & (kl <= max_kl)
                kept, kept_kl = torch.where(is_first_good, share, kept), torch.where(is_first_good, kl, kept_kl)
                if devices.is_free_to_read(kept) and kept:
                    break
            move(kept)
        summary.scalar("trpo/kl", kept_kl)
        summary.scalar("trpo/step_share", kept)


def conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor, iterations: int) -> Tensor:
    """Approximately solve ``A x = target``, for a symmetric positive definite ``product(x) = A x``."""
    solution, residual, direction = torch.zeros_like(target), target, target
    error = residual @ residual
    for _ in range(iterations):
        is_solved = error < 1e-12
        image = product(direction)
        length = torch.where(is_solved, 0.0, error / (direction @ image))
        solution, residual = solution + length * direction, residual - length * image
        previous, error = error, residual @ residual
        direction = residual + torch.where(is_solved, 0.0, error / previous) * direction
    return solution
