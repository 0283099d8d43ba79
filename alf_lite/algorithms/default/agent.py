"""``DefaultAgent``: one off-policy learner for every observation and action."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite import context, nest, specs
from alf_lite.algorithm import Algorithm
from alf_lite.algorithms.default.exploration import HeldNoise, Novelty
from alf_lite.algorithms.default.memory import MemoryNeed, MemoryTraces, history_gain, repeat_gain
from alf_lite.algorithms.default.returns import USUAL_HORIZON, ReturnTracker
from alf_lite.compile import markers
from alf_lite.config.arguments import NonNegativeSchedule, Positive, Share, ShareSchedule, Size, configurable, one_of
from alf_lite.config.choices import Choice
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.data_structures import AlgStep, Experience, LossInfo, Probe, TimeStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks import TargetNetwork
from alf_lite.networks.actions import ActionLayout, best_allowed
from alf_lite.networks.building import NetworkCtor
from alf_lite.networks.categorical import CategoricalCritics, ReturnLogits
from alf_lite.networks.observations import ObservationEncoder
from alf_lite.networks.stacked import GaussianActor
from alf_lite.ops import distributions, returns
from alf_lite.ops.losses import project_onto_support, sequence_priorities
from alf_lite.ops.sequences import select_rows
from alf_lite.optimizers.from_torch import OptimizerLike
from alf_lite.optimizers.ownership import Default
from alf_lite.schedules import value_of
from alf_lite.system import learners
from alf_lite.transformers.costs import exceeds_limits

_Auto = Annotated[str, one_of("auto")]
# The most steps for which noise is held, in training and in the warm-up.
_HELD, _HELD_AT_FIRST = 16, 64
_WARM_UP_NOISE = 1.5
# At full weight: the mean scaled return of the bonus, and the chance of a random choice where an episode has been.
_NOVELTY_RETURN, _RESTLESSNESS = 1.0, 0.3
# In ``predict_step``'s distribution, this much scaled return makes a choice e times as likely.
_CHOICE_TEMPERATURE = 0.01
_LARGEST_GAP, _TESTED_BATCHES, _TESTED_STRETCH = 1.0, 64, (512, 8)


class AgentState(NamedTuple):
    memory: Nest
    noise: Nest
    visited: Nest
    sums: Nest


class StepInfo(NamedTuple):
    """What replay keeps of a step. ``deviates`` is true where a choice was not the best one."""

    memory: Any
    cell: Tensor
    deviates: Tensor
    sums: Tensor


class Inputs(NamedTuple):
    """What the networks read of a ``[B]`` batch of steps.

    A subclass may give a ``preference``, which is added to each choice's value, and a ``guide`` for its actor.
    """

    features: Tensor
    memory: Tensor | None
    tokens: list[Tensor]
    allowed: Tensor | None
    preference: Tensor | None = None
    guide: Any = None


class AgentInfo(NamedTuple):
    """``[critics, N, atoms]`` logits and ``[N, atoms]`` targets. The rest is of the actor's own actions."""

    logits: Tensor
    target: Tensor
    policy_value: Any = ()
    entropy: Any = ()


