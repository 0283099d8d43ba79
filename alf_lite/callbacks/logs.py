"""``RunLogs``: the run folder's ``metrics.jsonl`` and ``episodes.csv``."""

import csv
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from alf_lite.callbacks.callback import Callback
from alf_lite.checks.errors import UserError
from alf_lite.runtime.metrics import Episode
from alf_lite.runtime.run import Run
from alf_lite.storage.run_folder import METRICS_FILE, write_atomically

_EPISODE_COLUMNS = ["env_steps", "env_id", "return", "length"]


class RunLogs(Callback):
    """Appends to the logs, after dropping what an interrupted run wrote beyond its checkpoint."""

    def __init__(self, root_dir: str, run: Run) -> None:
        self._run, self._root = run, Path(root_dir)

    def on_start(self, trainer: Any) -> None:
        run = self._run
        self._metrics, _ = _reopened(
            self._root / METRICS_FILE, lambda line: json.loads(line)["iteration"] <= run.iteration
        )
        self._episodes, kept = _reopened(
            self._root / "episodes.csv",
            lambda line: (
                run.env_steps > 0
                and (line.startswith(_EPISODE_COLUMNS[0]) or int(line.partition(",")[0]) <= run.env_steps)
            ),
        )
        self._columns = next(csv.reader(kept)) if len(kept) > 1 else []
        if not self._columns:
            self._episodes.truncate(0)

    def on_episode(self, trainer: Any, episode: Episode) -> None:
        reward = episode.total_reward
        values = episode.env_steps, episode.env_id, float(reward.sum()), episode.length
        row: dict[str, Any] = dict(zip(_EPISODE_COLUMNS, values, strict=True))
        if reward.ndim:
            row.update({f"return_{index}": float(part) for index, part in enumerate(reward.flat)})
        row.update({f"info_{key}" if key in row else key: value for key, value in episode.info.items()})
        if added := [name for name in row if name not in self._columns]:
            self._add_columns(added)
        csv.writer(self._episodes, lineterminator="\n").writerow([row.get(column, "") for column in self._columns])

    def on_metrics(self, trainer: Any, metrics: dict[str, Any]) -> None:
        self._metrics.write(json.dumps(metrics) + "\n")
        self.flush()

    def on_end(self, trainer: Any) -> None:
        with self._metrics, self._episodes:
            if not self._columns:
                self._episodes.write(",".join(_EPISODE_COLUMNS) + "\n")

    def flush(self) -> None:
        self._metrics.flush()
        self._episodes.flush()

    def _add_columns(self, names: list[str]) -> None:
        """They are empty for the episodes before."""
        self._episodes.flush()
        with (path := self._root / "episodes.csv").open(encoding="utf-8", newline="") as file:
            rows = [row + [""] * len(names) for row in csv.reader(file)][1:]
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows([self._columns + names, *rows])
        self._episodes.close()
        try:
            write_atomically(path, text.getvalue())
            self._columns += names
        finally:  # After an error, saving the run still flushes this file.
            self._episodes = path.open("a", encoding="utf-8", newline="")


def _reopened(path: Path, keep: Callable[[str], bool]) -> tuple[io.TextIOWrapper, list[str]]:
    """A log opened for appending, and its lines. A line that a crash cut short is dropped."""
    lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True) if path.exists() else []
    try:
        kept = [line for line in lines if line.endswith("\n") and line.strip() and keep(line)]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} has a line that training did not write ({error}). Fix the file or move it away."
        ) from None
    write_atomically(path, "".join(kept))
    return path.open("a", encoding="utf-8", newline=""), kept
