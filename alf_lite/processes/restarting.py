"""``RestartingWorker``: a worker whose place a new one takes when it dies."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from alf_lite.checks.errors import WorkerError, WorkerLostError
from alf_lite.processes.worker import Builder, Worker


class RestartingWorker:
    """Any thread may call it. ``arguments`` gives those of ``builder`` for each life, counted from 0."""

    def __init__(
        self, start: Callable[[], Worker], builder: Builder, arguments: Callable[[int], Sequence[Any]] = lambda life: ()
    ) -> None:
        self._start, self._builder, self._arguments = start, builder, arguments
        #: Held during a call. Hold it too, to keep ``life`` as it is until your own call.
        self.lock, self._closing = threading.RLock(), threading.Lock()
        self.life, self._closed, self._is_built = 0, False, False
        self._launch()

    def call(self, method: str | None = None, *arguments: Any) -> Any:
        """With no method, only wait for the object to be built.

        If the worker dies, this starts the next one and then raises ``WorkerLostError``.
        """
        with self.lock:
            try:
                if not self._is_built:
                    self._worker.build(self._builder, *self._arguments(self.life))
                    self._worker.receive()
                    self._is_built = True
                return method and self._worker.call(method, *arguments)
            except WorkerLostError:
                dead, self.life = self._worker, self.life + 1
                self._launch()
                dead.close()
                raise

    def close(self) -> None:
        with self._closing:
            self._closed = True
        self._worker.close()

    def _launch(self) -> None:
        with self._closing:
            if self._closed:
                raise WorkerError("the workers have been closed.")
            self._worker, self._is_built = self._start(), False
