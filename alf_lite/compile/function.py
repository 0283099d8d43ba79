"""``CompiledFunction``: a function of tensors that is traced, and from then on run compiled without its Python."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from alf_lite import context
from alf_lite.compile import backends, markers
from alf_lite.compile.purity import objection
from alf_lite.compile.snapshot import Snapshot, has_hooks
from alf_lite.compile.tracer import Trace, size_of, trace_call
from alf_lite.errors import UserError, WorkerError
from alf_lite.flattening import Build, take_apart
from alf_lite.nest import Nest

# For compile="auto", in seconds: what compiling saves per operation, and the fixed and per-operation waits.
_SAVED_AN_OPERATION, _WAIT, _WAIT_AN_OPERATION = 6e-6, 0.3, 0.002
_SHARE_TO_JUDGE_BY = 0.02
# Tracing is slow and compiling slower, so a function that keeps changing is left to Python.
_MOST_TRACES, _MOST_GRAPHS = 24, 8

_Function = Callable[..., Nest]
_log = logging.getLogger(__name__)


class Compilation:
    """What the compiled functions of one model share. ``compile`` is ``TrainerConfig``'s."""

    def __init__(self, model: torch.nn.Module, device: torch.device, compile: bool | str) -> None:
        self._model, self.device, self.is_forced = model, device, compile is True
        self.snapshot: Snapshot | None = None
        #: The estimated seconds of eager calls that must yet pass before the compiler is expected to be done.
        self.seconds_to_go = 0.0
        self._modes: list[bool] = []
        self._checked_at: object = None
        self._objection: str | None = None
        if backends.needs_compiler(self.device) and not backends.is_installed():
            if self.is_forced:
                raise UserError("TrainerConfig.compile needs a C++ compiler. Install one, or set CXX.")
            self._objection = "there is no C++ compiler"
        else:
            self._look_for_objections()
        self._look_for_hooks()

    @property
    def refusal(self) -> str | None:
        """Why nothing is compiled, if nothing is."""
        return self._objection or ("the model has a hook" if self.has_hooks else None)

    def check(self, current: context.Run) -> None:
        """Notice a new hook or a changed attribute. Those are looked for whenever a run becomes active."""
        if self._checked_at is current.activation or current.warming_up:
            return
        self._checked_at = current.activation
        if self.has_hooks or self._hooks_registered != RemovableHandle.next_id:
            self._look_for_hooks()
        if not self.refusal and not self._is_current():
            self._modes, self.snapshot = self._present_modes(), Snapshot([self._model, *self._settings()])
            self._look_for_objections()
            self._look_for_hooks()

    def is_unchanged(self, current: context.Run) -> bool:
        """Whether all is as it was traced. If so, ``check`` need not look again."""
        if self.refusal or self._hooks_registered != RemovableHandle.next_id or not self._is_current():
            return False
        self._checked_at = current.activation
        return True

    def _is_current(self) -> bool:
        return self.snapshot is not None and self.snapshot.is_current() and self._modes == self._present_modes()

    def _settings(self) -> list[Any]:
        """The objects, besides the model, whose attributes the functions read."""
        return []

    def _present_modes(self) -> list[bool]:
        """Those of the modules that are in another mode while a snapshot is taken."""
        return []

    def _look_for_hooks(self) -> None:
        #: A hook is Python that must run at each call, so nothing is compiled until it is removed.
        self.has_hooks = has_hooks(self._model)
        self._hooks_registered = RemovableHandle.next_id

    def _look_for_objections(self) -> None:
        self._objection = objection(self._model, self._settings())
        if self._objection and self.is_forced:
            _log.warning("nothing is compiled, because %s.", self._objection)


class _WatchedRun(context.Run):
    """A run while a call is traced, which is never during its warm-up. A trace would freeze a counter that it reads."""

    warming_up = False

    def __getattribute__(self, name: str) -> Any:
        tracer = markers.tracer
        if name in ("iteration", "env_steps", "seconds") and tracer and tracer.thread == threading.get_ident():
            tracer.refuse("it reads the run's progress, and not through schedules.value_of")
        return super().__getattribute__(name)


