"""``RunLogs``: the run folder's ``metrics.jsonl`` and ``episodes.csv``."""

import csv
import io
import itertools
import json
import re
from pathlib import Path
from typing import Any

from alf_lite.callbacks.callback import Callback
from alf_lite.runtime.metrics import Episode, info_name
from alf_lite.storage.run_folder import EPISODES_FILE, METRICS_FILE, write_atomically

_EPISODE_COLUMNS = ["env_steps", "env_id", "return", "length"]
# A spreadsheet would run a cell that starts so.
_FORMULA = r"\s*[-=+@].*"
_NOT_FOR_INFO = "|".join([*_EPISODE_COLUMNS, r"return_\d+", _FORMULA])


class RunLogs(Callback):
    """Appends to the logs."""

    def __init__(self, root_dir: str) -> None:
        self._root = Path(root_dir)

    def on_start(self, trainer: Any) -> None:
        self._metrics, self._episodes = self._opened(METRICS_FILE), self._opened(EPISODES_FILE)
        with (self._root / EPISODES_FILE).open(encoding="utf-8", newline="") as file:
            header, *rows = list(itertools.islice(csv.reader(file), 2)) or [[]]
        self._columns = header if rows else []
        if not rows:
            self._episodes.truncate(0)
        elif formulas := {name for name in header if re.match(_FORMULA, name)}:  # Earlier releases wrote those.
            self._set_columns([info_name(name, _FORMULA) if name in formulas else name for name in header])

    def on_episode(self, trainer: Any, episode: Episode) -> None:
        reward = episode.total_reward
        values = episode.env_steps, episode.env_id, float(reward.sum()), episode.length
        row: dict[str, Any] = dict(zip(_EPISODE_COLUMNS, values, strict=True))
        if reward.ndim:
            row.update({f"return_{index}": float(part) for index, part in enumerate(reward.flat)})
        row.update({info_name(key, _NOT_FOR_INFO): value for key, value in episode.info.items()})
        if added := [name for name in row if name not in self._columns]:
            self._set_columns(self._columns + added)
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

    def _set_columns(self, names: list[str]) -> None:
        """New ones are empty for the episodes before."""
        self._episodes.flush()
        with (path := self._root / EPISODES_FILE).open(encoding="utf-8", newline="") as file:
            rows = [row + [""] * (len(names) - len(row)) for row in csv.reader(file)][1:]
        # The writer quotes only the line breaks that it uses itself, which are both kinds by default.
        csv.writer(header := io.StringIO()).writerow(names)
        csv.writer(body := io.StringIO(), lineterminator="\n").writerows(rows)
        self._episodes.close()
        try:
            write_atomically(path, header.getvalue().removesuffix("\r\n") + "\n" + body.getvalue())
            self._columns = names
        finally:  # After an error, saving the run still flushes this file.
            self._episodes = self._opened(EPISODES_FILE)

    def _opened(self, name: str) -> io.TextIOWrapper:
        return (self._root / name).open("a", encoding="utf-8", newline="")
