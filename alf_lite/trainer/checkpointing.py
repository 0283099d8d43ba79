"""When a run writes a checkpoint, and which ones it keeps."""

import itertools
import math
import time
from pathlib import Path
from typing import Any

from torch import Tensor

from alf_lite import nest
from alf_lite.algorithm import Algorithm, run_of
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.errors import UserError
from alf_lite.metrics import metric_in
from alf_lite.storage.checkpointer import Checkpointer, checkpoint_path
from alf_lite.storage.run_folder import UNSAVED, best_dir, checkpoint_dir, earlier_best_dir, learner_dir
from alf_lite.storage.weights import WeightsAndCounters
from alf_lite.trainer.logging import RunLogger
from alf_lite.transformers import RunningMoments

# The newest checkpoint may turn out to be damaged, so the one before it stays complete too.
_COMPLETE = 2


class Saver:
    """``num_checkpoints`` are spread over the run, and ``checkpoint_interval`` adds more.

    Interim ones, on a clock, last until two newer ones exist.
    """

    def __init__(self, root_dir: str, algorithm: Algorithm, logger: RunLogger) -> None:
        self._root, self._algorithm, self._run, self._logger = root_dir, algorithm, run_of(algorithm), logger
        self._checkpointer = Checkpointer(checkpoint_dir(root_dir), algorithm=algorithm)
        self._saved_share, self._saved_at, self._saved_iteration = self._share, time.monotonic(), self._run.iteration
        self.best = BestKeeper(root_dir, algorithm, logger) if self._run.config.keep_best else None
        #: The latest iteration that has a checkpoint, or whose saving has failed.
        self.tried_iteration = self._run.iteration

    def save_if_due(self) -> Path | None:
        config = self._run.config
        is_counted = config.checkpoint_interval and self._run.iteration % config.checkpoint_interval == 0
        if is_counted or self._run.progress >= 1 or self._saved_share < self._share < config.num_checkpoints:
            return self.save()
        return self.save(interim=True) if 0 < config.checkpoint_seconds <= time.monotonic() - self._saved_at else None

    def save(self, interim: bool = False) -> Path | None:
        """Returns the checkpoint's folder, unless this iteration had one already."""
        run, checkpointer = self._run, self._checkpointer
        if run.iteration == self._saved_iteration:
            return None
        self.tried_iteration = run.iteration
        refuse_diverged(self._algorithm)
        self._logger.flush()
        checkpointer.save(run.iteration, interim)
        self._saved_share, self._saved_at, self._saved_iteration = self._share, time.monotonic(), run.iteration
        steps = [step for step in checkpointer.steps() if step <= run.iteration]
        for age, step in enumerate(reversed(steps)):
            outdated = age >= (1 if run.progress >= 1 else _COMPLETE) and checkpointer.is_interim(step)
            if outdated or 0 < run.config.keep_checkpoints <= age:
                checkpointer.remove(step)
            elif age >= _COMPLETE:
                checkpointer.remove_replay(step)
        Path(self._root, UNSAVED).unlink(missing_ok=True)
        if self.best:
            self.best.prune()
        return checkpoint_path(checkpoint_dir(self._root), run.iteration)

    def save_early(self) -> Path | None:
        """An interim checkpoint, before a long evaluation. A regular one that is due in this iteration replaces it."""
        before = self._saved_share, self._saved_iteration
        path = None if self.tried_iteration == self._run.iteration else self.save(interim=True)
        self._saved_share, self._saved_iteration = before
        return path

    @property
    def _share(self) -> int:
        return int(self._run.progress * self._run.config.num_checkpoints + 1e-9)


