"""The current run: the only global state in the package.

``RLTrainer.progress()``, ``common.get_env()``, schedules and summaries are views of ``current()``.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from alf_lite.config import TrainerConfig
from alf_lite.learners import Learners, Share

_DEFAULT_ITERATIONS = 1000


class Run:
    """The counters, environment and summary writer of one trainer or bare algorithm."""

    def __init__(self, config: TrainerConfig | None = None, env: Any = None) -> None:
        global _latest
        self.config = config or TrainerConfig.__new__(TrainerConfig)
        self.env = env
        self.learners = Learners(self.config.data_parallel)
        self.share = Share(self.learners.rank, self.learners.size)
        self.iteration = 0
        self.env_steps = 0
        self.seconds = 0.0
        #: Whether all collectors have stopped, which ends the run.
        self.exhausted = False
        self.summaries_enabled = False
        self.summary_due = True
        self.summary_prefix = ""
        self.writer: Any = None
        #: Set while a function runs that is, or will be, compiled.
        self.schedule_tensors: Any = None
        _latest = self

    @property
    def progress(self) -> float:
        """From 0 to 1, by whichever limit is nearest."""
        config = self.config
        limits = (
            (self.iteration, config.num_iterations),
            (self.env_steps, config.num_env_steps),
            (self.seconds, config.max_seconds),
        )
        shares = [used / limit for used, limit in limits if limit]
        return 1.0 if self.exhausted else min(1.0, max(shares, default=self.iteration / _DEFAULT_ITERATIONS))

    @property
    def warming_up(self) -> bool:
        """Whether ``initial_collect_steps`` are still being collected."""
        return self.env_steps < self.config.initial_collect_steps

    @contextlib.contextmanager
    def active(self) -> Iterator["Run"]:
        """Be the current run, whatever is built meanwhile. Runs nest."""
        global _latest
        _active.append(self)
        try:
            yield self
        finally:
            _latest = _active.pop()

    def state_dict(self) -> dict[str, float]:
        return {"iteration": self.iteration, "env_steps": self.env_steps, "seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iteration, self.env_steps, self.seconds = state["iteration"], state["env_steps"], state["seconds"]


def current() -> Run:
    """The run now training, else the last one built or trained."""
    return _active[-1] if _active else _latest


def for_algorithm(config: TrainerConfig | None, env: Any) -> Run:
    """The run of the trainer that is building an algorithm on ``env``, else a new one."""
    return _active[-1] if _active and _active[-1].env is env else Run(config, env)


_active: list[Run] = []
_latest = Run()