class _Variant:
    """The calls that have these shapes and take these branches. ``runner`` is set once they are run compiled."""

    def __init__(self, trace: Trace, current: context.Run) -> None:
        self.trace, self.calls, self.iteration, self.progress = trace, 0, current.iteration, current.progress
        self.runner: backends.Runner | None = None
        self.preparation: backends.Preparation | None = None
        self._as_written, self._as_run = size_of(trace.graph, False), size_of(trace.graph, True)
        self._lent: tuple[Any, Nest] = None, ()

    def repays_compiling(self, current: context.Run) -> bool:
        """Whether the rest of the run repays the wait. The cache is ignored, so a seeded run always decides alike."""
        done = current.progress - self.progress
        calls_left = self.calls * (1 - current.progress) / done if done > 0 else 0
        if not current.env_steps:  # Updates on demonstrations alone make no progress, but their number is known.
            calls_left = max(calls_left, current.config.demonstration_updates - self.calls)
        return calls_left * self._as_run * _SAVED_AN_OPERATION > _WAIT + self._as_written * _WAIT_AN_OPERATION

    def start_running(self, runner: backends.Runner, arguments: int) -> None:
        first, returned = arguments + len(self.trace.held), self.trace.returned
        self._returns_others = returned != [*range(first, first + len(returned))]
        # A distribution works some of its tensors out when it is built.
        has_classes = any(isinstance(each, type) for each in self.trace.rest)
        self._is_built_alike = not has_classes and all(place >= arguments for place in returned)
        fed = self.trace.fed
        self.runner, self._inputs = runner, [*(each for _, each in fed if each is not None), *self.trace.held]
        self._feeders = [(function, target is not None and _feeder(target)) for function, target in fed]

    def run(self, arguments: Sequence[Tensor], lends: bool) -> Nest:
        trace, inputs = self.trace, self._inputs
        for function, feed in self._feeders:
            feed(function()) if feed else function()
        if trace.used:
            inputs = [arguments[index].contiguous() for index in trace.used] + inputs
        results = self.runner(inputs)  # type: ignore[misc]
        if results is self._lent[0]:
            return self._lent[1]
        leaves = results if lends else [each.clone() for each in results]
        if self._returns_others:
            known = [*arguments, *trace.held, *leaves]
            leaves = [known[place] for place in trace.returned]
        result = trace.build(leaves)
        if lends and self._is_built_alike:
            self._lent = results, result
        return result


def _feeder(target: Tensor) -> Callable[[Any], Any]:
    """NumPy writes a number in a fraction of the time that torch takes."""
    return target.copy_ if target.ndim else target.numpy().fill if target.is_cpu else target.fill_


