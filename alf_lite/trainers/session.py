"""``Session``: a run while it trains. Each iteration is followed by its callbacks."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any

from alf_lite.callbacks.best import BestKeeper
from alf_lite.callbacks.callback import Callback
from alf_lite.callbacks.logs import RunLogs
from alf_lite.callbacks.record import RecordKeeper
from alf_lite.callbacks.saving import Saver
from alf_lite.callbacks.tensorboard import TensorBoardLogger
from alf_lite.callbacks.trajectories import TrajectorySaver
from alf_lite.checks.errors import UserError
from alf_lite.engine.loop import Engine
from alf_lite.processes.machine import torch_threads
from alf_lite.runtime.metrics import Episode
from alf_lite.storage.run_folder import checkpoint_dir
from alf_lite.trainers.reports import Reporter

_log = logging.getLogger(__name__)


class Session:
    """``trainer`` is what the hooks get. The callbacks end when ``stack`` closes."""

    def __init__(self, trainer: Any, engine: Engine, eval_env: Any, stack: contextlib.ExitStack) -> None:
        self._trainer, self._engine, self._stack = trainer, engine, stack
        self._algorithm: Any = engine.algorithm
        self._run, self.reporter = engine.run, Reporter(engine, eval_env, self._save_early)
        self._callbacks, self._episodes = list[Callback](), list[Episode]()
        self._saver: Saver | None = None
        engine.observers.append(self._episodes.append)
        stack.callback(vars(self._run).update, is_signalled=lambda: False, is_hurried=lambda: False)
        stack.callback(engine.observers.remove, self._episodes.append)
        self.restart_clock()

    def start_callbacks(self, own: list[Callback], folder: str | None, record: RecordKeeper | None) -> None:
        """The user's callbacks come after the logs and before saving, so a checkpoint holds what they change."""
        config, run, callbacks = self._run.config, self._run, own
        if folder and record:
            before: list[Callback] = [record, logs := RunLogs(folder, run), TensorBoardLogger(folder, run)]
            if config.save_trajectories:
                before.append(TrajectorySaver(folder, self._engine))
            if config.keep_best:
                before.append(BestKeeper(folder, self._algorithm, run))
            self._saver = Saver(checkpoint_dir(folder), self._algorithm, run, [record.write, logs.flush], self._saved)
            callbacks = [*before, *own, self._saver]
        for callback in callbacks:
            self.start(callback)

    def start(self, callback: Callback) -> None:
        callback.on_start(self._trainer)
        self._callbacks.append(callback)
        self._stack.callback(self._callbacks.pop)
        self._stack.callback(callback.on_end, self._trainer)

    def restart_clock(self) -> None:
        """The time until now does not count in the run's ``seconds``."""
        self._started_at = time.monotonic() - self._run.seconds

    def iterate(self, is_stopping: Callable[[], bool], is_signalled: Callable[[], bool]) -> bool:
        """Returns whether a signal has interrupted the run."""
        run = self._run
        run.is_signalled = is_signalled
        run.is_hurried = lambda: is_stopping() or is_signalled() or self._is_out_of_time()
        with run.active(), torch_threads(1):
            self._train_iter()
            # Learners must reach their limit at the same iteration, and stop at the same one.
            run.seconds = run.learners.gather(time.monotonic() - self._started_at)[0]
            if self._episodes:
                episodes, self._episodes[:] = [(each,) for each in self._episodes], []
                self._notify("on_episode", *episodes)
            self._report()
            self._notify("on_iteration", ())
            stopping, signalled = map(any, zip(*run.learners.gather((is_stopping(), is_signalled())), strict=True))
            if stopping or signalled:
                run.stopped |= stopping
                self._report(interrupted=signalled)
                self.save()
        return signalled

    def save(self) -> None:
        if self._saver:
            self._saver.save()

    def _train_iter(self) -> None:
        """If collecting fails, as when a simulator goes away, what has been learned so far is saved."""
        try:
            self._algorithm.train_iter()
        except Exception:
            if not self._engine.is_updating:
                try:
                    self.save()
                except (UserError, OSError) as error:
                    _log.warning("no checkpoint was saved: %s", error)
            raise

    def _is_out_of_time(self) -> bool:
        return 0 < self._run.config.max_seconds <= time.monotonic() - self._started_at

    def _save_early(self) -> None:
        if self._saver:
            self._saver.save_early()

    def _saved(self, path: Any) -> None:
        self._notify("on_checkpoint", (path,))

    def _report(self, interrupted: bool = False) -> None:
        if self._callbacks and (line := self.reporter.next_line(interrupted)):
            self._notify("on_metrics", (line,))

    def _notify(self, hook: str, *calls: tuple[Any, ...]) -> None:
        """Each callback gets all of the calls before the next one does, so the logs are whole if one raises."""
        for callback in self._callbacks:
            try:
                for arguments in calls:
                    getattr(callback, hook)(self._trainer, *arguments)
            except Exception:
                if callback is not self._saver:
                    self.save()
                raise
