"""``Saver``: when a run writes a checkpoint, and which ones it keeps."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from alf_lite.callbacks.callback import Callback
from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.runtime.run import Run
from alf_lite.storage.checkpointer import Checkpointer, checkpoint_path
from alf_lite.storage.run_folder import learner_dir
from alf_lite.transformers import RunningMoments

# The newest checkpoint may turn out to be damaged, so the one before it stays complete too.
_COMPLETE = 2


class Saver(Callback):
    """``num_checkpoints`` are spread over the run, and ``checkpoint_interval`` adds more.

    Interim ones, on a clock, last until two newer ones exist.
    """

    def __init__(
        self,
        folder: Path,
        algorithm: nn.Module,
        run: Run,
        before_saving: Sequence[Callable[[], None]],
        saved: Callable[[Path], None],
    ) -> None:
        self._folder, self._checkpointer = folder, Checkpointer(folder, algorithm=algorithm)
        self._algorithm, self._run, self._before_saving, self._saved = algorithm, run, before_saving, saved
        self._saved_share, self._saved_at, self._saved_iteration = self._share, time.monotonic(), run.iteration
        #: The latest iteration that has a checkpoint, or whose saving has failed.
        self.tried_iteration = run.iteration

    def on_iteration(self, trainer: Any) -> None:
        config = self._run.config
        is_counted = config.checkpoint_interval and self._run.iteration % config.checkpoint_interval == 0
        if is_counted or self._run.progress >= 1 or self._saved_share < self._share < config.num_checkpoints:
            self.save()
        elif config.checkpoint_seconds and time.monotonic() - self._saved_at >= config.checkpoint_seconds:
            self.save(interim=True)

    def save(self, interim: bool = False) -> None:
        run, checkpointer = self._run, self._checkpointer
        if run.iteration == self._saved_iteration:
            return
        self.tried_iteration = run.iteration
        refuse_diverged(self._algorithm)
        for prepare in self._before_saving:
            prepare()
        checkpointer.save(run.iteration, interim)
        self._saved_share, self._saved_at, self._saved_iteration = self._share, time.monotonic(), run.iteration
        steps = [step for step in checkpointer.steps() if step <= run.iteration]
        for age, step in enumerate(reversed(steps)):
            outdated = age >= (1 if run.progress >= 1 else _COMPLETE) and checkpointer.is_interim(step)
            if outdated or 0 < run.config.keep_checkpoints <= age:
                checkpointer.remove(step)
            elif age >= _COMPLETE:
                checkpointer.remove_replay(step)
        self._saved(checkpoint_path(self._folder, run.iteration))

    def save_early(self) -> None:
        """An interim checkpoint, before a long evaluation. A regular one that is due in this iteration replaces it."""
        if self.tried_iteration != self._run.iteration:
            before = self._saved_share, self._saved_iteration
            self.save(interim=True)
            self._saved_share, self._saved_iteration = before

    @property
    def _share(self) -> int:
        return int(self._run.progress * self._run.config.num_checkpoints + 1e-9)


class ReplaySaver:
    """The replay of a learner other than the first, which has all else in common with that one."""

    def __init__(self, root_dir: str, algorithm: Any, run: Run) -> None:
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


def refuse_diverged(algorithm: Any) -> None:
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
