"""Training progress: a live bar on a terminal, and plain lines anywhere else."""

import contextlib
import datetime
import math
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from alf_lite.callbacks.callback import Callback
from alf_lite.runtime.metrics import EpisodeMetric
from alf_lite.runtime.run import Run

_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_REDRAWS = 0.25


class ProgressDisplay(Callback):
    def __init__(self, run: Run, returns: EpisodeMetric) -> None:
        self._run, self._returns = run, returns
        self._shown_at, self._waited = -math.inf, 0.0
        self._bar: Progress | None = None

    def on_start(self, trainer: Any) -> None:
        self._start = self._run.seconds, self._run.env_steps, self._run.progress
        self._run.compiling = self._compiling
        if sys.stdout.isatty():
            self._bar = Progress(
                BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}"), auto_refresh=False
            )
            self._task = self._bar.add_task("starting", total=1.0)
            self._bar.start()

    def on_iteration(self, trainer: Any) -> None:
        if time.monotonic() - self._shown_at >= (_SECONDS_BETWEEN_REDRAWS if self._bar else _SECONDS_BETWEEN_LINES):
            self._show()

    def on_end(self, trainer: Any) -> None:
        self._run.compiling = contextlib.nullcontext
        self._show()
        if self._bar:
            self._bar.stop()

    @contextlib.contextmanager
    def _compiling(self, name: str) -> Iterator[None]:
        """The wait does not count in the speed that is shown."""
        began = time.monotonic()
        self._write(f"compiling {name}; later runs will find it cached")
        yield
        self._waited += time.monotonic() - began
        self._shown_at = time.monotonic()

    def _show(self) -> None:
        run, self._shown_at = self._run, time.monotonic()
        seconds, steps, progress = np.subtract((run.seconds - self._waited, run.env_steps, run.progress), self._start)
        left = datetime.timedelta(seconds=round(min((1 - run.progress) * seconds / progress, 1e9))) if progress else "?"
        mean = f"{self._returns.result().sum():,.1f}" if len(self._returns) else "-"
        text = f"{run.env_steps:,} steps  {steps / (seconds or math.inf):,.0f} steps/s  return {mean}  {left} left"
        if run.config.dataset:
            text = f"{run.iteration:,} iterations  {left} left"
        self._write(text)

    def _write(self, text: str) -> None:
        run = self._run
        if self._bar:
            self._bar.update(self._task, completed=run.progress, description=text, refresh=True)
        else:
            print(f"{run.progress:4.0%}  {text}", flush=True)
