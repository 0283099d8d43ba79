"""The run folder: where its files lie, and the logs in it. docs/run-folder.md gives the formats."""

import contextlib
import csv
import fcntl
import io
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from alf_lite.checks.errors import UserError
from alf_lite.runtime import summary
from alf_lite.runtime.metrics import Episode
from alf_lite.runtime.run import Run

_EPISODE_COLUMNS = ["env_steps", "env_id", "return", "length"]


def checkpoint_dir(root_dir: str | os.PathLike[str]) -> Path:
    return Path(root_dir, "train", "algorithm")


@contextlib.contextmanager
def locked(root_dir: str) -> Iterator[None]:
    """Make the folder, and hold it against other trainers. The lock dies with its process."""
    try:
        os.makedirs(root_dir, exist_ok=True)
        tempfile.TemporaryFile(dir=root_dir).close()
        descriptor = os.open(root_dir, os.O_RDONLY)
    except OSError as error:
        raise UserError(f"cannot use {root_dir} as a run folder: {error.strerror}. Choose another root_dir.") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another trainer is using {root_dir}. Stop it, or choose another root_dir.") from None
        yield
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8", newline="")
    partial.replace(path)


def metrics_line(run: Run, training: dict[str, Any], evaluation: dict[str, Any]) -> dict[str, Any]:
    counters = {"iteration": run.iteration, "env_steps": run.env_steps, "seconds": round(run.seconds, 3)}
    return {**counters, **training, **{f"eval_{name}": value for name, value in evaluation.items()}, **counters}


class RunLogs:
    """Appends to the logs, after dropping what an interrupted run wrote beyond its checkpoint."""

    def __init__(self, root_dir: str, run: Run) -> None:
        self._run, self._root = run, Path(root_dir)
        self._metrics, _ = _reopened(
            self._root / "metrics.jsonl", lambda line: json.loads(line)["iteration"] <= run.iteration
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
        self._eval_writer: Any = None
        run.writer = summary.open_writer(str(self._root / "train"), run.env_steps)
        run.summaries_enabled = True

    def add_episode(self, episode: Episode) -> None:
        reward = episode.total_reward
        values = episode.env_steps, episode.env_id, float(reward.sum()), episode.length
        row: dict[str, Any] = dict(zip(_EPISODE_COLUMNS, values, strict=True))
        if reward.ndim:
            row.update({f"return_{index}": float(part) for index, part in enumerate(reward.flat)})
        row.update({f"info_{key}" if key in row else key: value for key, value in episode.info.items()})
        if not self._columns:
            self._columns = list(row)
            csv.writer(self._episodes, lineterminator="\n").writerow(self._columns)
        csv.writer(self._episodes, lineterminator="\n").writerow([row.get(column, "") for column in self._columns])

    def add_metrics(self, training: dict[str, Any], evaluation: dict[str, Any]) -> None:
        run = self._run
        self._metrics.write(json.dumps(metrics_line(run, training, evaluation)) + "\n")
        if evaluation and not self._eval_writer:
            self._eval_writer = summary.open_writer(str(self._root / "eval"), run.env_steps - 1)
        for writer, results in ((run.writer, training), (self._eval_writer, evaluation)):
            for name, value in results.items():
                for index, part in np.ndenumerate([] if value is None else value):
                    writer.add_scalar("/".join(["metrics", name, *map(str, index)]), part, run.env_steps)
        self.flush()

    def flush(self) -> None:
        self._metrics.flush()
        self._episodes.flush()

    def close(self) -> None:
        if not self._columns:
            self._episodes.write(",".join(_EPISODE_COLUMNS) + "\n")
        for each in (self._metrics, self._episodes, self._run.writer, self._eval_writer):
            if each:
                each.close()
        self._run.writer, self._run.summaries_enabled = None, False


def _reopened(path: Path, keep: Callable[[str], bool]) -> tuple[io.TextIOWrapper, list[str]]:
    """A log opened for appending, and its lines. A line that a crash cut short is dropped."""
    lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True) if path.exists() else []
    try:
        kept = [line for line in lines if line.endswith("\n") and line.strip() and keep(line)]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} has a line that training did not write ({error}). Mend the file or move it away."
        ) from None
    write_atomically(path, "".join(kept))
    return path.open("a", encoding="utf-8", newline=""), kept
