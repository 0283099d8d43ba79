"""A sweep's folder: what a sweep may write there. docs/tuning.md lists the files."""

import glob
from pathlib import Path

from alf_lite.checks.errors import UserError
from alf_lite.settings import signing
from alf_lite.settings.conf import Conf, bindings_of
from alf_lite.settings.trainer_config import CONFIG_FILE
from alf_lite.storage.run_folder import SET_ASIDE, write_atomically
from alf_lite.tuning.record import JOURNAL_FILE, RECORD_FILE

BEST_FILE, SCRATCH, TRACEBACK_FILE = "best.gin", ".tune", "error.txt"

_WRITTEN = (
    *(CONFIG_FILE, BEST_FILE, RECORD_FILE, JOURNAL_FILE, SCRATCH, SET_ASIDE, "trial-[0-9]*", ".trial-[0-9]*"),
    *(f"trial-[0-9]*/{name}" for name in (CONFIG_FILE, TRACEBACK_FILE)),
)


def refuse_others_files(root: Path) -> None:
    """Refuse a folder in which a sweep would change a file that no sweep has made there."""
    found = [root / name for pattern in _WRITTEN for name in sorted(glob.glob(pattern, root_dir=root))]
    for link in filter(Path.is_symlink, found):
        raise UserError(f"{link} is a symbolic link, through which a sweep would change other files. Replace it.")
    # Earlier releases wrote the record only at the first report.
    has_begun = (root / CONFIG_FILE).is_file() and (root / "trial-000" / CONFIG_FILE).is_file()
    if found and not ((root / RECORD_FILE).exists() or (has_begun and Conf.stored(found[0]).get("Sweep.space"))):
        raise UserError(
            f"{root} holds {found[0].name}, which no sweep has written there and this one would replace. Choose "
            "another root_dir, or move it away."
        )


def write_conf(root: Path, conf: Conf) -> None:
    """Somebody else's conf stays unsigned, because its choices are judged only as trials take them."""
    is_foreign = any(each.is_foreign for each in bindings_of(conf))
    write_atomically(root / CONFIG_FILE, conf.text() if is_foreign else signing.signed(conf.text()))
