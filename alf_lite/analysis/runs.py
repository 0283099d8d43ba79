"""``RunLog``: a run folder's metrics and settings, as data; and which runs are seeds of one experiment."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from alf_lite.config import reading
from alf_lite.config.conf import bindings_of
from alf_lite.config.trainer_config import CONFIG_FILE, SEED, run_at, saved_run_at
from alf_lite.errors import UserError, did_you_mean
from alf_lite.padding import PADDED_LENGTHS
from alf_lite.storage.migrations import stored_conf
from alf_lite.storage.run_folder import METRICS_FILE, SETTINGS_FILE, seed_dirs

#: What a curve can be drawn against, and the axis's title.
AXES = {"env_steps": "environment steps", "seconds": "seconds of training", "iteration": "iterations"}
# Seeds of one experiment may differ in these.
_OF_EACH_SEED = (SEED, "TrainerConfig.root_dir", PADDED_LENGTHS)


class RunLog:
    """The run may still be training. A vector counts as its sum, and a line that lacks a number has NaN."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / METRICS_FILE
        with _reading(self._path):
            text = self._path.read_text(encoding="utf-8-sig") if self._path.exists() else ""
            *whole, last = text.split("\n")
            lines = json.loads(f"[{','.join(filter(str.strip, whole))}]")
            with contextlib.suppress(ValueError):  # It may still be being written.
                lines.append(json.loads(last))
            names = dict.fromkeys(name for keys in dict.fromkeys(tuple(line.keys()) for line in lines) for name in keys)
            self.columns = {name: _numbers([line.get(name) for line in lines]) for name in names}
        self.length, self.has_vitals = len(lines), any(name.startswith("vitals/") for name in names)
        self.has_vector_reward = any(isinstance(line.get("return"), list) for line in lines[-1:])

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name] if name in self.columns else np.full(self.length, np.nan)

    def has(self, name: str) -> bool:
        return bool(np.isfinite(self[name]).any())

    def curve(self, axis: str, metric: str) -> np.ndarray:
        """``[N, 2]`` points; there may be none."""
        points = np.stack([self[axis], self[metric]], 1)
        return points[np.isfinite(points).all(1)]

    @functools.cached_property
    def bindings(self) -> dict[str, str]:
        """What its conf binds, as text."""
        return {each.key: reading.written(each.value) for each in bindings_of(stored_conf(self.folder / CONFIG_FILE))}

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The value in force of every parameter. The first release recorded only its conf."""
        if not (path := self.folder / SETTINGS_FILE).exists():
            return self.bindings
        with _reading(path):
            return dict(json.loads(path.read_text(encoding="utf-8-sig"))["settings"])


Groups = dict[str, list[RunLog]]


def grouped(given: Sequence[str | os.PathLike[str]], labels: Sequence[str] = ()) -> Groups:
    """A folder of seeds is one group, and so are runs whose confs differ only in the seed."""
    found: dict[Any, list[RunLog]] = {}
    for folder in {run_at(each).resolve(): each for each in given}.values():
        seeds = [each for each in seed_dirs(run_at(folder)).values() if (each / CONFIG_FILE).is_file()]
        if seeds and not (run_at(folder) / CONFIG_FILE).is_file():
            found[folder] = [*map(RunLog, seeds)]
        else:
            saved_run_at(folder)
            run = RunLog(run_at(folder))
            found.setdefault(frozenset(_shared(run.bindings).items()), []).append(run)
    if labels and not len(labels) == len(set(labels)) == len(found):
        names = ", ".join(_name_of(runs) for runs in found.values())
        raise UserError(f"--labels needs a different label for each of these {len(found)} groups: {names}.")
    groups: Groups = {}
    for index, runs in enumerate(found.values()):
        name = labels[index] if labels else _name_of(runs)
        groups[name if name and name not in groups else str(runs[0].folder)] = runs
    return groups


def _name_of(runs: Sequence[RunLog]) -> str:
    """What the folders' names share or, for the seeds in a folder, that folder's."""
    paths = [run.folder.resolve() for run in runs]
    if len({path.parent for path in paths}) == 1 and all(path.name.startswith("seed-") for path in paths):
        return paths[0].parent.name
    shared = os.path.commonprefix([path.name for path in paths])  # noqa: RUF071, since these are names, not paths
    return shared if len(paths) == 1 else shared.rstrip("-_0123456789")


def differences(groups: Groups) -> dict[str, list[Any]]:
    """Each setting that is not the same in all groups, with each one's value, or ``...`` where it has none."""
    settings = [_shared(runs[0].settings) for runs in groups.values()]
    values = {key: [each.get(key, ...) for each in settings] for key in sorted(set().union(*settings))}
    return {key: own for key, own in values.items() if any(each != own[0] for each in own)}


def steps_axis(groups: Groups) -> str:
    """Runs on a dataset take no step, so their iterations stand in for steps."""
    runs = [run for runs in groups.values() for run in runs if run.length]
    return "iteration" if runs and not any(np.nan_to_num(run["env_steps"]).any() for run in runs) else "env_steps"


def require_metric(groups: Groups, metric: str) -> None:
    """Some run of each group must have a value of it."""
    for runs in groups.values():
        if not any(run.has(metric) for run in runs):
            known = {name for run in runs for name in run.columns} - {metric}
            raise UserError(f"{runs[0].folder / METRICS_FILE} has no value of {metric!r}.{did_you_mean(metric, known)}")


def printable(name: str) -> str:
    """A folder's name may hold control characters, or bytes that are no text."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in name)


def _shared(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _OF_EACH_SEED}


def _numbers(values: list[Any]) -> np.ndarray:
    def number(value: Any) -> float:
        return (
            math.fsum(map(number, value))
            if isinstance(value, list)
            else value
            if isinstance(value, int | float)
            else math.nan
        )

    is_plain = set(map(type, values)) <= {int, float, type(None)}
    return np.array(values if is_plain else [*map(number, values)], float)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, AttributeError, TypeError, RecursionError, OverflowError) as error:
        raise UserError(f"{path} has a line that training did not write ({error}).") from None
