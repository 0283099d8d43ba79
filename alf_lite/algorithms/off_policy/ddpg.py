"""DDPG (Lillicrap et al., 2016), and TD3 (Fujimoto et al., 2018), which is DDPG with three changes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite import nest
from alf_lite.algorithms.off_policy.temporal_difference import ActorAndCriticsState, TemporalDifferenceAlgorithm
from alf_lite.config.arguments import NonNegative, NonNegativeSchedule, Share, Size, TdLoss, configurable
from alf_lite.context import is_warming_up
from alf_lite.data_structures import AlgStep, Experience, LossInfo, Probe, TimeStep
from alf_lite.nest import Nest
from alf_lite.networks import ActionRange, ActorNetwork, CriticNetwork, TargetNetwork, state_spec_of
from alf_lite.networks.building import NetworkCtor
from alf_lite.ops.distributions import with_chance
from alf_lite.ops.losses import td_loss
from alf_lite.optimizers.from_torch import OptimizerLike
from alf_lite.schedules import value_of
from alf_lite.specs import require_continuous


class DdpgInfo(NamedTuple):
    q: Tensor
    target: Tensor
    #: What ``actor_objective`` gave; ``()`` on updates that leave the actor alone.
    policy_q: Any


@configurable
class DdpgAlgorithm(TemporalDifferenceAlgorithm):
    """Critics learn ``r + gamma * min Q'(s', mu'(s'))``, and the actor climbs ``Q(s, mu(s))``.

    Noises are standard deviations of a Gaussian, as shares of half the action's range.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        actor_network_ctor, critic_network_ctor: make those networks; ``networks.build_network`` has the contract.
        num_critic_replicas: the number of critics.
        actor_optimizer, critic_optimizer: for those networks; by default they share ``optimizer``.
        exploration_noise: added while collecting.
        target_noise, target_noise_clip: added to the target's action, and that noise's limit.
        policy_delay: the actor moves on every so many updates.
        target_update_period, target_update_tau: every so many updates, the targets move that share of the way. By
            default the period is ``policy_delay``.
        td_error_loss: ``"squared"``, or ``"huber"``, under which a critic's error counts only linearly beyond ±1.
    """

    general_conf = "ddpg"
    ranges: Any

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        actor_network_ctor: NetworkCtor = ActorNetwork,
        critic_network_ctor: NetworkCtor = CriticNetwork,
        num_critic_replicas: Size = 1,
        exploration_noise: NonNegativeSchedule = 0.1,
        target_noise: NonNegative = 0.0,
        target_noise_clip: NonNegative = 0.5,
        policy_delay: Size = 1,
        target_update_tau: Share = 0.005,
        actor_optimizer: OptimizerLike | None = None,
        critic_optimizer: OptimizerLike | None = None,
        td_error_loss: TdLoss = "squared",
        target_update_period: Size | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        require_continuous(action_spec, self.name, "DQN, SAC or PPO")
        self.ranges = nn.ModuleList(ActionRange(spec, self.name) for spec in nest.flatten(action_spec))
        self.actor = self.build_actor(actor_network_ctor, "deterministic_actor")
        self.critics = self.build_critics(critic_network_ctor, action_spec, num_critic_replicas)
        self._policy_delay, period = policy_delay, target_update_period or policy_delay
        self.target_actor = TargetNetwork(self.actor, target_update_tau, period)
        self.target_critics = TargetNetwork(self.critics, target_update_tau, period)
        self.train_state_spec = ActorAndCriticsState(state_spec_of(self.actor), self.critics.state_spec)
        self.exploration_noise, self.td_error_loss = exploration_noise, td_error_loss
        self.target_noise, self.target_noise_clip = target_noise, target_noise_clip
        self.assign_loss("actor", actor_optimizer, self.actor)
        self.assign_loss("critic", critic_optimizer, self.critics)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        action, actor_state = self.actor(time_step.observation, state.actor)
        if is_warming_up():
            action = nest.pack_sequence_as(action, map(ActionRange.uniform_like, self.ranges, nest.flatten(action)))
        else:
            action = self._with_noise(action, value_of(self.exploration_noise))
        critics_state = state.critics
        if not nest.is_empty(critics_state):  # They run along, so that replay can store their state.
            _, critics_state = self.critics((time_step.observation, action), critics_state)
        return AlgStep(action, ActorAndCriticsState(actor_state, critics_state))

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        action, actor_state = self.actor(time_step.observation, state.actor)
        if epsilon_greedy:
            action = with_chance(epsilon_greedy, self._with_noise(action, value_of(self.exploration_noise)), action)
        q, critics_state = self.critics((time_step.observation, action), state.critics)
        return AlgStep(action, ActorAndCriticsState(actor_state, critics_state), {"value": q.amin(-1)})

    def probe_step(self, experience: Experience) -> Probe:
        return super().probe_step(experience)._replace(exploration=self.exploration_noise)

    def train_sequence(self, experience: Experience, state: Nest) -> DdpgInfo:
        now, action, n_step, later = self.split(experience, state)
        with torch.no_grad():
            next_action = later.run(self.target_actor, state.actor)
            next_action = self._with_noise(next_action, self.target_noise, self.target_noise_clip)
            next_q = later.select(later.run(self.target_critics, state.critics, next_action)).amin(-1)
        policy_q: Any = ()
        if self.target_actor.is_due_every(self._policy_delay):
            own = now.run(self.actor, state.actor)
            policy_q = self.actor_objective(experience, own, now.run(self.critics.members[0], state.critics[0], own))
        return DdpgInfo(now.run(self.critics, state.critics, action), n_step.reward + n_step.factor * next_q, policy_q)

    def actor_objective(self, experience: Experience, own_action: Nest, q: Tensor) -> Tensor:
        """What the actor climbs, given the first critic's value of its own action."""
        return q

    def calc_loss(self, experience: Experience, train_info: DdpgInfo) -> LossInfo:
        q, target, policy_q = train_info
        errors = q - target[..., None]
        critic = td_loss(errors, self.td_error_loss).sum(-1)
        losses = {"critic": critic, "actor": -policy_q if isinstance(policy_q, Tensor) else ()}
        return LossInfo(losses, extra={"target": target}, priority=self.priority(experience, errors[..., 0]))

    def after_update(self, experience: Experience, train_info: DdpgInfo) -> None:
        self.target_actor.soft_update()
        self.target_critics.soft_update()

    def _with_noise(self, action: Nest, deviation: float, limit: float = torch.inf) -> Nest:
        if not (isinstance(deviation, Tensor) or deviation):
            return action
        noise = [(deviation * torch.randn_like(leaf)).clamp(-limit, limit) for leaf in nest.flatten(action)]
        return nest.pack_sequence_as(action, map(ActionRange.shifted, self.ranges, nest.flatten(action), noise))


@configurable
class Td3Algorithm(DdpgAlgorithm):
    """Twin critics, a smoothed target action and a delayed actor. Other arguments are ``DdpgAlgorithm``'s.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        num_critic_replicas, target_noise, policy_delay: as in ``DdpgAlgorithm``, with the defaults that make it TD3.
    """

    general_conf = "td3"

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        num_critic_replicas: Size = 2,
        target_noise: NonNegative = 0.2,
        policy_delay: Size = 2,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"num_critic_replicas": num_critic_replicas, "target_noise": target_noise}
        super().__init__(observation_spec, action_spec, policy_delay=policy_delay, **kwargs)
