"""TD-MPC2 (Hansen et al., 2024), which plans by model predictive path integral control (Williams et al., 2015)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, layer_norm

from alf_lite import nest
from alf_lite.algorithms.model_based.latent import Heads, LatentModelAlgorithm, ahead, within_episode
from alf_lite.config.arguments import NonNegative, Share, Size, configurable
from alf_lite.context import is_warming_up
from alf_lite.data_structures import PLAN, AlgStep, Experience, LossInfo, Probe, TimeStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks import ActionRange, Ensemble, TargetNetwork
from alf_lite.ops import devices, distributions, returns
from alf_lite.ops.losses import sequence_priorities
from alf_lite.optimizers.from_torch import OptimizerLike
from alf_lite.optimizers.ownership import Default
from alf_lite.schedules import value_of
from alf_lite.specs import TensorSpec, require_continuous
from alf_lite.training.building import predates

_MIN_STD, _MAX_STD = 0.05, 2.0
_WEIGHTS = {"consistency": 20.0, "reward": 0.1, "value": 0.1, "continuation": 1.0}
_LOG_STD_LOW, _LOG_STD_HIGH = -10.0, 2.0
_SCALE_RATE = 0.01
_ENCODER_RATE = 0.3
_SIMPLEX_SIZE = 8


class Plan(NamedTuple):
    """A Gaussian over ``[H, B, A]`` actions, and the ``[H, B, elites, A]`` sequences that it was fitted to.

    ``logits``, ``[B, elites]``, give their weights, with the best first.
    """

    mean: Tensor
    std: Tensor
    elites: Tensor
    logits: Tensor

    def drawn_elite(self) -> Tensor:
        """For each environment, one of the sequences, with a chance of its weight."""
        below = self.logits.softmax(-1).cumsum(-1)[:, :-1] < torch.rand_like(self.logits[:, :1])
        return self.elites.take_along_dim(below.sum(-1)[None, :, None, None], 2)[:, :, 0]


def mppi(
    score: Callable[[Tensor], Tensor], mean: Tensor, proposals: Tensor, noise: Tensor, elites: int, sharpness: float
) -> Plan:
    """Good sequences of actions within ±1.

    Each iteration scores the ``[H, B, P, A]`` ``proposals`` and ``N`` samples, and fits the Gaussian to the best
    ``elites``, with weights in proportion to ``exp(sharpness * score)``.

    Args:
        score: from ``[H, B, candidates, A]`` actions to their ``[B, candidates]`` returns.
        noise: standard normal, ``[iterations, H, B or 1, N, A]``.
    """
    mean = mean[:, :, None]
    std, proposed = torch.full_like(mean, _MAX_STD), None
    for draws in noise:
        actions = torch.cat([proposals, (mean + std * draws).clamp(-1, 1)], 2)
        count = proposals.shape[2]
        scores = score(actions) if proposed is None else torch.cat([proposed, score(actions[:, :, count:])], 1)
        proposed, (best, places) = scores[:, :count], scores.topk(elites)
        chosen = actions.gather(2, places[None, :, :, None].expand(len(actions), -1, -1, actions.shape[-1]))
        weights = (logits := sharpness * best).softmax(-1)[..., None]
        mean = (weights * chosen).sum(2, keepdim=True)
        std = (weights * (chosen - mean).square()).sum(2, keepdim=True).sqrt().clamp(_MIN_STD, _MAX_STD)
    return Plan(mean[:, :, 0], std[:, :, 0], chosen, logits)


class TdMpc2Info(NamedTuple):
    """``[H, T, B]`` for the ``H`` steps from each trained one. The policy's are for the ``H + 1`` latent states."""

    model_losses: dict[str, Tensor]
    policy_q: Tensor
    entropy: Tensor


