"""Trust region actor-critic: any actor-critic, with each update pulled back into a trust region."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alf_lite import nest, summary
from alf_lite.algorithm import Algorithm
from alf_lite.algorithms.on_policy.actor_critic import ActorCriticAlgorithm
from alf_lite.algorithms.wrapper import AlgorithmWrapper
from alf_lite.config.arguments import PositiveSchedule, configurable
from alf_lite.data_structures import Experience, LossInfo
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.modes import without_regularizers
from alf_lite.ops import devices, distributions, tensors
from alf_lite.schedules import value_of
from alf_lite.system.learners import batch_mean

_MOST_TRIES = 8


@configurable
class TracAlgorithm(AlgorithmWrapper):
    """After each update, moves the parameters back towards where they were until the mean KL divergence
    of the batch's action distributions is at most ``max_kl``.

    ``ac_algorithm_cls`` must have an ``action_distribution`` in its train info.

    Args:
        observation_spec, action_spec: the specs of one observation and of one action.
        ac_algorithm_cls: makes the actor-critic algorithm inside.
        max_kl: the limit for one update, in nats.
    """

    general_conf = "trac"

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        ac_algorithm_cls: Callable[..., Algorithm] = ActorCriticAlgorithm,
        max_kl: PositiveSchedule = 0.01,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, ac_algorithm_cls, **kwargs)
        self.max_kl = max_kl

    def update(self, experience: Experience, train_info: Nest, loss_info: LossInfo) -> None:
        old_policy, max_kl = self._policy_on(experience), value_of(self.max_kl)
        parameters = list(self.inner.parameters())
        before = [parameter.detach().clone() for parameter in parameters]
        super().update(experience, train_info, loss_info)
        after = [parameter.detach().clone() for parameter in parameters]

        def keep(share: Tensor) -> None:
            for parameter, start, end in zip(parameters, before, after, strict=True):
                parameter.copy_(torch.where(share > 0, start.lerp(end, share.to(start.dtype)), start))

        with torch.no_grad():
            share, safe, unsafe = (torch.full((), each, device=self.device) for each in (1.0, 0.0, 1.0))
            for _ in range(_MOST_TRIES):
                divergence = distributions.kl_divergence(old_policy, self._policy_on(experience))
                kl = batch_mean(divergence, experience.valid)
                safe, unsafe = torch.where(kl <= max_kl, share, safe), torch.where(kl <= max_kl, unsafe, share)
                is_done = (safe == 1) | ((max_kl / 2 <= kl) & (kl <= max_kl))
                if devices.is_free_to_read(is_done) and is_done:
                    break
                # KL grows with the square of a short step; where that guess is off, bisect.
                guess = 0.9 * share * (max_kl / kl).sqrt()
                guess = torch.where((safe < guess) & (guess < unsafe), guess, (safe + unsafe) / 2)
                keep(share := torch.where(is_done, share, guess))
            else:
                keep(safe)
        summary.scalar("trac/kept_share", safe)

    @torch.no_grad()
    def _policy_on(self, experience: Experience) -> Nest:
        """Both sides of the divergence come from here, so only the parameters differ between them."""
        with without_regularizers(self):
            train_info = self.train_sequence(experience, self.get_stored_train_state(experience))
        policy = nest.get_field(train_info, "action_distribution", train_info)
        if not all(isinstance(part, torch.distributions.Distribution) for part in nest.flatten(policy)):
            raise UserError(f"TRAC needs an action_distribution in the train info of {self.inner.name}.")
        return tensors.map_tensors(torch.clone, policy)
