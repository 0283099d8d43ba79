"""Parallelised Q-network (Gallici et al., 2024)."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from alf_lite.algorithms.off_policy.dqn import DqnAlgorithm, DqnInfo, entry_at
from alf_lite.config.arguments import ShareSchedule, configurable
from alf_lite.data_structures import Experience, LossInfo
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks import QNetwork, run_sequence
from alf_lite.networks.building import NetworkCtor
from alf_lite.ops import returns
from alf_lite.ops.losses import td_loss
from alf_lite.schedules import value_of
from alf_lite.sources import BatchSource
from alf_lite.training.building import refuse_arguments


@configurable
class PqnAlgorithm(DqnAlgorithm):
    """Q-learning with no replay and no target network: epochs over the unrolls of many environments.

    The target is Peng's ``G[t] = r + gamma * (td_lambda * G[t+1] + (1 - td_lambda) * max Q(s', .))``, and layer
    normalisation keeps it stable. Other arguments are ``DqnAlgorithm``'s, apart from ``double`` and those of its
    target network.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        q_network_ctor: by default a ``QNetwork`` with ``block="layer_norm"``.
        td_lambda: from 0, for one-step targets, to 1, for whole returns.
    """

    general_conf = "pqn"

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        q_network_ctor: NetworkCtor | None = None,
        td_lambda: ShareSchedule = 0.65,
        **kwargs: Any,
    ) -> None:
        q_network_ctor = q_network_ctor or functools.partial(QNetwork, block="layer_norm")
        super().__init__(observation_spec, action_spec, q_network_ctor=q_network_ctor, **kwargs)
        if self._is_distributional or self.bootstrap_rows > 1:
            raise UserError(f"{self.name} takes no num_atoms or n_step. Its td_lambda sets how far returns reach.")
        of_a_target = "double", "target_update_period", "target_update_tau"
        refuse_arguments(self, kwargs, *of_a_target, because="PQN has no target network")
        del self.target_q
        self.td_lambda, self.bootstrap_rows = td_lambda, 0

    def batch_sources(self) -> Sequence[str | type[BatchSource]]:
        return ("epochs", "buffer")

    @torch.no_grad()
    def preprocess_experience(self, experience: Experience) -> Experience:
        values = self._all_values(experience, self.get_stored_train_state(experience))
        best = entry_at(values, self._masks.best(values, experience.observation))
        steps = returns.total_reward(experience.reward), experience.discount, experience.is_last()
        ahead = returns.generalized_advantages(*steps, best, value_of(self.gamma), value_of(self.td_lambda))
        return experience._replace(rollout_info=torch.cat([best[:-1] + ahead, best[-1:]]))

    def train_sequence(self, experience: Experience, state: Nest) -> DqnInfo:
        taken = entry_at(self._all_values(experience, state), experience.action.long() - self._lowest)
        return DqnInfo(taken, experience.rollout_info)

    def calc_loss(self, experience: Experience, train_info: DqnInfo) -> LossInfo:
        error = train_info.prediction - train_info.target
        return LossInfo(0.5 * td_loss(error, self.td_error_loss or "squared"), extra={"td_error": error})

    def after_update(self, experience: Experience, train_info: DqnInfo) -> None:
        """There is no target network to move."""

    def _all_values(self, experience: Experience, state: Nest) -> Tensor:
        return run_sequence(self.q, experience.observation, state, experience.is_first())
