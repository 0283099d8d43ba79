"""The run folder: where its files lie, and how a run holds them. docs/run-folder.md gives the formats."""

import codecs
import contextlib
import glob
import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from alf_lite.config.trainer_config import CONFIG_FILE, SEED
from alf_lite.errors import UserError

METRICS_FILE = "metrics.jsonl"
EPISODES_FILE = "episodes.csv"
SETTINGS_FILE = "settings.json"
SPECS_FILE = "specs.txt"
CHOICES_FILE = "choices.gin"
#: This file lies in the folder of a run that has not saved yet.
UNSAVED = ".unsaved"
TRAJECTORIES = "trajectories"
SET_ASIDE = "set-aside"
EVENT_FILES = ("train/events.out.tfevents.*", "eval/events.out.tfevents.*")
CHECKPOINT_FOLDERS = ("train/algorithm", "train/best", "train/best/earlier", "train/learners/*")

# The folders that a run writes in, and all that it writes, moves or deletes.
_FOLDERS = ("train", "eval", "train/learners", *CHECKPOINT_FOLDERS, TRAJECTORIES, SET_ASIDE, "wandb")
_WRITTEN = (
    *(CONFIG_FILE, SETTINGS_FILE, SPECS_FILE, CHOICES_FILE, METRICS_FILE, EPISODES_FILE, UNSAVED),
    *("config-until-*.gin", "specs-until-*.txt"),
    *("wandb_run.txt", "mlflow_run.txt", f"{TRAJECTORIES}/episode-*", *EVENT_FILES),
    *(f"{folder}/*" for folder in (*CHECKPOINT_FOLDERS, SET_ASIDE)),
)
# How these files begin when a run of any release has written them. A log is empty at first.
_BEGINNINGS = {
    SETTINGS_FILE: rb'\{\s*"settings": ?\{.*"TrainerConfig\.',
    METRICS_FILE: rb'\Z|\{"iteration": \d+, "env_steps": \d+, "seconds": ',
    EPISODES_FILE: rb"\Z|env_steps,env_id,return,length\b",
    CONFIG_FILE: rb".*^" + SEED.encode() + rb" = \d+$",
}


def checkpoint_dir(root_dir: str | os.PathLike[str]) -> Path:
    return Path(root_dir, "train", "algorithm")


def best_dir(root_dir: str | os.PathLike[str]) -> Path:
    return Path(root_dir, "train", "best")


def earlier_best_dir(root_dir: str | os.PathLike[str]) -> Path:
    return best_dir(root_dir) / "earlier"


def learner_dir(root_dir: str | os.PathLike[str], rank: int) -> Path:
    return Path(root_dir, "train", "learners", str(rank))


def seed_dir(root_dir: str | os.PathLike[str], seed: int | str) -> Path:
    return Path(root_dir, f"seed-{seed}")


def seed_dirs(root_dir: str | os.PathLike[str]) -> dict[int, Path]:
    """The folders that ``train --seeds`` has made there, by seed. Some may not have started."""
    named = ((each.name.removeprefix("seed-"), each) for each in Path(root_dir).glob("seed-*") if each.is_dir())
    return dict(sorted((int(seed), each) for seed, each in named if re.fullmatch(r"0|[1-9][0-9]*", seed)))


def earlier_version(path: Path, until: int | str) -> Path:
    """Where the conf or the specs of the checkpoints up to that iteration are kept, once they have been replaced."""
    return path.with_stem(f"{path.stem}-until-{until}")


def earlier_versions(path: Path) -> list[tuple[int, Path]]:
    """Oldest first, each with its last iteration."""
    named = ((each.stem.rpartition("-")[2], each) for each in path.parent.glob(earlier_version(path, "*").name))
    return sorted((int(until), each) for until, each in named if until.isdecimal())


def holds_run(root_dir: str | os.PathLike[str]) -> bool:
    """Whether a run has started in that folder. A conf alone is no sign of that, since users write those too."""
    root = Path(root_dir)
    if (root / UNSAVED).exists() or any(checkpoint_dir(root).glob("*ckpt-*/model.pt")):
        return True
    present = [root / name for name in _BEGINNINGS if (root / name).exists()]
    return any(path.name != CONFIG_FILE for path in present) and all(map(_is_a_runs, present))


def refuse_others_files(root_dir: str | os.PathLike[str]) -> None:
    """Refuse a folder in which training would change a file that no run has made there."""
    root = Path(root_dir)
    folders, written = entries_in(root, _FOLDERS), entries_in(root, _WRITTEN)
    refuse_links([*folders, *written, *root.glob(f"{SET_ASIDE}/.partial/**/*")])
    if holds_run(root):  # The first release wrote no settings.
        written = [path for path in written if path.name == SETTINGS_FILE and not _is_a_runs(path)]
    if others := [*itertools.filterfalse(Path.is_dir, folders), *written]:
        names = ", ".join(str(path.relative_to(root)) for path in others[:3]) + " and more" * (len(others) > 3)
        raise UserError(
            f"{root} holds {names}, which no run has written there and training would replace. Choose another "
            "root_dir, or move those files away."
        )


def entries_in(root: Path, patterns: Iterable[str]) -> list[Path]:
    """``Path.glob`` would pass over a link that leads nowhere."""
    found = (name for pattern in patterns for name in sorted(glob.glob(pattern, root_dir=root, include_hidden=True)))
    return [root / name for name in found]


def refuse_links(paths: Iterable[Path]) -> None:
    for link in filter(Path.is_symlink, paths):
        raise UserError(
            f"{link} is a symbolic link, through which training would change other files. Put what it points to in "
            "its place. The root_dir itself may be a link."
        )


def _is_a_runs(path: Path) -> bool:
    if path.is_file():
        with contextlib.suppress(OSError), path.open("rb") as file:
            beginning = file.read(2**20).removeprefix(codecs.BOM_UTF8)
            return bool(re.match(_BEGINNINGS[path.name], beginning, re.DOTALL | re.MULTILINE))
    return False


@contextlib.contextmanager
def locked(root_dir: str) -> Iterator[None]:
    """Make the folder, and hold it against other trainers. The lock dies with its process."""
    if os.name != "posix":
        raise UserError("training needs Linux or macOS. On Windows, use WSL.")
    import fcntl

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
