"""The run folder: where its files lie, and how they are held and replaced. docs/run-folder.md gives the formats."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from alf_lite.checks.errors import UserError

METRICS_FILE = "metrics.jsonl"
SETTINGS_FILE = "settings.json"


def checkpoint_dir(root_dir: str | os.PathLike[str]) -> Path:
    return Path(root_dir, "train", "algorithm")


def best_dir(root_dir: str | os.PathLike[str]) -> Path:
    return Path(root_dir, "train", "best")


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


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden file to write, which takes the place of ``path`` only if the block ends without an error."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        yield path
        return
    path = path.resolve()
    partial = path.with_name(f".partial.{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")
