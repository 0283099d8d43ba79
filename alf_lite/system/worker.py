"""An object in a process of its own, whose methods are called over a socket. Nothing here imports torch.

The worker leaves when the socket closes, so it does not outlive a killed trainer. A fresh interpreter is
started, because forking after torch has used threads can hang.
"""

import contextlib
import io
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from subprocess import DEVNULL
from typing import Any, Protocol

import cloudpickle

from alf_lite.errors import TooLongError, UserError, WorkerError, WorkerLostError, message_of

EXIT_SECONDS = 2.0
#: Whether this process is a worker.
is_serving = False

#: The class of the error to raise, or ``None``; and its message or its arguments, or the packed result.
Answer = tuple[type[Exception] | None, Any]


class Builder(Protocol):
    """Builds a worker's object, as a ``PortableCall`` does."""

    def __call__(self, *arguments: Any) -> Any: ...

    def reads(self) -> Any:
        """The settings that building it has read."""


def pack(value: Any) -> bytes:
    """A pickle for another process of this run. It can hold the classes and functions of a script or a notebook."""
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(f"a value cannot be sent to another process ({error}).") from None
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Tensors travel as arrays: several times quicker than torch's way, and off any GPU."""

    def reducer_override(self, value: Any) -> Any:
        if "torch" in sys.modules and type(value) is sys.modules["torch"].Tensor:
            with contextlib.suppress(TypeError):  # NumPy lacks some dtypes, such as bfloat16.
                return _as_tensor, (value.numpy(force=True),)
        return super().reducer_override(value)


def _as_tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)


class WorkerEnd:
    """The worker's end. The first call builds the object, and later ones reach its attributes."""

    _served: Any = None

    def answer(self, name: str, packed: bytes) -> Answer:
        try:
            arguments: Sequence[Any] = pickle.loads(packed) if packed else ()
            if name == "__init__":
                self._served = arguments[0](*arguments[1:])
                return None, pack(arguments[0].reads())
            member = getattr(self._served, name)
            result = member(*arguments) if callable(member) else member
            return None, b"" if result is None else pack(result)
        except TooLongError as error:
            return TooLongError, (error.problem, error.setting, error.lengths)
        except UserError as error:
            return UserError, message_of(error)
        except Exception:
            return WorkerError, traceback.format_exc()

    def close(self) -> None:
        if hasattr(self._served, "close"):
            self._served.close()


class Worker:
    """The caller's end: ``send`` a method of the object, then ``receive`` its result."""

    def __init__(self, name: str) -> None:
        self.name = name

    def build(self, builder: Builder, *arguments: Any) -> None:
        """Start to build the object; ``receive`` waits for that, and gives the bindings that it read."""
        self.send("__init__", builder, *arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def send(self, method: str, *arguments: Any) -> None:
        # An environment's step has no arguments and no result, and so pays for no packing.
        self._send(method, pack(arguments) if arguments else b"")

    def receive(self) -> Any:
        failure, result = self._answer()
        if failure is TooLongError:
            raise TooLongError(*result)
        if failure:
            raise failure(result if failure is UserError else f"{self.name} failed:\n{result}")
        return pickle.loads(result) if result else None

    def close(self) -> None:
        """End the worker. A ``receive`` that waits in another thread raises ``WorkerLostError``."""
        raise NotImplementedError

    def _send(self, method: str, packed: bytes) -> None:
        raise NotImplementedError

    def _answer(self) -> Answer:
        raise NotImplementedError


class ProcessWorker(Worker):
    """A worker on this machine. Both ends poll for ``spin_seconds`` before they sleep."""

    def __init__(self, name: str, spin_seconds: float = 0.0, shared_files: Sequence[int] = ()) -> None:
        super().__init__(name)
        self._socket, theirs = socket.socketpair()
        code = f"from {__name__} import serve; serve({theirs.fileno()}, {spin_seconds}, {os.getpid()})"
        env = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with theirs:
            files = theirs.fileno(), *shared_files
            self._process = subprocess.Popen([sys.executable, "-c", code], pass_fds=files, stdin=DEVNULL, env=env)
        self._connection, self._spin_seconds = Connection(os.dup(self._socket.fileno())), spin_seconds

    def _send(self, method: str, packed: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # If the worker is gone, the next receive says why.
            self._connection.send_bytes(pickle.dumps((method, packed)))

    def close(self) -> None:
        with contextlib.suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _answer(self) -> Answer:
        try:
            return _receive(self._connection, self._spin_seconds)
        except (EOFError, OSError):
            status = self._process.wait()
            cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            raise WorkerLostError(f"{self.name} {cause}.") from None


def serve(socket_fd: int, spin_seconds: float, caller: int) -> None:
    global is_serving
    is_serving = True
    # Ctrl-C, SIGTERM and SIGHUP reach the whole process group; the trainer saves first, then closes the socket.
    # SIG_IGN would pass on to the programs that an environment starts, and it could not stop them.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_leave_with_the_caller, args=(caller,), daemon=True).start()
    connection = Connection(socket_fd)
    with contextlib.closing(WorkerEnd()) as end, contextlib.suppress(EOFError, OSError):
        while True:
            connection.send_bytes(pickle.dumps(end.answer(*_receive(connection, spin_seconds))))


def _leave_with_the_caller(caller: int) -> None:
    """A worker that is inside a long call does not see its socket close. One that is not gets time to close."""
    while os.getppid() == caller:
        time.sleep(0.5)
    time.sleep(EXIT_SECONDS)
    os._exit(1)


def _receive(connection: Connection, spin_seconds: float) -> Any:
    poller = select.poll()
    poller.register(connection.fileno(), select.POLLIN)
    deadline = time.perf_counter() + spin_seconds
    while time.perf_counter() < deadline and not poller.poll(0):
        os.sched_yield()
    return connection.recv()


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
