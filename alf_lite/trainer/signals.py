"""Turn Ctrl-C, SIGTERM and SIGHUP into a request that training can honour between iterations."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Container, Iterator
from typing import Any

from alf_lite.context import Run

GRACE_SECONDS = 1.0


@contextlib.contextmanager
def stop_requests(run: Run, on_overdue: Callable[[], bool]) -> Iterator[None]:
    """The first signal sets ``run.signalled``. A further Ctrl-C or SIGTERM interrupts at once.

    While the block goes on after a signal, another thread calls ``on_overdue`` every second, until that returns true.
    """

    def request(number: int, frame: Any) -> None:
        if run.signalled and number != signal.SIGHUP:  # A terminal and its shell may each send one.
            raise KeyboardInterrupt
        run.signalled = True

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            numbers += [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) == signal.SIG_DFL)  # nohup ignores it.
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, request))
            stack.enter_context(_watching(numbers, on_overdue))
        stack.callback(setattr, run, "signalled", False)
        yield


@contextlib.contextmanager
def _watching(numbers: Container[int], on_overdue: Callable[[], bool]) -> Iterator[None]:
    """A handler cannot run while a simulator's native code hangs, but Python still writes the signal to a socket."""
    (reader, writer), done = socket.socketpair(), threading.Event()
    writer.setblocking(False)
    before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)

    def watch() -> None:
        while received := reader.recv(1):
            if received[0] in numbers:
                while not (done.wait(GRACE_SECONDS) or on_overdue()):
                    pass
            elif before >= 0:  # An event loop waits for its own signals there.
                os.write(before, received)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    with reader, writer:
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            done.set()
            writer.shutdown(socket.SHUT_WR)
            thread.join()
