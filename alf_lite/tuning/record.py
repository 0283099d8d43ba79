"""A sweep's folder, and the ``Record`` in it: all that the sweep needs besides its trials in order to resume."""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alf_lite.config import trust
from alf_lite.config.conf import Conf, bindings_of
from alf_lite.config.trainer_config import CONFIG_FILE
from alf_lite.errors import UserError
from alf_lite.storage.migrations import stored_conf
from alf_lite.storage.run_folder import SET_ASIDE, entries_in, refuse_links
from alf_lite.system.files import write_atomically

FORMAT_VERSION = 1
RECORD_FILE, JOURNAL_FILE = "sweep.json", "sweep.jsonl"
BEST_FILE, SCRATCH, TRACEBACK_FILE = "best.gin", ".tune", "error.txt"
_WRITTEN = (
    *(CONFIG_FILE, BEST_FILE, RECORD_FILE, JOURNAL_FILE, SCRATCH, SET_ASIDE, "trial-[0-9]*", ".trial-[0-9]*"),
    *(f"trial-[0-9]*/{name}" for name in (CONFIG_FILE, TRACEBACK_FILE)),
)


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
    """Each change is appended to a journal, so that it costs the same in a sweep of any size. ``save`` folds it in."""

    def __init__(self, root: Path) -> None:
        self._path, self._journal = root / RECORD_FILE, root / JOURNAL_FILE
        self.trials: dict[str, Entry] = {}
        self._is_appending = False
        if self._path.exists():
            with _reading(self._path):
                saved = json.loads(self._path.read_text(encoding="utf-8-sig"))
                if saved["format_version"] > FORMAT_VERSION:
                    raise ValueError("a newer alf_lite wrote it")
                self.trials = {name: Entry(**fields) for name, fields in saved["trials"].items()}
                self._check()
            with _reading(self._journal), contextlib.suppress(FileNotFoundError):
                for line in self._journal.read_bytes().split(b"\n")[:-1]:  # A kill may have cut the last one short.
                    self._apply(**json.loads(line))
                self._check()

    def add_report(self, name: str, report: int, score: float, setting: dict[str, str], error: str | None) -> None:
        self._change(name=name, error=error, report=[report, score if math.isfinite(score) else None, setting])

    def end(self, name: str, status: str, error: str | None = None) -> None:
        self._change(name=name, error=error or self.trials.get(name, Entry()).error, status=status)

    def save(self) -> None:
        """After a kill between these two steps, the journal's changes are made again, with the same result."""
        trials = {name: vars(entry) for name, entry in self.trials.items()}
        write_atomically(self._path, json.dumps({"format_version": FORMAT_VERSION, "trials": trials}))
        self._journal.unlink(missing_ok=True)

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
            values = [entry.settings[-1].get(key, "") if entry.settings else "" for key in keys]
            note = " ".join((entry.error or "").split())
            rows.append([str(rank), name, score, entry.status, str(len(entry.scores)), *values, note])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _change(self, **change: Any) -> None:
        if not self._is_appending:  # An earlier start's journal may end within a line.
            self.save()
            self._is_appending = True
        self._apply(**change)
        with self._journal.open("a", encoding="utf-8") as journal:
            journal.write(json.dumps(change) + "\n")

    def _apply(self, name: str, error: str | None, status: str | None = None, report: Any = None) -> None:
        entry = self.trials.setdefault(name, Entry())
        entry.error, entry.status = error, status or entry.status
        if report:
            number, score, setting = report
            entry.scores[number - 1 :], entry.settings[number - 1 :] = [score], [setting]

    def _check(self) -> None:
        """A name becomes a path, so somebody else's record could otherwise point anywhere."""
        for name, entry in self.trials.items():
            texts = [entry.error or "", *(text for setting in entry.settings for text in setting.values())]
            if not (
                re.fullmatch(r"trial-[0-9]{3,9}", name)
                and entry.status in ("unfinished", "finished", "stopped", "failed")
                and all(isinstance(score, int | float | None) for score in entry.scores)
                and all(isinstance(text, str) for text in texts)
            ):
                raise ValueError(f"no sweep wrote its entry {name!r:.80}")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {error}.") from None


def refuse_others_files(root: Path) -> None:
    """Refuse a folder in which a sweep would change a file that no sweep has made there."""
    refuse_links(found := entries_in(root, _WRITTEN))
    # Earlier releases wrote the record only at the first report.
    has_begun = (root / CONFIG_FILE).is_file() and (root / "trial-000" / CONFIG_FILE).is_file()
    if found and not ((root / RECORD_FILE).exists() or (has_begun and stored_conf(found[0]).get("Sweep.space"))):
        raise UserError(
            f"{root} holds {found[0].name}, which no sweep has written there and this one would replace. Choose "
            "another root_dir, or move it away."
        )


def write_conf(root: Path, conf: Conf) -> None:
    """Somebody else's conf stays unsigned, because its choices are judged only as trials take them."""
    is_foreign = any(each.is_foreign for each in bindings_of(conf))
    write_atomically(root / CONFIG_FILE, conf.text() if is_foreign else trust.signed(conf.text()))
