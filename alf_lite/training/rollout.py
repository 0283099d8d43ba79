"""``Rollout``: the one loop in which a policy meets an environment."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alf_lite import context, nest
from alf_lite.algorithm import Algorithm
from alf_lite.data_structures import LOST_OBSERVATION, STORED_FIELDS, AlgStep, Experience, StepType, TimeStep
from alf_lite.environments.base import Environment
from alf_lite.environments.vector.batched import Clipping, needs_clipping
from alf_lite.environments.vector.task_batch import TaskBatch
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops import devices, tensors
from alf_lite.ops.sequences import episode_ends_within
from alf_lite.sources.base import Unroll, info_keys_of
from alf_lite.training import episodes


class RolloutStep(NamedTuple):
    """One step: as the environment gave it, as the policy saw it, the policy's input state and answer."""

    raw: TimeStep
    time_step: TimeStep
    state: Nest
    policy_step: AlgStep

    def as_unroll(self, valid: Tensor, length: int, has_graph: bool) -> Unroll:
        """The unroll of steps that have been stacked to ``[T, B]``."""
        taken = self.policy_step.output, self.policy_step.info, self.state
        taken = tensors.detach(taken) if has_graph else taken
        raw, seen = (
            Experience._make((*each[STORED_FIELDS], *taken, valid, (), each.env_info))
            for each in (self.raw, self.time_step)
        )
        return Unroll(raw, seen, length, self.policy_step.info if has_graph else None)


class PolicyRunner:
    """How an algorithm takes a batch's steps: with ``rollout_step``, or ``predict_step`` if given an epsilon.

    Whoever acts goes through this: collectors, the policies of many agents, a ``Policy`` and an export.
    """

    def __init__(self, algorithm: Algorithm, batch_size: int, epsilon_greedy: float | None = None) -> None:
        self._algorithm = algorithm
        self.act: Callable[[TimeStep, Nest], AlgStep]
        if epsilon_greedy is None:
            self.act, state = algorithm.rollout_step, algorithm.get_initial_rollout_state(batch_size)
        else:
            self.act = lambda step, state: algorithm.predict_step(step, state, epsilon_greedy)
            state = algorithm.get_initial_predict_state(batch_size)
        #: The transformers' state and the algorithm's, at the start of an episode.
        self.initial = algorithm.get_initial_transform_state(batch_size), state
        self.has_state = not nest.is_empty(self.initial)

    def see(self, raw: TimeStep, states: tuple[Nest, Nest]) -> tuple[TimeStep, Nest, Nest]:
        """The transformed step, the transformers' next state, and the state to act from. FIRST resets both."""
        if self.has_state and (not devices.is_free_to_read(raw.step_type) or raw.is_first().any()):
            states = tensors.reset_state_if_necessary(states, self.initial, raw.is_first())
        return *self._algorithm.transform_timestep(raw, states[0]), states[1]


