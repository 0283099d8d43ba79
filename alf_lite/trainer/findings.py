"""``FindingsPrinter``: training diagnoses its own folder now and then, and prints each finding once."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from alf_lite.analysis.diagnosis import Finding, findings_in
from alf_lite.analysis.runs import RunLog, printable
from alf_lite.context import Run
from alf_lite.metrics import exceeded_limits

_log = logging.getLogger(__name__)


class FindingsPrinter:
    """What the folder shows already has been printed before the resume."""

    def __init__(self, root: Path, run: Run) -> None:
        self._root, self._run, self._progress, self._iteration = root, run, run.progress, run.iteration
        self._kinds = {each.kind for each in self._findings()} if run.iteration else set()

    def after(self, line: dict[str, Any]) -> None:
        """It looks at each tenth of the run, when the iterations have doubled, and when the task has been probed."""
        run = self._run
        is_due = run.progress >= min(self._progress + 0.1, 1) or run.iteration >= 2 * self._iteration
        if (is_due and any(name.startswith("vitals/") for name in line)) or "task/action_effect" in line:
            self._progress, self._iteration = run.progress, run.iteration
            for finding in self._findings():
                if finding.kind not in self._kinds:
                    self._kinds.add(finding.kind)
                    _log.warning("%s", printable(str(finding)))

    def _findings(self) -> list[Finding]:
        return findings_in(RunLog(self._root))


def warn_of_exceeded_limits(line: dict[str, Any], limits: Mapping[str, float] | None) -> None:
    """For a run's last line. An evaluation, if it has one, is of the final policy."""
    is_evaluated = line.get("eval_return") is not None
    for key, cost in exceeded_limits(line, limits, is_evaluated).items():
        _log.warning(
            "the limit of %r is not held: the last %s episodes had a mean of %g. Train for longer, or raise the limit.",
            key,
            "evaluation" if is_evaluated else "training",
            cost,
        )
