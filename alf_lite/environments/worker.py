"""A shard in a process of its own. Steps pass through shared memory; the socket only signals.

The memory is an unnamed file and the worker leaves when the socket closes, so nothing outlives a
killed trainer. A fresh interpreter is started, because forking after torch has used threads can hang.
"""

import contextlib
import mmap
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import gin

from alf_lite.environments.shards import Description, Shard, StepArrays
from alf_lite.errors import UserError, WorkerError

# Waking a sleeping core takes a tenth of a fast step, so both ends poll this long before they sleep.
_SPIN_SECONDS = 0.002
_EXIT_SECONDS = 2.0


class Worker:
    """The caller's end: ``send`` a method of the shard, then ``receive`` its result."""

    def __init__(self, name: str, make_shard: Callable[[], Shard], memory_fd: int) -> None:
        self._name = name
        recipe = cloudpickle.dumps(make_shard)
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()}, {memory_fd})"],
                pass_fds=(theirs.fileno(), memory_fd),
                stdin=subprocess.DEVNULL,
                env={
                    "OMP_NUM_THREADS": "1",
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                },
            )
        self._connection = Connection(ours.detach())
        self._connection.send((gin.config_str(), recipe))

    def send(self, method: str, *arguments: Any) -> None:
        if self._connection.closed:
            raise UserError("this environment has been closed, as a trainer's is when train() ends.")
        # If the worker is gone, the next receive says why.
        with contextlib.suppress(ConnectionError):
            self._connection.send_bytes(pickle.dumps((method, arguments)))

    def receive(self) -> Any:
        try:
            failure, result = _receive(self._connection)
        except (EOFError, ConnectionError):
            status = self._process.wait()
            cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            raise WorkerError(f"{self._name} {cause}.") from None
        if failure:
            raise failure(result if failure is UserError else f"{self._name} failed:\n{result}")
        return result

    def close(self) -> None:
        self._connection.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def serve(socket_fd: int, memory_fd: int) -> None:
    """The worker's end."""
    # Ctrl-C and SIGTERM reach the whole process group; the trainer saves first, then closes the socket.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    connection = Connection(socket_fd)
    try:
        config_text, recipe = connection.recv()
        make_shard = pickle.loads(recipe)
        gin.parse_config(config_text, skip_unknown=True)
        with contextlib.closing(make_shard()) as shard:
            _answer(connection, shard, memory_fd)
    except Exception as error:
        report = (UserError, error.args[0]) if isinstance(error, UserError) else (WorkerError, traceback.format_exc())
        with contextlib.suppress(ConnectionError):
            connection.send(report)


def _answer(connection: Connection, shard: Shard, memory_fd: int) -> None:
    def attach(description: Description, batch_size: int, rows: range) -> None:
        dtype, views = StepArrays.layout(description, batch_size)
        shard.attach(views(mmap.mmap(memory_fd, dtype.itemsize)), rows)

    result: Any = shard.description
    while True:
        connection.send_bytes(pickle.dumps((None, result)))
        method, arguments = _receive(connection)
        result = (attach if method == "attach" else getattr(shard, method))(*arguments)


def _receive(connection: Connection) -> Any:
    poller = select.poll()
    poller.register(connection.fileno(), select.POLLIN)
    deadline = time.perf_counter() + _SPIN_SECONDS
    while not poller.poll(0) and time.perf_counter() < deadline:
        os.sched_yield()
    return connection.recv()
