"""The one file that calls ``compile/``. It wraps the rollout step, the preprocessing and the update."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alf_lite import context, nest
from alf_lite.algorithm import Algorithm, run_of
from alf_lite.compile import markers
from alf_lite.compile.function import Compilation, CompiledFunction
from alf_lite.compile.purity import objection, undeclared_classes
from alf_lite.config.parameters import is_built_in
from alf_lite.data_structures import LOST_OBSERVATION, STORED_FIELDS, AlgStep, Experience, LossInfo, StepType, TimeStep
from alf_lite.environments.vector.batched import BatchedEnvironment
from alf_lite.environments.vector.task_batch import TaskBatch
from alf_lite.nest import Nest
from alf_lite.networks import modes
from alf_lite.ops import devices, tensors
from alf_lite.sources.base import BatchSource, Unroll
from alf_lite.sources.epochs import Epochs
from alf_lite.sources.replay import Replay, Sampled
from alf_lite.training.learner import Learner
from alf_lite.training.lockstep import LockstepRollout
from alf_lite.training.recomputing import why_not_recomputable
from alf_lite.training.rollout import Rollout, RolloutStep, cut_short

_log = logging.getLogger(__name__)


class Compiler(Compilation):
    """Makes an algorithm's rollout and learner, where ``TrainerConfig.compile`` is on."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm, self.run = algorithm, run_of(algorithm)
        self._task = self.run.env.task if isinstance(self.run.env, TaskBatch) else None
        #: Why the environment's step stays outside the compiled rollout, though it is a ``TensorTask``.
        self.doubts_task = None if self._task is None else objection(self._task)
        if self.doubts_task:
            _log.warning("the environment is not compiled, because %s.", self.doubts_task)
        super().__init__(algorithm, algorithm.device, self.run.config.compile)

    def rollout(self) -> Rollout:
        return (CompiledLockstepRollout if getattr(self.run.env, "pauses", False) else CompiledRollout)(self)

    def learner(self, source: BatchSource, outer: Algorithm | None) -> Learner:
        return CompiledLearner(self, source, outer)

    def _settings(self) -> list[Any]:
        optimizers = [each for optimizer in self.algorithm.optimizers() for each in optimizer.lineage()]
        return [self.run.config, *optimizers, *([] if self.doubts_task or self._task is None else [self._task])]

    def _present_modes(self) -> list[bool]:
        """Those of dropout and batch statistics in an update."""
        if not (found := modes.regularizers(self.algorithm)):
            return []
        with modes.regularized(self.algorithm):
            return [each.training for each in found]


class CompiledLearner(Learner):
    """Where its source allows, the update also cuts its batch and gives its feedback in compiled code."""

    def __init__(self, compiler: Compiler, source: BatchSource, outer: Algorithm | None) -> None:
        super().__init__(compiler.algorithm, source, outer)
        self._compiler, self._gradients = compiler, dict[Tensor, Tensor]()
        self._followed: object = None
        name = "update" if _is_traceable(source) else "learn_anew"
        self.compiled = CompiledFunction("the update", getattr(self, name), compiler, self._keep_gradients)
        self.compiled.lends = name == "update"
        targets = CompiledFunction("the unroll's targets", self.preprocess, compiler)
        vars(self).update({name: self.compiled, "preprocess": targets})
        # Unless a declaration says so, the first unroll must show that the policy can be run again.
        self._is_unproven = any(undeclared_classes(compiler.algorithm))
        if outer:
            self.compiled.give_up("another algorithm watches it")

    @property
    def recomputes(self) -> bool:
        self._compiler.check(self._compiler.run)
        return super().recomputes or not (self.compiled.refusal or self._config.complete_episodes or self._is_unproven)

    def learn(self, batch: Experience, train_info: Nest = None) -> tuple[Experience, LossInfo]:
        if self._is_unproven and not (self.compiled.refusal or self._config.complete_episodes):
            if reason := why_not_recomputable(self._algorithm, batch, train_info):
                self.compiled.give_up(reason)
            self._is_unproven = False
        return super().learn(batch, train_info)

    def follow_changes(self) -> None:
        """Where the snapshot shows that nothing has changed, the optimizers need no look of their own."""
        snapshot = self._compiler.snapshot if self._compiler.is_unchanged(self._compiler.run) else None
        if snapshot is None or snapshot is not self._followed:
            super().follow_changes()
        self._followed = snapshot

    def _keep_gradients(self) -> None:
        """Move them into tensors that outlive the call, so that a compiled update leaves them in ``grad`` too."""
        groups = self._algorithm._ownership.groups
        shown: dict[Any, Any] = {each: each.grad for group in groups if group.optimizer for each in group.parameters}
        for each, gradient in shown.items():
            if gradient is not None:
                if each not in self._gradients:
                    self._gradients[each] = torch.empty_like(each)
                shown[each] = self._gradients[each].copy_(gradient)

        def show() -> None:
            for each, gradient in shown.items():
                each.grad = gradient

        markers.on_host(show)


