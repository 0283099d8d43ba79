"""``TensorBoardLogger``: the event files of a run folder."""

import os
from typing import Any

from alf_lite.callbacks.callback import Callback, numbers_in
from alf_lite.runtime import summary
from alf_lite.runtime.run import Run

# The counters are the axis, and the learner writes the losses along with its other summaries.
_COUNTERS, _WRITTEN_BY_THE_LEARNER = ("iteration", "env_steps", "seconds"), ("loss/", "extra/")


class TensorBoardLogger(Callback):
    """Switches ``summary`` on, and adds the metrics; evaluation's have a folder of their own."""

    def __init__(self, root_dir: str, run: Run) -> None:
        self._eval_folder, self._run = os.path.join(root_dir, "eval"), run
        self._eval_writer: Any = None

    def on_start(self, trainer: Any) -> None:
        self._run.first_step, self._run.summaries_enabled = self._run.step, True

    def on_metrics(self, trainer: Any, metrics: dict[str, Any]) -> None:
        step = self._run.step
        for name, value in numbers_in(metrics).items():
            if name.startswith("eval_"):
                self._eval_writer = self._eval_writer or summary.open_writer(
                    self._eval_folder, self._run.first_step or 0
                )
                self._eval_writer.add_scalar(f"metrics/{name.removeprefix('eval_')}", value, step)
            elif name not in _COUNTERS and not name.startswith(_WRITTEN_BY_THE_LEARNER):
                summary.writer().add_scalar(f"metrics/{name}", value, step)

    def on_end(self, trainer: Any) -> None:
        writers, self._run.writer, self._run.summaries_enabled = self._writers, None, False
        for writer in writers:
            writer.close()

    def flush(self) -> None:
        for writer in self._writers:
            writer.flush()

    @property
    def _writers(self) -> list[Any]:
        return list(filter(None, (self._run.writer, self._eval_writer)))
