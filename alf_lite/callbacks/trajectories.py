"""``TrajectorySaver``: writes each training episode as a trajectory file."""

from pathlib import Path
from typing import Any

from alf_lite.callbacks.callback import Callback
from alf_lite.engine.loop import Engine
from alf_lite.replay import TrajectoryWriter
from alf_lite.replay.trajectories import Arrays
from alf_lite.storage.run_folder import TRAJECTORIES
from alf_lite.storage.stored_specs import StoredSpecs


class TrajectorySaver(Callback):
    """The files agree with ``episodes.csv`` after each iteration."""

    def __init__(self, root_dir: str, engine: Engine) -> None:
        folder = Path(root_dir, TRAJECTORIES)
        self._writer, self._engine = TrajectoryWriter(folder, specs=StoredSpecs.of(engine.run.env).text()), engine

    def on_start(self, trainer: Any) -> None:
        self._engine.trajectory_observers.append(self._write)

    def on_end(self, trainer: Any) -> None:
        self._engine.trajectory_observers.pop()

    def _write(self, episode: Arrays) -> None:
        self._writer.write({**episode, "iteration": self._engine.run.iteration + 1})
