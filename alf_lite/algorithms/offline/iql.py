"""Implicit Q-learning (Kostrikov et al., 2022)."""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite import nest, networks
from alf_lite.algorithms.off_policy.temporal_difference import TemporalDifferenceAlgorithm
from alf_lite.config.arguments import NonNegative, Positive, Range, Share, Size, TdLoss, configurable
from alf_lite.data_structures import AlgStep, Experience, LossInfo, TimeStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.building import NetworkCtor
from alf_lite.ops import distributions
from alf_lite.ops.losses import td_loss
from alf_lite.optimizers.from_torch import OptimizerLike
from alf_lite.specs import require_continuous
from alf_lite.system.learners import batch_mean


class IqlInfo(NamedTuple):
    q: Tensor
    target: Tensor
    #: The lowest target critic's value of the recorded action, less ``V(s)``.
    advantage: Tensor
    log_prob: Tensor


@configurable
class IqlAlgorithm(TemporalDifferenceAlgorithm):
    """Learns from recorded actions without ever valuing another one.

    ``V`` learns an upper expectile of ``Q'(s, a)``, the critics learn ``r + gamma * V(s')``, and the actor clones the
    recorded actions, each with the weight ``exp(inverse_temperature * (Q' - V))``.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        actor_network_ctor, critic_network_ctor: make those networks; ``networks.build_network`` has the contract.
        num_critic_replicas: the number of critics.
        actor_optimizer, critic_optimizer: for those networks; by default they share ``optimizer``.
        expectile: 0.5 values the data's own policy, and more values its better actions.
        inverse_temperature: per unit of advantage. 0 is plain cloning.
        normalize_advantages: make that unit the root mean square of the batch's advantages, and not the reward's.
        max_weight: the limit on an action's weight.
        target_update_period, target_update_tau: every so many updates, the target critics move that share of the way.
        value_network_ctor: makes ``V``, which ``critic_optimizer`` also moves.
        td_error_loss: ``"squared"``, or ``"huber"``, under which a critic's error counts only linearly beyond ±1.
            The expectile's loss stays squared.
    """

    general_conf = "iql"
    ranges: Any

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        actor_network_ctor: NetworkCtor = networks.ActorDistributionNetwork,
        critic_network_ctor: NetworkCtor = networks.CriticNetwork,
        value_network_ctor: NetworkCtor = networks.ValueNetwork,
        num_critic_replicas: Size = 2,
        expectile: Annotated[float, Range(0, 1, above=True, below=True)] = 0.7,
        inverse_temperature: NonNegative = 3.0,
        max_weight: Positive = 100.0,
        target_update_tau: Share = 0.005,
        actor_optimizer: OptimizerLike | None = None,
        critic_optimizer: OptimizerLike | None = None,
        normalize_advantages: bool = False,
        td_error_loss: TdLoss = "squared",
        target_update_period: Size = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        require_continuous(action_spec, self.name, "CQL")
        self.ranges = nn.ModuleList(map(networks.ActionRange, nest.flatten(action_spec)))
        self.actor = self.build_actor(actor_network_ctor, "actor")
        self.critics = self.build_critics(critic_network_ctor, action_spec, num_critic_replicas)
        self.target_critics = networks.TargetNetwork(self.critics, target_update_tau, target_update_period)
        self.value = self._build(value_network_ctor, "value", observation_spec, keys=self._critic_keys, owner=self)
        if not nest.is_empty([*map(networks.state_spec_of, (self.actor, self.critics, self.value))]):
            raise UserError(f"{self.name} needs networks without recurrent state. Use FrameStacker, or TD3+BC.")
        self.expectile, self.inverse_temperature, self.max_weight = expectile, inverse_temperature, max_weight
        self.normalize_advantages, self.td_error_loss = normalize_advantages, td_error_loss
        self.assign_loss("actor", actor_optimizer, self.actor)
        self.assign_loss("critic", critic_optimizer, self.critics)
        self.assign_loss("value", critic_optimizer, self.value)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        policy, _ = self.actor(time_step.observation, state)
        return AlgStep(self._clipped(distributions.sample(policy)), state)

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        (policy, _), (value, _) = self.actor(time_step.observation, state), self.value(time_step.observation, state)
        action = self._clipped(distributions.epsilon_greedy(policy, epsilon_greedy))
        return AlgStep(action, state, {"action_distribution": policy, "value": value})

    def train_sequence(self, experience: Experience, state: Nest) -> IqlInfo:
        now, action, n_step, later = self.split(experience, state)
        with torch.no_grad():
            target = n_step.reward + n_step.factor * later.run(self.value, state)
            target_q = now.run(self.target_critics, state, action).amin(-1)
        log_prob = distributions.log_prob(now.run(self.actor, state), action)
        return IqlInfo(now.run(self.critics, state, action), target, target_q - now.run(self.value, state), log_prob)

    def calc_loss(self, experience: Experience, train_info: IqlInfo) -> LossInfo:
        q, target, advantage, log_prob = train_info
        errors = q - target[..., None]
        gain = advantage.detach()
        if self.normalize_advantages:
            gain = gain / batch_mean(gain.square(), experience.valid).sqrt().clamp(min=1e-20)
        weight = (self.inverse_temperature * gain).exp().clamp(max=self.max_weight)
        losses = {
            "critic": td_loss(errors, self.td_error_loss).sum(-1),
            "value": torch.where(advantage > 0, self.expectile, 1 - self.expectile) * advantage.square(),
            "actor": -weight * log_prob,
        }
        extra = {"target": target, "weight": weight}
        return LossInfo(losses, extra=extra, priority=self.priority(experience, errors[..., 0]))

    def after_update(self, experience: Experience, train_info: IqlInfo) -> None:
        self.target_critics.soft_update()

    def _clipped(self, action: Nest) -> Nest:
        """The critics must learn from the action that the environment takes."""
        pairs = zip(self.ranges, nest.flatten(action), strict=True)
        return nest.pack_sequence_as(action, [bounds.clipped(leaf) for bounds, leaf in pairs])
