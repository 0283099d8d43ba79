"""``Collector``: the one loop in which a policy meets an environment."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.steps import AlgStep, Experience, StepType, TimeStep
from alf_lite.engine import step_checks
from alf_lite.engine.compiling import Compiled
from alf_lite.engine.patience import REMEDY, Patience
from alf_lite.engine.protocol import Acts
from alf_lite.ops import tensors
from alf_lite.ops.choosing import reset_state_if_necessary
from alf_lite.runtime import run
from alf_lite.runtime.metrics import Episode, EpisodeTracker
from alf_lite.sources.base import Unroll


class Row(NamedTuple):
    """One step: as the environment gave it, as the policy saw it, the policy's input state and answer."""

    raw: TimeStep
    time_step: TimeStep
    state: Nest
    policy_step: AlgStep

    def as_unroll(self, valid: Tensor, length: int, has_graph: bool) -> Unroll:
        """The unroll of rows that have been stacked to ``[T, B]``."""
        taken = self.policy_step.output, self.policy_step.info, self.state
        taken = tensors.detach(taken) if has_graph else taken
        raw, seen = (Experience._make((*steps[:6], *taken, valid, ())) for steps in (self.raw, self.time_step))
        return Unroll(raw, seen, length, self.policy_step.info if has_graph else None)


class Acting:
    """How an algorithm takes a batch's steps: with ``rollout_step``, or ``predict_step`` if given an epsilon.

    Whoever acts goes through this: collectors, the policies of many agents, a ``Policy`` and an export.
    """

    def __init__(self, algorithm: Acts, batch_size: int, epsilon_greedy: float | None = None) -> None:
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
        if self.has_state and (torch.compiler.is_compiling() or raw.is_first().any()):
            states = reset_state_if_necessary(states, self.initial, raw.is_first())
        return *self._algorithm.transform_timestep(raw, states[0]), states[1]


