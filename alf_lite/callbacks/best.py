"""``BestKeeper``: the checkpoint with the highest value of a metric."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from alf_lite.callbacks.callback import Callback
from alf_lite.callbacks.saving import refuse_diverged
from alf_lite.checks.errors import UserError
from alf_lite.runtime.metrics import metric_in
from alf_lite.runtime.run import Run
from alf_lite.settings.trainer_config import TrainerConfig
from alf_lite.storage.checkpointer import Checkpointer
from alf_lite.storage.run_folder import best_dir, checkpoint_dir, earlier_best_dir
from alf_lite.storage.weights import WeightsAndCounters


def metric_to_maximise(config: TrainerConfig) -> str:
    """What ``keep_best`` names; for ``True``, the return of evaluation where there is any, else that of training."""
    name = config.keep_best if isinstance(config.keep_best, str) else "eval_return" if config.evaluate else "return"
    if not config.evaluate and (name.startswith("eval_") or (config.dataset and name == "return")):
        raise UserError(f"TrainerConfig.keep_best = {config.keep_best!r} needs TrainerConfig.evaluate = True here.")
    return name


class BestKeeper(Callback):
    """Keeps weights, statistics and counters, with the score, in one checkpoint. A vector counts as its sum.

    A beaten one stays in another folder while the run could resume from a checkpoint at which it was the best.
    """

    def __init__(self, root_dir: str, algorithm: nn.Module, run: Run, before_saving: Callable[[], None]) -> None:
        self._algorithm, self._run, self._root, self._folder = algorithm, run, root_dir, best_dir(root_dir)
        self._before_saving = before_saving
        self._metric, self._score = metric_to_maximise(run.config), -math.inf

    def on_start(self, trainer: Any) -> None:
        if (saved := Checkpointer(self._folder, best=self)).has_checkpoint():
            try:
                saved.load()
            except UserError as error:
                raise UserError(f"{error} To resume without the best weights so far, remove {self._folder}.") from None

    def on_metrics(self, trainer: Any, metrics: dict[str, Any]) -> None:
        score = metric_in(metrics, self._metric, "TrainerConfig.keep_best")
        if score > self._score:
            refuse_diverged(self._algorithm)
            self._before_saving()
            self._score = score
            checkpointer = Checkpointer(
                self._folder, algorithm=WeightsAndCounters(self._algorithm, self._run), best=self
            )
            checkpointer.save(self._run.iteration)
            for step in checkpointer.steps()[:-1]:
                checkpointer.move(step, earlier_best_dir(self._root))
            self._prune()

    def on_checkpoint(self, trainer: Any, path: Path) -> None:
        self._prune()

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._metric, "score": self._score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._score = state["score"] if state["metric"] == self._metric else -math.inf

    def _prune(self) -> None:
        earlier, resumable = (
            Checkpointer(earlier_best_dir(self._root)),
            Checkpointer(checkpoint_dir(self._root)).steps(),
        )
        for step, beaten_at in itertools.pairwise([*earlier.steps(), *Checkpointer(self._folder).steps()[:1]]):
            if not any(step <= each < beaten_at for each in resumable):
                earlier.remove(step)
