"""``Session``: a run while it trains. Each iteration is followed by its callbacks."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from alf_lite.callbacks.best import BestKeeper
from alf_lite.callbacks.callback import Callback
from alf_lite.callbacks.logs import RunLogs
from alf_lite.callbacks.record import RecordKeeper
from alf_lite.callbacks.saving import ReplaySaver, Saver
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
        self._saver: Saver | ReplaySaver | None = None
        # Another thread may save while this one waits. This one then goes on only once that is done.
        self._saving, self._is_waiting = threading.RLock(), False
        engine.observers.append(self._episodes.append)
        idle = {name: getattr(self._run, name) for name in ("is_signalled", "is_hurried", "waiting")}
        stack.callback(vars(self._run).update, idle)
        self._run.waiting = self._waiting
        stack.callback(engine.observers.remove, self._episodes.append)
        self.restart_clock()

    def start_callbacks(self, own: list[Callback], folder: str | None, record: RecordKeeper | None) -> None:
        """The user's callbacks come after the logs and before saving, so a checkpoint holds what they change."""
        config, run, callbacks = self._run.config, self._run, own
        if folder and record:
            before: list[Callback] = [record, logs := RunLogs(folder), events := TensorBoardLogger(folder, run)]
            if config.save_trajectories:
                before.append(TrajectorySaver(folder, self._engine))
            if config.keep_best:
                before.append(BestKeeper(folder, self._algorithm, run, record.write))
            first = [record.write, logs.flush, events.flush]
            self._saver = saver = Saver(checkpoint_dir(folder), self._algorithm, run, first, self._saved)
            callbacks = [*before, *own, saver]
        elif config.root_dir:
            self._saver = ReplaySaver(config.root_dir, self._algorithm, run)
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
        with run.active(), torch_threads(1), self._saving_on_failure():
            self._algorithm.train_iter()
            # Learners must reach their limit at the same iteration, and stop at the same one.
            run.seconds = run.learners.gather(time.monotonic() - self._started_at)[0]
            if self._episodes:
                episodes, self._episodes[:] = [(each,) for each in self._episodes], []
                self._notify("on_episode", *episodes)
            self._report()
            self._notify("on_iteration", ())
            has_saved = bool(self._saver and self._saver.tried_iteration == run.iteration)
            views = run.learners.gather((is_stopping(), is_signalled(), has_saved))
            stopping, signalled, _ = map(any, zip(*views, strict=True))
            if stopping or signalled:
                run.stopped |= stopping
                self._report(interrupted=signalled)
                self.save()
                run.learners.gather(None)  # torchrun ends all learners as soon as one has left.
            elif run.learners.rank and views[0][2]:
                self.save()
        return signalled

    def save(self) -> None:
        if self._saver:
            self._saver.save()

    def save_if_waiting(self) -> bool:
        """For another thread. Returns whether the run was waiting, as it does for an environment that hangs."""
        with self._saving:
            if is_waiting := self._is_waiting:
                self._try_to_save(interim=True)
                _log.info("still waiting for an environment. Another Ctrl-C or SIGTERM ends the run at once.")
        return is_waiting

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        was_waiting, self._is_waiting = self._is_waiting, not self._engine.is_updating
        try:
            yield
        finally:
            with self._saving:
                self._is_waiting = was_waiting

    @contextlib.contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """If a simulator goes away, or a callback raises, what has been learned so far is saved."""
        try:
            yield
        except BaseException:
            if not self._engine.is_updating:
                self._try_to_save()
            raise

    def _try_to_save(self, interim: bool = False) -> None:
        with self._saving:
            try:
                if self._saver and self._saver.tried_iteration != self._run.iteration:
                    self._saver.save(interim)
            except (UserError, OSError) as error:
                _log.warning("no checkpoint was saved: %s", error)

    def _is_out_of_time(self) -> bool:
        return 0 < self._run.config.max_seconds <= time.monotonic() - self._started_at

    def _save_early(self) -> None:
        if isinstance(self._saver, Saver):
            with self._saving:
                self._saver.save_early()

    def _saved(self, path: Any) -> None:
        self._notify("on_checkpoint", (path,))

    def _report(self, interrupted: bool = False) -> None:
        if self._callbacks and (line := self.reporter.next_line(interrupted)):
            self._notify("on_metrics", (line,))

    def _notify(self, hook: str, *calls: tuple[Any, ...]) -> None:
        """Each callback gets all of the calls before the next one does, so the logs are whole if one raises."""
        for callback in self._callbacks:
            for arguments in calls:
                getattr(callback, hook)(self._trainer, *arguments)
