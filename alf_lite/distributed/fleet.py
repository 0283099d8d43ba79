"""``Fleet``: the learner's side of its collectors. A thread for each one calls it and queues its unrolls."""

import collections
import itertools
import logging
import statistics
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from alf_lite.algorithms.algorithm import engine_of
from alf_lite.capture.flattening import flatten
from alf_lite.checks.errors import WorkerError, WorkerLostError
from alf_lite.data.nest import Nest
from alf_lite.distributed.packing import pack, unpack
from alf_lite.engine.suppliers import StepCounts
from alf_lite.environments.access import Request
from alf_lite.ops import devices, tensors
from alf_lite.processes.learners import Share
from alf_lite.processes.restarting import RestartingWorker
from alf_lite.processes.seeds import derive_seeds
from alf_lite.processes.worker import Portable
from alf_lite.settings.parcel import Parcel
from alf_lite.sources.base import Origin, Unroll
from alf_lite.sources.sampled import Replay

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
    counts: StepCounts
    origin: Origin
    version: int


class Fleet:
    """Starts the collectors of a ``Collectors``, and returns once each has built its environments."""

    def __init__(self, options: Any, parcel: Parcel, algorithm: Any) -> None:
        engine = engine_of(algorithm)
        self._options, self._algorithm, self._run, self._source = options, algorithm, engine.run, engine.source
        # The latest request of each kind and name, for a collector that takes the place of a dead one.
        self._requests: dict[tuple[str, str], Portable] = {}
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
        self._ready, self._running = set[int](), options.count
        self._error: Exception | None = None
        self._closed = False
        self._workers: list[RestartingWorker] = []
        self._threads = [
            threading.Thread(target=self._feed, args=(rank,), daemon=True) for rank in range(options.count)
        ]
        try:
            # Ray ties a local cluster's life to the thread that starts it, so the first workers start here.
            for rank, thread in enumerate(self._threads):
                self._workers.append(self._start(rank, parcel))
                thread.start()
            self._wait_for(lambda: len(self._ready) == options.count)
        except BaseException:
            self.close()
            raise

    def take(self) -> tuple[Unroll | None, list[StepCounts]]:
        """Hand out the present weights, then wait for a batch of unrolls that are fresh enough."""
        release = _Release(self._run.iteration, pack(self._algorithm.state_dict()), self._run.state_dict())
        with self._changed:
            self._release = release
            self._changed.notify_all()
            if self._last and not (self._queue or self._error) and self._running and self._can_replay():
                return self._last._replace(length=0, origins=()), []
        kept: list[_Delivery] = []
        counts = []
        while len(kept) < self._wanted and (delivery := self._next()):
            counts.append(delivery.counts)
            kept += self._if_fresh(delivery)
        if len(kept) < self._wanted:
            return None, counts
        if self._options.synchronous:
            kept.sort(key=lambda each: each.origin.rank)
            counts = [each.counts for each in kept]
        joined = tensors.concat([each.unroll[:2] for each in kept], 1)
        raw, experience = joined if self._algorithm.device.type == "cpu" else _moved(joined, self._algorithm.device)
        self._last = Unroll(raw, experience, kept[0].unroll.length, None, tuple(each.origin for each in kept))
        return self._last, counts

    def statistics(self) -> dict[str, float]:
        lag, replaced = statistics.fmean(self._lags or [0]), sum(worker.life for worker in self._workers)
        return {"policy_lag": lag, "dropped_unrolls": self._dropped, "replaced_collectors": replaced}

    def reach(self, request: Request) -> list[Any]:
        """Have every collector's environments answer, each once its present unroll is done."""
        portable = Portable(request)
        with ThreadPoolExecutor(len(self._workers)) as pool:
            answers = list(pool.map(lambda worker: _despite_deaths(worker.call, "reach", portable), self._workers))
        if request.kind != "get_attr":
            self._requests.pop(request[:2], None)
            self._requests[request[:2]] = portable
        return [each for answer in answers for each in answer]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        with ThreadPoolExecutor(len(self._threads)) as pool:
            list(pool.map(lambda worker: worker.close(), self._workers))
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()

    def _can_replay(self) -> bool:
        """Whether to train on replay alone. That would age every unroll, and put learners out of step."""
        options, run = self._options, self._run
        if options.synchronous or options.max_policy_lag is not None or run.learners.size > 1 or run.warming_up:
            return False
        return isinstance(self._source, Replay) and self._source.shards.is_ready and self._source.can_sample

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

    def _start(self, rank: int, parcel: Parcel) -> RestartingWorker:
        options, run, first_iteration = self._options, self._run, self._run.iteration
        share = Share(run.learners.rank * options.count + rank, run.learners.size * options.count)

        def arguments(life: int) -> tuple[Any, ...]:
            (seed,) = derive_seeds(run.seed, 1, first_iteration, share.rank, life)
            return share, seed, self._source.keeps_steps, list(self._requests.values())

        return RestartingWorker(lambda: options.placement.start(f"collector {rank}"), parcel, arguments)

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
        options, worker = self._options, self._workers[rank]
        # The version of the weights that the collector holds, and the life in which it got them.
        version, life = -1, -1

        def collect() -> _Delivery:
            nonlocal version, life
            worker.call()
            release = self._release_after(rank, version if options.synchronous else -1)
            with worker.lock:
                continues = life == worker.life
                weights = None if continues and release.version == version else release.weights
                packed = worker.call("collect", weights, release.counters)
                version, life = release.version, worker.life
            unroll, counts, priorities = unpack(packed)
            return _Delivery(unroll, counts, Origin(rank, continues, priorities), version)

        for _ in range(options.max_unrolls) if options.max_unrolls else itertools.count():
            self._deliver(_despite_deaths(collect))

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


def _moved(values: Nest, device: torch.device) -> Nest:
    """With a distribution's unbatched tensors, such as its bounds."""
    leaves, build, _ = flatten(values)
    return build(devices.moved(leaves, device))


def _despite_deaths(attempt: Callable[..., Any], *arguments: Any) -> Any:
    for deaths in itertools.count(1):
        try:
            return attempt(*arguments)
        except WorkerLostError as error:
            if deaths == _MOST_DEATHS_IN_A_ROW:
                raise WorkerError(f"{error} It died {deaths} times without finishing an unroll.") from None
            _log.warning("%s A new one takes its place.", error)
