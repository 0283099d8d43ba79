"""``Fleet``: the learner's side of its collectors. A thread for each one calls it and queues its unrolls."""

import collections
import contextlib
import itertools
import logging
import math
import statistics
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from alf_lite.algorithms.algorithm import training_engine_of
from alf_lite.checks.errors import UserError, WorkerError, WorkerLostError
from alf_lite.distributed.deliveries import Delivery, side_by_side
from alf_lite.distributed.joining import Door, JoinedCollector
from alf_lite.distributed.packing import pack, unpack
from alf_lite.engine.suppliers import StepCounts
from alf_lite.environments.access import Request
from alf_lite.processes.learners import Share
from alf_lite.processes.restarting import RestartingWorker
from alf_lite.processes.seeds import derive_seeds
from alf_lite.processes.worker import Portable
from alf_lite.settings.portable_call import PortableCall
from alf_lite.sources.base import Origin, Unroll
from alf_lite.sources.sampled import Replay

_MOST_DEATHS_IN_A_ROW = 3
_LAGS_AVERAGED = 100
_POLL_SECONDS = 0.2
# Where a run starts no collector, those that join spread over so many of a CollectorScheduler's values.
_LEVELS_OF_THE_JOINED = 8

_log = logging.getLogger(__name__)


class _Release(NamedTuple):
    """Weights, versioned by the iteration that they start, and the run's counters then."""

    version: int
    weights: bytes
    counters: dict[str, Any]


