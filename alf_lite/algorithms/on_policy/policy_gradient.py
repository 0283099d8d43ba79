"""Vanilla policy gradient, and the base of the algorithms that have a policy and no critic."""

from collections.abc import Sequence
from typing import Any

import torch

from alf_lite.algorithm import Algorithm
from alf_lite.algorithms.on_policy.actor_critic import ActorCriticInfo
from alf_lite.config.arguments import Schedule, ShareSchedule, configurable
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.data_structures import AlgStep, Experience, LossInfo, TimeStep
from alf_lite.nest import Nest
from alf_lite.networks import ActorDistributionNetwork, run_sequence, state_spec_of
from alf_lite.networks.building import Keys, NetworkCtor, build_network, key_list
from alf_lite.ops import distributions, losses, returns
from alf_lite.schedules import value_of
from alf_lite.training.building import refuse_idle


@configurable
class PolicyAlgorithm(Algorithm):
    """An actor, which samples its actions.

    Args:
        observation_spec, action_spec: the specs of one observation and of one action.
        actor_network_ctor: makes it; ``networks.build_network`` has the contract.
        actor_observation_keys: what it reads of a dict observation: one key, or a list. By default it reads all.
        encoder_ctor: makes a network whose features it reads in place of the observation.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        actor_network_ctor: NetworkCtor = ActorDistributionNetwork,
        actor_observation_keys: Keys = None,
        encoder_ctor: NetworkCtor | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        options: dict[str, Any] = {"keys": actor_observation_keys, "encoder_ctor": encoder_ctor, "owner": self}
        self.actor = build_network(actor_network_ctor, "actor", observation_spec, action_spec, **options)
        self.train_state_spec, self._actor_keys = state_spec_of(self.actor), key_list(actor_observation_keys)

    def actor_keys(self) -> Sequence[str] | None:
        return self._actor_keys

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        policy, state = self.actor(time_step.observation, state)
        return AlgStep(distributions.sample(policy), state, ActorCriticInfo(policy))

    def train_sequence(self, experience: Experience, state: Nest) -> ActorCriticInfo:
        return ActorCriticInfo(run_sequence(self.actor, experience.observation, state, experience.is_first()))


@configurable
class PolicyGradientAlgorithm(PolicyAlgorithm):
    """REINFORCE (Williams, 1992): minimises ``-G log pi(a)``, with the returns ``G`` standardised.

    It has no value to bootstrap from, so it needs ``TrainerConfig.complete_episodes``.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        gamma: the discount for each step.
        entropy_regularization: the weight of the policy's entropy, in nats.
    """

    general_conf = "pg"

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        gamma: ShareSchedule = 0.99,
        entropy_regularization: Schedule = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self.gamma, self.entropy_regularization = gamma, entropy_regularization

    def check_config(self, config: TrainerConfig) -> None:
        if not config.complete_episodes:
            remedy = "set TrainerConfig.complete_episodes = True"
            refuse_idle(self, f"{self.name} needs the returns of whole episodes: {remedy}.")

    def calc_loss(self, experience: Experience, train_info: ActorCriticInfo) -> LossInfo:
        reward, policy = returns.total_reward(experience.reward), train_info.action_distribution
        ends = experience.discount, experience.is_last()
        to_go = returns.generalized_advantages(reward, *ends, torch.zeros_like(reward), value_of(self.gamma), 1.0)
        loss = -losses.standardize(to_go, experience.valid) * distributions.log_prob(policy, experience.action)[:-1]
        entropy = distributions.entropy(policy)[:-1]
        return LossInfo(loss - value_of(self.entropy_regularization) * entropy, extra={"entropy": entropy})
