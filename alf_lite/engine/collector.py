"""``Collector``: the one loop in which a policy meets an environment."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from alf_lite.checks.errors import UserError
from alf_lite.data import nest, specs
from alf_lite.data.nest import Nest
from alf_lite.data.steps import AlgStep, Experience, StepType, TimeStep
from alf_lite.engine.compiling import Compiled
from alf_lite.engine.protocol import Policy
from alf_lite.ops import tensors
from alf_lite.ops.choosing import reset_state_if_necessary
from alf_lite.ops.sequences import select_rows
from alf_lite.runtime.metrics import Episode, EpisodeTracker


class Row(NamedTuple):
    """One step: as the environment gave it, as the policy saw it, the policy's input state and answer."""

    raw: TimeStep
    time_step: TimeStep
    state: Nest
    policy_step: AlgStep


class Origin(NamedTuple):
    """The collector that some of an unroll's columns came from, and whether they follow its last ones.

    ``priorities``, ``[N, B]``, are for the newest replay windows that end in those columns.
    """

    rank: int = 0
    continues: bool = True
    priorities: Tensor | None = None


class Unroll(NamedTuple):
    """``length`` steps of its own, and one more row if it was collected to bootstrap.

    ``train_info`` is ``experience.rollout_info`` with its graph, where one was recorded. ``origins`` share
    the columns equally, in order.
    """

    raw: Experience
    experience: Experience
    length: int
    train_info: Nest = None
    origins: tuple[Origin, ...] = (Origin(),)

    def executed(self) -> Experience:
        """The raw steps, without the row that opens the next unroll."""
        return self.raw if self.raw.valid.shape[0] == self.length else select_rows(self.raw, slice(self.length))