@configurable
class TdMpc2Algorithm(LatentModelAlgorithm):
    """Plans ``horizon`` steps ahead in a latent model, and values what lies beyond with critics of a learned policy.

    It acts on one of the best sequences, drawn by its weight, and in greedy play on the best one. The encoder learns at
    0.3 of the optimizer's rate. Other arguments are ``LatentModelAlgorithm``'s.

    It differs from the paper's code in these ways. Targets take the lowest of all critics, and planning their mean,
    where the paper draws two of five. The critics have no dropout. A plan is discounted by the predicted chance that
    the episode goes on, and ends with the value of the policy's mode. ``gamma`` does not follow the time limit.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        num_critic_replicas: the number of critics.
        num_samples, num_policy_samples: the sequences of actions that each round of planning draws at random, and
            those that the policy proposes.
        num_elites, num_planning_iterations: how many of the best a round keeps, and the number of rounds.
        sharpness: a kept sequence has the weight ``exp(sharpness * return)``.
        step_decay: the loss ``k`` steps ahead has the weight ``step_decay ** k``.
        entropy_regularization: the weight of the policy's entropy before tanh, times the size of the action, beside
            values that are scaled to a spread of 1.
        target_update_tau: the share of the way that the target critics move at each update.
        actor_optimizer: for the policy; by default it shares ``optimizer``.
    """

    general_conf = "tdmpc2"
    ranges: Any
    scale: Tensor
    steady_noise: Tensor

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        num_critic_replicas: Size = 2,
        num_samples: Size = 64,
        num_policy_samples: Size = 8,
        num_elites: Size = 12,
        num_planning_iterations: Size = 3,
        sharpness: NonNegative = 0.5,
        step_decay: Share = 0.5,
        entropy_regularization: NonNegative = 1e-4,
        target_update_tau: Share = 0.01,
        actor_optimizer: OptimizerLike | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        require_continuous(action_spec, self.name, "MuZero, DQN or PPO")
        if self.latent_size % _SIMPLEX_SIZE or num_elites > num_samples + num_policy_samples:
            problem = f"{self.name} needs a latent_size that {_SIMPLEX_SIZE} divides"
            raise UserError(f"{problem}, and no more elites than samples.")
        actions = nest.flatten(action_spec)
        self.ranges = nn.ModuleList(ActionRange(spec, self.name) for spec in actions)
        size, hidden, bins = sum(spec.numel for spec in actions), self.hidden_layers, self.numbers.count
        self.dynamics = Heads(self.latent_size + size, hidden, [self.latent_size], random=1)
        self.outcome = Heads(self.latent_size + size, hidden, [bins, 1])
        self.critics = Ensemble(lambda: _Critic(self.latent_size + size, hidden, [bins]), num_critic_replicas)
        self.target_critics = TargetNetwork(self.critics, target_update_tau)
        self.actor = Heads(self.latent_size, hidden, [size, size], random=2)
        self.add_optimizer(actor_optimizer or Default.OPTIMIZER, [self.actor], "actor")
        self.rollout_state_spec = TensorSpec((self.horizon, size))
        self._planner = functools.partial(mppi, elites=num_elites, sharpness=sharpness)
        self._proposals = num_policy_samples
        self.step_decay, self.entropy_regularization = step_decay, entropy_regularization
        # Earlier runs act on the elites' mean, count the entropy after tanh, and move the encoder at the full rate.
        self._is_early = predates(self, 3)
        self.register_buffer("scale", torch.ones(()))
        # Greedy play plans with the same draws each time, so that it is a function of what it has seen.
        shape = num_planning_iterations, self.horizon, 1, num_policy_samples + num_samples, size
        self.register_buffer("steady_noise", torch.randn(shape))

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        if is_warming_up():
            return AlgStep(self._as_action(2 * torch.rand_like(state[:, 0]) - 1), state)
        latent = self.encode(time_step.observation, time_step.step_type.shape)
        noise = torch.randn_like(self.steady_noise.expand(-1, -1, len(latent), -1, -1))
        plan = self._plan(latent, state, noise)
        return AlgStep(self._as_action(self._exploring(plan)), plan.mean.transpose(0, 1))

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        latent = self.encode(time_step.observation, time_step.step_type.shape)
        plan = self._plan(latent, state, self.steady_noise)
        best = plan.mean if self._is_early else plan.elites[:, :, 0]
        action = best[0]
        if epsilon_greedy:
            action = distributions.with_chance(epsilon_greedy, self._exploring(plan), action)
        rewards = self.numbers.number(self.outcome(self._unrolled(latent, best)[:-1], best)[0])
        shown = {"actions": self._as_action(best.transpose(0, 1)), "rewards": rewards.T}
        info = {"value": self._q(self.critics, latent, best[0]).mean(-1), PLAN: shown}
        return AlgStep(self._as_action(action), plan.mean.transpose(0, 1), info)

    def probe_step(self, experience: Experience) -> Probe:
        """Planning would be too dear, so this is the value of the policy that proposes plans."""
        policy = self._policy(latent := self.encode(experience.observation, experience.step_type.shape))
        return Probe(value=self._q(self.critics, latent, policy.mode).mean(-1), gamma=self.gamma)

    def encode(self, observation: Nest, outer: Any) -> Tensor:
        return _normalized(self.features(observation, outer))

    def train_sequence(self, experience: Experience, state: Nest) -> TdMpc2Info:
        count, length = self.horizon, len(experience.valid) - self.horizon
        reward = returns.total_reward(experience.reward)
        latents = self.encode(experience.observation, experience.valid.shape)
        with torch.no_grad():
            next_q = self._q(self.target_critics, latents[1:], self._policy(latents[1:]).rsample()).amin(-1)
            target = reward[1:] + value_of(self.gamma) * experience.discount[1:] * next_q
        steps = self._as_unit(experience.action), reward[1:], experience.discount[1:], latents[1:].detach(), target
        action, reward, discount, next_latent, target = ahead(steps, count, length)

        imagined = self._unrolled(latents[:length], action)
        reward_logits, goes_on = self.outcome(imagined[:-1], action)
        q_logits = self.critics((imagined[:-1], action))[0].transpose(-1, -2)
        model_losses = {
            "consistency": (imagined[1:] - next_latent).square().mean(-1),
            "reward": self.numbers.loss(reward_logits, reward),
            "value": self.numbers.loss(q_logits, target[..., None]).mean(-1),
            "continuation": binary_cross_entropy_with_logits(goes_on[..., 0], discount, reduction="none"),
        }
        policy = self._policy(imagined.detach())
        raw = policy.normal.rsample()
        log_prob = policy.raw_log_prob(raw) if self._is_early else raw.shape[-1] * policy.normal.log_prob(raw)
        policy_q = self._q(self.critics, imagined.detach(), policy.squash(raw)).mean(-1)
        return TdMpc2Info(model_losses, policy_q, -log_prob)

    def calc_loss(self, experience: Experience, train_info: TdMpc2Info) -> LossInfo:
        count, length = self.horizon, len(experience.valid) - self.horizon
        decay = self.step_decay ** torch.arange(count + 1, device=self.device)[:, None, None]
        weights = decay * within_episode(experience.is_last(), count + 1, length)
        terms = {name: _WEIGHTS[name] * (weights[:-1] * each).mean(0) for name, each in train_info.model_losses.items()}
        objective = train_info.policy_q / self.scale.clone() + self.entropy_regularization * train_info.entropy
        total = {"loss": sum(terms.values()), "actor": -(weights * objective).mean(0)}
        return LossInfo(total, extra=terms, priority=sequence_priorities(experience, terms["value"]))

    def update(self, experience: Experience, train_info: TdMpc2Info, loss_info: LossInfo) -> None:
        """The encoder's step is shortened afterwards, so that its gradient is clipped together with the model's."""
        encoder = [] if self._is_early else [*self.encoder.parameters(), *self.embedding.parameters()]
        before = [each.detach().clone() for each in encoder]
        super().update(experience, train_info, loss_info)
        if encoder:
            with torch.no_grad():
                devices.lerp_each(encoder, before, 1 - _ENCODER_RATE)

    @torch.no_grad()
    def after_update(self, experience: Experience, train_info: TdMpc2Info) -> None:
        """``scale`` follows the distance between the 5th and the 95th percentile of the policy's values."""
        self.target_critics.soft_update()
        ordered = train_info.policy_q[0].flatten().sort().values
        tail = len(ordered) // 20
        self.scale.lerp_((ordered[-1 - tail] - ordered[tail]).clamp(min=1), _SCALE_RATE)

    def _exploring(self, plan: Plan) -> Tensor:
        first = (plan.mean if self._is_early else plan.drawn_elite())[0]
        return first + plan.std[0] * torch.randn_like(first)

    def _plan(self, latent: Tensor, before: Tensor, noise: Tensor) -> Plan:
        """Planning starts from the rest of the plan ``before``."""
        start, count = latent[:, None], self._proposals
        imagined, proposals = start.expand(-1, count, -1), list[Tensor]()
        for draws in noise[0, :, :, :count]:
            if proposals:
                imagined = self._next(imagined, proposals[-1])
            policy = self._policy(imagined)
            proposals.append(policy.squash(policy.loc + policy.scale * draws))
        mean = torch.cat([before[:, 1:], torch.zeros_like(before[:, :1])], 1).transpose(0, 1)
        return self._planner(functools.partial(self._score, start), mean, torch.stack(proposals), noise[..., count:, :])

    def _score(self, start: Tensor, actions: Tensor) -> Tensor:
        """The predicted return of each of the ``[H, B, N, A]`` sequences."""
        imagined = self._unrolled(start.expand(-1, actions.shape[2], -1), actions)
        reward_logits, goes_on = self.outcome(imagined[:-1], actions)
        reward, discount = self.numbers.number(reward_logits), value_of(self.gamma) * goes_on[..., 0].sigmoid()
        total = self._q(self.critics, imagined[-1], self._policy(imagined[-1]).mode).mean(-1)
        for step in reversed(range(self.horizon)):
            total = reward[step] + discount[step] * total
        return total

    def _next(self, latent: Tensor, action: Tensor) -> Tensor:
        return _normalized(self.dynamics(latent, action)[0])

    def _unrolled(self, latent: Tensor, actions: Tensor) -> Tensor:
        latents = [latent]
        for action in actions:
            latents.append(self._next(latents[-1], action))
        return torch.stack(latents)

    def _policy(self, latent: Tensor) -> distributions.SquashedNormal:
        mean, raw = self.actor(latent)
        std = (_LOG_STD_LOW + (_LOG_STD_HIGH - _LOG_STD_LOW) * (raw.tanh() + 1) / 2).exp()
        return distributions.SquashedNormal(mean, std, mean.new_zeros(mean.shape[-1]), mean.new_ones(mean.shape[-1]))

    def _q(self, critics: nn.Module, latent: Tensor, action: Tensor) -> Tensor:
        return self.numbers.number(critics((latent, action))[0].transpose(-1, -2))

    def _as_unit(self, action: Nest) -> Tensor:
        """``[T, B]`` actions as one vector within ±1."""
        pairs = zip(self.ranges, nest.flatten(action), strict=True)
        return torch.cat([bounds.to_unit(leaf).reshape(*leaf.shape[:2], -1) for bounds, leaf in pairs], -1)

    def _as_action(self, unit: Tensor) -> Nest:
        specs = nest.flatten(self.action_spec)
        parts = zip(self.ranges, specs, unit.clamp(-1, 1).split([spec.numel for spec in specs], -1), strict=True)
        leaves = [bounds.from_unit(part.reshape(*part.shape[:-1], *spec.shape)) for bounds, spec, part in parts]
        return nest.pack_sequence_as(self.action_spec, leaves)


class _Critic(nn.Module):
    def __init__(self, *arguments: Any) -> None:
        super().__init__()
        self.heads = Heads(*arguments)

    def forward(self, inputs: tuple[Tensor, Tensor], state: Nest = ()) -> tuple[Tensor, Nest]:
        return self.heads(*inputs)[0], state


def _normalized(features: Tensor) -> Tensor:
    """Layer normalisation, and then SimNorm: a softmax over each group of 8 features."""
    groups = layer_norm(features, features.shape[-1:]).unflatten(-1, (-1, _SIMPLEX_SIZE))
    weights = (groups - groups.detach().amax(-1, keepdim=True)).exp()  # torch's softmax is slow on so few numbers.
    return (weights / weights.sum(-1, keepdim=True)).flatten(-2)
