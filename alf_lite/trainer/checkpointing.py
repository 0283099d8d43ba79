"""When a run writes a checkpoint, which ones it keeps, and how it resumes."""

import itertools
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from alf_lite import context, nest
from alf_lite.algorithm import Algorithm, run_of
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.errors import UserError
from alf_lite.metrics import exceeded_limits, metric_in
from alf_lite.storage.checkpointer import Checkpointer, checkpoint_path
from alf_lite.storage.run_folder import UNSAVED, best_dir, checkpoint_dir, earlier_best_dir, learner_dir
from alf_lite.storage.weights import WeightsAndCounters, refuse_lost_checkpoints
from alf_lite.trainer.logging import RunLogger
from alf_lite.training.loop import TrainingLoop
from alf_lite.transformers import RunningMoments

# The newest checkpoint may turn out to be damaged, so the one before it stays complete too.
_COMPLETE = 2

_log = logging.getLogger(__name__)


def resume(loop: TrainingLoop) -> None:
    """Load the newest checkpoint of the run's folder, if it has one."""
    run, root_dir = loop.run, loop.run.config.root_dir
    if root_dir:
        refuse_lost_checkpoints(root_dir)
        if (checkpointer := Checkpointer(checkpoint_dir(root_dir), algorithm=loop.algorithm)).has_checkpoint():
            with run.active():
                run.iteration = checkpointer.load()  # One that was saved by hand may hold no counters.
            _log.info("resuming from iteration %d", run.iteration)
    _check_replay(loop)
    if len(set(run.learners.gather(run.iteration))) > 1:
        raise UserError(f"the learners see different checkpoints. Put {root_dir} on a shared disk.")


def join_learners(loop: TrainingLoop) -> None:
    """Every learner starts from the first one's weights, and from its own replay unless it is new to the run."""
    learners, root_dir, algorithm = loop.run.learners, loop.run.config.root_dir, loop.algorithm
    weights = {} if learners.rank else algorithm.state_dict()
    # They travel on the host, because a pickled tensor would land on the sender's GPU.
    weights = nest.map_structure(lambda each: each.cpu() if isinstance(each, Tensor) else each, weights)
    algorithm.load_state_dict(learners.gather(weights)[0])
    if root_dir and learners.rank and (own := _ReplayAlone(root_dir, algorithm).checkpointer).has_checkpoint():
        own.load()
        _check_replay(loop)


def _check_replay(loop: TrainingLoop) -> None:
    if loop.run.iteration and loop.source.keeps_steps:
        loop.source.prepare(loop.example.raw)


class Saver:
    """``num_checkpoints`` are spread over the run, and ``checkpoint_interval`` adds more.

    Interim ones, on a clock, last until two newer ones exist. Only the first learner has a ``logger``, and the others
    save their replay alone. Without a ``root_dir``, nothing is saved.
    """

    def __init__(
        self, algorithm: Algorithm, root_dir: str | None, logger: RunLogger | None, on_saved: Callable[[Path], None]
    ) -> None:
        self._algorithm, self._run, self._root = algorithm, run_of(algorithm), root_dir or ""
        self._logger, self._on_saved = logger, on_saved
        self._saved_share, self._saved_at, self._saved_iteration = self._share, time.monotonic(), self._run.iteration
        self.best = BestKeeper(self._root, algorithm, logger) if logger and self._run.config.keep_best else None
        #: The latest iteration that has a checkpoint, or whose saving has failed.
        self.tried_iteration = self._run.iteration

    def save_if_due(self) -> None:
        """For the first learner. The others save when it has."""
        config = self._run.config
        is_counted = self._run.is_due(config.checkpoint_interval, config.checkpoint_interval_steps)
        if is_counted or self._run.progress >= 1 or self._saved_share < self._share < config.num_checkpoints:
            self.save()
        elif 0 < config.checkpoint_seconds <= time.monotonic() - self._saved_at:
            self.save(interim=True)

    def save(self, interim: bool = False) -> None:
        run = self._run
        if not self._root or run.iteration == self._saved_iteration:
            return
        self.tried_iteration = run.iteration
        if not self._logger:
            self._saved_iteration = run.iteration
            return _ReplayAlone(self._root, self._algorithm).save(run.iteration)
        refuse_diverged(self._algorithm)
        self._logger.flush()
        checkpointer = Checkpointer(checkpoint_dir(self._root), algorithm=self._algorithm)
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
        self._on_saved(checkpoint_path(checkpoint_dir(self._root), run.iteration))

    def save_early(self) -> None:
        """An interim checkpoint, before a long evaluation. A regular one that is due in this iteration replaces it."""
        with context.SAVING:
            if self.tried_iteration != self._run.iteration:
                before = self._saved_share, self._saved_iteration
                self.save(interim=True)
                self._saved_share, self._saved_iteration = before

    def try_to_save(self, interim: bool = False) -> None:
        with context.SAVING:
            try:
                if self.tried_iteration != self._run.iteration:
                    self.save(interim)
            except (UserError, OSError) as error:
                _log.warning("no checkpoint was saved: %s", error)

    def save_if_waiting(self) -> bool:
        """For another thread. Returns whether the run was waiting, as it does for an environment that hangs."""
        with context.SAVING:
            if is_waiting := self._run.is_waiting:
                self.try_to_save(interim=True)
                _log.info("still waiting for an environment. Another Ctrl-C or SIGTERM ends the run at once.")
        return is_waiting

    @property
    def _share(self) -> int:
        return int(self._run.progress * self._run.config.num_checkpoints + 1e-9)


