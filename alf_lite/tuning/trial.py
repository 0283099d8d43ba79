"""``Trial``: one setting, trained in an ordinary run folder for each seed. The folders hold all of its state."""

import contextlib
import shutil
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from alf_lite.runtime.metrics import metric_in
from alf_lite.settings.conf import Conf
from alf_lite.settings.trainer_config import CONFIG_FILE, SEED, TrainerConfig
from alf_lite.storage.checkpointer import Checkpointer
from alf_lite.storage.run_folder import checkpoint_dir, write_atomically
from alf_lite.storage.run_record import UNSAVED, replace_conf
from alf_lite.tuning.inner_trainer import InnerTrainer
from alf_lite.tuning.space import Setting
from alf_lite.tuning.sweep import Sweep


class Trial:
    def __init__(self, sweep: Sweep, root: Path, name: str) -> None:
        self._sweep, self.name = sweep, name
        self.folders = [root / (f"{name}-seed-{seed}" if seed else name) for seed in range(sweep.num_seeds)]
        self._trainers: list[InnerTrainer] = []

    def create(self, conf: Conf) -> None:
        """Write the folders that do not exist yet. Seeds count up from the conf's."""
        for index, folder in enumerate(self.folders):
            if not (folder / CONFIG_FILE).exists():
                own = conf.without("Sweep")
                own.bind(SEED, conf.get(SEED) + index)
                folder.mkdir(parents=True, exist_ok=True)
                write_atomically(folder / CONFIG_FILE, own.text())

    def conf(self) -> Conf:
        return Conf(self.folders[0] / CONFIG_FILE)

    def setting(self) -> Setting:
        conf = self.conf()
        return {key: conf.get(key) for key in self._sweep.space}

    def train_until(self, progress: float) -> float:
        """Train every seed that far, and save; returns their mean score, or NaN before any episode has ended."""
        for folder in self.folders[len(self._trainers) :]:
            if not checkpoint_dir(folder).exists():  # A trial of format version 1 has no marker for this.
                (folder / UNSAVED).touch()
            with Conf(folder / CONFIG_FILE).applied():
                self._trainers.append(InnerTrainer(TrainerConfig(str(folder))))
        for trainer in self._trainers:
            trainer.train_until(progress)
            trainer.save()
        return statistics.fmean(self._score(trainer.metrics()) for trainer in self._trainers)

    def copy_to(self, target: Path) -> None:
        for index, folder in enumerate(self.folders):
            shutil.copytree(folder, target / str(index), ignore=shutil.ignore_patterns("trajectories"))

    def become_mutant_of(self, copy: Path, rng: np.random.Generator) -> None:
        """Take another trial's weights, optimizer state and logs, then mutate its setting."""
        self.close()
        sweep, parent = self._sweep, Conf(copy / "0" / CONFIG_FILE)
        setting = {key: parent.get(key) for key in sweep.space}
        setting = sweep.whole_space.mutated(setting, sweep.factors, sweep.resample_probability, rng)
        for index, folder in enumerate(self.folders):
            new, old = (folder.with_name(f".{folder.name}.{age}") for age in ("new", "old"))
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)
            shutil.copytree(copy / str(index), new)
            iteration = max(Checkpointer(checkpoint_dir(new)).steps(), default=0)
            replace_conf(new, sweep.trial_conf(Conf(new / CONFIG_FILE), setting).text(), iteration)
            folder.rename(old)
            new.rename(folder)
            shutil.rmtree(old)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            while self._trainers:
                stack.callback(self._trainers.pop().close)

    def _score(self, metrics: dict[str, Any]) -> float:
        return metric_in(metrics, self._sweep.metric, "Sweep.metric")
