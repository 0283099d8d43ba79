"""``TrajectorySaver``: writes each training episode as a trajectory file."""

from pathlib import Path
from typing import Any

from alf_lite.callbacks.callback import Callback
from alf_lite.engine.collector import Collector, Row
from alf_lite.replay import TrajectoryWriter
from alf_lite.replay.trajectories import drop_after
from alf_lite.runtime.metrics import Episode
from alf_lite.runtime.run import Run


class TrajectorySaver(Callback):
    """The files agree with ``episodes.csv`` after each iteration, also in a run that resumes after a kill."""

    def __init__(self, root_dir: str, collector: Collector, run: Run) -> None:
        drop_after(folder := Path(root_dir, "trajectories"), run.iteration)
        self._writer = TrajectoryWriter(folder, run.config.save_trajectory_infos)
        self._collector, self._run = collector, run
        self._last: Row | None = None
        self._ended_early: list[int] = []

    def on_start(self, trainer: Any) -> None:
        self._collector.observers.append(self._add)

    def on_episode(self, trainer: Any, episode: Episode) -> None:
        """A LAST that ends an unroll would be shown only in the next one. Its action is not stored, so any will do."""
        if self._last and self._last.raw is not (step := self._collector.current):
            self._ended_early = step.is_last().nonzero().flatten().tolist()
            self._writer.add(step, self._last.policy_step, self._ended_early)
        self._last = None

    def on_end(self, trainer: Any) -> None:
        self._collector.observers.pop()

    def _add(self, row: Row) -> None:
        self._writer.tags["iteration"] = self._run.iteration + 1
        others = [index for index in range(len(row.raw.step_type)) if index not in self._ended_early]
        self._writer.add(row.raw, row.policy_step, others)
        self._last, self._ended_early = row, []
