"""Soft actor-critic (Haarnoja et al., 2018), for continuous actions, a discrete one, or both."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite import context, nest
from alf_lite.algorithms.off_policy.temporal_difference import ActorAndCriticsState, Rows, TemporalDifferenceAlgorithm
from alf_lite.config.arguments import Share, Size, TdLoss, configurable
from alf_lite.data_structures import AlgStep, Experience, LossInfo, Probe, TimeStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks import ActorDistributionNetwork, CriticNetwork, TargetNetwork, state_spec_of
from alf_lite.networks.actors import squashed
from alf_lite.networks.building import NetworkCtor
from alf_lite.networks.heads import ActionRange, choices_of
from alf_lite.ops import distributions, returns
from alf_lite.ops.losses import td_loss
from alf_lite.optimizers.from_torch import OptimizerLike
from alf_lite.schedules import value_of
from alf_lite.specs import require_continuous
from alf_lite.training.building import predates, refuse_idle


class SacInfo(NamedTuple):
    q: Tensor
    target: Tensor
    #: ``Q`` of the policy's own actions, and ``[..., 2]`` entropies and their targets: continuous, discrete.
    policy_q: Any = ()
    entropy: Any = ()
    target_entropy: Any = ()


@configurable
class SacAlgorithm(TemporalDifferenceAlgorithm):
    """Learns ``V(s) = E[min Q(s, a)] + alpha * H(pi)``, with each temperature tuned to a target entropy.

    Continuous actions are sampled, squashed into their bounds, and fed to the critics. A discrete action
    is summed over: the critics have an output for each choice. Entropy is measured as if the bounds were ±1, so
    learning does not depend on the action's units. With an ``n_step`` above 1, the target counts the policy's entropy
    in every state that it passes through.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        actor_network_ctor, critic_network_ctor: make those networks; ``networks.build_network`` has the contract.
        num_critic_replicas: the number of critics.
        actor_optimizer, critic_optimizer, alpha_optimizer: for the actor, the critics and the temperatures. By default
            they share ``optimizer``.
        target_entropy: of the continuous part; by default minus its size.
        target_entropy_share: of the discrete part, as a share of the most that it can have.
        use_entropy_reward: count entropy in the critics' targets, not only in the actor's loss.
        target_update_period, target_update_tau: every so many updates, the target critics move that share of the way.
        critic_outputs: for a subclass whose critics each give several numbers, which ``value_of_critics`` joins.
        initial_log_alpha: the logarithm of the starting temperature, which is in units of reward for each nat.
        td_error_loss: ``"squared"``, or ``"huber"``, under which a critic's error counts only linearly beyond ±1.
    """

    general_conf = "sac"
    ranges: Any
    needs_continuous_actions = False

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        actor_network_ctor: NetworkCtor = ActorDistributionNetwork,
        critic_network_ctor: NetworkCtor = CriticNetwork,
        num_critic_replicas: Size = 2,
        initial_log_alpha: float = 0.0,
        target_entropy: float | None = None,
        target_entropy_share: Share = 0.3,
        use_entropy_reward: bool = True,
        target_update_tau: Share = 0.005,
        actor_optimizer: OptimizerLike | None = None,
        critic_optimizer: OptimizerLike | None = None,
        alpha_optimizer: OptimizerLike | None = None,
        critic_outputs: Size | None = None,
        td_error_loss: TdLoss = "squared",
        target_update_period: Size = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        continuous, discrete = _by_kind(action_spec, action_spec)
        if len(discrete) > 1 or any(spec.shape for spec in discrete):
            raise UserError(f"{self.name} takes at most one discrete choice, not {action_spec}. Use PPO.")
        if self.needs_continuous_actions:
            require_continuous(action_spec, self.name, "SAC, DQN or PPO")
        self.ranges = nn.ModuleList(ActionRange(spec, self.name) for spec in continuous)
        self._lowest, choices = choices_of(discrete[0]) if discrete else (0, 0)
        self.actor = self.build_actor(actor_network_ctor, "squashed_actor")
        outputs = {"num_outputs": choices or critic_outputs} if discrete or critic_outputs else {}
        self.critics = self.build_critics(critic_network_ctor, _packed(continuous), num_critic_replicas, **outputs)
        self.target_critics = TargetNetwork(self.critics, target_update_tau, target_update_period)
        self.log_alpha = nn.Parameter(torch.full((2,), float(initial_log_alpha)))
        self.train_state_spec = ActorAndCriticsState(state_spec_of(self.actor), self.critics.state_spec)
        size = sum(spec.numel for spec in continuous)
        if target_entropy is not None and not size:
            refuse_idle(self, f"{self.name}.target_entropy is for continuous actions. Set target_entropy_share.")
        self.target_entropy = -size if target_entropy is None or not size else target_entropy
        if target_entropy is None and size:
            self.chosen_settings["target_entropy"] = self.target_entropy
        self._log_volume = sum(float(each.radius.log().sum()) for each in self.ranges)
        if continuous:
            self.model_version = context.current().model_version
        self._counts_entropy_between = self.bootstrap_rows > 1 and not predates(self, 3)
        self.target_entropy_share, self.use_entropy_reward = target_entropy_share, use_entropy_reward
        self.td_error_loss = td_error_loss
        self.assign_loss("actor", actor_optimizer, self.actor)
        self.assign_loss("critic", critic_optimizer, self.critics)
        self.assign_loss("alpha", alpha_optimizer, self.log_alpha)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        policy, actor_state = self.actor(time_step.observation, state.actor)
        policy = self._within_bounds(policy)
        action = self._uniform(policy) if context.is_warming_up() else distributions.sample(policy)
        critics_state = state.critics
        if not nest.is_empty(critics_state):  # They run along, so that replay can store their state.
            _, critics_state = self.critics((time_step.observation, self._continuous(action)), critics_state)
        return AlgStep(action, ActorAndCriticsState(actor_state, critics_state))

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        policy, actor_state = self.actor(time_step.observation, state.actor)
        policy = self._within_bounds(policy)
        action = distributions.epsilon_greedy(policy, epsilon_greedy)
        q, critics_state = self.critics((time_step.observation, self._continuous(action)), state.critics)
        info = {"action_distribution": policy, "value": self.value_of_critics(self._taken(q, action))}
        return AlgStep(action, ActorAndCriticsState(actor_state, critics_state), info)

    def probe_step(self, experience: Experience) -> Probe:
        temperature = self.log_alpha[0 if self.ranges else 1].exp()
        return super().probe_step(experience)._replace(temperature=temperature)

    def split(self, experience: Experience, state: Nest) -> tuple[Rows, Nest, returns.NStepReturn, Rows]:
        """Its returns also hold the entropy bonus of each state between a trained step and the one that bootstraps."""
        now, action, n_step, later = super().split(experience, state)
        if self._counts_entropy_between and self.use_entropy_reward:
            gamma, discount, is_last = value_of(self.gamma), experience.discount, experience.is_last()
            with torch.no_grad():
                steps = Rows(experience.observation, experience.is_first(), slice(-1), False)
                _, _, entropy = self._policy(steps, state)
                # An episode's last state is one that bootstraps, and its bonus comes with its value.
                bonus = gamma * (discount * ~is_last)[:-1] * (entropy @ self.log_alpha.exp())
            between = returns.n_step_returns(bonus, discount[:-1], is_last[:-1], gamma, self.bootstrap_rows - 1)
            n_step = n_step._replace(reward=n_step.reward + between.reward)
        return now, action, n_step, later

    def train_sequence(self, experience: Experience, state: Nest) -> SacInfo:
        now, action, n_step, later = self.split(experience, state)
        with torch.no_grad():
            next_q, next_entropy, _ = self._policy_value(later, self.target_critics, state)
            next_value = next_q + next_entropy @ self.log_alpha.exp() if self.use_entropy_reward else next_q
        q = now.run(self.critics, state.critics, self._continuous(action))
        policy_value = self._policy_value(now, self.critics, state, None if self.ranges else q.detach())
        return SacInfo(self._taken(q, action), n_step.reward + n_step.factor * later.select(next_value), *policy_value)

    def calc_loss(self, experience: Experience, train_info: SacInfo) -> LossInfo:
        errors = train_info.q - train_info.target[..., None]
        critic = 0.5 * td_loss(errors, self.td_error_loss).sum(-1)
        return self._with_policy_losses(experience, train_info, critic, errors[..., 0])

    def after_update(self, experience: Experience, train_info: SacInfo) -> None:
        self.target_critics.soft_update()

    def value_of_critics(self, q: Tensor) -> Tensor:
        """One value from the ``[..., critics]`` estimates."""
        return q.amin(-1)

    def _with_policy_losses(self, experience: Experience, info: SacInfo, critic: Tensor, errors: Tensor) -> LossInfo:
        """The critics' loss, beside the actor's and the temperature's if this update has a ``policy_q``."""
        alpha, losses = self.log_alpha.detach().exp(), {"critic": critic, "actor": (), "alpha": ()}
        extra = {"target": info.target, "alpha": tuple(alpha)}
        if isinstance(info.policy_q, Tensor):
            losses["actor"] = -info.policy_q - info.entropy @ alpha
            losses["alpha"] = (info.entropy.detach() - info.target_entropy) @ self.log_alpha
            extra["entropy"] = info.entropy.detach().unbind(-1)
        return LossInfo(losses, extra=extra, priority=self.priority(experience, errors))

    def _sampled(self, steps: Rows, state: Nest) -> tuple[Nest, Tensor]:
        """For continuous actions alone: one from the policy, and the entropy bonus that a target gets with it."""
        parts = nest.flatten(self._within_bounds(steps.run(self.actor, state.actor)))
        actions, log_probs = zip(*map(distributions.rsample_with_log_prob, parts), strict=True)
        weight = self.log_alpha[0].exp() * self.use_entropy_reward
        return _packed([*actions]), -weight * sum(log_probs, self._log_volume)

    def _policy(self, steps: Rows, state: Nest) -> tuple[Nest, list[Any], Tensor]:
        """A sample of the continuous part, the distribution of any discrete one, and their ``[..., 2]`` entropies."""
        continuous, discrete = _by_kind(self._within_bounds(steps.run(self.actor, state.actor)), self.action_spec)
        samples = [distributions.rsample_with_log_prob(part) for part in continuous]
        like = samples[0][1] if samples else discrete[0].logits[..., 0]
        entropy = -sum((log_prob for _, log_prob in samples), torch.full_like(like, self._log_volume))
        entropies = entropy, discrete[0].entropy() if discrete else torch.zeros_like(like)
        return _packed([action for action, _ in samples]), discrete, torch.stack(entropies, -1)

    def _policy_value(
        self, steps: Rows, critics: nn.Module, state: Nest, q: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """``E[min Q]`` under the policy, its entropies and their targets; ``q`` if it depends on no sample."""
        action, discrete, entropy = self._policy(steps, state)
        value = self.value_of_critics(steps.run(critics, state.critics, action) if q is None else q)
        discrete_target = value.new_zeros(value.shape[:2])
        for choice in discrete:
            value = (choice.probs * value).sum(-1)
            discrete_target = self.target_entropy_share * distributions.is_allowed(choice.logits).sum(-1).log()
        return value, entropy, torch.stack([torch.full_like(value, self.target_entropy), discrete_target], -1)

    def _within_bounds(self, policy: Nest) -> Nest:
        if not self.ranges or self.model_version == 1 or isinstance(policy, distributions.SquashedNormal):
            return policy
        ranges, pairs = iter(self.ranges), zip(nest.flatten(policy), nest.flatten(self.action_spec), strict=True)
        parts = [part if spec.is_discrete else squashed(part, next(ranges)) for part, spec in pairs]
        return nest.pack_sequence_as(policy, parts)

    def _continuous(self, action: Nest) -> Nest:
        return _packed(_by_kind(action, self.action_spec)[0])

    def _taken(self, q: Tensor, action: Nest) -> Tensor:
        """``[..., critics]`` values of the discrete choice that was made, if there is one."""
        for choice in _by_kind(action, self.action_spec)[1]:
            index = (choice.long() - self._lowest)[..., None, None]
            q = q.gather(-2, index.expand(*choice.shape, 1, q.shape[-1])).squeeze(-2)
        return q

    def _uniform(self, policy: Nest) -> Nest:
        ranges, actions = iter(self.ranges), []
        for part, spec in zip(nest.flatten(policy), nest.flatten(self.action_spec), strict=True):
            if spec.is_discrete:
                scores = torch.rand_like(part.logits) + distributions.is_allowed(part.logits)
                actions.append(scores.argmax(-1) + self._lowest)
            else:
                actions.append(next(ranges).uniform_like(part.sample()))
        return nest.pack_sequence_as(policy, actions)


def _by_kind(parts: Nest, action_spec: Nest) -> tuple[list[Any], list[Any]]:
    """The continuous and the discrete leaves of something shaped like the action."""
    pairs = list(zip(nest.flatten(parts), nest.flatten(action_spec), strict=True))
    return [part for part, spec in pairs if spec.is_continuous], [part for part, spec in pairs if spec.is_discrete]


def _packed(parts: list[Any]) -> Nest:
    return parts[0] if len(parts) == 1 else tuple(parts)
