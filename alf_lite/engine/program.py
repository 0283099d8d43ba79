"""``Program``: a function of tensors that is recorded, and from then on replayed without its Python."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from alf_lite.capture import backends, compiler, host, traceable
from alf_lite.capture.flattening import Build, flatten
from alf_lite.capture.recording import Recording, record
from alf_lite.capture.snapshot import Snapshot
from alf_lite.checks.errors import UserError, WorkerError
from alf_lite.data.nest import Nest
from alf_lite.networks import modes
from alf_lite.ops import torch_private
from alf_lite.runtime import run

# For compile="auto", in seconds: what a replay saves per operation, and the compiler's fixed and per-operation waits.
_SAVED_AN_OPERATION, _WAIT, _WAIT_AN_OPERATION = 4e-6, 15.0, 0.02
_SHARE_TO_JUDGE_BY = 0.02
# Recording is slow and compiling slower, so a function that keeps changing is left to Python.
_MOST_RECORDINGS, _MOST_GRAPHS = 24, 8

_log = logging.getLogger(__name__)


class Capture:
    """What the programs of one algorithm share. ``compile`` is ``TrainerConfig``'s.

    ``settings`` gives the objects, besides the algorithm, whose attributes the programs read.
    """

    def __init__(self, algorithm: Any, compile: bool | str, settings: Callable[[], Sequence[Any]] = tuple) -> None:
        self.device, self.is_forced = algorithm.device, compile is True
        self._algorithm, self._settings = algorithm, settings
        self.snapshot: Snapshot | None = None
        self._modes: list[bool] = []
        self._checked_at: object = None
        self.is_built_in = traceable.is_built_in(algorithm.modules())
        self._objection: str | None = None
        if backends.needs_compiler(self.device) and not compiler.is_installed():
            if self.is_forced:
                raise UserError("TrainerConfig.compile needs a C++ compiler. Install one, or set CXX.")
            self._objection = "there is no C++ compiler"
        else:
            self._look_for_objections()
        self._look_for_hooks()

    @property
    def refusal(self) -> str | None:
        """Why nothing is captured, if nothing is."""
        return self._objection or ("the model has a hook" if self.has_hooks else None)

    def check(self, current: run.Run) -> None:
        """Notice a new hook or a changed attribute. Those are looked for whenever a run becomes active."""
        if self._checked_at is current.activation or current.warming_up:
            return
        self._checked_at = current.activation
        if self.has_hooks or self._hooks_registered != torch_private.hooks_registered():
            self._look_for_hooks()
        if not self.refusal and not self._is_current():
            self._modes, self.snapshot = self._present_modes(), Snapshot([self._algorithm, *self._settings()])
            self._look_for_objections()
            self._look_for_hooks()

    def is_unchanged(self, current: run.Run) -> bool:
        """Whether all is as it was recorded. If so, ``check`` need not look again."""
        if self.refusal or self._hooks_registered != torch_private.hooks_registered() or not self._is_current():
            return False
        self._checked_at = current.activation
        return True

    def _is_current(self) -> bool:
        return self.snapshot is not None and self.snapshot.is_current() and self._modes == self._present_modes()

    def _present_modes(self) -> list[bool]:
        """Those of dropout and batch statistics in an update. A snapshot is taken while all of them are off."""
        if not (found := modes.regularizers(self._algorithm)):
            return []
        with modes.regularized(self._algorithm):
            return [each.training for each in found]

    def _look_for_hooks(self) -> None:
        #: A hook is Python that must run at each call, so nothing is compiled until it is removed.
        self.has_hooks = torch_private.has_hooks(self._algorithm)
        self._hooks_registered = torch_private.hooks_registered()

    def _look_for_objections(self) -> None:
        self._objection = traceable.objection(self._algorithm, self._settings())
        if self._objection and self.is_forced:
            _log.info("nothing is captured, because %s. Updates go through torch.compile.", self._objection)


class _Variant:
    """The calls that have these shapes and take these branches. ``runner`` is set once they are replayed."""

    def __init__(self, recording: Recording, current: run.Run) -> None:
        self.recording, self.calls, self.iteration, self.progress = recording, 0, current.iteration, current.progress
        self.runner: backends.Runner | None = None

    def repays_compiling(self, current: run.Run) -> bool:
        """Whether the rest of the run repays the wait. The cache is ignored, so a seeded run always decides alike."""
        size, done = len(self.recording.graph.nodes), current.progress - self.progress
        calls_left = self.calls * (1 - current.progress) / done if done > 0 else 0
        return calls_left * size * _SAVED_AN_OPERATION > _WAIT + size * _WAIT_AN_OPERATION

    def start_replaying(self, runner: backends.Runner, arguments: int) -> None:
        first, returned = arguments + len(self.recording.held), self.recording.returned
        self._returns_results = returned == [*range(first, first + len(returned))]
        fed = self.recording.fed
        self.runner, self._inputs = runner, [*(each for _, each in fed if each is not None), *self.recording.held]
        self._feeders = [(function, target is not None and _feeder(target)) for function, target in fed]

    def replay(self, arguments: Sequence[Tensor]) -> Nest:
        recording, inputs = self.recording, self._inputs
        for function, feed in self._feeders:
            feed(function()) if feed else function()
        if recording.used:
            inputs = [arguments[index].contiguous() for index in recording.used] + inputs
        results = self.runner(inputs)  # type: ignore[misc]
        if not self._returns_results:
            known = [*arguments, *recording.held, *results]
            results = [known[place] for place in recording.returned]
        return recording.build(results)


def _feeder(target: Tensor) -> Callable[[Any], Any]:
    """NumPy writes a number in a fraction of the time that torch takes."""
    return target.copy_ if target.ndim else target.numpy().fill if target.is_cpu else target.fill_


class Program:
    """Calls ``function``, whose result must need no gradient. Calls run eagerly until two recordings of them agree."""

    def __init__(self, name: str, function: Callable[..., Nest], capture: Capture | None) -> None:
        self._name, self._function, self._capture = name, function, capture
        self._snapshot: Snapshot | None = None
        self._variants: dict[Any, list[_Variant]] = {}
        self._graphs: set[str] = set()
        self._recordings, self._refusal = 0, ""
        #: What last stood in the way of a replay.
        self.trouble = ""
        #: How many calls have been replayed.
        self.replays = 0

    @property
    def refusal(self) -> str | None:
        """Why every call runs eagerly, or ``None`` while it captures."""
        return self._refusal or (self._capture.refusal if self._capture else "TrainerConfig.compile is off")

    def __call__(self, *arguments: Nest) -> Nest:
        capture, current = self._capture, run.current()
        if not capture or host.recorder is not None or current.warming_up:
            return self._function(*arguments)
        capture.check(current)
        if self._refusal or capture.refusal:
            return self._function(*arguments)
        if self._snapshot is not capture.snapshot:
            self.trouble = f"{self._snapshot.change() or 'requires_grad'} keeps changing" if self._snapshot else ""
            self._snapshot, self._variants = capture.snapshot, {}
        leaves, build, rest = flatten(arguments) if arguments else ((), tuple, None)
        key = rest, torch.get_num_threads(), *[(leaf.shape, leaf.dtype) for leaf in leaves]
        known = self._variants.setdefault(key, [])
        for variant in known:
            branches = variant.recording.branches
            if not branches or all(function() == choice for function, choice in branches):
                if variant.runner is not None:
                    self._recordings, self.replays = 0, self.replays + 1
                    return variant.replay(leaves)
                variant.calls += 1
                # Shapes that only one iteration has are not worth a program.
                if variant.recording.refusal or current.iteration == variant.iteration:
                    return self._function(*arguments)
                waits = backends.needs_compiler(capture.device) and not capture.is_forced
                if waits and not variant.repays_compiling(current):
                    if current.progress - variant.progress > _SHARE_TO_JUDGE_BY and not self._graphs:
                        self._give_up("the rest of the run would not repay compiling it")
                    return self._function(*arguments)
                return self._confirm(variant, leaves, build, capture.device)
        self.trouble = self.trouble or "the shapes of its inputs keep changing"
        result, recording = self._record(leaves, build, capture.device)
        known.append(_Variant(recording, current))
        return result

    def forget(self) -> None:
        """Record it anew, because it now works on other tensors."""
        self._variants = {}

    def _record(self, leaves: Sequence[Tensor], build: Build, device: torch.device) -> tuple[Nest, Recording]:
        result, recording = record(lambda given: self._function(*build(given)), leaves, device)
        self._recordings += 1
        if recording.refusal:
            if not any(choice for _, choice in recording.branches):  # A summary that is due spoils only that call.
                self._give_up(recording.refusal)
        elif not recording.graph.find_nodes(op="placeholder"):
            self._refusal = "it has no tensors to work on"
        if self._recordings >= _MOST_RECORDINGS:
            self._give_up(self.trouble)
        return result, recording

    def _confirm(self, variant: _Variant, leaves: Sequence[Tensor], build: Build, device: torch.device) -> Nest:
        earlier = variant.recording
        result, variant.recording = self._record(leaves, build, device)
        if not variant.recording.repeats(earlier):
            self.trouble = "it does something else at each call, as when it reads a number that Python counts"
        elif len(self._graphs | {earlier.text}) > _MOST_GRAPHS:
            self._give_up(self.trouble)
        elif not self._refusal and self._snapshot and self._snapshot.is_current():
            self._graphs.add(earlier.text)
            try:
                waiting = functools.partial(run.current().compiling, self._name)
                variant.start_replaying(backends.runner_for(variant.recording, device, waiting), len(leaves))
            except (WorkerError, OSError, RuntimeError) as error:
                _log.warning("%s could not be compiled, and runs as it is: %s", self._name, error)
                self._refusal = "it could not be compiled"
        return result

    def _give_up(self, reason: str) -> None:
        if not self._refusal and self._capture and self._capture.is_forced:
            _log.info("%s is not captured, because %s.", self._name, reason)
        self._refusal, self._variants = reason, {}
