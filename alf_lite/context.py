"""The current run, with its counters and its model version. Schedules and summaries follow ``current()``."""

import contextlib
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from alf_lite import nest
from alf_lite.config.gin_state import KeptBindings
from alf_lite.config.trainer_config import LATEST_MODEL_VERSION, TrainerConfig, default_config, progress_of, run_at
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.specs import TensorSpec
from alf_lite.system import learners
from alf_lite.system.learners import LearnerGroup, Share

Built = TypeVar("Built")

#: Held while a checkpoint is written outside its turn.
SAVING = threading.RLock()
# For each build under way: whether integers stay as they are, or ``None`` while that is open.
_keeps: list[bool | None] = [False]


def model_version_of(config: TrainerConfig) -> int:
    """The config's own; else that of the run's newest checkpoint, or of the one that it starts from."""
    if config.model_version:
        return config.model_version
    for folder in map(run_at, filter(None, (config.root_dir, config.init_from))):
        places = [folder, *folder.glob("ckpt-*"), *folder.glob("train/*/ckpt-*")]
        saved = [path for path in places if re.fullmatch(r"ckpt--?\d+", path.name)]
        for path in sorted(saved, key=lambda path: -int(path.name.removeprefix("ckpt-"))):
            with contextlib.suppress(Exception):  # Loading the checkpoint names any damage.
                return saved_model_version(torch.load(path / "model.pt", "cpu", weights_only=True, mmap=True))
    return LATEST_MODEL_VERSION


def saved_model_version(content: dict[str, Any]) -> int:
    """Of a checkpoint's file. Format version 1 does not state it."""
    return int(content.get("model_version", 1))


class Run:
    """The counters, environment and summary writer of one trainer or bare algorithm."""

    def __init__(self, config: TrainerConfig | None = None, env: Any = None) -> None:
        self.config = config or default_config()
        self.env, self.model_version = env, model_version_of(self.config)
        self.learners = LearnerGroup(self.config.data_parallel, self.config.device)
        self.share = Share(self.learners.rank, self.learners.size)
        self.iteration = 0
        self.env_steps = 0
        #: The environment steps at the start of the latest iteration.
        self.steps_before = 0
        self.seconds = 0.0
        #: Whether the run has ended before its limit: it was asked to, or all its collectors have stopped.
        self.stopped = False
        #: Whether ``trainer.stop()``, or a signal, has asked it to end; and when its ``max_seconds`` will have passed.
        self.stop_requested, self.signalled, self.deadline = False, False, math.inf
        #: Whether it is within an iteration's updates, and whether it waits for others while its weights stand still.
        self.is_updating = self.is_waiting = False
        #: The bindings of the user's functions, which a ``Policy`` calls after the conf has stopped being applied.
        self.bindings = KeptBindings()
        #: The seed that the run drew, if its config has none.
        self.seed = self.config.random_seed
        #: The conf that a trainer has recorded for it.
        self.conf_text = ""
        self.summaries_enabled = False
        self.summary_due = True
        #: Whether a trainer wants the vital signs of the iterations that end with a line of metrics.
        self.watches_vitals = False
        self.summary_prefix = ""
        self.writer: Any = None
        #: The step after which a new writer hides what an interrupted run logged; by default the present one.
        self.first_step: int | None = None
        #: A new object each time that the run is made active. The user's code may have run since the time before.
        self.activation = object()
        _settle(self)

    @property
    def progress(self) -> float:
        """From 0 to 1, by whichever limit is nearest."""
        return 1.0 if self.stopped else progress_of(self.config, self.iteration, self.env_steps, self.seconds)

    @property
    def will_report(self) -> bool:
        """Once an iteration's steps are counted: whether a line of metrics will follow it."""
        config, iteration = self.config, self.iteration + 1
        is_summary_due = self.is_due(config.summary_interval, config.summary_interval_steps, iteration)
        evaluates = config.evaluate and self.is_due(config.eval_interval, config.eval_interval_steps, iteration)
        return is_summary_due or evaluates or progress_of(config, iteration, self.env_steps, self.seconds) >= 1

    def is_due(self, interval: int, interval_steps: int, iteration: int | None = None, ahead: int = 0) -> bool:
        """Whether an iteration, by default the latest, ends an interval. One in steps counts unless it is 0.

        ``ahead`` is added to the steps at its start and at its end.
        """
        if interval_steps:
            return (self.env_steps + ahead) // interval_steps > (self.steps_before + ahead) // interval_steps
        return interval > 0 and (self.iteration if iteration is None else iteration) % interval == 0

    @property
    def warming_up(self) -> bool:
        """Whether ``initial_collect_steps`` are still being collected."""
        return self.env_steps < self.config.initial_collect_steps and not self.config.dataset

    @property
    def step(self) -> int:
        """What curves are drawn against: environment steps, or iterations in a run that takes none."""
        return self.iteration if self.config.dataset else self.env_steps

    @property
    def is_hurried(self) -> bool:
        """Whether it should not wait for an episode that may never end."""
        return self.stop_requested or self.signalled or time.monotonic() >= self.deadline

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Another thread may save while this one waits in the block. This one then goes on only once that is done."""
        was_waiting, self.is_waiting = self.is_waiting, not self.is_updating
        try:
            yield
        finally:
            with SAVING:
                self.is_waiting = was_waiting

    def active(self, stays: bool = True) -> contextlib.AbstractContextManager["Run"]:
        """Be the current run, whatever is built meanwhile. Runs nest. One that ``stays`` is current afterwards."""
        return _Activation(self, self if stays else _latest)

    def state_dict(self) -> dict[str, float]:
        return {"iteration": self.iteration, "env_steps": self.env_steps, "seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iteration, self.env_steps, self.seconds = state["iteration"], state["env_steps"], state["seconds"]
        self.steps_before = self.env_steps


class _Activation:
    """A generator would do, but this is entered several times in each iteration, and a class is quicker."""

    def __init__(self, run: Run, after: Run) -> None:
        self._run, self._after = run, after

    def __enter__(self) -> Run:
        _active.append(self._run)
        self._run.activation = object()
        learners.in_force = self._run.learners
        return self._run

    def __exit__(self, *error: object) -> None:
        _active.pop()
        _settle(self._after)


def current() -> Run:
    """The run now training, else the last one built or trained."""
    return _active[-1] if _active else _latest


def kept() -> contextlib.AbstractContextManager[Run]:
    """After the block, the run that is current now is current again, whatever was built or trained in it."""
    return current().active()


def for_algorithm(config: TrainerConfig | None, env: Any) -> Run:
    """The run of the trainer that is building an algorithm on ``env``, else a new one."""
    if _active and _active[-1].env is env:
        return _active[-1]
    enabled, new = current().summaries_enabled and not _active, Run(config, env)
    new.summaries_enabled = enabled  # ``enable_summary`` may have come first.
    return new


def get_env() -> Any:
    """The current run's training environment."""
    env = current().env
    if env is None:
        raise UserError("there is no current environment: build a trainer, or an algorithm with env=, first.")
    return env