class Collector:
    """Each step of the environment is checked, counted and transformed once, when it arrives.

    ``decide`` changes nothing, so it can run on one step again after the weights have moved.
    """

    def __init__(self, env: Any, policy: Acts, epsilon_greedy: float | None = None, compile: bool = False) -> None:
        self._env, self._policy, self._device = env, policy, policy.device
        self._acting = Acting(policy, env.batch_size, epsilon_greedy)
        self._hook = f"{type(policy).__name__}.{'rollout_step' if epsilon_greedy is None else 'predict_step'}"
        # On a CPU, checking a compiled step's guards costs more than compiling saves.
        captures = compile and self._device.type == "cuda"
        self._act_without_graph = Compiled(self._acting.act, self._device) if captures else self._acting.act
        # An environment may reuse or change the tensors that it returns and gets, unless it says otherwise.
        self._copies = not getattr(env, "shares_no_tensors", False) or self._device.type != "cpu"
        self._checked = self._started = False
        self._steps_taken, self._has_warned = 0, False
        self._patience = Patience("complete_episodes", is_hurried=lambda: run.current().is_hurried())
        self.tracker = EpisodeTracker()
        #: Episodes that have ended; whoever drives the collector empties this.
        self.episodes: list[Episode] = []
        #: Functions that see each row before its action is executed.
        self.observers: list[Callable[[Row], None]] = []

    def restart(self) -> None:
        """Reset every environment."""
        (self._transform_state, self._state), self._started = self._acting.initial, True
        first = self._env.reset()
        if not self._checked:
            step_checks.compare_with_specs(first, self._env)
        self._arrive(first)

    @property
    def current(self) -> TimeStep:
        """The raw step that has arrived, and whose action is still to come."""
        return self._raw

    def decide(self) -> Row:
        """Run the policy on the current step."""
        if not self._started:
            self.restart()
        act = self._acting.act if torch.is_grad_enabled() else self._act_without_graph
        policy_step = act(self._time_step, self._state)
        if not self._checked:
            if problems := self.problems_with(policy_step):
                raise UserError(problems[0])
            self._checked = True
        return Row(self._raw, self._time_step, self._state, policy_step)

    def execute(self, row: Row) -> None:
        """Hand the row's action to the environment."""
        self._show(row)
        action = row.policy_step.output
        if self._copies or torch.is_grad_enabled():
            action = nest.map_structure(lambda leaf: leaf.detach().to(self._env_device, copy=True), action)
        self._state = row.policy_step.state
        self._steps_taken += 1
        self._arrive(self._env.step(action))

    def unroll(self, length: int, bootstrap: bool = False, complete_episodes: bool = False) -> Unroll:
        """Execute ``length`` steps.

        With ``complete_episodes``, all environments start afresh and run on until each has finished an
        episode; rows of the episodes still open then are not valid.
        """
        if complete_episodes or not self._started:
            self.restart()
        unfinished = np.full(self._env.batch_size, complete_episodes)
        rows: list[Row] = []
        while len(rows) < length or (complete_episodes and unfinished.any()):
            rows.append(self.decide())
            self.execute(rows[-1])
            if complete_episodes:
                unfinished &= ~self._raw.is_last().numpy(force=True)
                if unfinished.any() and self._gives_up(len(rows)):
                    break
        if bootstrap or complete_episodes:
            rows.append(self.decide())
        if complete_episodes:  # No later unroll opens with that row, so it belongs to this one.
            length = len(rows)
            self._show(rows[-1])
        if self._acting.has_state:
            self._state = tensors.detach(self._state)
        return _stacked(rows, length, complete_episodes)

    def problems_with(self, step: AlgStep, strict: bool = False) -> list[str]:
        return step_checks.problems_with(step, self._hook, self._env, self._acting.initial[1], strict)

    def _gives_up(self, steps: int) -> bool:
        current = run.current()
        if 0 < current.config.episode_step_limit <= steps:
            raise UserError(
                f"complete_episodes has waited for an episode of {steps:,} steps. {REMEDY}; otherwise raise "
                "TrainerConfig.episode_step_limit."
            )
        return self._patience(steps)

    def _show(self, row: Row) -> None:
        for observer in self.observers:
            observer(row)

    def _arrive(self, raw: TimeStep) -> None:
        arrays = [leaf.numpy(force=True) for leaf in nest.flatten((raw.observation, raw.reward))]
        # A sum of squares is the quickest test that no value is NaN, infinite or huge.
        if not all(math.isfinite(np.vdot(each, each)) for each in arrays if each.dtype.kind == "f"):
            step_checks.refuse_infinite(raw, self._steps_taken)
            if not self._has_warned and (size := float(raw.reward.abs().max())) > step_checks.HUGE_REWARD:
                step_checks.warn_of_huge_reward(size, self._steps_taken)
                self._has_warned = True
        for episode in self.tracker.add(raw):
            self.episodes.append(episode._replace(info={**episode.info, **self._policy.describe_episode(episode)}))
        self._env_device = raw.step_type.device
        if self._copies:
            copies = nest.map_structure(lambda leaf: leaf.detach().to(self._device, copy=True), raw[:6])
            raw = TimeStep(*copies)._replace(env_info=raw.env_info)
        self._raw = raw
        self._time_step, self._transform_state, self._state = self._acting.see(
            raw, (self._transform_state, self._state)
        )


def _stacked(rows: list[Row], length: int, complete_episodes: bool) -> Unroll:
    if len(rows) == 1 == length:  # The collector is done with this step, so a view of it serves.
        raw = TimeStep(*nest.map_structure(lambda leaf: leaf.unsqueeze(0), rows[0].raw[:6]))
    else:
        raw = TimeStep(*tensors.stack([row.raw[:6] for row in rows]))
    changed = {
        field: tensors.stack([row.time_step[index] for row in rows])
        for index, field in enumerate(TimeStep._fields[:6])
        if rows[0].time_step[index] is not rows[0].raw[index]
    }
    action, info, state = tensors.stack([(row.policy_step.output, row.policy_step.info, row.state) for row in rows])
    valid: Tensor = raw.step_type != StepType.LAST
    if complete_episodes:
        valid &= raw.is_last().flip(0).cumsum(0).flip(0) > 0
    if length < len(rows):
        valid[length:] = False
    stacked = Row(raw, raw._replace(**changed), state, AlgStep(action, (), info))
    return stacked.as_unroll(valid, length, torch.is_grad_enabled())