@configurable
class DefaultAgent(Algorithm):
    """Critics learn the distribution of n-step returns. Discrete choices are their best, and an actor gives the rest.

    With continuous actions, it is soft actor-critic with two critics, and the one with the lower mean gives the target.
    Without, it is C51 with one. Rewards are scaled, so that returns fit between -5 and 5.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        encoder_ctor: an encoder of your own, or a dict of them by key, which the actor and the critics share. It gets
            its input as the environment gave it, and the critics' loss trains it.
        encoder_optimizer: for the encoders; by default they share ``optimizer``.
        fc_layer_params, num_atoms: the widths of the hidden layers, and the size of a distribution of returns.
        gamma: the discount. ``"auto"`` follows the episodes, as ``ReturnTracker`` describes.
        n_step: the most real rewards in a target. A random choice ends them.
        max_n_step: with this, ``n_step`` grows in proportion to a horizon beyond 100 steps, up to so many.
        target_update_tau: the share of the way that the target critics move at each update. By default it is 0.01 with
            an actor, and 0.05 without.
        advantage_learning: a choice's target loses this share of its gap to the best choice (Bellemare et al., 2016).
            Wider gaps keep errors from ranking a useless choice first.
        epsilon: the chance that a run of one random choice begins at a step.
        target_entropy, initial_temperature: for each continuous dimension, as if its bounds were ±1; and the weight
            of the entropy at the start.
        novelty: the weight of the bonus for new states. It counts only while most episodes tie for the worst.
        memory: whether the networks read ``MemoryTraces``. ``"auto"`` adds them once history proves to matter.
        desired_goal_field: a key of the observation that memory and novelty leave out, since hindsight may replace it.
    """

    general_conf = "auto"

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        encoder_ctor: NetworkCtor | Mapping[str, NetworkCtor] | None = None,
        encoder_optimizer: OptimizerLike | None = None,
        fc_layer_params: Sequence[Size] = (128, 128),
        num_atoms: Size = 51,
        gamma: ShareSchedule | _Auto = "auto",
        n_step: Size = 3,
        max_n_step: Size | None = None,
        target_update_tau: Share | None = None,
        advantage_learning: ShareSchedule = 0.8,
        epsilon: ShareSchedule = 0.02,
        target_entropy: float = -0.5,
        initial_temperature: Positive = 0.003,
        novelty: NonNegativeSchedule = 1.0,
        memory: bool | _Auto = "auto",
        desired_goal_field: str = "desired_goal",
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        if not fc_layer_params or num_atoms < 2:
            raise UserError(f"{self.name} needs at least one of fc_layer_params, and num_atoms of at least 2.")
        self.gamma, self.epsilon, self.novelty, self.advantage_learning = gamma, epsilon, novelty, advantage_learning
        self._n_step, self.bootstrap_rows = n_step, max(n_step, max_n_step or 0)
        self.actions = actions = ActionLayout(observation_spec, action_spec)
        self.encoder = ObservationEncoder(observation_spec, choices=actions.choices, encoder_ctor=encoder_ctor)
        self._goal = desired_goal_field
        numbers, symbols = (each.shape[1] for each in self._sketch(specs.zeros(observation_spec, (2,))))
        self.noise, self.visits, self.returns = HeldNoise(actions), Novelty(numbers, symbols), ReturnTracker()
        acted = actions.size + actions.entries * actions.choices
        self.memory = MemoryTraces(numbers + symbols, acted) if memory else None
        self._need, self._tests_memory = MemoryNeed(memory is True), memory == "auto"
        parts = self.memory, self.noise, self.visits, self.returns
        self.rollout_state_spec = AgentState(*(part.state_spec if part else () for part in parts))

        self.widths, self.target_entropy = fc_layer_params, target_entropy * actions.size
        sizes = self.encoder.size, fc_layer_params, self.memory.size if self.memory else 0
        self.critics = CategoricalCritics(2 if actions.size else 1, actions, *sizes, self.encoder.lists, num_atoms)
        if target_update_tau is None:
            self.chosen_settings["target_update_tau"] = target_update_tau = 0.01 if actions.size else 0.05
        self.target_critics = TargetNetwork(self.critics, target_update_tau)
        self.add_optimizer(encoder_optimizer or Default.OPTIMIZER, [self.encoder], "critic")
        self.add_optimizer(Default.OPTIMIZER, [self.critics], "critic")
        if actions.size:
            self.actor: Any = self._new_actor()
            self.log_alpha = nn.Parameter(torch.tensor(math.log(initial_temperature)))
            self.add_optimizer(Default.OPTIMIZER, [self.actor, self.log_alpha], "actor")

    def is_on_policy(self) -> bool:
        return False

    def batch_sources(self) -> Sequence[str]:
        return ("replay",)

    def check_config(self, config: TrainerConfig) -> None:
        self._check_goal(config)
        if config.demonstrations:
            raise UserError(f"{self.name} cannot learn from demonstrations. GuidedAgent can.")

    def get_initial_predict_state(self, batch_size: int) -> Nest:
        """A policy without memory has no state."""
        return self.get_initial_rollout_state(batch_size).memory if self._need.is_shown() else ()

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        numbers, symbols = self._sketch(time_step.observation)
        memory, traces = self._remembered(time_step, numbers, symbols, state.memory)
        cell, visited = self.visits(numbers, symbols, state.visited)
        reward = time_step.reward.reshape(cell.shape[0], -1).sum(1)
        sums = self.returns(time_step, reward, self._gamma(), state.sums)

        inputs, is_early = self._inputs(time_step.observation, memory), context.is_warming_up()
        # A greedy policy would seek novelty in circles, so it acts at random where its episode has already been.
        # That fades much sooner than the bonus, or the random choices would keep rewards from arriving.
        restless = _RESTLESSNESS * self._curiosity() ** 6 * (cell < 0)[:, None, None]
        epsilon = 1.0 if is_early else (value_of(self.epsilon) + restless) / math.sqrt(max(self.actions.entries, 1))
        noise = self.noise.advanced(state.noise, epsilon, _HELD_AT_FIRST if is_early else _HELD)
        continuous, choices, deviates = None, None, torch.zeros_like(cell, dtype=torch.bool)
        if self.actions.size:
            loc, scale = (0.0, _WARM_UP_NOISE) if is_early else self._gaussian(inputs)
            continuous = (loc + scale * noise.noise).tanh()
        if self.actions.entries:
            values = self.critics.values(self._judged(self.critics, inputs, continuous), inputs.preference)
            best = best_allowed(values, inputs.allowed)
            choices = self.noise.choices(noise, best, inputs.allowed)
            deviates = (choices != best).any(1)
        info = StepInfo(memory, cell, deviates, sums)
        return AlgStep(self.actions.join(continuous, choices), AgentState(traces, noise, visited, sums), info)

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        observation, memory = time_step.observation, ()
        if not nest.is_empty(state):
            memory, state = self._remembered(time_step, *self._sketch(observation), state)
        policy, value = self._policy_and_value(observation, memory)
        action = nest.map_structure(_like, distributions.epsilon_greedy(policy, epsilon_greedy), self.action_spec)
        return AlgStep(action, state, {"action_distribution": policy, "value": value})

    def probe_step(self, experience: Experience) -> Probe:
        policy, value = self._policy_and_value(experience.observation, experience.rollout_info.memory)
        if self.actions.size:
            return Probe(policy, value, self._gamma(), temperature=self.log_alpha.exp())
        mean_duration = sum(1 / steps for steps in range(1, _HELD + 1))
        return Probe(policy, value, self._gamma(), exploration=min(value_of(self.epsilon) * mean_duration, 1.0))

    def train_sequence(self, experience: Experience, state: Nest) -> AgentInfo:
        info, inputs, projected = self._critics_info(experience, self.bootstrap_rows)
        return self._with_actor(info, inputs, projected) if self.actions.size else info

    def calc_loss(self, experience: Experience, train_info: AgentInfo) -> LossInfo:
        return self._losses(experience, train_info, self.target_entropy)

    def after_update(self, experience: Experience, train_info: AgentInfo) -> None:
        self.target_critics.soft_update()
        markers.on_host(self._need.count_update)

    @torch.no_grad()
    def after_train_iter(self, experience: Experience, train_info: Nest = None) -> None:
        self.encoder.observe(experience)
        self.visits.observe(experience.rollout_info.cell)
        self.returns.observe(experience, experience.rollout_info.sums, self._gamma())
        if exceeds_limits(self.data_transformer.stages):
            self.returns.flatness.zero_()  # The bonus grows with the scale, so no weight on a cost could outbid it.
        if self._tests_memory and self._need.is_test_due():
            self._test_memory()

    def describe_training(self) -> dict[str, Any]:
        numbers = {"gamma": self._gamma(), "novelty": self._curiosity(), "memory": self._need.is_shown()}
        return {name: float(value) for name, value in numbers.items()}

    def describe_choices(self) -> list[Choice]:
        gamma = Choice("DefaultAgent.gamma", round(float(self._gamma()), 5), self.returns.reason())
        memory = Choice("DefaultAgent.memory", self._need.is_shown(), self._need.reason())
        return [gamma] * isinstance(self.gamma, str) + [memory] * (self._tests_memory and self._need.tested_at > 0)

    def get_extra_state(self) -> Tensor:
        return self._need.state()

    def set_extra_state(self, state: Tensor) -> None:
        self._need.load(state)

    def _check_goal(self, config: TrainerConfig) -> None:
        if (goal := getattr(config.hindsight, "desired_goal_field", self._goal)) != self._goal:
            raise UserError(f"hindsight replaces {goal!r}. Set {self.name}.desired_goal_field to that too.")

    def _new_actor(self) -> nn.Module:
        return GaussianActor(self.encoder.size, self.widths, self.memory.size if self.memory else 0, self.actions.size)

    def _gaussian(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        return self.actor(inputs.features, inputs.memory)

    def _actor_step(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The action that the actor is judged by, and its entropy."""
        return self.actor.sample(inputs.features, inputs.memory)

    def _next_step(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The action that a target goes on with, and the returns that its atoms then stand for."""
        continuous, entropy = self._actor_step(inputs)
        return continuous, self.critics.support + self.log_alpha.exp() * entropy[:, None]

    def _with_actor(self, info: AgentInfo, inputs: Inputs, projected: Tensor) -> AgentInfo:
        half = (len(info.target) + 1) // 2  # The critics need the data more, so the actor takes half of the steps.
        inputs = nest.map_structure(lambda leaf: leaf[:half].detach(), inputs)
        continuous, entropy = self._actor_step(inputs)
        judged = self.critics(projected[:, :half].detach(), continuous, inputs.tokens)
        value = self.critics.mean(self.critics.of_the_best(judged, inputs.allowed, inputs.preference)).amin(0)
        return info._replace(policy_value=value, entropy=entropy)

    def _losses(self, experience: Experience, info: AgentInfo, target_entropy: Any) -> LossInfo:
        logits, target, policy_value, entropy = info
        shape = -1, experience.valid.shape[1]
        surprise = -(target * logits.log_softmax(-1)).sum((0, 2)).view(shape)
        value = self.critics.mean(logits[0].detach()).view(shape)
        losses, extra = {"critic": surprise}, {"value": value * self.returns.scale}
        if self.actions.size:
            alpha, gap = self.log_alpha.detach().exp(), entropy.detach() - target_entropy
            own = self.log_alpha * gap - policy_value - alpha * entropy
            losses["actor"] = (len(target) / len(own) * nn.functional.pad(own, (0, len(target) - len(own)))).view(shape)
            extra |= {"alpha": alpha, "entropy": entropy.detach().mean()}
        errors = (target * self.critics.support).sum(-1).view(shape) - value
        return LossInfo(losses, extra=extra, priority=sequence_priorities(experience, errors))

    def _policy_and_value(self, observation: Nest, memory: Any) -> tuple[Nest, Tensor]:
        inputs = self._inputs(observation, memory)
        loc, scale = self._gaussian(inputs) if self.actions.size else (None, None)
        judged = self._judged(self.critics, inputs, None if loc is None else loc.tanh())
        values = self.critics.values(judged, inputs.preference) if self.actions.entries else None
        policy = self.actions.policy(observation, loc, scale, None if values is None else values / _CHOICE_TEMPERATURE)
        best = None if values is None else best_allowed(values, inputs.allowed)
        return policy, self.critics.mean(judged.of(best)).amin(0) * self.returns.scale

    def _critics_info(self, experience: Experience, n_step: int) -> tuple[AgentInfo, Inputs, Tensor]:
        """Also the trained steps' inputs, and what the critics' first layer makes of those."""
        steps = experience.observation, experience.rollout_info.memory, experience.action
        observation, memory, action = _flat(select_rows(steps, slice(-self.bootstrap_rows)))
        inputs, (continuous, choices) = self._inputs(observation, memory), self.actions.split(action)
        projected = self.critics.body.project(inputs.features, inputs.memory)
        judged, penalty = self.critics(projected, continuous, inputs.tokens), None
        if choices is not None and self.advantage_learning:
            with torch.no_grad():
                values = self.critics.values(judged)
                ranked = values if inputs.preference is None else values + inputs.preference
                best = values.gather(2, best_allowed(ranked, inputs.allowed)[..., None])
                gap = (best - values.gather(2, choices[..., None])).sum(1).clamp(0, _LARGEST_GAP)
                penalty = value_of(self.advantage_learning) * gap
        return AgentInfo(judged.of(choices), self._target(experience, n_step, penalty)), inputs, projected

    @torch.no_grad()
    def _target(self, experience: Experience, n_step: int, penalty: Tensor | None) -> Tensor:
        """The ``[N, atoms]`` distribution that each trained step's return should have."""
        info, scale, length = experience.rollout_info, self.returns.scale, len(experience.valid) - self.bootstrap_rows
        reward, gamma = returns.total_reward(experience.reward), self._gamma()
        reward = torch.where(scale > 0, reward / scale, reward.sign())
        reward = reward + (1 - gamma) * _NOVELTY_RETURN * self._curiosity() * self.visits.bonus(info.cell)
        ends = experience.is_last() | info.deviates
        if n_step > self._n_step:
            times = torch.arange(len(ends), device=ends.device)[:, None] + 1 - length
            growth = (scale.new_ones(()) / (USUAL_HORIZON * (1 - gamma))).clamp(1, n_step)
            ends = ends | (times % (self._n_step * growth).round() == 0)
        steps = returns.n_step_returns(reward, experience.discount, ends, gamma, n_step)
        reward, factor, row = (each[:length] for each in steps)
        inputs = self._inputs(*_flat(select_rows((experience.observation, info.memory), row)))
        continuous, atoms = self._next_step(inputs) if self.actions.size else (None, self.critics.support)
        judged = self._judged(self.target_critics.network, inputs, continuous)
        chances = self.critics.of_the_best(judged, inputs.allowed, inputs.preference).softmax(-1)
        means = (chances * self.critics.support).sum(-1, keepdim=True)
        lowest = torch.where(means[0] < means[-1], chances[0], chances[-1])
        atoms = reward.reshape(-1, 1) + factor.reshape(-1, 1) * atoms
        return project_onto_support(atoms if penalty is None else atoms - penalty, lowest, self.critics.support)

    def _inputs(self, observation: Nest, memory: Any) -> Inputs:
        features, tokens = self.encoder.encode(observation)
        is_read = isinstance(memory, Tensor) and markers.branch(self._need.is_shown)
        memory = self.memory.standardized(memory) if self.memory and is_read else None
        return Inputs(features, memory, tokens, self.actions.allowed(observation, features))

    def _judged(self, critics: Any, inputs: Inputs, continuous: Tensor | None) -> ReturnLogits:
        return critics(critics.body.project(inputs.features, inputs.memory), continuous, inputs.tokens)

    def _gamma(self) -> Any:
        return 1 - 1 / self.returns.horizon if isinstance(self.gamma, str) else value_of(self.gamma)

    def _curiosity(self) -> Tensor:
        return value_of(self.novelty) * (2 * self.returns.flatness - 1).clamp(min=0)

    def _sketch(self, observation: Nest) -> tuple[Tensor, Tensor]:
        sketch = self.encoder.sketch(observation, self._goal)
        nothing = [*sketch.numbers, *sketch.symbols][0][:, :0]
        return torch.cat([nothing, *sketch.numbers], 1), torch.cat([nothing, *sketch.symbols], 1)

    def _remembered(self, time_step: TimeStep, numbers: Tensor, symbols: Tensor, state: Nest) -> tuple[Any, Nest]:
        if self.memory is None:
            return (), ()
        action = self.actions.features(time_step.prev_action)
        return self.memory(torch.cat([numbers, symbols], 1), action, time_step.is_first(), state)

    def _test_memory(self) -> None:
        """In a Markov state, nothing earlier predicts the error of a one-step target."""
        source: Any = self._loop.source
        parts = []
        for _ in range(_TESTED_BATCHES):
            batch = source.sample()
            info, inputs, _ = self._critics_info(batch, 1)
            errors = info.target @ self.critics.support - self.critics.mean(info.logits).mean(0)
            block = (batch.batch_info.env_ids + batch.batch_info.positions // 256).expand_as(batch.valid)
            steps = batch.rollout_info.memory, batch.action, block % 4 == 0, batch.valid
            memory, action, is_held_out, valid = _flat(select_rows(steps, slice(-self.bootstrap_rows)))
            columns = inputs.features, memory, self.actions.features(action), errors, is_held_out
            parts.append([each[valid] for each in columns])
        features, memory, *rest = map(torch.cat, zip(*parts, strict=True))
        assert self.memory is not None
        self.memory.fit(learners.in_force.gather(memory.cpu())[0])
        gain, store = history_gain(features, self.memory.standardized(memory), *rest), source.watched_store()
        gain = max(gain, repeat_gain(store.transformed(store.buffer.newest(*_TESTED_STRETCH))))
        self._need.record(context.current().env_steps, learners.in_force.gather(gain)[0])


def _flat(steps: Nest) -> Nest:
    return nest.map_structure(lambda leaf: leaf.flatten(0, 1), steps)


def _like(action: Tensor, spec: specs.TensorSpec) -> Tensor:
    return action.to(spec.dtype)
