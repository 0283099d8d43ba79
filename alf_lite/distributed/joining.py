"""The learner's end of the collectors that join a running job. ``guest.py`` is the other end."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from alf_lite.checks.errors import UserError, WorkerLostError
from alf_lite.distributed import messages
from alf_lite.engine.suppliers import StepCounts
from alf_lite.environments.remote.connections import Listener
from alf_lite.ops import tensors
from alf_lite.runtime.metrics import Episode
from alf_lite.sources.base import Unroll

MOST_JOINED = 256
_SPARE_THREADS, _CLOSING_SECONDS, _DIFFERENCES_SHOWN = 8, 1.0, 5

_log = logging.getLogger(__name__)


class JoinedCollector:
    """Any thread may call it. ``example`` is an unroll with the fields that its own must have."""

    def __init__(self, name: str, inbox: Iterator[bytes], example: Unroll) -> None:
        self.name, self._inbox, self._example = name, inbox, example
        self.outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        #: Held during a call.
        self.lock = threading.RLock()

    def call(self, method: str, *arguments: Any) -> Any:
        with self.lock:
            self.outbox.put(messages.encode([method, arguments]))
            try:
                error, result = messages.decode(next(self._inbox))
            except Exception as failure:
                raise WorkerLostError(f"{self.name} has left.") from failure
        if error:
            raise UserError(f"{self.name}: {error}")
        return result

    def collect(self, weights: Any, counters: dict[str, Any]) -> tuple[Unroll, StepCounts, Tensor | None]:
        leaves, length, (steps, episodes, *others), priorities = self.call("collect", weights, counters)
        expected, build = tensors.take_apart(self._example[:2])
        layouts = ([(leaf.shape[1:], leaf.dtype) for leaf in each] for each in (leaves, expected))
        if next(layouts) != next(layouts) or len({len(leaf) for leaf in leaves}) != 1:
            raise UserError("its unroll has other fields or shapes than the run's. Check that both have the same code.")
        raw, experience = build(leaves)
        counts = StepCounts(int(steps), [_episode(*each) for each in episodes], *others)
        return Unroll(raw, experience, length), counts, priorities


def _episode(env_steps: Any, env_id: Any, total_reward: Any, length: Any, info: Any) -> Episode:
    """These go into the logs, which hold only numbers."""
    numbers = {key: float(value) for key, value in info.items()}
    return Episode(int(env_steps), int(env_id), np.array(total_reward, float), int(length), numbers)


class Door:
    """Admits the collectors that have the token and the run's settings. ``serve`` runs in a thread for each."""

    def __init__(self, address: str, options: Any, conf_text: str, example: Unroll) -> None:
        host, _, port = address.rpartition(":")
        self._listener = Listener(host.strip("[]"), int(port), options, MOST_JOINED + _SPARE_THREADS)
        self.address, self._example = self._listener.address, example
        self._settings, self._seats = messages.shared_settings(conf_text), threading.Semaphore(MOST_JOINED)

    def open(self, serve: Callable[[JoinedCollector], None]) -> None:
        self._serve, handler = serve, self._listener.grpc.stream_stream_rpc_method_handler(self._join)
        self._listener.start(messages.SERVICE, {messages.METHOD: handler})
        _log.info("collectors can join at %s", self.address)

    def close(self) -> None:
        self._listener.server.stop(_CLOSING_SECONDS).wait()

    def _join(self, inbox: Iterator[bytes], context: Any) -> Iterator[bytes]:
        self._listener.admit(context)
        collector = JoinedCollector(f"the collector at {context.peer()}", inbox, self._example)
        refusals = self._differences(next(inbox, b""))
        if not refusals and self._seats.acquire(blocking=False):
            threading.Thread(target=self._attend, args=(collector, refusals), daemon=True).start()
            yield from iter(collector.outbox.get, None)
        elif not refusals:
            refusals.append(f"the limit is {MOST_JOINED} joined collectors.")
        for reason in refusals:
            _log.warning("%s is refused: %s", collector.name, reason)
            context.abort(self._listener.grpc.StatusCode.FAILED_PRECONDITION, reason[:1500])

    def _attend(self, collector: JoinedCollector, refusals: list[str]) -> None:
        """Whatever goes wrong with a joined collector, the run goes on."""
        try:
            self._serve(collector)
        except WorkerLostError as error:
            _log.info("%s", error)
        except Exception as error:
            refusals.append(str(error) if isinstance(error, UserError) else repr(error))
        finally:
            self._seats.release()
            collector.outbox.put(None)

    def _differences(self, greeting: bytes) -> list[str]:
        try:
            ours, theirs = self._settings, dict(messages.decode(greeting))
        except (ValueError, TypeError):
            return ["its first message cannot be read."]
        found = [
            f"{key} is {theirs.get(key, 'unset')}, and the run's is {ours.get(key, 'unset')}"
            for key in sorted(ours.keys() | theirs.keys())
            if ours.get(key) != theirs.get(key)
        ]
        more = f"; and {len(found) - _DIFFERENCES_SHOWN} more" * (len(found) > _DIFFERENCES_SHOWN)
        shown = "; ".join(found[:_DIFFERENCES_SHOWN])
        return [f"it has another conf. {shown}{more}. Give it the run's config.gin."] if found else []
