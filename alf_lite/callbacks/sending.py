"""``Sender``: calls to a tracker, made in order by a thread, so that training neither waits for it nor ends with it."""

import atexit
import logging
import queue
import re
import threading
import time
from collections.abc import Callable
from typing import Any

from alf_lite.checks.errors import UserError
from alf_lite.settings.redaction import masked

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
# How long the end of training waits for what is still unsent, and how long the end of the process then does.
_SECONDS_AT_THE_END, _SECONDS_AT_EXIT = 15.0, 600.0

_log = logging.getLogger(__name__)


class Sender:
    """Each call gets what ``connect`` returned, and is repeated until it succeeds.

    The first attempt to connect is made at once. Unless its error ``is_outage``, the run is refused.
    """

    def __init__(
        self, name: str, connect: Callable[[], Any], is_outage: Callable[[Exception], bool], address: str = ""
    ) -> None:
        self._name, self._address, self._is_down = name, address, False
        self._calls: queue.SimpleQueue[Callable[[Any], object] | None] = queue.SimpleQueue()
        self._connect, self._connection, self._is_abandoned = connect, None, False
        try:
            self._connection = connect()
        except Exception as error:
            if not is_outage(error):
                raise UserError(f"{name} cannot start ({self._cause(error)}). Check its arguments.") from None
            self._note_outage(error)
        self._thread = threading.Thread(target=self._send_all, daemon=True)
        self._thread.start()

    def send(self, call: Callable[[Any], object]) -> None:
        self._calls.put(call)

    def close(self, is_interrupted: bool) -> None:
        self._calls.put(None)
        self._thread.join(_SECONDS_AT_THE_END)
        self._is_abandoned = is_interrupted
        if self._thread.is_alive() and not is_interrupted:
            _log.info(
                "%s is behind. This process will wait up to %d s for it to catch up.", self._name, _SECONDS_AT_EXIT
            )
            atexit.register(self._thread.join, _SECONDS_AT_EXIT)

    def _send_all(self) -> None:
        for call in iter(self._calls.get, None):
            pause = _FIRST_PAUSE
            while not (self._is_abandoned or self._succeeds(call)):
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _succeeds(self, call: Callable[[Any], object]) -> bool:
        try:
            self._connection = self._connection or self._connect()
            call(self._connection)
        except Exception as error:
            self._note_outage(error)
            return False
        self._is_down = False
        return True

    def _note_outage(self, error: Exception) -> None:
        if not self._is_down:
            _log.warning("%s cannot send (%s). Training goes on, and it will catch up.", self._name, self._cause(error))
        self._is_down = True

    def _cause(self, error: Exception) -> str:
        """A library may quote any part of an address, so its text is left out where that holds a password."""
        if masked(self._address) != self._address and not isinstance(error, ImportError):
            return f"{getattr(error, 'error_code', None) or type(error).__name__} from {masked(self._address)}"
        words = (masked(word) for word in re.split(r"(?=\bhttp)", " ".join(str(error).split())[:2000]))
        return f"{type(error).__name__}: {''.join(words)[:300].rstrip('.')}"
