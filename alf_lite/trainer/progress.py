"""Training progress: a live bar on a terminal, and plain lines anywhere else."""

import datetime
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from alf_lite import context
from alf_lite.metrics import EpisodeMetric

_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_REDRAWS = 0.25


class ProgressDisplay:
    def __init__(self, run: context.Run, returns: EpisodeMetric) -> None:
        self._run, self._returns = run, returns
        self._shown_at = -math.inf
        self._bar: Progress | None = None
        self._start = self._counters()
        if sys.stdout.isatty():
            columns = BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, auto_refresh=False)
            self._task = self._bar.add_task("starting", total=1.0)
            self._bar.start()

    def update(self) -> None:
        if time.monotonic() - self._shown_at >= (_SECONDS_BETWEEN_REDRAWS if self._bar else _SECONDS_BETWEEN_LINES):
            self._show()

    def close(self) -> None:
        self._show()
        if self._bar:
            self._bar.stop()

    def _counters(self) -> tuple[float, int, float]:
        return self._run.seconds, self._run.env_steps, self._run.progress

    def _show(self) -> None:
        run, self._shown_at = self._run, time.monotonic()
        seconds, steps, progress = np.subtract(self._counters(), self._start)
        left = datetime.timedelta(seconds=round(min((1 - run.progress) * seconds / progress, 1e9))) if progress else "?"
        mean = f"{self._returns.result().sum():,.1f}" if len(self._returns) else "-"
        text = f"{run.env_steps:,} steps  {steps / (seconds or math.inf):,.0f} steps/s  return {mean}  {left} left"
        if run.config.dataset:
            text = f"{run.iteration:,} iterations  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=run.progress, description=text, refresh=True)
        else:
            print(f"{run.progress:4.0%}  {text}", flush=True)


class ProgressMethod:
    """``trainer.progress()`` is that of the trainer's run, and ``RLTrainer.progress()`` that of the current run."""

    def __get__(self, trainer: Any, kind: type | None = None) -> Callable[[], float]:
        return lambda: (context.current() if trainer is None else trainer._run).progress