class _ReplayAlone(nn.Module):
    """What a learner other than the first saves. It has all else in common with that one."""

    def __init__(self, root_dir: str, algorithm: Algorithm) -> None:
        super().__init__()
        self._replay = algorithm.checkpoint_parts("replay")
        self.checkpointer = Checkpointer(learner_dir(root_dir, run_of(algorithm).learners.rank), algorithm=self)

    def save(self, iteration: int) -> None:
        if self._replay:
            self.checkpointer.save(iteration)
            for step in self.checkpointer.steps()[:-_COMPLETE]:
                self.checkpointer.remove(step)

    def checkpoint_parts(self, part: str) -> dict[str, Any]:
        return self._replay if part == "replay" else {}


def refuse_diverged(algorithm: Algorithm) -> None:
    """Weights, the optimizers' moments and the normalisers' statistics must all be finite."""
    moments = algorithm.checkpoint_parts("optimizer").get("moments")
    named = [*algorithm.named_parameters(), *nest.flatten_with_paths(moments and moments.state_dict(), "optimizer")]
    for prefix, module in algorithm.named_modules():
        named += module.named_buffers(prefix) if isinstance(module, RunningMoments) else ()
    for name, values in named:
        if isinstance(values, Tensor) and not (values.to_dense() if values.is_sparse else values).isfinite().all():
            remedy = "Check the size of the rewards and observations, lower the learning rate, or use --debug."
            raise UserError(f"training diverged: {name} is not finite. {remedy}")


def metric_to_maximise(config: TrainerConfig) -> str:
    """What ``keep_best`` names; for ``True``, the return of evaluation where there is any, else that of training."""
    name = config.keep_best if isinstance(config.keep_best, str) else "eval_return" if config.evaluate else "return"
    if not config.evaluate and (name.startswith("eval_") or (config.dataset and name == "return")):
        raise UserError(f"TrainerConfig.keep_best = {config.keep_best!r} needs TrainerConfig.evaluate = True here.")
    return name


class BestKeeper:
    """Keeps weights, statistics and counters, with the score, in one checkpoint. A vector counts as its sum.

    Weights whose episodes exceed ``cost_limits`` are never the best.
    A beaten one stays in another folder while the run could resume from a checkpoint at which it was the best.
    """

    def __init__(self, root_dir: str, algorithm: Algorithm, logger: RunLogger) -> None:
        self._algorithm, self._run = algorithm, run_of(algorithm)
        self._root, self._folder = root_dir, best_dir(root_dir)
        self._logger, self._metric, self._score = logger, metric_to_maximise(self._run.config), -math.inf
        if (saved := Checkpointer(self._folder, best=self)).has_checkpoint():
            try:
                saved.load()
            except UserError as error:
                raise UserError(f"{error} To resume without the best weights so far, remove {self._folder}.") from None

    def keep_if_best(self, metrics: dict[str, Any]) -> None:
        score = metric_in(metrics, self._metric, "TrainerConfig.keep_best")
        is_evaluated = self._metric.startswith("eval_")
        if score > self._score and not exceeded_limits(metrics, self._run.config.cost_limits, is_evaluated):
            refuse_diverged(self._algorithm)
            self._logger.write_record()
            self._score = score
            weights = WeightsAndCounters(self._algorithm, self._run)
            checkpointer = Checkpointer(self._folder, algorithm=weights, best=self)
            checkpointer.save(self._run.iteration)
            for step in checkpointer.steps()[:-1]:
                checkpointer.move(step, earlier_best_dir(self._root))
            self.prune()

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._metric, "score": self._score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._score = state["score"] if state["metric"] == self._metric else -math.inf

    def prune(self) -> None:
        earlier = Checkpointer(earlier_best_dir(self._root))
        resumable = Checkpointer(checkpoint_dir(self._root)).steps()
        for step, beaten_at in itertools.pairwise([*earlier.steps(), *Checkpointer(self._folder).steps()[:1]]):
            if not any(step <= each < beaten_at for each in resumable):
                earlier.remove(step)
