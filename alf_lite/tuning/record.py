"""``Record``: ``sweep.json``, which is all that a sweep needs besides its trials' folders in order to resume."""

import dataclasses
import json
import math
from pathlib import Path

from alf_lite.checks.errors import UserError
from alf_lite.storage.run_folder import write_atomically

FORMAT_VERSION = 1


@dataclasses.dataclass
class Entry:
    """``status`` is ``unfinished``, ``finished``, ``stopped`` (early) or ``failed``. Lists are by report."""

    status: str = "unfinished"
    scores: list[float | None] = dataclasses.field(default_factory=list)
    #: Each binding's value, as gin text.
    settings: list[dict[str, str]] = dataclasses.field(default_factory=list)
    error: str | None = None

    @property
    def score(self) -> float | None:
        return self.scores[-1] if self.scores and self.status != "failed" else None


class Record:
    def __init__(self, root: Path) -> None:
        self._path = root / "sweep.json"
        self.trials: dict[str, Entry] = {}
        if self._path.exists():
            try:
                saved = json.loads(self._path.read_text(encoding="utf-8-sig"))
                if saved["format_version"] > FORMAT_VERSION:
                    raise ValueError("a newer alf_lite wrote it")
                self.trials = {name: Entry(**fields) for name, fields in saved["trials"].items()}
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{self._path} cannot be read: {error}.") from None

    def add_report(self, name: str, report: int, score: float, setting: dict[str, str], error: str | None) -> None:
        entry = self.trials.setdefault(name, Entry())
        entry.scores[report - 1 :], entry.settings[report - 1 :] = [score if math.isfinite(score) else None], [setting]
        entry.error = error
        self._save()

    def end(self, name: str, status: str, error: str | None = None) -> None:
        entry = self.trials.setdefault(name, Entry())
        entry.status, entry.error = status, error or entry.error
        self._save()

    def ranking(self, mode: str) -> list[str]:
        """Trials that ran to the end come first, since a score from earlier on is no match for theirs."""

        def place(name: str) -> tuple[bool, bool, float]:
            entry = self.trials[name]
            return entry.score is None, entry.status != "finished", (entry.score or 0) * (-1 if mode == "max" else 1)

        return sorted(sorted(self.trials), key=place)

    def table(self, metric: str, mode: str) -> str:
        entries = {name: self.trials[name] for name in self.ranking(mode)}
        keys = list(next((entry.settings[-1] for entry in entries.values() if entry.settings), {}))
        rows = [["rank", "trial", metric, "status", "reports", *keys, ""]]
        for rank, (name, entry) in enumerate(entries.items(), 1):
            score = "-" if entry.score is None else f"{entry.score:.5g}"
            values = [entry.settings[-1][key] if entry.settings else "" for key in keys]
            note = " ".join((entry.error or "").split())
            rows.append([str(rank), name, score, entry.status, str(len(entry.scores)), *values, note])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _save(self) -> None:
        trials = {name: dataclasses.asdict(entry) for name, entry in self.trials.items()}
        write_atomically(self._path, json.dumps({"format_version": FORMAT_VERSION, "trials": trials}))
