"""``Trial``: one setting, trained in an ordinary run folder for each seed. The folders hold all of its state."""

import contextlib
import itertools
import os
import shutil
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from alf_lite.config.arguments import only_warning
from alf_lite.config.conf import Conf, refuse_missing
from alf_lite.config.gin_state import KeptBindings
from alf_lite.config.trainer_config import CONFIG_FILE, SEED, TrainerConfig
from alf_lite.metrics import metric_in
from alf_lite.storage.checkpointer import Checkpointer
from alf_lite.storage.run_folder import SET_ASIDE, TRAJECTORIES, UNSAVED, checkpoint_dir, refuse_others_files
from alf_lite.storage.weights import replace_conf
from alf_lite.system.files import write_atomically
from alf_lite.system.seeds import ForkedGenerators
from alf_lite.trainer.rl_trainer import RLTrainer
from alf_lite.tuning.sweep import Setting, Sweep


class InnerTrainer:
    """Its random streams and gin bindings are its own, so it neither disturbs nor depends on whatever drives it."""

    def __init__(self, config: TrainerConfig) -> None:
        self._generators, self._resources = ForkedGenerators(), contextlib.ExitStack()
        with self._generators:
            self._trainer = RLTrainer(config)
            self._resources.enter_context(self._trainer.started())
        self._bindings = KeptBindings(lambda configurable: True)

    @property
    def progress(self) -> float:
        return self._trainer.progress()

    def train_until(self, progress: float = 1.0, most_iterations: float = float("inf")) -> None:
        with self._generators, self._bindings.applied():
            while self.progress < progress and most_iterations > 0:
                self._trainer.train_iter()
                most_iterations -= 1

    def metrics(self) -> dict[str, Any]:
        """With a fresh evaluation, if the conf asks for any."""
        with self._generators, self._bindings.applied():
            return {**self._trainer.evaluate(), **self._trainer.metrics()}

    def save(self) -> None:
        self._trainer.save()

    def close(self) -> None:
        self._resources.close()


class Trial:
    """Its conf is the sweep's with its setting. A folder's conf is read only for that setting, and never applied."""

    _conf: Conf

    def __init__(self, sweep: Sweep, root: Path, name: str) -> None:
        self._sweep, self.name = sweep, name
        self.folders = [root / (f"{name}-seed-{seed}" if seed else name) for seed in range(sweep.num_seeds)]
        self._trainers: list[InnerTrainer] = []

    def create(self, conf: Conf) -> None:
        """Take that conf, and write the folders that do not exist yet."""
        self._conf = conf
        for index, folder in enumerate(self.folders):
            if is_new := not (folder / CONFIG_FILE).exists():
                refuse_others_files(folder)
                folder.mkdir(parents=True, exist_ok=True)
            if not checkpoint_dir(folder).exists():
                (folder / UNSAVED).touch()
            if is_new:
                write_atomically(folder / CONFIG_FILE, self._conf_of_seed(index).text())

    def setting(self) -> Setting:
        return self._sweep.setting_in(self.folders[0] / CONFIG_FILE)

    def train_until(self, progress: float) -> float:
        """Train every seed that far, and save; returns their mean score, or NaN before any episode has ended."""
        for index in range(len(self._trainers), len(self.folders)):
            with self._conf_of_seed(index).applied():
                self._trainers.append(InnerTrainer(TrainerConfig(str(self.folders[index]))))
        for trainer in self._trainers:
            trainer.train_until(progress)
            trainer.save()
        return statistics.fmean(self._score(trainer.metrics()) for trainer in self._trainers)

    def copy_to(self, target: Path) -> None:
        for index, folder in enumerate(self.folders):
            ignored = shutil.ignore_patterns(TRAJECTORIES, SET_ASIDE)
            shutil.copytree(folder, target / str(index), symlinks=True, ignore=ignored)

    def become_mutant_of(self, copy: Path, rng: np.random.Generator) -> None:
        """Take another trial's weights, optimizer state and logs, then mutate its setting."""
        self.close()
        sweep, setting = self._sweep, self._sweep.setting_in(copy / "0" / CONFIG_FILE)
        setting = sweep.whole_space.mutated(setting, sweep.factors, sweep.resample_probability, rng)
        self._conf = sweep.trial_conf(self._conf, setting)
        with only_warning(of_kinds=False), self._conf.applied():  # Nothing that would be refused may be signed.
            refuse_missing()
        for index, folder in enumerate(self.folders):
            new = folder.with_name(f".{folder.name}.new")
            shutil.rmtree(new, ignore_errors=True)
            shutil.copytree(copy / str(index), new, symlinks=True)
            iteration = max(Checkpointer(checkpoint_dir(new)).steps(), default=0)
            replace_conf(new, self._conf_of_seed(index).text(), iteration)
            places = (folder.parent / SET_ASIDE / f"{folder.name}-{count}" for count in itertools.count(1))
            old = next(each for each in places if not each.exists())
            os.renames(folder, old)
            new.rename(folder)
            # A population gives up its worst weights at each report, which would soon fill a disk.
            for checkpoint in checkpoint_dir(old).glob("ckpt-*"):
                shutil.rmtree(checkpoint)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            while self._trainers:
                stack.callback(self._trainers.pop().close)

    def _conf_of_seed(self, index: int) -> Conf:
        """Seeds count up from the conf's."""
        own = self._conf.without("Sweep")
        own.bind(SEED, self._conf.get(SEED) + index)
        return own

    def _score(self, metrics: dict[str, Any]) -> float:
        return metric_in(metrics, self._sweep.metric, "Sweep.metric")
