"""``CapturedCollector``: all that happens between two steps of the environment, as one program over fixed tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alf_lite.capture import host
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.steps import LOST_OBSERVATION, STORED_FIELDS, Experience, StepType, TimeStep
from alf_lite.engine.collector import Collector, Row, cut_short
from alf_lite.engine.program import Capture, Program
from alf_lite.environments.batched import BatchedEnvironment
from alf_lite.ops import tensors, torch_private
from alf_lite.ops.choosing import where
from alf_lite.runtime import run
from alf_lite.sources.base import Unroll


class CapturedCollector(Collector):
    """``unroll_in_place`` gives what ``unroll`` would, in tensors that its next call writes over."""

    def __init__(self, env: Any, policy: Any, capture: Capture) -> None:
        super().__init__(env, policy)
        self._capture, self.is_fixed = capture, False
        self._transforms = self._acting.has_state or len(policy.data_transformer.stages) > 0
        self.program = Program("the rollout step", self._take_step, capture)
        self._see_only = Program("the transformers", self._see, capture)
        # On the host, our own batch keeps its step in fixed tensors already.
        self._shares_memory = isinstance(env, BatchedEnvironment) and self._device.type == "cpu"
        self._fixed: Nest = None
        self._unroll: Unroll | None = None
        self._rows: list[Tensor] = []
        # What the program is told before each call: its row, whether the step is new, and whether it will be executed.
        self._row, self._is_new, self._executes = 0, False, True

    def unroll_in_place(self, length: int, bootstrap: bool) -> Unroll:
        if self.program.refusal or self.observers or not self._checked or run.current().warming_up:
            return self.unroll(length, bootstrap)
        if not (self.is_fixed and self._size == length + bootstrap) and not self._fix(length + bootstrap):
            return self.unroll(length, bootstrap)
        infos, self._executes = [], True
        for self._row in range(length):
            self._is_new = self._row > 0
            infos.append(self._step_in_place(self.program()))
        self._arrivals.settle()
        self._row, self._is_new, self._executes = length, True, False
        if bootstrap:
            self.program()
        elif self._transforms:
            self._see_only()
        if self._unroll is None or self._unroll.length != length or self._has_distributions:
            raw, changed = self._build(self._rows)
            self._unroll = Unroll(raw, raw._replace(**changed) if changed else raw, length)
        return cut_short(self._unroll, infos)

    def restart(self) -> None:
        self.is_fixed = False
        super().restart()

    def decide(self) -> Row:
        if self.is_fixed:  # The rows of an ordinary unroll must not change under their holder.
            self.is_fixed = False
            self._set(nest.map_structure(torch.clone, self._fixed))
        return super().decide()

    def _step_in_place(self, action: Nest) -> Nest:
        """Returns the part of the new ``env_info`` that ``cut_short`` reads."""
        if self._shares_memory:
            self._timed(self._env.step_in_place, action)
            self._arrivals.add(raw := self._raw)
        else:
            raw = self._step_env(action, has_graph=False)
            torch_private.copy_each(self._raw_leaves, self._layout.flatten_up_to(self._kept(raw)))
        lost = nest.get_field(raw.env_info, LOST_OBSERVATION) if raw.env_info else None
        return () if lost is None else {LOST_OBSERVATION: lost.clone()}

    def _fix(self, size: int) -> bool:
        """Move the present step and states into the fixed tensors; returns whether they can be."""
        raw, seen = self._kept(self._raw), self._time_step
        changed = {
            name: getattr(seen, name)
            for name in TimeStep._fields[STORED_FIELDS]
            if getattr(seen, name) is not getattr(raw, name)
        }
        present = raw, changed, self._transform_state, self._state
        if not all(isinstance(leaf, Tensor) for leaf in nest.flatten(present)):
            return False
        if self._fixed is None:
            self._fixed = nest.map_structure(_contiguous_copy, present)
            self._fixed = (self._env.latest, *self._fixed[1:]) if self._shares_memory else self._fixed
            self._raw_leaves, self._layout = nest.flatten(self._fixed[0]), nest.structure(raw)
        else:
            _put(self._fixed[self._shares_memory :], present[self._shares_memory :])
        if self._rows and len(self._rows[0]) != size:
            self._rows, self._unroll = [], None
            self.program.forget()
        self._set(self._fixed)
        self.is_fixed, self._size = True, size
        return True

    def _set(self, present: Nest) -> None:
        self._raw, changed, self._transform_state, self._state = present
        self._time_step = self._raw._replace(**changed, untransformed=self._raw)

    def _kept(self, raw: TimeStep) -> Any:
        """No built-in class reads ``env_info``, which need not be made of tensors."""
        return TimeStep(*raw[STORED_FIELDS]) if self._capture.is_built_in and not self._shares_memory else raw

    def _see(self, is_new: Any = True) -> None:
        raw, changed, *states = self._fixed
        seen, *new_states = self._acting.see(raw, (states[0], states[1]))
        _put((changed, states), ({name: getattr(seen, name) for name in changed}, new_states), is_new)

    def _take_step(self) -> Nest:
        """Transform the step if it is new, act on it, and write its row. Returns the action."""
        if self._transforms:
            self._see(host.on_host(lambda: self._is_new))
        raw, changed, _, state = self._fixed
        step, executes = self._acting.act(self._time_step, state), host.on_host(lambda: self._executes)
        valid = (raw.step_type != StepType.LAST) & executes
        leaves, build = tensors.take_apart(
            (Experience._make((*raw[STORED_FIELDS], step.output, step.info, state, valid, ())), changed)
        )
        if not self._rows:
            self._rows = [leaf.new_empty((self._size, *leaf.shape)) for leaf in leaves]
            self._build: Callable[[list[Tensor]], Nest] = build
            self._has_distributions = not all(isinstance(leaf, Tensor) for leaf in nest.flatten(step.info))
        row = host.on_host(lambda: self._row) if self._size > 1 else 0
        for rows, leaf in zip(self._rows, leaves, strict=True):
            rows.index_put_((row.view(1),), leaf[None]) if isinstance(row, Tensor) else rows[row].copy_(leaf)
        action = nest.map_structure(torch.clone, step.output)  # It may be the state, which now moves on.
        _put(state, step.state, executes)
        return action


def _put(fixed: Nest, values: Nest, condition: Tensor | bool = True) -> None:
    """All values are read before any is written, since one may be a view of another's place."""
    targets, sources = nest.flatten(fixed), nest.flatten(values)
    if targets and condition is not False:
        sources = where(condition, sources, targets) if isinstance(condition, Tensor) else [*map(torch.clone, sources)]
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def _contiguous_copy(leaf: Tensor) -> Tensor:
    return leaf.detach().clone(memory_format=torch.contiguous_format)
