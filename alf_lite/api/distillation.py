"""Distillation by DAgger (Ross et al., 2011). It lives above ``algorithms``, because it loads another run."""

import functools
from typing import Any, NamedTuple

import torch

from alf_lite import nest, specs
from alf_lite.algorithm import Algorithm
from alf_lite.algorithms.on_policy.actor_critic import ActorCriticInfo
from alf_lite.algorithms.on_policy.policy_gradient import PolicyAlgorithm
from alf_lite.api.training import load
from alf_lite.config.arguments import ShareSchedule, configurable
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.data_structures import AlgStep, Experience, LossInfo, TimeStep
from alf_lite.errors import UserError, did_you_mean
from alf_lite.nest import Nest
from alf_lite.networks.heads import ActionRange
from alf_lite.ops import distributions
from alf_lite.schedules import value_of
from alf_lite.training.rollout import PolicyRunner


class DistillationState(NamedTuple):
    student: Nest
    teacher: Nest = ()


@configurable
class DistillationAlgorithm(PolicyAlgorithm):
    """A student acts, and minimises ``-log pi(a)`` of the action that a teacher would have taken in its place.

    The teacher sees the raw observation through its own transformers. Only training loads it, so the student plays
    without it. ``actor_observation_keys`` says what the student reads.

    Args:
        observation_spec, action_spec: the nests of specs of one observation, and of one action.
        teacher: the folder of a run of any algorithm, or a name such as ``"pretrained:ppo_humanoid"``.
        teacher_observation_key: the entry of a dict observation that the teacher was trained on, if not on all of it.
        teacher_share: the chance that the teacher's action is executed, and not the student's.
    """

    general_conf = "distill"
    bootstrap_rows, traceable = 0, False

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        teacher: str,
        teacher_observation_key: str | None = None,
        teacher_share: ShareSchedule = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self._folder, self._key, self.teacher_share = teacher, teacher_observation_key, teacher_share
        self.train_state_spec = DistillationState(self.train_state_spec)
        self.ranges: Any = torch.nn.ModuleList(map(ActionRange, nest.flatten(action_spec)))

    def check_config(self, config: TrainerConfig) -> None:
        _ = self._teacher  # Loading it refuses one that does not fit.

    def is_on_policy(self) -> bool:
        return False

    def batch_sources(self) -> tuple[str, ...]:
        return "epochs", "buffer", "replay"

    def get_initial_rollout_state(self, batch_size: int) -> Nest:
        teacher = PolicyRunner(self._teacher, batch_size, 0.0).initial
        return self.get_initial_train_state(batch_size)._replace(teacher=teacher)

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        policy, own = self.actor(time_step.observation, state.student)
        action = distributions.epsilon_greedy(policy, epsilon_greedy)
        return AlgStep(action, DistillationState(own), ActorCriticInfo(policy))

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        raw = time_step.untransformed
        raw = raw._replace(observation=raw.observation[self._key]) if self._key else raw
        seen, transform_state = self._teacher.transform_timestep(raw, state.teacher[0])
        advice = self._teacher.predict_step(seen, state.teacher[1], 0.0)
        label = nest.pack_sequence_as(advice.output, map(ActionRange.clipped, self.ranges, nest.flatten(advice.output)))
        policy, own = self.actor(time_step.observation, state.student)
        action = distributions.with_chance(value_of(self.teacher_share), label, distributions.sample(policy))
        return AlgStep(action, DistillationState(own, (transform_state, advice.state)), label)

    def train_sequence(self, experience: Experience, state: Nest) -> ActorCriticInfo:
        return super().train_sequence(experience, state.student)

    def calc_loss(self, experience: Experience, train_info: ActorCriticInfo) -> LossInfo:
        return LossInfo(-distributions.log_prob(train_info.action_distribution, experience.rollout_info))

    @functools.cached_property
    def _teacher(self) -> Algorithm:
        """As a cached property it is no submodule, so it is neither trained nor saved."""
        if self.env is None:
            raise UserError(f"{self.name} needs env=, so it cannot be inside another algorithm.")
        if self.config and self.config.demonstrations:
            raise UserError(f"{self.name} learns from its teacher, and takes no demonstrations.")
        teacher = load(self._folder, device=str(self.device), trust=bool(self.config and self.config.trust)).algorithm
        spec = self.env.observation_spec()
        if self._key and (spec := nest.get_field(whole := spec, self._key)) is None:
            hint = did_you_mean(self._key, whole if isinstance(whole, dict) else ())
            raise UserError(f"teacher_observation_key is {self._key!r}, which the observation lacks.{hint}")
        trained_on = f"the teacher {self._folder} was trained on the"
        if specs.mismatches(specs.zeros(theirs := teacher.env.observation_spec()), spec, (), "observation"):
            raise UserError(f"{trained_on} observation {theirs}, but here that is {spec}.")
        if teacher.action_spec != self.action_spec:
            raise UserError(f"{trained_on} action {teacher.action_spec}, but here that is {self.action_spec}.")
        return teacher
