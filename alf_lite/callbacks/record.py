"""``RecordKeeper``: when a run writes its conf, its settings and its specs."""

import json
from pathlib import Path
from typing import Any

from alf_lite.callbacks.callback import Callback
from alf_lite.runtime.run import Run
from alf_lite.settings import record
from alf_lite.settings.trainer_config import CONFIG_FILE
from alf_lite.storage.run_folder import SETTINGS_FILE, UNSAVED, write_atomically
from alf_lite.storage.run_record import replace_conf, replace_specs
from alf_lite.storage.stored_specs import StoredSpecs


class RecordKeeper(Callback):
    """A new run writes them at once. One that resumes keeps the old ones until it has trained, or is about to save."""

    def __init__(self, root_dir: str, run: Run, conf_text: str, settings: dict[str, Any]) -> None:
        self._root, self._run, self._conf_text, self._settings = Path(root_dir), run, conf_text, settings
        self._resumed_at, self._is_written = run.iteration, False
        if not run.iteration:
            (self._root / UNSAVED).touch()
        if not (run.iteration and (self._root / CONFIG_FILE).exists()):
            self.write()

    def on_iteration(self, trainer: Any) -> None:
        if not self._run.warming_up:
            self.write()

    def on_checkpoint(self, trainer: Any, path: Path) -> None:
        (self._root / UNSAVED).unlink(missing_ok=True)

    def write(self) -> None:
        if not self._is_written:
            replace_conf(self._root, self._conf_text, self._resumed_at)
            replace_specs(self._root, StoredSpecs.of(self._run.env).text(), self._resumed_at)
            used = {"settings": self._settings, "versions": record.versions()}
            write_atomically(self._root / SETTINGS_FILE, json.dumps(used, indent=1) + "\n")
            self._is_written = True