def is_warming_up() -> bool:
    """Whether the run is collecting its ``initial_collect_steps`` with untrained weights, and so may act at random."""
    return current().warming_up and not (current().config.init_from or current().config.demonstration_updates)


def _settle(latest: Run) -> None:
    global _latest
    _latest = latest
    learners.in_force = current().learners


_active: list[Run] = []
_latest: Run
_settle(Run())


class Standardized(TensorSpec):
    """Of floats that a normaliser has made from integers, while a user's module may still ask for those."""

    def with_shape(self, shape: Sequence[int]) -> "Standardized":
        return Standardized(shape)

    def __eq__(self, other: object) -> bool:
        return other == TensorSpec(self.shape) if type(other) is not Standardized else super().__eq__(other)

    __hash__ = TensorSpec.__hash__


class _WantsIntegersError(Exception):
    pass


def keeps_integers() -> bool:
    return bool(_keeps[-1])


def standardized(spec: TensorSpec) -> TensorSpec:
    """The spec of what a normaliser makes of a field that it has chosen by itself."""
    return (Standardized if spec.is_discrete and _keeps[-1] is None else TensorSpec)(spec.shape)


def note_own_module(spec: Nest) -> None:
    """A module of the user's is to read inputs of this spec."""
    if _keeps[-1] is None and any(isinstance(leaf, Standardized) for leaf in nest.flatten(spec)):
        raise _WantsIntegersError


def with_inputs_that_suit(build: Callable[[], Built]) -> Built:
    """What ``build`` returns, in which a user's modules get integer fields, such as images, unchanged.

    Built-in networks learn better from standardised ones. Which kind reads them shows only while an algorithm is built,
    so one that has such a module is built again. A module that cannot take integers gets floats.
    """

    def attempt(keeps: bool | None) -> Built:
        _keeps.append(keeps)
        try:
            return build()
        finally:
            _keeps.pop()

    with contextlib.suppress(_WantsIntegersError):
        return attempt(None)
    try:
        return attempt(True)
    except UserError:
        with contextlib.suppress(UserError):
            return attempt(False)
        raise