class ReplaySaver:
    """The replay of a learner other than the first, which has all else in common with that one."""

    def __init__(self, root_dir: str, algorithm: Algorithm) -> None:
        run = run_of(algorithm)
        self._algorithm, self._run, self.tried_iteration = algorithm, run, run.iteration
        self._checkpointer = Checkpointer(learner_dir(root_dir, run.learners.rank), algorithm=self)

    def save(self, interim: bool = False) -> None:
        if self.tried_iteration != self._run.iteration and self.checkpoint_parts("replay"):
            self.tried_iteration = self._run.iteration
            self._checkpointer.save(self._run.iteration)
            for step in self._checkpointer.steps()[:-_COMPLETE]:
                self._checkpointer.remove(step)

    def load(self) -> None:
        """A learner that is new to the run keeps the first one's."""
        if self._checkpointer.has_checkpoint():
            self._checkpointer.load()

    def checkpoint_parts(self, part: str) -> dict[str, Any]:
        return self._algorithm.checkpoint_parts(part) if part == "replay" else {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The weights are the first learner's."""


def refuse_diverged(algorithm: Algorithm) -> None:
    """Weights, the optimizers' moments and the normalisers' statistics must all be finite."""
    moments = algorithm.checkpoint_parts("optimizer").get("moments")
    named = [*algorithm.named_parameters(), *nest.flatten_with_paths(moments and moments.state_dict(), "optimizer")]
    for prefix, module in algorithm.named_modules():
        named += module.named_buffers(prefix) if isinstance(module, RunningMoments) else ()
    for name, values in named:
        if isinstance(values, Tensor) and not (values.to_dense() if values.is_sparse else values).isfinite().all():
            raise UserError(
                f"training diverged: {name} is not finite. Check the size of the rewards and observations, lower "
                "the learning rate, or use --debug."
            )


def metric_to_maximise(config: TrainerConfig) -> str:
    """What ``keep_best`` names; for ``True``, the return of evaluation where there is any, else that of training."""
    name = config.keep_best if isinstance(config.keep_best, str) else "eval_return" if config.evaluate else "return"
    if not config.evaluate and (name.startswith("eval_") or (config.dataset and name == "return")):
        raise UserError(f"TrainerConfig.keep_best = {config.keep_best!r} needs TrainerConfig.evaluate = True here.")
    return name


class BestKeeper:
    """Keeps weights, statistics and counters, with the score, in one checkpoint. A vector counts as its sum.

    A beaten one stays in another folder while the run could resume from a checkpoint at which it was the best.
    """

    def __init__(self, root_dir: str, algorithm: Algorithm, logger: RunLogger) -> None:
        self._algorithm, self._run, self._root, self._folder = (
            algorithm,
            run_of(algorithm),
            root_dir,
            best_dir(root_dir),
        )
        self._logger, self._metric, self._score = logger, metric_to_maximise(self._run.config), -math.inf
        if (saved := Checkpointer(self._folder, best=self)).has_checkpoint():
            try:
                saved.load()
            except UserError as error:
                raise UserError(f"{error} To resume without the best weights so far, remove {self._folder}.") from None

    def keep_if_best(self, metrics: dict[str, Any]) -> None:
        score = metric_in(metrics, self._metric, "TrainerConfig.keep_best")
        if score > self._score:
            refuse_diverged(self._algorithm)
            self._logger.write_record()
            self._score = score
            checkpointer = Checkpointer(
                self._folder, algorithm=WeightsAndCounters(self._algorithm, self._run), best=self
            )
            checkpointer.save(self._run.iteration)
            for step in checkpointer.steps()[:-1]:
                checkpointer.move(step, earlier_best_dir(self._root))
            self.prune()

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._metric, "score": self._score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._score = state["score"] if state["metric"] == self._metric else -math.inf

    def prune(self) -> None:
        earlier, resumable = (
            Checkpointer(earlier_best_dir(self._root)),
            Checkpointer(checkpoint_dir(self._root)).steps(),
        )
        for step, beaten_at in itertools.pairwise([*earlier.steps(), *Checkpointer(self._folder).steps()[:1]]):
            if not any(step <= each < beaten_at for each in resumable):
                earlier.remove(step)
