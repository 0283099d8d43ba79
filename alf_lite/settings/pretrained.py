"""The trained runs that come with the package, which ``pretrained:NAME`` names wherever a run folder is read."""

import os
from pathlib import Path

from alf_lite.checks.errors import UserError, did_you_mean
from alf_lite.settings.trainer_config import CONFIG_FILE

FOLDER = Path(__file__).parent.parent / "pretrained"

_PREFIX = "pretrained:"


def run_at(given: str | os.PathLike[str]) -> Path:
    """The folder that a path or such a name stands for."""
    if not os.fspath(given).startswith(_PREFIX):
        return Path(given).expanduser()
    name, known = os.fspath(given).removeprefix(_PREFIX), sorted(each.parent.name for each in FOLDER.glob("*/*.gin"))
    if name not in known:
        raise UserError(f"there is no pretrained run {name!r}, only {', '.join(known)}.{did_you_mean(name, known)}")
    return FOLDER / name


def saved_run_at(given: str | os.PathLike[str]) -> Path:
    """The same, for a folder that must hold a run. It is absolute, since a simulator may change directory."""
    folder = run_at(given)
    if not (folder / CONFIG_FILE).is_file():
        hint = did_you_mean(str(folder), (str(each.parent) for each in folder.parent.glob(f"*/{CONFIG_FILE}")))
        raise UserError(f"{folder} holds no run, and so no checkpoint: it has no {CONFIG_FILE}.{hint}")
    return folder.absolute()


def refuse_training_in(root_dir: str | os.PathLike[str] | None) -> None:
    if root_dir and os.fspath(root_dir).startswith(_PREFIX):
        raise UserError(f"{root_dir} cannot be resumed. Start a new run from it with TrainerConfig.init_from.")
