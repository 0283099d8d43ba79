"""Truncated quantile critics (Kuznetsov et al., 2020)."""

from typing import Any

import torch
from torch import Tensor

from alf_lite.algorithms.off_policy.sac import SacAlgorithm, SacInfo
from alf_lite.config.arguments import Count, Size, configurable
from alf_lite.data_structures import Experience, LossInfo
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops.losses import quantile_huber_loss
from alf_lite.training.building import refuse_arguments


@configurable
class TqcAlgorithm(SacAlgorithm):
    """SAC whose critics learn quantiles of the return, towards all the target critics' quantiles but the highest.

    The actor climbs the mean of all quantiles. Other arguments are ``SacAlgorithm``'s, apart from ``td_error_loss``.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        num_quantiles: of each critic.
        dropped_quantiles: how many of the highest are left out of the target, for each critic. More is more cautious.
    """

    general_conf = "tqc"
    needs_continuous_actions = True

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        num_quantiles: Size = 25,
        dropped_quantiles: Count = 2,
        **kwargs: Any,
    ) -> None:
        if dropped_quantiles >= num_quantiles:
            raise UserError(f"TqcAlgorithm.dropped_quantiles must be below num_quantiles, which is {num_quantiles}.")
        super().__init__(observation_spec, action_spec, critic_outputs=num_quantiles, **kwargs)
        # A binding of SacAlgorithm's own name does not pass through kwargs.
        given = kwargs if self.td_error_loss == "squared" else ["td_error_loss"]
        refuse_arguments(self, given, "td_error_loss", because="quantiles have a loss of their own")
        self._kept = (num_quantiles - dropped_quantiles) * len(self.critics.members)

    def value_of_critics(self, q: Tensor) -> Tensor:
        return q.mean((-2, -1))

    def train_sequence(self, experience: Experience, state: Nest) -> SacInfo:
        """``q`` is ``[T, B, quantiles, critics]``, and ``target`` is ``[T, B, atoms]``."""
        now, action, n_step, later = self.split(experience, state)
        with torch.no_grad():
            next_action, bonus = self._sampled(later, state)
            atoms = later.run(self.target_critics, state.critics, next_action).flatten(-2).sort().values
            next_value = later.select(atoms[..., : self._kept] + bonus[..., None])
        target = n_step.reward[..., None] + n_step.factor[..., None] * next_value
        q = now.run(self.critics, state.critics, self._continuous(action))
        return SacInfo(q, target, *self._policy_value(now, self.critics, state))

    def calc_loss(self, experience: Experience, train_info: SacInfo) -> LossInfo:
        quantiles, target = train_info.q.movedim(-1, -2), train_info.target
        loss = quantile_huber_loss(quantiles, target[..., None, :]).mean(-1)
        errors = quantiles[..., 0, :].mean(-1) - target.mean(-1)
        return self._with_policy_losses(experience, train_info._replace(target=target.mean(-1)), loss, errors)
