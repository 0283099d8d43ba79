"""``TrajectorySaver``: writes each training episode as a trajectory file."""

from pathlib import Path
from typing import Any

from alf_lite.callbacks.callback import Callback
from alf_lite.engine.collector import Collector
from alf_lite.replay import TrajectoryWriter


class TrajectorySaver(Callback):
    def __init__(self, root_dir: str, collector: Collector, save_infos: bool) -> None:
        self._writer, self._collector = TrajectoryWriter(Path(root_dir, "trajectories"), save_infos), collector

    def on_start(self, trainer: Any) -> None:
        self._collector.observers.append(lambda row: self._writer.add(row.raw, row.policy_step))

    def on_end(self, trainer: Any) -> None:
        self._collector.observers.pop()
