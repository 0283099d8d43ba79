"""``Checkpointer``: atomic, versioned checkpoints that load without running any pickled code."""

import collections
import contextlib
import logging
import os
import pickle
import re
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from alf_lite.config.trainer_config import LATEST_MODEL_VERSION
from alf_lite.context import saved_model_version
from alf_lite.errors import UserError
from alf_lite.storage.migrations import FORMAT_VERSION, check_versions, marked_model_version

_INTERIM, _PARTIAL = "interim", ".partial"

_log = logging.getLogger(__name__)


class _DamagedError(UserError):
    pass


class Checkpointer:
    """Saves objects that have ``state_dict`` and ``load_state_dict`` in folders named ``ckpt-<step>``.

    A folder holds ``model.pt``, ``optimizer.pt`` and, where there is replay, ``replay.pt``.

    Args:
        ckpt_dir: the folder that holds the checkpoints.
        modules: the objects to save, by name.
    """

    def __init__(self, ckpt_dir: str | os.PathLike[str], **modules: Any) -> None:
        self._folder, self._modules = Path(ckpt_dir), modules

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        matches = (re.fullmatch(r"\.?ckpt-(0|-?[1-9][0-9]*)", path.name) for path in self._folder.glob("*ckpt-*"))
        return sorted({int(match[1]) for match in matches if match})

    def has_checkpoint(self, global_step: int | str = "latest") -> bool:
        return bool(self.steps()) if global_step == "latest" else int(global_step) in self.steps()

    def save(self, global_step: int, interim: bool = False) -> None:
        """The checkpoint appears whole or not at all. An ``interim`` one is marked as not worth keeping."""
        self._tidy()
        target, partial = self._path(global_step), self._folder / _PARTIAL
        states = {
            part: {name: _plain(name, each.state_dict()) for name, each in self._members(part).items()}
            for part in ("model", "optimizer", "replay")
        }
        runs = [each._run.model_version for each in self._modules.values() if getattr(each, "_run", None)]
        built_as = min(runs, default=None) or marked_model_version(self._modules.values()) or LATEST_MODEL_VERSION
        versions = {"format_version": FORMAT_VERSION, "model_version": built_as}
        try:
            partial.mkdir(parents=True)
            for part, state in states.items():
                if state or part != "replay":
                    with (partial / f"{part}.pt").open("wb") as file:
                        torch.save({**versions, "state": state}, file)
                        file.flush()
                        os.fsync(file.fileno())
            if interim:
                (partial / _INTERIM).touch()
            if target.exists():
                target.rename(target.with_name(f".{target.name}"))
            partial.rename(target)
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(f"could not write {target}: {cause}. Earlier checkpoints are whole.") from error
        finally:
            self._tidy()

    def load(
        self,
        global_step: int | str = "latest",
        ignored_parameter_prefixes: Sequence[str] = (),
        including_optimizer: bool = True,
        including_replay_buffer: bool = True,
    ) -> int:
        """Restore a checkpoint and return its step. ``"latest"`` is the newest one that is whole.

        Weights whose names start with an ignored prefix, with or without their module's, stay as they are.
        """
        parts = ["model", *["optimizer"] * including_optimizer, *["replay"] * including_replay_buffer]
        candidates = self._candidates(global_step)
        for step in candidates:
            try:
                saved = {part: self._read(step, part) for part in parts}
                break
            except _DamagedError as error:
                if step == candidates[-1]:
                    raise
                _log.warning("%s Trying the checkpoint before it.", error)
        ignored = ignored_parameter_prefixes
        for name, module in self._members("model").items():
            if name not in saved["model"]:
                raise UserError(f"{self._path(step)} holds {list(saved['model'])}, but no {name!r}.")
            if isinstance(module, nn.Module):
                saved["model"][name] = _fitted(self._path(step), name, module, saved["model"][name], ignored)
        for part in parts:
            for name, member in self._members(part).items():
                if name in saved[part]:
                    member.load_state_dict(saved[part][name])
                else:
                    _log.warning("%s holds no %s, which starts afresh.", self._path(step), name)
        return step

    def newest_whole(self) -> int | None:
        """The newest step that can be played: it needs no replay, and may do without its optimizer's part."""
        for step in reversed(self.steps()):
            with contextlib.suppress(_DamagedError):
                for part in ("model", *["optimizer"] * (self._path(step) / "optimizer.pt").exists()):
                    self._read(step, part)
                return step
        return None

    def is_interim(self, global_step: int) -> bool:
        return (self._path(global_step) / _INTERIM).exists()

    def remove(self, global_step: int) -> None:
        """The checkpoint goes whole or not at all."""
        self._tidy()
        shutil.rmtree(self._path(global_step).rename(self._folder / _PARTIAL))

    def move(self, global_step: int, folder: Path) -> None:
        """Hand a checkpoint over to another folder on the same disk."""
        self._tidy()
        folder.mkdir(parents=True, exist_ok=True)
        self._path(global_step).rename(checkpoint_path(folder, global_step))

    def remove_replay(self, global_step: int) -> None:
        """Free the space of a checkpoint's replay; the rest of it stays usable."""
        (self._path(global_step) / "replay.pt").unlink(missing_ok=True)

    def _candidates(self, global_step: int | str) -> list[int]:
        """The steps to try, in order."""
        steps, name = self.steps(), "" if global_step == "latest" else f" {global_step}"
        if not steps:
            raise UserError(f"no checkpoint{name} in {self._folder}. Train first, or check the folder.")
        if not self.has_checkpoint(global_step):
            listed, nearest = ", ".join(map(str, steps)), min(steps, key=lambda step: abs(step - int(global_step)))
            raise UserError(f"no checkpoint{name} in {self._folder}; there are {listed}. The nearest is {nearest}.")
        return steps[::-1] if global_step == "latest" else [int(global_step)]

    def _tidy(self) -> None:
        """Clear up after a save or a removal, which may have been killed."""
        for replaced in list(self._folder.glob(".ckpt-*")):
            if (target := replaced.with_name(replaced.name[1:])).exists():
                shutil.rmtree(replaced, ignore_errors=True)
            else:
                replaced.rename(target)
        for leftover in (_PARTIAL, ".replaced"):  # Earlier releases also used the second.
            shutil.rmtree(self._folder / leftover, ignore_errors=True)

    def _path(self, step: int) -> Path:
        return checkpoint_path(self._folder, step)

    def _members(self, part: str) -> dict[str, Any]:
        members = {}
        for name, module in self._modules.items():
            if part == ("optimizer" if isinstance(module, torch.optim.Optimizer) else "model"):
                members[name] = module
            elif part != "model" and hasattr(module, "checkpoint_parts"):
                members.update({f"{name}/{key}": each for key, each in module.checkpoint_parts(part).items()})
        return members

    def _read(self, step: int, part: str) -> dict[str, Any]:
        path = self._path(step) / f"{part}.pt"
        if part == "replay" and not path.exists():
            return {}
        try:
            # torch does not verify the archive's checksums.
            with zipfile.ZipFile(path) as archive:
                if entry := archive.testzip():
                    raise zipfile.BadZipFile(f"bad checksum in {entry}")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=part == "replay")
            version, state = int(content["format_version"]), dict(content["state"])
            theirs = saved_model_version(content)
        except pickle.UnpicklingError:  # torch's own text advises loading it in a way that would run its code.
            raise _DamagedError(f"{path} is damaged (it holds something other than tensors and numbers).") from None
        except (PermissionError, MemoryError) as error:  # These are no reason to go back to an older checkpoint.
            raise UserError(f"cannot read {path}: {getattr(error, 'strerror', 'out of memory')}.") from None
        except Exception as error:  # Damage to an archive's headers can raise almost anything.
            cause = (str(error) or type(error).__name__).splitlines()[0]
            raise _DamagedError(f"{path} is damaged ({cause}).") from None
        check_versions(path, version, theirs, self._modules.values() if part == "model" else ())
        return state


