"""Advantage actor-critic (Mnih et al., 2016), with generalised advantage estimation."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from alf_lite import context, nest
from alf_lite.algorithm import Algorithm
from alf_lite.algorithms.on_policy.auto_settings import auto_settings
from alf_lite.algorithms.on_policy.entropy_target import EntropyTarget
from alf_lite.config.arguments import NonNegative, Schedule, ShareSchedule, TdLoss, configurable, one_of
from alf_lite.data_structures import AlgStep, Experience, LossInfo, TimeStep
from alf_lite.nest import Nest
from alf_lite.networks import ActorDistributionNetwork, ValueNetwork, state_spec_of
from alf_lite.networks.adapter import with_mask
from alf_lite.networks.building import Keys, NetworkCtor, build_network, key_list
from alf_lite.networks.network import call
from alf_lite.ops import distributions, losses, returns
from alf_lite.schedules import value_of
from alf_lite.training.building import predates

Normalizing = bool | Annotated[str, one_of("discrete")]
_Auto = Annotated[str, one_of("auto")]


class ActorCriticState(NamedTuple):
    encoder: Nest = ()
    actor: Nest = ()
    value: Nest = ()


class ActorCriticInfo(NamedTuple):
    action_distribution: Nest
    value: Any = ()


@configurable
class ActorCriticAlgorithm(Algorithm):
    """Minimises ``-A log pi(a) + td_loss_weight * (R - V)^2 - entropy_regularization * H(pi)``.

    Args:
        observation_spec, action_spec: the specs of one observation and of one action.
        actor_network_ctor, value_network_ctor: make the two networks; ``networks.build_network`` has the contract.
        encoder_ctor: makes a network, such as an ``EncodingNetwork``, whose output both of those read. If they read
            different keys, each gets one of its own.
        gamma: the discount. ``"auto"`` is 0.997 for a tabular task, whose observations and actions are all
            ``Discrete``, and else 0.99.
        td_lambda: GAE's lambda. ``"auto"`` is 0.9 for a tabular task, and else 0.95.
        normalize_advantages: standardise the advantages of each batch. ``"discrete"`` does so if an action is discrete.
        actor_observation_keys, critic_observation_keys: what the actor, and the value network, read of a dict
            observation: one key, or a list. By default each reads all of it.
        entropy_regularization: the weight of the policy's entropy, in nats. ``"auto"`` falls from 0.25 to 0 over the
            run for a tabular task, is 0.01 for any other with a discrete action, and else 0.
        td_loss_weight, td_error_loss: the weight of the value's loss, and its kind: ``"squared"`` or ``"huber"``.
        target_entropy, target_entropy_share: ``EntropyTarget`` adds the weight that holds the entropy up at these: in
            nats as if the bounds were ±1, and for discrete actions as a share of the most, which makes ``"auto"`` 0.
    """

    general_conf = "a2c"

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        actor_network_ctor: NetworkCtor = ActorDistributionNetwork,
        value_network_ctor: NetworkCtor = ValueNetwork,
        encoder_ctor: NetworkCtor | None = None,
        gamma: ShareSchedule | _Auto = 0.99,
        td_lambda: ShareSchedule | _Auto = 0.95,
        entropy_regularization: Schedule | _Auto | None = 0.0,
        td_loss_weight: NonNegative = 0.5,
        normalize_advantages: Normalizing = False,
        actor_observation_keys: Keys = None,
        critic_observation_keys: Keys = None,
        td_error_loss: TdLoss = "squared",
        target_entropy: Schedule | None = None,
        target_entropy_share: ShareSchedule | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self._actor_keys = key_list(actor_observation_keys)
        actor_keys, critic_keys, spec = actor_observation_keys, critic_observation_keys, observation_spec
        self.encoder = None
        if encoder_ctor is not None and self._actor_keys == key_list(critic_keys):
            self.encoder = build_network(encoder_ctor, "encoder", spec, keys=actor_keys, owner=self)
            spec, encoder_ctor, actor_keys, critic_keys = self.encoder.output_spec, None, None, None
        build = functools.partial(build_network, encoder_ctor=encoder_ctor, owner=self)
        self.actor = build(actor_network_ctor, "actor", with_mask(spec, observation_spec), action_spec, keys=actor_keys)
        self.value = build(value_network_ctor, "value", spec, keys=critic_keys)
        self.train_state_spec = ActorCriticState(*map(state_spec_of, (self.encoder, self.actor, self.value)))
        is_discrete = any(spec.is_discrete for spec in nest.flatten(action_spec))
        if normalize_advantages == "discrete":
            self.chosen_settings["normalize_advantages"] = normalize_advantages = is_discrete
        auto = auto_settings(observation_spec, action_spec)
        if gamma == "auto" and not is_discrete and predates(self, 3):  # Such a run looks a fifth of its limit ahead.
            limit = getattr(self.env or context.current().env, "time_limit", None) or math.inf
            auto["gamma"] = 1 - 1 / min(max(limit / 5, 20), 100)
        if target_entropy_share is not None:
            auto["entropy_regularization"] = 0.0
        given = dict[str, Any](gamma=gamma, td_lambda=td_lambda, entropy_regularization=entropy_regularization)
        chosen = {name: auto[name] for name, value in given.items() if value == "auto"}
        self.gamma, self.td_lambda, self.entropy_regularization = (given | chosen).values()
        self.chosen_settings |= chosen
        self.normalize_advantages = normalize_advantages
        self.td_loss_weight, self.td_error_loss = td_loss_weight, td_error_loss
        targets = target_entropy, target_entropy_share
        self.entropy_target = None if targets == (None, None) else EntropyTarget(action_spec, *targets)

    def actor_keys(self) -> Sequence[str] | None:
        return self._actor_keys

    def evaluate(
        self, observation: Nest, state: Nest, is_first: Tensor | None = None, policy: bool = True, value: bool = True
    ) -> tuple[ActorCriticInfo, ActorCriticState]:
        """The policy and the value, or one of them, for a step or, with ``is_first``, a sequence."""
        features, encoder_state = observation, ()
        if self.encoder is not None:
            features, encoder_state = call(self.encoder, observation, state.encoder, is_first)
        skipped = (), ()
        actor = call(self.actor, with_mask(features, observation), state.actor, is_first) if policy else skipped
        critic = call(self.value, features, state.value, is_first) if value else skipped
        return ActorCriticInfo(actor[0], critic[0]), ActorCriticState(encoder_state, actor[1], critic[1])

    def evaluate_unroll(self, experience: Experience, policy: bool = True, value: bool = True) -> ActorCriticInfo:
        """``evaluate`` over ``[T, B]`` experience, from its stored state."""
        state = self.get_stored_train_state(experience)
        return self.evaluate(experience.observation, state, experience.is_first(), policy, value)[0]

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        info, state = self.evaluate(time_step.observation, state)
        return AlgStep(distributions.sample(info.action_distribution), state, info)

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        info, state = self.evaluate(time_step.observation, state)
        return AlgStep(distributions.epsilon_greedy(info.action_distribution, epsilon_greedy), state, info)

    def train_sequence(self, experience: Experience, state: Nest) -> ActorCriticInfo:
        return self.evaluate(experience.observation, state, experience.is_first())[0]

    def advantages_and_returns(self, experience: Experience, value: Tensor) -> tuple[Tensor, Tensor]:
        """``[T-1, B]`` advantages, standardised if asked, and the value targets."""
        value = value.detach()
        steps = returns.total_reward(experience.reward), experience.discount, experience.is_last()
        advantage = returns.generalized_advantages(*steps, value, value_of(self.gamma), value_of(self.td_lambda))
        target = advantage + value[:-1]
        return losses.standardize(advantage, experience.valid) if self.normalize_advantages else advantage, target

    def calc_loss(self, experience: Experience, train_info: ActorCriticInfo) -> LossInfo:
        advantage, target = self.advantages_and_returns(experience, train_info.value)
        policy_loss = -advantage * distributions.log_prob(train_info.action_distribution, experience.action)[:-1]
        return self.total_loss(train_info, policy_loss, target)

    def total_loss(self, train_info: ActorCriticInfo, policy_loss: Tensor, target: Tensor, **extra: Any) -> LossInfo:
        """Add the value and entropy terms, over as many time steps as ``policy_loss`` has."""
        length = policy_loss.shape[0]
        value_loss = losses.td_loss(train_info.value[:length] - target, self.td_error_loss)
        loss = policy_loss.add(value_loss, alpha=self.td_loss_weight)
        if self.entropy_regularization:
            extra["entropy"] = distributions.entropy(train_info.action_distribution)[:length]
            loss = loss - value_of(self.entropy_regularization) * extra["entropy"]
        if self.entropy_target:
            loss = loss - self.entropy_target.bonus(train_info.action_distribution)[:length]
        return LossInfo(loss, extra={"policy_loss": policy_loss, "value_loss": value_loss, **extra})

    @torch.no_grad()
    def after_train_iter(self, experience: Experience, train_info: Nest = None) -> None:
        if self.entropy_target:
            policy = self.evaluate_unroll(experience, value=False).action_distribution
            self.entropy_target.adapt(policy, experience.valid)

    def describe_training(self) -> dict[str, Any]:
        return self.entropy_target.describe() if self.entropy_target else {}