class Collector:
    """Runs ``rollout_step``, or ``predict_step`` if given an ``epsilon_greedy``.

    Each step of the environment is checked, counted and transformed once, when it arrives. ``decide``
    changes nothing, so it can run on one step again after the weights have moved.
    """

    def __init__(self, env: Any, policy: Policy, epsilon_greedy: float | None = None, compile: bool = False) -> None:
        self._env, self._policy, self._device = env, policy, policy.device
        self._act: Callable[[TimeStep, Nest], AlgStep]
        if epsilon_greedy is None:
            self._hook, self._act = "rollout_step", policy.rollout_step
            self._initial_state = policy.get_initial_rollout_state(env.batch_size)
        else:
            self._hook, self._act = "predict_step", lambda step, state: policy.predict_step(step, state, epsilon_greedy)
            self._initial_state = policy.get_initial_predict_state(env.batch_size)
        # On a CPU, checking a compiled step's guards costs more than compiling saves.
        captures = compile and self._device.type == "cuda"
        self._act_without_graph = Compiled(self._act, self._device) if captures else self._act
        self._initial_transform_state = policy.get_initial_transform_state(env.batch_size)
        self._has_state = not nest.is_empty((self._initial_state, self._initial_transform_state))
        # An environment may reuse or change the tensors that it returns and gets, unless it says otherwise.
        self._copies = not getattr(env, "shares_no_tensors", False) or self._device.type != "cpu"
        self._checked = self._started = False
        self._steps_taken = 0
        self.tracker = EpisodeTracker()
        #: Episodes that have ended; whoever drives the collector empties this.
        self.episodes: list[Episode] = []
        #: Each is called with every row, before its action is executed.
        self.observers: list[Callable[[Row], None]] = []

    def restart(self) -> None:
        """Reset every environment."""
        self._state, self._transform_state, self._started = self._initial_state, self._initial_transform_state, True
        self._arrive(self._env.reset())

    def decide(self) -> Row:
        """Run the policy on the current step."""
        if not self._started:
            self.restart()
        act = self._act if torch.is_grad_enabled() else self._act_without_graph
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
        if bootstrap or complete_episodes:
            rows.append(self.decide())
        if complete_episodes:  # No later unroll opens with that row, so it belongs to this one.
            length = len(rows)
            self._show(rows[-1])
        if self._has_state:
            self._state = tensors.detach(self._state)
        return _stacked(rows, length, complete_episodes)

    def problems_with(self, step: AlgStep, strict: bool = False) -> list[str]:
        """How the policy's answer departs from the specs; ``strict`` also wants the action's kind of dtype."""
        source, outer = f"{type(self._policy).__name__}.{self._hook} returned", (self._env.batch_size,)
        if not isinstance(step, AlgStep):
            return [f"{source} a {type(step).__name__}, not an AlgStep."]
        state_spec = nest.map_structure(lambda leaf: specs.TensorSpec(leaf.shape[1:], leaf.dtype), self._initial_state)
        problems = specs.mismatches(step.output, self._env.action_spec(), outer, "output", dtypes=strict)
        problems += specs.mismatches(step.state, state_spec, outer, "state")
        stored = not torch.is_grad_enabled()  # On-policy, info is only stacked, which any shape allows.
        for path, leaf in nest.flatten_with_paths(step.info, "info") if self._hook == "rollout_step" else ():
            if not isinstance(leaf, Tensor | Distribution):
                problems.append(f"{path} as a {type(leaf).__name__}; it must be a tensor or a distribution")
            elif stored and any(not part.ndim or len(part) % outer[0] for part in tensors.take_apart(leaf)[0]):
                problems.append(f"{path} without the batch, of size {outer[0]}, as its first dimension")
        return [f"{source} {problem}." for problem in problems]

    def _show(self, row: Row) -> None:
        for observer in self.observers:
            observer(row)

    def _arrive(self, raw: TimeStep) -> None:
        self._check_finite(raw)
        for episode in self.tracker.add(raw):
            self.episodes.append(episode._replace(info={**episode.info, **self._policy.describe_episode(episode)}))
        self._env_device = raw.step_type.device
        if self._copies:
            copies = nest.map_structure(lambda leaf: leaf.detach().to(self._device, copy=True), raw[:6])
            raw = TimeStep(*copies)._replace(env_info=raw.env_info)
        if self._has_state and (first := raw.is_first()).any():
            self._state = reset_state_if_necessary(self._state, self._initial_state, first)
            self._transform_state = reset_state_if_necessary(
                self._transform_state, self._initial_transform_state, first
            )
        self._raw = raw
        self._time_step, self._transform_state = self._policy.transform_timestep(raw, self._transform_state)

    def _check_finite(self, step: TimeStep) -> None:
        leaves = [*nest.flatten(step.observation), step.reward]
        if all(np.isfinite(leaf.numpy(force=True)).all() for leaf in leaves if leaf.dtype.is_floating_point):
            return
        fields = {"observation": step.observation, "reward": step.reward, "action": step.prev_action}
        for path, leaf in nest.flatten_with_paths(fields):
            for index in (~leaf.isfinite()).nonzero()[:1].tolist():
                value = "NaN" if leaf[tuple(index)].isnan() else "infinity"
                verb = "was given" if path.startswith("action") else "returned"
                raise UserError(f"environment {index[0]} {verb} {value} in {path} at step {self._steps_taken}.")


def _stacked(rows: list[Row], length: int, complete_episodes: bool) -> Unroll:
    raw = tensors.stack([row.raw[:6] for row in rows])
    changed = {
        field: tensors.stack([row.time_step[index] for row in rows])
        for index, field in enumerate(TimeStep._fields[:6])
        if rows[0].time_step[index] is not rows[0].raw[index]
    }
    action, info, state = tensors.stack([(row.policy_step.output, row.policy_step.info, row.state) for row in rows])
    has_graph = torch.is_grad_enabled()
    experience = Experience(*raw, *(tensors.detach((action, info, state)) if has_graph else (action, info, state)))
    valid: Tensor = experience.step_type != StepType.LAST
    if complete_episodes:
        valid &= experience.is_last().flip(0).cumsum(0).flip(0) > 0
    if length < len(rows):
        valid[length:] = False
    experience = experience._replace(valid=valid)
    return Unroll(experience, experience._replace(**changed), length, info if has_graph else None)
