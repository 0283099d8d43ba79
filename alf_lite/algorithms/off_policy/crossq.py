"""CrossQ (Bhatt et al., 2024)."""

import functools
from typing import Any

import torch
from torch import Tensor

from alf_lite import nest
from alf_lite.algorithms.off_policy.sac import SacAlgorithm, SacInfo
from alf_lite.compile import markers
from alf_lite.config.arguments import Size, configurable
from alf_lite.data_structures import Experience
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks import CriticNetwork, run_sequence
from alf_lite.networks.building import NetworkCtor
from alf_lite.networks.modes import without_regularizers
from alf_lite.networks.network import Turns
from alf_lite.ops import tensors
from alf_lite.training.building import refuse_arguments


@configurable
class CrossQAlgorithm(SacAlgorithm):
    """SAC with no target networks. Its critics use batch normalisation, over both steps of each transition at once.

    Other arguments are ``SacAlgorithm``'s, apart from ``target_update_period`` and ``target_update_tau``.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        critic_network_ctor: by default a ``CriticNetwork`` with ``block="batch_norm"``.
        policy_delay: the actor and the temperature move on every so many updates.
    """

    general_conf = "crossq"
    needs_continuous_actions = True

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        critic_network_ctor: NetworkCtor | None = None,
        policy_delay: Size = 3,
        **kwargs: Any,
    ) -> None:
        critic_network_ctor = critic_network_ctor or functools.partial(CriticNetwork, block="batch_norm")
        super().__init__(observation_spec, action_spec, critic_network_ctor=critic_network_ctor, **kwargs)
        if not nest.is_empty(self.train_state_spec):
            raise UserError(f"{self.name} needs networks without recurrent state. Use SAC or TQC.")
        of_a_target = "target_update_period", "target_update_tau"
        refuse_arguments(self, kwargs, *of_a_target, because="CrossQ has no target networks")
        del self.target_critics
        self._turns = Turns(policy_delay)

    def train_sequence(self, experience: Experience, state: Nest) -> SacInfo:
        now, action, n_step, later = self.split(experience, state)
        with torch.no_grad():
            next_action, bonus = self._sampled(later, state)
        both = tensors.concat([(now.observation, self._continuous(action)), (later.observation, next_action)], 1)
        first = experience.is_first()[: len(bonus)].repeat(1, 2)
        q, next_q = run_sequence(self.critics, both, state.critics, first).chunk(2, 1)
        target = n_step.reward + n_step.factor * (self.value_of_critics(next_q.detach()) + bonus)
        if not markers.branch(lambda: self._turns.is_due):
            return SacInfo(q, target)
        with without_regularizers(self.critics):  # The actor's actions alone must not set the statistics.
            return SacInfo(q, target, *self._policy_value(now, self.critics, state))

    def after_update(self, experience: Experience, train_info: SacInfo) -> None:
        markers.on_host(self._turns.take)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._turns.taken)

    def set_extra_state(self, state: Tensor) -> None:
        self._turns.set(int(state))
