"""The conf and the specs of a run folder, and the earlier ones that trained its earlier checkpoints."""

import os
from pathlib import Path

from alf_lite.checks.errors import UserError
from alf_lite.settings import signing
from alf_lite.settings.trainer_config import CONFIG_FILE
from alf_lite.storage.checkpointer import Checkpointer
from alf_lite.storage.run_folder import (
    METRICS_FILE,
    SPECS_FILE,
    UNSAVED,
    checkpoint_dir,
    earlier_version,
    earlier_versions,
    write_atomically,
)
from alf_lite.storage.weights import find_checkpoint


def conf_file(root_dir: Path, checkpoint: int | str = "latest") -> Path:
    """The conf that trained that checkpoint."""
    return _version_for(root_dir / CONFIG_FILE, checkpoint)


def specs_file(root_dir: Path, checkpoint: int | str = "latest") -> Path:
    """The specs of the environment that trained that checkpoint."""
    return _version_for(root_dir / SPECS_FILE, checkpoint)


def replace_conf(root_dir: Path, text: str, iteration: int) -> None:
    """Have ``text`` be the conf of the checkpoints after ``iteration``. Those up to it keep theirs.

    It is signed as this user's, so it must come from a conf that has been applied.
    """
    _keep_unless_equal(root_dir / CONFIG_FILE, text, iteration)
    write_atomically(root_dir / CONFIG_FILE, signing.signed(text))


def replace_specs(root_dir: Path, text: str, iteration: int) -> None:
    """The same for the specs."""
    _keep_unless_equal(root_dir / SPECS_FILE, text, iteration)
    write_atomically(root_dir / SPECS_FILE, text)


def refuse_lost_checkpoints(root_dir: str | os.PathLike[str]) -> None:
    """A run that has saved before, and has no checkpoint now, would start again from nothing."""
    logs = Path(root_dir, METRICS_FILE)
    has_logs = logs.is_file() and logs.stat().st_size > 0 and not Path(root_dir, UNSAVED).exists()
    if has_logs and not Checkpointer(checkpoint_dir(root_dir)).has_checkpoint():
        raise UserError(
            f"{root_dir} has the logs of a run, but no checkpoint in {checkpoint_dir(root_dir)} to resume from. Put "
            f"the checkpoints back, choose another root_dir, or remove {logs} to start again."
        )


def _version_for(path: Path, checkpoint: int | str) -> Path:
    folder, step = find_checkpoint(path.parent, checkpoint)
    if not (earlier := earlier_versions(path)):
        return path
    iteration = (Checkpointer(folder).newest_whole() or 0) if step == "latest" else int(step)
    return next((each for until, each in earlier if until >= iteration), path)


def _keep_unless_equal(path: Path, text: str, iteration: int) -> None:
    if iteration and (old := _version_for(path, iteration)).is_file():
        before = old.read_text(encoding="utf-8-sig", errors="replace")
        if signing.unsigned(before) != text:
            write_atomically(earlier_version(path, iteration), before)