class Rollout:
    """Each step of the environment is checked, counted and transformed once, when it arrives.

    ``decide`` changes nothing, so it can run on one step again after the weights have moved.
    """

    def __init__(self, env: Environment, policy: Algorithm, epsilon_greedy: float | None = None) -> None:
        self._env, self._device = env, policy.device
        if isinstance(env, TaskBatch):
            env.move_to(self._device)
        self.runner = PolicyRunner(policy, env.batch_size, epsilon_greedy)
        self._hook = f"{type(policy).__name__}.{'rollout_step' if epsilon_greedy is None else 'predict_step'}"
        # An environment may reuse or change the tensors that it returns and gets, unless it says otherwise.
        self._copies = not getattr(env, "shares_no_tensors", False)
        self._clipping = Clipping(env.action_spec(), self._device) if needs_clipping(env) else None
        self._checked = self._started = False
        self._timeout, self.tracker = episodes.EpisodeTimeout("complete_episodes"), episodes.EpisodeTracker(policy, env)
        self._info_keys = info_keys_of(policy) if epsilon_greedy is None else ()
        #: With ``save_trajectories``, it sees each step before its action is executed.
        self.recorder: episodes.TrajectoryRecorder | None = None

    def restart(self) -> None:
        """Reset every environment."""
        (self._transform_state, self._state), self._started = self.runner.initial, True
        first = self._env.reset()
        if not self._checked:
            episodes.refuse_other_specs(first, self._env)
        self._arrive(self._received(first))
        self.tracker.settle()

    def decide(self) -> RolloutStep:
        """Run the policy on the current step."""
        if not self._started:
            self.restart()
        try:
            policy_step = self.runner.act(self._time_step, self._state)
        except (RuntimeError, ValueError) as error:  # A distribution refuses NaN.
            if suspect := self.tracker.missing_info_in(TimeStep(*self._time_step[STORED_FIELDS])):
                raise UserError(suspect) from error
            raise
        if not self._checked:
            if problems := self.problems_with(policy_step):
                raise UserError(problems[0])
            self._checked = True
        return RolloutStep(self._raw, self._time_step, self._state, policy_step)

    def execute(self, step: RolloutStep, truncated: np.ndarray | None = None) -> None:
        """Hand the step's action to the environment.

        ``truncated`` is a mask of the episodes that end with this step. The environment is not told, so ``restart``
        must follow.
        """
        self._execute(step, truncated)
        self.tracker.settle()

    def unroll(self, length: int, bootstrap: bool = False, complete_episodes: bool = False) -> Unroll:
        """Execute ``length`` steps.

        With ``complete_episodes``, all environments start afresh and run on until each has finished an
        episode or reached ``episode_step_limit``; steps of the episodes still open then are not valid.
        """
        if complete_episodes or not self._started:
            self.restart()
        unfinished = np.full(self._env.batch_size, complete_episodes)
        limit = context.current().config.episode_step_limit if complete_episodes else 0
        steps: list[RolloutStep] = []
        while len(steps) < length or (complete_episodes and unfinished.any()):
            steps.append(self.decide())
            is_cut = len(steps) == limit and unfinished.any()
            self._execute(steps[-1], unfinished if is_cut else None)
            if complete_episodes:
                unfinished &= ~self._raw.is_last().numpy(force=True)
                if is_cut or (unfinished.any() and self._timeout(len(steps))):
                    break
        self.tracker.settle()
        infos = [*(step.raw.env_info for step in steps[1:]), self._raw.env_info][: len(steps)]
        if bootstrap or complete_episodes:
            steps.append(self.decide())
        if complete_episodes:  # No later unroll opens with that step, so it belongs to this one.
            length = len(steps)
            self._show(steps[-1])
        if self.runner.has_state:
            self._state = tensors.detach(self._state)
        return cut_short(stacked(steps, length, complete_episodes, self._info_keys), infos)

    def unroll_for_training(self, length: int, bootstrap: bool, complete_episodes: bool) -> Unroll:
        """The same, for a caller that is done with it before the next call."""
        return self.unroll(length, bootstrap, complete_episodes)

    def stats(self, unroll: Unroll) -> episodes.RolloutStats:
        """What has been counted since the last call."""
        return self.tracker.stats(unroll.experience, self.recorder.finished(self._raw) if self.recorder else ())

    def problems_with(self, step: AlgStep, strict: bool = False) -> list[str]:
        return episodes.problems_with(step, self._hook, self._env, self.runner.initial[1], strict)

    def _show(self, step: RolloutStep) -> None:
        if self.recorder:
            self.recorder.add(step.raw, step.policy_step)

    def _execute(self, step: RolloutStep, truncated: np.ndarray | None = None) -> None:
        self._show(step)
        self._state = step.policy_step.state
        self._arrive(self._step_env(step.policy_step.output, torch.is_grad_enabled(), truncated))

    def _step_env(self, action: Nest, has_graph: bool, truncated: np.ndarray | None = None) -> TimeStep:
        given = self._clipping.clipped(action) if self._clipping else action
        if self._copies or has_graph or self._env_device != self._device:
            given = devices.moved(given, self._env_device)
        step = self._timed(self._env.step, given)
        if truncated is not None:
            ends = torch.as_tensor(truncated, device=self._env_device)
            step = step._replace(step_type=step.step_type.masked_fill(ends, StepType.LAST))
        raw = self._received(step)
        return self._clipping.with_unclipped(raw, action) if self._clipping else raw

    def _timed(self, step: Callable[[Nest], Any], action: Nest) -> Any:
        start = time.perf_counter()
        result = step(action)
        self.tracker.env_seconds += time.perf_counter() - start
        return result

    def _received(self, given: TimeStep) -> TimeStep:
        """The step on the policy's device, in tensors that the environment will not write into."""
        raw, self._env_device = given, given.step_type.device
        if self._copies or self._env_device != self._device:
            raw = TimeStep(*devices.moved(given[STORED_FIELDS], self._device))._replace(env_info=given.env_info)
        if self._info_keys:
            raw = raw._replace(env_info=episodes.with_own_copies(raw.env_info, self._info_keys, self._device))
        self.tracker.add(given if given.step_type.is_cpu else raw)
        return raw

    def _arrive(self, raw: TimeStep) -> None:
        states = self._transform_state, self._state
        self._raw, (self._time_step, self._transform_state, self._state) = raw, self.runner.see(raw, states)


def cut_short(unroll: Unroll, infos: list[Nest]) -> Unroll:
    """Where a simulator has lost the last observation of a truncated episode, the step before that becomes LAST.

    ``infos`` are the ``env_info`` that followed each executed step.
    """
    if not infos or nest.get_field(infos[0], LOST_OBSERVATION) is None:
        return unroll
    lost = torch.zeros_like(unroll.raw.valid)
    lost[: len(infos)] = torch.stack([info[LOST_OBSERVATION] for info in infos]) > 0
    changes = {"step_type": unroll.raw.step_type.masked_fill(lost, StepType.LAST), "valid": unroll.raw.valid & ~lost}
    return unroll._replace(raw=unroll.raw._replace(**changes), experience=unroll.experience._replace(**changes))


def stacked(steps: list[RolloutStep], length: int, complete_episodes: bool, info_keys: Sequence[str]) -> Unroll:
    if len(steps) == 1 == length:  # The rollout is done with this step, so a view of it serves.
        raw = TimeStep(*nest.map_structure(lambda leaf: leaf.unsqueeze(0), steps[0].raw[STORED_FIELDS]))
    else:
        raw = TimeStep(*tensors.stack([step.raw[STORED_FIELDS] for step in steps]))
    if info_keys:
        raw = raw._replace(env_info={key: torch.stack([step.raw.env_info[key] for step in steps]) for key in info_keys})
    fields = [index for index in range(STORED_FIELDS.stop) if steps[0].time_step[index] is not steps[0].raw[index]]
    taken = [(s.policy_step.output, s.policy_step.info, s.state, [s.time_step[i] for i in fields]) for s in steps]
    action, info, state, seen = tensors.stack(taken)
    changed = {TimeStep._fields[index]: each for index, each in zip(fields, seen, strict=True)}
    valid: Tensor = raw.step_type != StepType.LAST
    if complete_episodes:
        valid &= episode_ends_within(raw.is_last())
    if length < len(steps):
        valid[length:].fill_(False)
    whole = RolloutStep(raw, raw._replace(**changed), state, AlgStep(action, (), info))
    return whole.as_unroll(valid, length, torch.is_grad_enabled())
