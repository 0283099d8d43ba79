"""Deep Q-learning (Mnih et al., 2015), with the switches that make up Rainbow (Hessel et al., 2018)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from alf_lite.algorithms.off_policy.temporal_difference import Rows, TemporalDifferenceAlgorithm
from alf_lite.config.arguments import Interval, Share, ShareSchedule, Size, TdLoss, configurable
from alf_lite.context import is_warming_up
from alf_lite.data_structures import AlgStep, Experience, LossInfo, Probe, TimeStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks import QNetwork, TargetNetwork, state_spec_of
from alf_lite.networks.building import NetworkCtor, key_list
from alf_lite.networks.heads import ActionMasks, choices_of
from alf_lite.ops import distributions
from alf_lite.ops.losses import project_onto_support, td_loss
from alf_lite.ops.returns import NStepReturn
from alf_lite.schedules import value_of
from alf_lite.specs import require_one_choice
from alf_lite.training.building import refuse_idle


class DqnInfo(NamedTuple):
    """For the actions taken: a value and its target or, with C51, logits and target probabilities."""

    prediction: Tensor
    target: Tensor


@configurable
class DqnAlgorithm(TemporalDifferenceAlgorithm):
    """Moves ``Q(s, a)`` towards ``r + gamma * Q'(s', argmax Q(s', .))``.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        epsilon: the chance of a random action while collecting.
        double: choose the next action with the online network, not the target one.
        dueling, noisy: passed to ``q_network_ctor`` when set.
        num_atoms, value_range: above 1 atom, learn a distribution of returns over that range (C51).
        target_update_period, target_update_tau: every so many updates, the target network moves
            that share of the way.
        q_network_ctor: makes the network of values; ``networks.build_network`` has the contract.
        td_error_loss: ``"squared"``, or ``"huber"``, under which an error counts only linearly beyond ±1. By default
            DQN has ``"huber"``, and PQN ``"squared"``.
    """

    general_conf = "dqn"
    support: Tensor

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        q_network_ctor: NetworkCtor = QNetwork,
        epsilon: ShareSchedule = 0.1,
        double: bool = True,
        dueling: bool = False,
        noisy: bool = False,
        num_atoms: Size = 1,
        value_range: Interval = (-10.0, 10.0),
        target_update_period: Size = 100,
        target_update_tau: Share = 1.0,
        td_error_loss: TdLoss | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        require_one_choice(action_spec, self.name, "PPO, or the DiscretizeAction wrapper")
        self._lowest, _ = choices_of(action_spec)
        self._masks = ActionMasks(observation_spec, action_spec)
        self.epsilon, self._double, self._is_distributional = epsilon, double, num_atoms > 1
        self.td_error_loss, self._is_noisy = td_error_loss, noisy
        if self._is_distributional and td_error_loss:
            refuse_idle(self, f"{self.name}.td_error_loss would have no effect with num_atoms above 1. Leave it out.")
        switches = {"dueling": dueling, "noisy": noisy, "num_atoms": self._is_distributional and num_atoms}
        if self._actor_keys and self._critic_keys and key_list(self._actor_keys) != key_list(self._critic_keys):
            raise UserError(f"{self.name} has one network, so its actor and critic observation keys cannot differ.")
        self._actor_keys = self._actor_keys or self._critic_keys
        self.q = self.build_actor(q_network_ctor, "q", **{name: value for name, value in switches.items() if value})
        self.target_q = TargetNetwork(self.q, target_update_tau, target_update_period)
        self.train_state_spec = state_spec_of(self.q)
        self.register_buffer("support", torch.linspace(*value_range, num_atoms), persistent=False)

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        action, values, state = self._choose(time_step.observation, state, epsilon_greedy)
        return AlgStep(action + self._lowest, state, {"q_values": values, "value": entry_at(values, action)})

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        epsilon = 1.0 if is_warming_up() else value_of(self.epsilon)
        action, _, state = self._choose(time_step.observation, state, epsilon)
        return AlgStep(action + self._lowest, state)

    def probe_step(self, experience: Experience) -> Probe:
        return super().probe_step(experience)._replace(exploration=None if self._is_noisy else self.epsilon)

    def train_sequence(self, experience: Experience, state: Nest) -> DqnInfo:
        now, action, n_step, later = self.split(experience, state)
        target = self._target(n_step, later, state)
        return DqnInfo(entry_at(now.run(self.q, state), action.long() - self._lowest), target)

    def calc_loss(self, experience: Experience, train_info: DqnInfo) -> LossInfo:
        prediction, target = train_info
        if self._is_distributional:
            loss = error = (torch.xlogy(target, target) - target * prediction.log_softmax(-1)).sum(-1)
        else:
            error = prediction - target
            loss = 0.5 * td_loss(error, self.td_error_loss or "huber")
        return LossInfo(loss, extra={"td_error": error}, priority=self.priority(experience, error))

    def after_update(self, experience: Experience, train_info: DqnInfo) -> None:
        self.target_q.soft_update()

    @torch.no_grad()
    def _target(self, n_step: NStepReturn, later: Rows, state: Nest) -> Tensor:
        ahead = later.run(self.target_q, state)
        best = self._masks.best(self._values(later.run(self.q, state) if self._double else ahead), later.observation)
        ahead = later.select(entry_at(ahead, best))
        if not self._is_distributional:
            return n_step.reward + n_step.factor * ahead
        atoms = n_step.reward[..., None] + n_step.factor[..., None] * self.support
        return project_onto_support(atoms, ahead.softmax(-1), self.support)

    def _choose(self, observation: Nest, state: Nest, epsilon: float) -> tuple[Tensor, Tensor, Nest]:
        """An epsilon-greedy action, counted from 0; the values of all; and the next state."""
        output, state = self.q(observation, state)
        scores = values = self._values(output)
        if isinstance(epsilon, Tensor) or epsilon:
            scores = distributions.with_chance(epsilon, torch.rand_like(values), values)
        return self._masks.best(scores, observation), values, state

    def _values(self, output: Tensor) -> Tensor:
        return output.softmax(-1) @ self.support if self._is_distributional else output


def entry_at(output: Tensor, action: Tensor) -> Tensor:
    """Each time step's entry for its action."""
    index = action.reshape(*action.shape, *[1] * (output.ndim - action.ndim))
    if atoms := output.shape[action.ndim + 1 :]:
        index = index.expand(*action.shape, 1, *atoms)
    return output.gather(action.ndim, index).squeeze(action.ndim)