class Fleet:
    """Starts the collectors of a ``Collectors``, and returns once each has built its environments.

    With ``remote``, its ``RemoteOptions``, further collectors may join at ``door.address``.
    """

    def __init__(self, options: Any, builder: PortableCall, algorithm: Any, remote: Any = None) -> None:
        engine = training_engine_of(algorithm)
        self._options, self._algorithm, self._run, self._source = options, algorithm, engine.run, engine.source
        self._changes = engine.changes
        # Every call and the latest value of each attribute, for a collector that joins or replaces a dead one.
        self._requests: dict[object, Portable] = {}
        self._reaching, self._first_iteration = threading.Lock(), self._run.iteration
        self._joined: dict[int, JoinedCollector] = {}
        self._further_ranks = itertools.count(options.count)
        self._room = math.inf if options.synchronous else options.queue_size
        self._last: Unroll | None = None
        self._lags: collections.deque[int] = collections.deque(maxlen=_LAGS_AVERAGED)
        self._dropped, self._interrupted = 0, set[int]()
        # The rest is shared with the threads, under this lock.
        self._changed = threading.Condition()
        self._release = _Release(-1, b"", {})
        self._queue: collections.deque[Delivery] = collections.deque()
        self._waiting: collections.deque[int] = collections.deque()
        self._ready, self._running = set[int](), set(range(options.count))
        self._error: Exception | None = None
        self._closed = self._is_taking = self._has_finished_one = False
        self.door: Door | None = None
        self._workers: list[RestartingWorker] = []
        self._threads = [
            threading.Thread(target=self._feed, args=(rank,), daemon=True) for rank in range(options.count)
        ]
        try:
            if remote:
                self.door = Door(options.listen, remote, self._run.conf_text, engine.local.example())
            # Ray ties a local cluster's life to the thread that starts it, so the first workers start here.
            for rank, thread in enumerate(self._threads):
                self._workers.append(self._start(rank, builder))
                thread.start()
            self._wait_for(lambda: len(self._ready) == options.count)
            if self.door:
                self.door.open(self._serve)
        except BaseException:
            self.close()
            raise

    def take(self) -> tuple[Unroll | None, list[StepCounts]]:
        """Hand out the present weights, then wait for a batch of unrolls that are fresh enough."""
        counters = {**self._run.state_dict(), "attributes": self._changes.changed_attributes()}
        release = _Release(self._run.iteration, pack(self._algorithm.state_dict()), counters)
        with self._changed:
            self._release, self._is_taking = release, True
            self._changed.notify_all()
            if self._last and not (self._queue or self._error) and self._running and self._can_replay():
                return self._last._replace(length=0, origins=(), lengths=()), []
        kept: list[Delivery] = []
        counts = []
        while delivery := self._next(kept):
            counts.append(delivery.counts)
            kept += self._if_fresh(delivery)
        if self._is_taking:  # No more will come, or the run is being stopped.
            return None, counts
        if self._options.synchronous:
            kept.sort(key=lambda each: each.origin.rank)
            counts = [each.counts for each in kept]
        self._last = side_by_side(kept, self._algorithm.device)
        return self._last, counts

    def statistics(self) -> dict[str, float]:
        lag, replaced = statistics.fmean(self._lags or [0]), sum(worker.life for worker in self._workers)
        joined = {"joined_collectors": len(self._joined)} if self.door else {}
        return {"policy_lag": lag, "dropped_unrolls": self._dropped, "replaced_collectors": replaced, **joined}

    def reach(self, request: Request) -> list[Any]:
        """Have every collector's environments answer, each once its present unroll is done."""
        portable = Portable(request)

        def ask(collector: RestartingWorker | JoinedCollector) -> list[Any]:
            if isinstance(collector, RestartingWorker):
                return _despite_deaths(collector.call, "reach", portable)
            with contextlib.suppress(WorkerLostError):
                return collector.call("reach", request)
            return []

        with self._reaching:
            collectors: list[Any] = [*self._workers, *self._joined.values()]
            with ThreadPoolExecutor(len(collectors) or 1) as pool:
                answers = list(pool.map(ask, collectors))
            if request.kind != "get_attr":
                self._requests.pop(key := request.name if request.kind == "set_attr" else portable, None)
                self._requests[key] = portable
        return [each for answer in answers for each in answer]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self.door:
            self.door.close()
        with ThreadPoolExecutor(len(self._threads) or 1) as pool:
            list(pool.map(lambda worker: worker.close(), self._workers))
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()

    def _can_replay(self) -> bool:
        """Whether to train on replay alone. That would age every unroll, and put learners out of step."""
        options, run = self._options, self._run
        if options.synchronous or options.max_policy_lag is not None or run.learners.size > 1 or run.warming_up:
            return False
        return isinstance(self._source, Replay) and self._source.shards.is_ready and self._source.can_sample

    def _next(self, kept: list[Delivery]) -> Delivery | None:
        """The next delivery; ``None`` if ``kept`` is a whole batch, which clears ``_is_taking``, or none will come."""
        options, has_said = self._options, False

        def is_a_batch() -> bool:
            if not options.synchronous:
                return len(kept) >= options.unrolls_per_batch
            return bool(kept) and not self._queue and self._running <= {each.origin.rank for each in kept}

        with self._changed:
            while not self._error and not (is_a_batch() or self._queue):
                if not self._running and (not self.door or self._has_finished_one):
                    return None
                if self.door and self._run.is_hurried():
                    return None
                if self.door and not (self._running or has_said):
                    _log.info("waiting for a collector to join at %s", self.door.address)
                    has_said = True
                self._changed.wait(_POLL_SECONDS if self.door else None)
            if self._error:
                raise self._error
            self._is_taking = not is_a_batch()
            self._changed.notify_all()
            return self._queue.popleft() if self._is_taking else None

    def _if_fresh(self, delivery: Delivery) -> list[Delivery]:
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

    def _start(self, rank: int, builder: PortableCall) -> RestartingWorker:
        options, run = self._options, self._run
        share = Share(run.learners.rank * options.count + rank, run.learners.size * options.count)

        def arguments(life: int) -> tuple[Any, ...]:
            return *self._arguments(share, life), list(self._requests.values())

        return RestartingWorker(lambda: options.placement.start(f"collector {rank}"), builder, arguments)

    def _arguments(self, share: Share, life: int = 0) -> tuple[Share, int, bool]:
        (seed,) = derive_seeds(self._run.seed, 1, self._first_iteration, share.rank, life)
        return share, seed, self._source.keeps_steps

    # The threads' side.

    def _feed(self, rank: int) -> None:
        try:
            self._keep_collecting(rank)
        except Exception as error:
            self._error = self._error or error
        finally:
            self._retire(rank)

    def _serve(self, collector: JoinedCollector) -> None:
        """Collect with one that has joined, until it leaves or the run ends."""
        options, rank = self._options, next(self._further_ranks)
        try:
            with self._reaching:
                collector.lock.acquire()  # It gets the requests so far, and later ones wait until it is built.
                requests, self._joined[rank] = [each.value() for each in self._requests.values()], collector
            try:
                arguments = self._arguments(Share(rank, options.count or _LEVELS_OF_THE_JOINED))
                collector.call("build", *arguments, requests, self._run.model_version)
            finally:
                collector.lock.release()
            _log.info("%s has joined", collector.name)
            with self._changed:
                self._running.add(rank)
                # A synchronous learner that is already updating has no use for an unroll of its last weights.
                version = self._release.version - self._is_taking
            for number in self._turns():
                release = self._release_after(rank, version if options.synchronous else -1)
                weights = None if number and release.version == version else unpack(release.weights)
                unroll, counts, priorities = collector.collect(weights, release.counters)
                self._deliver(
                    Delivery(unroll, counts, Origin(rank, number > 0, priorities), version := release.version)
                )
        except (WorkerError, UserError):
            if not self._closed:
                raise
        finally:
            self._retire(rank)
            with self._reaching:
                self._joined.pop(rank, None)

    def _turns(self) -> Iterator[int]:
        yield from range(self._options.max_unrolls) if self._options.max_unrolls else itertools.count()
        self._has_finished_one = True

    def _retire(self, rank: int) -> None:
        with self._changed:
            self._running.discard(rank)
            self._changed.notify_all()

    def _keep_collecting(self, rank: int) -> None:
        options, worker = self._options, self._workers[rank]
        # The version of the weights that the collector holds, and the life in which it got them.
        version, life = -1, -1

        def collect() -> Delivery:
            nonlocal version, life
            worker.call()
            release = self._release_after(rank, version if options.synchronous else -1)
            with worker.lock:
                continues = life == worker.life
                weights = None if continues and release.version == version else release.weights
                packed = worker.call("collect", weights, release.counters)
                version, life = release.version, worker.life
            unroll, counts, priorities = unpack(packed)
            return Delivery(unroll, counts, Origin(rank, continues, priorities), version)

        for _ in self._turns():
            self._deliver(_despite_deaths(collect))

    def _release_after(self, rank: int, version: int) -> _Release:
        with self._changed:
            if rank not in self._ready:
                self._ready.add(rank)
                self._changed.notify_all()
            self._wait_unless_closed(lambda: self._release.version > version)
            return self._release

    def _deliver(self, delivery: Delivery) -> None:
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


def _despite_deaths(attempt: Callable[..., Any], *arguments: Any) -> Any:
    for deaths in itertools.count(1):
        try:
            return attempt(*arguments)
        except WorkerLostError as error:
            if deaths == _MOST_DEATHS_IN_A_ROW:
                raise WorkerError(f"{error} It died {deaths} times without finishing an unroll.") from None
            _log.warning("%s A new one takes its place.", error)