def _is_traceable(source: BatchSource) -> bool:
    """Hindsight asks the environment for its rewards, and several buffers share a batch in numbers that change."""
    if not isinstance(source, Sampled):
        return isinstance(source, Epochs) and is_built_in([source])
    buffers = source.shards.buffers if isinstance(source, Replay) else [next(iter(source.stores)).buffer]
    is_on_device = [each.device for each in buffers] == [source.algorithm.device]
    return is_on_device and is_built_in([source]) and not source.config.hindsight


class CompiledLockstepRollout(LockstepRollout):
    def __init__(self, compiler: Compiler) -> None:
        super().__init__(compiler.run.env, compiler.algorithm)
        self._act, self.compiled = self.runner.act, CompiledFunction("the rollout step", self.runner.act, compiler)
        self.runner.act = self._act_compiled

    def _act_compiled(self, time_step: TimeStep, state: Nest) -> AlgStep:
        if self.compiled.refusal or torch.is_grad_enabled() or not self._checked:
            return self._act(time_step, state)
        return tensors.map_tensors(torch.clone, self.compiled(time_step, state))  # It may hold its arguments.


class CompiledRollout(Rollout):
    """All that happens between two steps of the environment is one compiled function over fixed tensors.

    A ``TensorTask`` steps inside that function, which is then the whole unroll.
    """

    def __init__(self, compiler: Compiler) -> None:
        super().__init__(env := compiler.run.env, policy := compiler.algorithm)
        self._compiler, self.is_fixed, self._is_built_in = compiler, False, is_built_in(policy.modules())
        # A user's code may hold on to an unroll after its iteration.
        self._is_kept = not self._is_built_in or callable(compiler.run.config.batch_source)
        self._transforms = self.runner.has_state or len(policy.data_transformer.stages) > 0
        self._see_only = CompiledFunction("the transformers", self._see, compiler)
        # On the host, our own batch keeps its step in fixed tensors already.
        self._env: Any
        self._shares_memory = isinstance(env, BatchedEnvironment) and self._device.type == "cpu"
        #: Whether the environment's step is a part of the compiled function.
        self.holds_env = isinstance(env, TaskBatch) and not compiler.doubts_task
        self._shares_memory |= self.holds_env
        self.compiled = CompiledFunction(
            "the rollout step", self._take_all if self.holds_env else self._take_one, compiler
        )
        self.compiled.lends = self._shares_memory
        self._fixed: Nest = None
        self._unroll: Unroll | None = None
        self._stacked: list[Tensor] = []
        self._arrived: Any = None
        # Before each call: the place of its step in the unroll, whether that is new, and whether it will be executed.
        self._index, self._is_new, self._executes = 0, False, True

    def unroll_for_training(self, length: int, bootstrap: bool, complete_episodes: bool) -> Unroll:
        self._compiler.check(run := context.current())
        is_eager = torch.is_grad_enabled() or complete_episodes or self.recorder or run.warming_up or not self._checked
        size = length + bootstrap
        if is_eager or self.compiled.refusal or not ((self.is_fixed and self._size == size) or self._fix(size)):
            return self.unroll(length, bootstrap, complete_episodes)
        infos = self._in_one_call(length, bootstrap) if self.holds_env else self._step_by_step(length, bootstrap)
        if self._unroll is None or self._unroll.length != length or self._has_distributions:
            raw, changed = self._build(self._stacked)
            self._unroll = Unroll(raw, raw._replace(**changed) if changed else raw, length)
        unroll = cut_short(self._unroll, infos)
        raw, seen = tensors.map_tensors(torch.clone, unroll[:2]) if self._is_kept else unroll[:2]
        return Unroll(raw, seen, length)

    def restart(self) -> None:
        self.is_fixed = False
        super().restart()

    def decide(self) -> RolloutStep:
        if self.is_fixed:  # The steps of an ordinary unroll must not change under their holder.
            self.is_fixed = False
            self._set(nest.map_structure(torch.clone, self._fixed))
        return super().decide()

    def _step_by_step(self, length: int, bootstrap: bool) -> list[Nest]:
        infos, self._executes = [], True
        for self._index in range(length):
            self._is_new = self._index > 0
            infos.append(self._step_in_place(self.compiled()))
        self.tracker.settle()
        self._index, self._is_new, self._executes = length, True, False
        if bootstrap:
            self.compiled()
        elif self._transforms:
            self._see_only()
        return infos

    def _in_one_call(self, length: int, bootstrap: bool) -> list[Nest]:
        if not self._arrived or len(self._arrived.step_type) != length:
            self._arrived = nest.map_structure(lambda leaf: leaf.new_empty((length, *leaf.shape)), self._fixed[0])
            self.compiled.forget()
        (self.compiled if self._stacked else self._take_all)(length, bootstrap)  # A loop's trace cannot allocate them.
        self.tracker.add_several(self._arrived)
        return []

    def _step_in_place(self, action: Nest) -> Nest:
        """Returns the part of the new ``env_info`` that ``cut_short`` reads."""
        if self._shares_memory:
            self._timed(self._env.step_in_place, action)
            self.tracker.add(raw := self._raw)
        else:
            raw = self._step_env(action, has_graph=False)
            devices.copy_each(self._raw_leaves, self._layout.flatten_up_to(self._kept(raw)))
        lost = nest.get_field(raw.env_info, LOST_OBSERVATION) if raw.env_info else None
        return () if lost is None else {LOST_OBSERVATION: lost.clone()}

    def _fix(self, size: int) -> bool:
        """Move the present step and states into the fixed tensors; returns whether they can be."""
        raw, seen = self._kept(self._raw), self._time_step
        fields = zip(TimeStep._fields[STORED_FIELDS], raw, seen, strict=False)
        changed = {name: transformed for name, own, transformed in fields if transformed is not own}
        present = raw, changed, self._transform_state, self._state
        if not all(isinstance(leaf, Tensor) for leaf in nest.flatten(present)):
            return False
        if self._fixed is None:
            self._fixed = nest.map_structure(_contiguous_copy, present)
            self._fixed = (self._env.latest, *self._fixed[1:]) if self._shares_memory else self._fixed
            self._raw_leaves, self._layout = nest.flatten(self._fixed[0]), nest.structure(raw)
        else:
            tensors.overwrite(self._fixed[self._shares_memory :], present[self._shares_memory :])
        if self._stacked and len(self._stacked[0]) != size:
            self._stacked, self._unroll = [], None
            self.compiled.forget()
        self._set(self._fixed)
        self.is_fixed, self._size = True, size
        return True

    def _set(self, present: Nest) -> None:
        self._raw, changed, self._transform_state, self._state = present
        self._time_step = self._raw._replace(**changed, untransformed=self._raw)

    def _kept(self, raw: TimeStep) -> Any:
        """A built-in class reads only its ``env_info_keys``. The rest need not be made of tensors."""
        if self._shares_memory or not self._is_built_in:
            return raw
        return TimeStep(*raw[STORED_FIELDS])._replace(
            env_info={key: raw.env_info[key] for key in self._info_keys} or ()
        )

    def _see(self, is_new: Any = True) -> None:
        raw, changed, *states = self._fixed
        seen, *new_states = self.runner.see(raw, (states[0], states[1]))
        tensors.overwrite((changed, states), ({name: getattr(seen, name) for name in changed}, new_states), is_new)

    def _take_all(self, length: int, bootstrap: bool) -> Nest:
        def step(index: Tensor) -> None:
            self._env.step_in_place(self._take_step(index, index[0] > 0, True))
            for whole, leaf in zip(nest.flatten(self._arrived), self._raw_leaves, strict=True):
                whole.index_put_((index,), leaf[None])

        markers.repeat(length, step, self._device)
        if bootstrap:
            self._take_step(torch.full((1,), length, device=self._device), True, False)
        elif self._transforms:
            self._see()
        return ()

    def _take_one(self) -> Nest:
        index = markers.on_host(lambda: self._index) if self._size > 1 else 0
        is_new = self._transforms and markers.on_host(lambda: self._is_new)
        return self._take_step(index, is_new, markers.on_host(lambda: self._executes))

    def _take_step(self, index: Any, is_new: Any, executes: Any) -> Nest:
        """Transform the step if it is new, act on it, and store it. Returns the action."""
        if self._transforms:
            self._see(is_new)
        raw, changed, _, state = self._fixed
        step = self.runner.act(self._time_step, state)
        valid = (raw.step_type != StepType.LAST) & executes
        info = {key: raw.env_info[key] for key in self._info_keys} or ()
        taken = Experience._make((*raw[STORED_FIELDS], step.output, step.info, state, valid, (), info))
        leaves, build = tensors.take_apart((taken, changed))
        if not self._stacked:
            self._stacked = [leaf.new_empty((self._size, *leaf.shape)) for leaf in leaves]
            self._build: Callable[[list[Tensor]], Nest] = build
            self._has_distributions = not all(isinstance(leaf, Tensor) for leaf in nest.flatten(step.info))
        for whole, leaf in zip(self._stacked, leaves, strict=True):
            whole.index_put_((index.view(1),), leaf[None]) if isinstance(index, Tensor) else whole[index].copy_(leaf)
        action = nest.map_structure(torch.clone, step.output)  # It may be the state, which now moves on.
        tensors.overwrite(state, step.state, executes)
        return action


def _contiguous_copy(leaf: Tensor) -> Tensor:
    return leaf.detach().clone(memory_format=torch.contiguous_format)
