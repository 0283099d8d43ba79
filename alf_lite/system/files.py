"""Write a file atomically: a reader finds it whole or not at all, even if the writer is killed."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, exist_ok: bool = True) -> Iterator[Path]:
    """A hidden file to write, which takes the place of ``path`` only if the block ends without an error.

    Without ``exist_ok``, a name that is taken, before the block or during it, raises ``FileExistsError``.
    """
    if not exist_ok:
        _refuse_existing(path)
    elif path.exists() and not path.is_file():  # Such as /dev/stdout.
        yield path
        return
    path = path.resolve()
    # A fixed name lets the next writer clear what a killed one left. Writers that race need a name each.
    partial = path.with_name(f".partial.{path.name}" if exist_ok else f".{uuid.uuid4().hex}.partial")
    partial.unlink(missing_ok=True)  # A link of that name would be followed.
    try:
        yield partial
        if not exist_ok:
            with contextlib.suppress(OSError):  # Either the name is taken, or this file system has no links.
                return os.link(partial, path)  # Unlike a rename, a link never replaces another writer's file.
            _refuse_existing(path)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def _refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
