"""The trained runs that come with the package, which ``pretrained:NAME`` names wherever a run folder is read."""

import os
from pathlib import Path

from alf_lite.checks.errors import UserError, did_you_mean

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


def refuse_training_in(root_dir: str | os.PathLike[str] | None) -> None:
    if root_dir and os.fspath(root_dir).startswith(_PREFIX):
        raise UserError(f"{root_dir} cannot be resumed. Start a new run from it with TrainerConfig.init_from.")