def _fitted(path: Path, name: str, module: nn.Module, saved: dict[str, Any], ignored: Sequence[str]) -> dict[str, Any]:
    """The state to load into ``module``, after checking that all of it fits."""
    prefixes = (ignored,) if isinstance(ignored, str) else tuple(ignored)

    def wanted(key: str) -> bool:
        return not (key.startswith(prefixes) or f"{name}.{key}".startswith(prefixes))

    own = module.state_dict()
    for key in filter(wanted, {**own, **saved}):
        there, here = (tuple(getattr(state[key], "shape", ())) if key in state else "absent" for state in (saved, own))
        if there != here:
            raise UserError(
                f"{path} does not fit this conf and environment: {key} is {there} in the checkpoint and {here} here."
            )
    return {key: saved[key] if wanted(key) else value for key, value in own.items()}


def _plain(name: str, state: Any) -> Any:
    """``state`` in the types that a weights-only load accepts."""
    if isinstance(state, Mapping):
        return {_plain(name, key): _plain(f"{name}.{key}", value) for key, value in state.items()}
    if isinstance(state, list | tuple | collections.deque):
        return (tuple if isinstance(state, tuple) else list)(_plain(name, item) for item in state)
    if isinstance(state, np.ndarray | np.generic):
        return torch.tensor(state) if isinstance(state, np.ndarray) else state.item()
    if not isinstance(state, torch.Tensor | int | float | str | bytes | None):
        kind = type(state).__name__
        raise UserError(f"{name} is a {kind}; a checkpoint holds tensors, numbers, strings, lists and dicts.")
    return state


def checkpoint_path(folder: Path, step: int) -> Path:
    """While a checkpoint is being replaced, it has a hidden name until the new one has taken its place."""
    path, replaced = folder / f"ckpt-{int(step)}", folder / f".ckpt-{int(step)}"
    return replaced if replaced.exists() and not path.exists() else path
