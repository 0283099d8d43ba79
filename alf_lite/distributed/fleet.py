"""``Fleet``: the learner's side of its collectors. A thread for each one calls it and queues its unrolls."""

import collections
import itertools
import logging
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from alf_lite.checks.errors import WorkerError, WorkerLostError
from alf_lite.distributed.packing import pack, unpack
from alf_lite.engine.collector import Origin, Unroll
from alf_lite.engine.loop import Tally
from alf_lite.ops import tensors
from alf_lite.processes.learners import Share
from alf_lite.processes.seeds import derive_seeds
from alf_lite.processes.worker import Parcel, Worker

_MOST_DEATHS_IN_A_ROW = 3
_LAGS_AVERAGED = 100

_log = logging.getLogger(__name__)


class _Release(NamedTuple):
    """Weights, versioned by the iteration that they start, and the run's counters then."""

    version: int
    weights: bytes
    counters: dict[str, Any]


class _Delivery(NamedTuple):
    unroll: Unroll
    tally: Tally
    origin: Origin
    version: int


class Fleet:
    """Starts the collectors of a ``Collectors``, and returns once each has built its environments."""

    def __init__(self, options: Any, parcel: Parcel, algorithm: Any) -> None:
        self._options, self._parcel, self._algorithm, self._run = options, parcel, algorithm, algorithm._loop.run
        self._replay, self._first_iteration = algorithm._replay_source, self._run.iteration
        self._wanted = options.count if options.synchronous else options.unrolls_per_batch
        self._room = options.count if options.synchronous else options.queue_size
        self._last: Unroll | None = None
        self._lags: collections.deque[int] = collections.deque(maxlen=_LAGS_AVERAGED)
        self._dropped, self._interrupted = 0, set[int]()
        # The rest is shared with the threads, under this lock.
        self._changed = threading.Condition()
        self._release = _Release(-1, b"", {})
        self._queue: collections.deque[_Delivery] = collections.deque()
        self._waiting: collections.deque[int] = collections.deque()
        self._ready, self._running, self._replaced = set[int](), options.count, 0
        self._error: Exception | None = None
        self._closed = False
        self._workers: dict[int, Worker] = {}
        self._threads = [
            threading.Thread(target=self._feed, args=(rank,), daemon=True) for rank in range(options.count)
        ]
        try:
            # Ray ties a local cluster's life to the thread that starts it, so the first workers start here.
            for rank, thread in enumerate(self._threads):
                self._start(rank)
                thread.start()
            self._wait_for(lambda: len(self._ready) == options.count)
        except BaseException:
            self.close()
            raise

    def take(self) -> tuple[Unroll | None, list[Tally]]:
        """Hand out the present weights, then wait for a batch of unrolls that are fresh enough."""
        release = _Release(self._run.iteration, pack(self._algorithm.state_dict()), self._run.state_dict())
        with self._changed:
            self._release = release
            self._changed.notify_all()
            if self._last and not (self._queue or self._error) and self._running and self._can_replay():
                return self._last._replace(length=0, origins=()), []
        kept: list[_Delivery] = []
        tallies = []
        while len(kept) < self._wanted and (delivery := self._next()):
            tallies.append(delivery.tally)
            kept += self._if_fresh(delivery)
        if len(kept) < self._wanted:
            return None, tallies
        if self._options.synchronous:
            kept.sort(key=lambda each: each.origin.rank)
            tallies = [each.tally for each in kept]
        joined = tensors.concat([each.unroll[:2] for each in kept], 1)
        raw, experience = tensors.map_tensors(lambda leaf: leaf.to(self._algorithm.device), joined)
        self._last = Unroll(raw, experience, kept[0].unroll.length, None, tuple(each.origin for each in kept))
        return self._last, tallies

    def statistics(self) -> dict[str, float]:
        lag = statistics.fmean(self._lags or [0])
        return {"policy_lag": lag, "dropped_unrolls": self._dropped, "replaced_collectors": self._replaced}

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        with ThreadPoolExecutor(len(self._threads)) as pool:
            list(pool.map(lambda worker: worker.close(), self._workers.values()))
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()

    def _can_replay(self) -> bool:
        """Whether to train on replay alone. That would age every unroll, and put learners out of step."""
        options, run = self._options, self._run
        if options.synchronous or options.max_policy_lag is not None or run.learners.size > 1 or run.warming_up:
            return False
        return bool(self._replay and self._replay.is_ready and self._replay.is_below_ratio)

    def _next(self) -> _Delivery | None:
        with self._changed:
            self._wait_for(lambda: self._queue or not self._running)
            self._changed.notify_all()
            return self._queue.popleft() if self._queue else None

    def _if_fresh(self, delivery: _Delivery) -> list[_Delivery]:
        lag, limit, rank = self._run.iteration - delivery.version, self._options.max_policy_lag, delivery.origin.rank
        if limit is not None and lag > limit:
            self._dropped += 1
            self._interrupted.add(rank)
            return []
        self._lags.append(lag)
        if rank in self._interrupted:
            self._interrupted.remove(rank)
            return [delivery._replace(origin=delivery.origin._replace(continues=False))]
        return [delivery]

    def _wait_for(self, condition: Any) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._error or condition())
            if self._error:
                raise self._error

    def _start(self, rank: int) -> None:
        with self._changed:
            self._wait_unless_closed(lambda: True)
            self._workers[rank] = self._options.placement.start(f"collector {rank}")

    # The threads' side.

    def _feed(self, rank: int) -> None:
        try:
            self._keep_collecting(rank)
        except Exception as error:
            self._error = self._error or error
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def _keep_collecting(self, rank: int) -> None:
        options, learners = self._options, self._run.learners
        share = Share(learners.rank * options.count + rank, learners.size * options.count)
        delivered, version, deaths = 0, -1, 0
        for life in itertools.count():
            (seed,) = derive_seeds(self._run.config.random_seed, 1, self._first_iteration, share.rank, life)
            worker, held = self._workers[rank], None
            try:
                worker.build(self._parcel, share, seed, self._replay is not None)
                worker.receive()
                while delivered != options.max_unrolls:
                    release = self._release_after(rank, version if options.synchronous else -1)
                    weights = None if release.version == held else release.weights
                    unroll, tally, priorities = unpack(worker.call("collect", weights, release.counters))
                    self._deliver(_Delivery(unroll, tally, Origin(rank, held is not None, priorities), release.version))
                    delivered, version, held, deaths = delivered + 1, release.version, release.version, 0
                return
            except WorkerLostError as error:
                if (deaths := deaths + 1) == _MOST_DEATHS_IN_A_ROW:
                    raise WorkerError(f"{error} It died {deaths} times without finishing an unroll.") from None
                self._start(rank)
                worker.close()
                self._replaced += 1
                _log.warning("%s A new one takes its place.", error)

    def _release_after(self, rank: int, version: int) -> _Release:
        with self._changed:
            if rank not in self._ready:
                self._ready.add(rank)
                self._changed.notify_all()
            self._wait_unless_closed(lambda: self._release.version > version)
            return self._release

    def _deliver(self, delivery: _Delivery) -> None:
        """Collectors take turns, so that none is starved while the queue is full."""
        with self._changed:
            self._waiting.append(rank := delivery.origin.rank)
            self._wait_unless_closed(lambda: self._waiting[0] == rank and len(self._queue) < self._room)
            self._waiting.popleft()
            self._queue.append(delivery)
            self._changed.notify_all()

    def _wait_unless_closed(self, condition: Any) -> None:
        self._changed.wait_for(lambda: self._closed or condition())
        if self._closed:
            raise WorkerError("the collectors have been closed.")
