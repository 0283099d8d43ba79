"""Take a run folder back to the checkpoint that its run resumes from. What came later is set aside, never deleted."""

import csv
import io
import itertools
import json
import logging
import shutil
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from alf_lite.config.trainer_config import CONFIG_FILE
from alf_lite.context import Run
from alf_lite.errors import UserError
from alf_lite.replay.trajectories import written_after
from alf_lite.storage import run_folder
from alf_lite.storage.checkpointer import Checkpointer
from alf_lite.storage.run_folder import EPISODES_FILE, METRICS_FILE, SET_ASIDE, best_dir, earlier_best_dir
from alf_lite.system.files import replacing

#: A log's bytes, record by record, and whether each was written after the checkpoint.
_Records = Iterator[tuple[bytes, bool]]

_log = logging.getLogger(__name__)


def rewind(root: Path, run: Run) -> None:
    """The newest things go first, so the folder always holds one history. After a kill, the next call goes on."""
    iteration, aside = run.iteration, root / SET_ASIDE / ".partial"
    readers = {root / METRICS_FILE: _metrics, root / EPISODES_FILE: _episodes}
    events = (path for pattern in run_folder.EVENT_FILES for path in root.glob(pattern))
    readers |= dict.fromkeys(sorted(events, reverse=True), _events)  # A name starts with the time of its making.
    logs = {path: cut for path, read in readers.items() if path.is_file() and (cut := _cut(path, read, run))}

    def place(path: Path) -> Path:
        (target := aside / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        return target

    _bring_back_the_best(root, iteration)
    for folder in (each for pattern in run_folder.CHECKPOINT_FOLDERS for each in root.glob(pattern)):
        checkpointer = Checkpointer(folder)
        for step in reversed(checkpointer.steps()):
            if step > iteration:
                checkpointer.move(step, place(folder))
    for present in (root / CONFIG_FILE, root / run_folder.SPECS_FILE):
        later = [path for until, path in run_folder.earlier_versions(present) if until > iteration]
        if later and iteration:
            _copy(later[0], run_folder.earlier_version(present, iteration))
        for path in reversed(later):
            path.rename(place(path))
    for path in written_after(root / run_folder.TRAJECTORIES, iteration):
        path.rename(place(path))
    for path, (kept, has_later) in logs.items():
        if has_later:
            _copy(path, place(path))
        with replacing(path) as partial:
            partial.write_bytes(kept)
    if aside.exists():
        for name in (CONFIG_FILE, run_folder.SETTINGS_FILE, run_folder.SPECS_FILE):
            _copy(root / name, aside / name)
        target = next(path for number in itertools.count(1) if not (path := aside.with_name(str(number))).exists())
        _log.info("what this run did after iteration %d is set aside in %s", iteration, aside.rename(target))


def _bring_back_the_best(root: Path, iteration: int) -> None:
    earlier = Checkpointer(earlier_best_dir(root))
    steps = [step for step in earlier.steps() if step <= iteration]
    if steps and all(step > iteration for step in Checkpointer(best_dir(root)).steps()):
        earlier.move(steps[-1], best_dir(root))


def _copy(source: Path, target: Path) -> None:
    if source.exists() and not target.exists():
        with replacing(target) as partial:
            shutil.copyfile(source, partial)


def _cut(path: Path, read: Callable[[bytes, Run], _Records], run: Run) -> tuple[bytes, bool] | None:
    """What stays of a log, and whether whole records go; or ``None`` if the file can be left as it is."""
    try:
        records = list(read(data := path.read_bytes(), run))
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise UserError(f"{path} has a line that training did not write ({error}). Fix it or move it away.") from None
    kept = b"".join(record for record, is_later in records if not is_later)
    # Appending to a file that has a second name would change that one too.
    is_left = kept == data and (read is _events or path.stat().st_nlink == 1)
    return None if is_left else (kept, any(is_later for _, is_later in records))


def _metrics(data: bytes, run: Run) -> _Records:
    return ((line, json.loads(line)["iteration"] > run.iteration) for line in _whole_lines(data))


def _episodes(data: bytes, run: Run) -> _Records:
    text = io.StringIO(data.decode("utf-8-sig"), newline="")
    header = next(csv.reader(text), [])  # A column's name may hold a line break.
    if header and header[0] != "env_steps":
        raise ValueError("it has no header")
    yield text.getvalue()[: text.tell()].encode(), False
    for line in _whole_lines(text.read().encode()):
        yield line, int(line.partition(b",")[0]) > run.env_steps


def _whole_lines(data: bytes) -> list[bytes]:
    """A line that a crash cut short is left out."""
    return [line for line in data.splitlines(keepends=True) if line.endswith(b"\n") and line.strip()]


def _events(data: bytes, run: Run) -> _Records:
    """A record has a length, an event, and a checksum after each. TensorBoard's readers do not give the bytes."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    start = 0
    while start + 16 <= len(data) and (end := start + 16 + struct.unpack_from("<Q", data, start)[0]) <= len(data):
        try:
            event = Event.FromString(data[start + 12 : end - 4])
        except DecodeError:
            break
        yield data[start:end], event.HasField("summary") and event.step > (run.env_steps or run.iteration)
        start = end
    yield data[start:], False
