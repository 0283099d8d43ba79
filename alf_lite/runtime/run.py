"""The current run: its counters, environment and summary writer.

``RLTrainer.progress()``, ``common.get_env()``, schedules and summaries are views of ``current()``.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch

from alf_lite.checks.errors import UserError
from alf_lite.processes import learners
from alf_lite.processes.learners import Learners, Share
from alf_lite.runtime.model_version import model_version_of
from alf_lite.settings.kept_bindings import KeptBindings
from alf_lite.settings.trainer_config import TrainerConfig, default_config

_DEFAULT_ITERATIONS = 1000


class Run:
    """The counters, environment and summary writer of one trainer or bare algorithm."""

    def __init__(self, config: TrainerConfig | None = None, env: Any = None) -> None:
        self.config = config or default_config()
        self.env, self.model_version = env, model_version_of(self.config)
        self.learners = Learners(self.config.data_parallel, self.config.device)
        self.share = Share(self.learners.rank, self.learners.size)
        self.iteration = 0
        self.env_steps = 0
        self.seconds = 0.0
        #: Whether the run has ended before its limit: it was asked to, or all its collectors have stopped.
        self.stopped = False
        #: Whether a signal has asked the run to stop.
        self.is_signalled: Callable[[], bool] = lambda: False
        #: The same, and also true after ``stop`` or ``max_seconds``.
        self.is_hurried: Callable[[], bool] = lambda: False
        #: The context in which the run waits for environments or for other learners, and its weights stand still.
        self.waiting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        #: The bindings of the user's functions, which a ``Policy`` calls after the conf has stopped being applied.
        self.bindings = KeptBindings()
        #: The seed that the run drew, if its config has none.
        self.seed = self.config.random_seed
        #: The conf that a trainer has recorded for it.
        self.conf_text = ""
        #: The engine of each algorithm that trains in this run.
        self.engines: dict[Any, Any] = {}
        self.summaries_enabled = False
        self.summary_due = True
        self.summary_prefix = ""
        self.writer: Any = None
        #: The step after which a new writer hides what an interrupted run logged; by default the present one.
        self.first_step: int | None = None
        #: Set while a function runs that is, or will be, compiled.
        self.schedule_tensors: Any = None
        #: Gives the context in which a wait for the compiler is spent, from the name of what is compiled.
        self.compiling: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        #: A new object each time that the run is made active. The user's code may have run since the time before.
        self.activation = object()
        _settle(self)

    @property
    def progress(self) -> float:
        """From 0 to 1, by whichever limit is nearest."""
        config = self.config
        iterations, steps, seconds = config.num_iterations, config.num_env_steps, config.max_seconds
        share = self.iteration / (iterations or (math.inf if steps or seconds else _DEFAULT_ITERATIONS))
        if steps and self.env_steps / steps > share:
            share = self.env_steps / steps
        if seconds and self.seconds / seconds > share:
            share = self.seconds / seconds
        return 1.0 if self.stopped or share > 1 else share

    @property
    def warming_up(self) -> bool:
        """Whether ``initial_collect_steps`` are still being collected."""
        return self.env_steps < self.config.initial_collect_steps and not self.config.dataset

    @property
    def step(self) -> int:
        """What curves are drawn against: environment steps, or iterations in a run that takes none."""
        return self.iteration if self.config.dataset else self.env_steps

    def active(self, stays: bool = True) -> contextlib.AbstractContextManager["Run"]:
        """Be the current run, whatever is built meanwhile. Runs nest. One that ``stays`` is current afterwards."""
        return _Activation(self, self if stays else _latest)

    def state_dict(self) -> dict[str, float]:
        return {"iteration": self.iteration, "env_steps": self.env_steps, "seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iteration, self.env_steps, self.seconds = state["iteration"], state["env_steps"], state["seconds"]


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
    # Compiled code runs only after that, and must not depend on a counter.
    return not torch.compiler.is_compiling() and current().warming_up and not current().config.init_from


def _settle(latest: Run) -> None:
    global _latest
    _latest = latest
    learners.in_force = current().learners


_active: list[Run] = []
_latest: Run
_settle(Run())
