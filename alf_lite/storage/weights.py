"""The weights of a saved run, and the conf and the specs that trained each of its checkpoints."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from alf_lite.config import trust
from alf_lite.config.trainer_config import CONFIG_FILE, run_at
from alf_lite.context import Run
from alf_lite.errors import UserError, did_you_mean
from alf_lite.storage import run_folder
from alf_lite.storage.checkpointer import Checkpointer, checkpoint_path
from alf_lite.storage.run_folder import METRICS_FILE, SPECS_FILE, UNSAVED, best_dir, checkpoint_dir
from alf_lite.system.files import write_atomically

_log = logging.getLogger(__name__)


class WeightsAndCounters:
    """For ``Checkpointer``: an algorithm without its optimizers and its replay, or with ``None`` the counters alone."""

    def __init__(self, algorithm: nn.Module | None, run: Run) -> None:
        self._algorithm, self._run = algorithm, run

    def state_dict(self) -> dict[str, Any]:
        return self._algorithm.state_dict() if self._algorithm else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._algorithm:
            self._algorithm.load_state_dict(state)

    def modules(self) -> Iterable[nn.Module]:
        return self._algorithm.modules() if self._algorithm else ()

    def checkpoint_parts(self, part: str) -> dict[str, Any]:
        return {"run": self._run} if part == "optimizer" else {}


def find_checkpoint(root_dir: str | os.PathLike[str], name: int | str) -> tuple[Path, int | str]:
    """The folder and the step for ``Checkpointer`` of ``"latest"``, ``"best"`` or an iteration."""
    root_dir = run_at(root_dir)
    if name == "best":
        if not Checkpointer(best_dir(root_dir)).has_checkpoint():
            raise UserError(f"{root_dir} has no best checkpoint. Use 'latest', or train with TrainerConfig.keep_best.")
        return best_dir(root_dir), "latest"
    if name != "latest" and not re.fullmatch(r"-?\d+(\.0)?", str(name)):
        steps = [str(step) for step in Checkpointer(checkpoint_dir(root_dir)).steps()]
        hint = did_you_mean(str(name).removeprefix("ckpt-"), ["latest", "best", *steps])
        raise UserError(f"a checkpoint is 'latest', 'best' or an iteration ({', '.join(steps)}), not {name!r}.{hint}")
    return checkpoint_dir(root_dir), name if name == "latest" else int(float(name))


def load_weights(
    root_dir: str | os.PathLike[str], algorithm: nn.Module, name: int | str = "latest", ignored: Sequence[str] = ()
) -> int:
    """Returns the checkpoint's iteration. Weights whose names start with an ``ignored`` prefix stay as they are.

    The algorithm's schedules are put where they were then, unless the optimizer's part has been taken out.
    """
    folder, step = find_checkpoint(root_dir, name)
    if step == "latest" and (whole := (saved := Checkpointer(folder)).newest_whole()) is not None:
        step = whole
        for damaged in (checkpoint_path(folder, each) for each in saved.steps() if each > whole):
            _log.warning("%s is damaged. Trying the checkpoint before it.", damaged)
    iteration = _load(folder, step, algorithm, ignored)
    if (run := getattr(algorithm, "_run", None)) and (checkpoint_path(folder, iteration) / "optimizer.pt").exists():
        Checkpointer(folder, algorithm=WeightsAndCounters(None, run)).load(iteration, including_replay_buffer=False)
    return iteration


def _load(folder: Path, step: int | str, algorithm: nn.Module, ignored: Sequence[str] = ()) -> int:
    checkpointer = Checkpointer(folder, algorithm=algorithm)
    return checkpointer.load(step, ignored, including_optimizer=False, including_replay_buffer=False)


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
    _replace(root_dir / CONFIG_FILE, trust.signed(text), iteration)


def replace_specs(root_dir: Path, text: str, iteration: int) -> None:
    """The same for the specs."""
    _replace(root_dir / SPECS_FILE, text, iteration)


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
    if not (earlier := run_folder.earlier_versions(path)):
        return path
    iteration = (Checkpointer(folder).newest_whole() or 0) if step == "latest" else int(step)
    return next((each for until, each in earlier if until >= iteration), path)


def _replace(path: Path, text: str, iteration: int) -> None:
    if iteration and (old := _version_for(path, iteration)).is_file():
        before = old.read_text(encoding="utf-8-sig", errors="replace")
        if trust.unsigned(before) != trust.unsigned(text):
            write_atomically(run_folder.earlier_version(path, iteration), before)
    write_atomically(path, text)