class CompiledFunction:
    """Calls ``function``, whose result must need no gradient. Calls run eagerly until two traces of them agree."""

    def __init__(self, name: str, function: _Function, compilation: Compilation, then: _Function = tuple) -> None:
        """``then`` is traced after the function."""
        self._name, self._function, self._compilation, self._then = name, function, compilation, then
        self._snapshot: Snapshot | None = None
        self._variants: dict[Any, list[_Variant]] = {}
        self._graphs: set[str] = set()
        self._traces, self._refusal = 0, ""
        #: What last stood in the way of a compiled run.
        self.trouble = ""
        #: Whether the next call may write into a call's result, which spares making it anew.
        self.lends = False
        #: How many calls have been run compiled.
        self.runs = 0

    @property
    def refusal(self) -> str | None:
        """Why every call runs eagerly, or ``None`` while it is traced or compiled."""
        return self._refusal or self._compilation.refusal

    def __call__(self, *arguments: Nest) -> Nest:
        compilation, current = self._compilation, context.current()
        if markers.tracer is not None or current.warming_up:
            return self._function(*arguments)
        compilation.check(current)
        if self._refusal or compilation.refusal:
            return self._function(*arguments)
        if self._snapshot is not compilation.snapshot:
            self.trouble = f"{self._snapshot.change() or 'requires_grad'} keeps changing" if self._snapshot else ""
            self._snapshot, self._variants = compilation.snapshot, {}
        rest: list[Any] = []
        leaves, build = take_apart(arguments, rest)
        key = *rest, torch.get_num_threads(), *[(leaf.shape, leaf.dtype) for leaf in leaves]
        known = self._variants.setdefault(key, [])
        for variant in known:
            branches = variant.trace.branches
            if not branches or all(function() == choice for function, choice in branches):
                if variant.runner is not None:
                    self._traces, self.runs = 0, self.runs + 1
                    return variant.run(leaves, self.lends)
                if variant.preparation:
                    self._await(variant, len(leaves))
                    return self._function(*arguments)
                variant.calls += 1
                # Shapes that only one iteration has are not worth compiling.
                if variant.trace.refusal or current.iteration == variant.iteration:
                    return self._function(*arguments)
                waits = backends.needs_compiler(compilation.device) and not compilation.is_forced
                if waits and not variant.repays_compiling(current):
                    if current.progress - variant.progress > _SHARE_TO_JUDGE_BY and not self._graphs:
                        self.give_up("the rest of the run would not repay compiling it")
                    return self._function(*arguments)
                return self._confirm(variant, leaves, build, compilation.device)
        self.trouble = self.trouble or "the shapes of its inputs keep changing"
        result, trace = self._trace_once(leaves, build, compilation.device)
        known.append(_Variant(trace, current))
        return result

    def forget(self) -> None:
        """Trace it anew, because it now works on other tensors."""
        self._variants = {}

    def _trace_once(self, leaves: Sequence[Tensor], build: Build, device: torch.device) -> tuple[Nest, Trace]:
        def call(given: Sequence[Tensor]) -> Nest:
            result = self._function(*(arguments := build(given)))
            if arguments and result is arguments[0]:
                self._refusal = "it only returns its argument"
            self._then()
            return result

        run = context.current()
        kind, run.__class__ = type(run), _WatchedRun
        try:
            result, trace = trace_call(call, leaves, device)
        finally:
            run.__class__ = kind
        self._traces += 1
        if trace.refusal:
            if not trace.is_special:  # A summary that is due spoils only that call.
                self.give_up(trace.refusal)
        elif not trace.graph.find_nodes(op="placeholder"):
            self._refusal = "it has no tensors to work on"
        if self._traces >= _MOST_TRACES:
            self.give_up(self.trouble)
        return result, trace

    def _confirm(self, variant: _Variant, leaves: Sequence[Tensor], build: Build, device: torch.device) -> Nest:
        earlier = variant.trace
        result, variant.trace = self._trace_once(leaves, build, device)
        if not variant.trace.repeats(earlier):
            self.trouble = "it does something else at each call, as when it reads a number that Python counts"
        elif len(self._graphs | {earlier.text}) > _MOST_GRAPHS:
            self.give_up(self.trouble)
        elif not self._refusal and self._snapshot and self._snapshot.is_current():
            self._graphs.add(earlier.text)
            try:
                variant.preparation = backends.prepare(variant.trace, device)
            except (OSError, RuntimeError) as error:
                self._fail(error)
            else:
                self._compilation.seconds_to_go += variant.preparation.seconds
                self._await(variant, len(leaves))
        return result

    def _await(self, variant: _Variant, arguments: int) -> None:
        """Count an eager call. The switch depends on those alone, not on the clock, so that a run repeats itself."""
        compilation, preparation = self._compilation, variant.preparation
        assert preparation is not None
        compilation.seconds_to_go = max(compilation.seconds_to_go - preparation.eager_seconds, 0)
        if not (compilation.seconds_to_go and preparation.seconds):
            variant.preparation = None
            try:
                variant.start_running(preparation.runner(), arguments)
            except (WorkerError, OSError) as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        _log.warning("%s could not be compiled, and runs as it is: %s", self._name, error)
        self._refusal = "it could not be compiled"

    def give_up(self, reason: str) -> None:
        if not self._refusal and self._compilation.is_forced:
            _log.info("%s is not compiled, because %s.", self._name, reason)
        self._refusal, self._variants = reason, {}
