"""``RemoteUnroll``: one collector's unroll, and how several become the unroll that a learner trains on."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import re
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, NamedTuple

import torch

from alf_lite.algorithm import Algorithm
from alf_lite.config.arguments import Count, Kind, NonNegative, Range, Size, configurable
from alf_lite.config.conf import in_force
from alf_lite.config.portable_call import PortableCall
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.context import model_version_of
from alf_lite.data_structures import ABSENT_ROW, Experience
from alf_lite.distributed import elastic
from alf_lite.distributed.elastic import CollectorServer, JoinedCollector
from alf_lite.distributed.ray import Placement
from alf_lite.distributed.worker import CollectorProcess, config_for_a_collector, pack, unpack
from alf_lite.environments.access import Request
from alf_lite.errors import UserError, WorkerError, WorkerLostError
from alf_lite.ops import devices, tensors
from alf_lite.ops.tensors import where
from alf_lite.sources.base import Origin, Unroll
from alf_lite.sources.replay import Replay
from alf_lite.system.learners import Share
from alf_lite.system.seeds import derive_seeds
from alf_lite.system.worker import Portable, RestartingWorker
from alf_lite.training.episodes import RolloutStats
from alf_lite.training.loop import loop_of


class RemoteUnroll(NamedTuple):
    """``version`` is the iteration whose weights collected it."""

    unroll: Unroll
    counts: RolloutStats
    origin: Origin
    version: int


def side_by_side(deliveries: Sequence[RemoteUnroll], device: torch.device) -> Unroll:
    rows = max(len(each.unroll.raw.valid) for each in deliveries)
    joined = tensors.concat([[_padded(steps, rows) for steps in each.unroll[:2]] for each in deliveries], 1)
    if device.type != "cpu":
        leaves, build = tensors.take_apart(
            joined, []
        )  # These include a distribution's unbatched tensors, such as its bounds.
        joined = build(devices.moved(leaves, device))
    origins, lengths = zip(*((each.origin, each.unroll.length) for each in deliveries), strict=True)
    return Unroll(joined[0], joined[1], max(lengths), None, origins, lengths if len(set(lengths)) > 1 else ())


def _padded(steps: Experience, rows: int) -> Experience:
    """Complete episodes differ in length. The rows that are added look like those of an absent agent."""
    if (length := len(steps.valid)) == rows:
        return steps
    kept, is_added = torch.arange(rows).clamp(max=length - 1), torch.arange(rows) >= length
    steps = tensors.map_tensors(lambda leaf: leaf[kept], steps)
    blanks = {**ABSENT_ROW, "valid": False}
    fields = {name: getattr(steps, name) for name in blanks}
    return steps._replace(
        **where(is_added, {name: torch.full_like(fields[name], blanks[name]) for name in blanks}, fields)
    )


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


class CollectorPool:
    """Starts the collectors of a ``Collectors``, and returns once each has built its environments.

    With ``remote``, its ``RemoteOptions``, further collectors may join at ``door.address``.
    """

    def __init__(self, options: Any, builder: PortableCall, algorithm: Algorithm, remote: Any = None) -> None:
        loop = loop_of(algorithm).build()
        self._options, self._algorithm, self._run, self._source = options, algorithm, loop.run, loop.source
        self._changes = loop.learner.changes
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
        self._queue: collections.deque[RemoteUnroll] = collections.deque()
        self._waiting: collections.deque[int] = collections.deque()
        self._ready, self._running = set[int](), set(range(options.count))
        self._error: Exception | None = None
        self._closed = self._is_taking = self._has_finished_one = False
        self.door: CollectorServer | None = None
        self._workers: list[RestartingWorker] = []
        self._threads = [
            threading.Thread(target=self._feed, args=(rank,), daemon=True) for rank in range(options.count)
        ]
        try:
            if remote:
                self.door = CollectorServer(options.listen, remote, self._run.conf_text, loop.example)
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

    def collect(self) -> tuple[Unroll | None, list[RolloutStats]]:
        """Hand out the present weights, then wait for a batch of unrolls that are fresh enough."""
        counters = {**self._run.state_dict(), "attributes": self._changes.changed_attributes()}
        release = _Release(self._run.iteration, pack(self._algorithm.state_dict()), counters)
        with self._changed:
            self._release, self._is_taking = release, True
            self._changed.notify_all()
            if self._last and not (self._queue or self._error) and self._running and self._can_replay():
                return self._last._replace(length=0, origins=(), lengths=()), []
        kept: list[RemoteUnroll] = []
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

    def _next(self, kept: list[RemoteUnroll]) -> RemoteUnroll | None:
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
                if self.door and self._run.is_hurried:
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

    def _if_fresh(self, delivery: RemoteUnroll) -> list[RemoteUnroll]:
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
        return share, seed, self._algorithm.uses_replay()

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
                    RemoteUnroll(unroll, counts, Origin(rank, number > 0, priorities), version := release.version)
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

        def collect() -> RemoteUnroll:
            nonlocal version, life
            worker.call()
            release = self._release_after(rank, version if options.synchronous else -1)
            with worker.lock:
                continues = life == worker.life
                weights = None if continues and release.version == version else release.weights
                packed = worker.call("collect", weights, release.counters)
                version, life = release.version, worker.life
            unroll, counts, priorities = unpack(packed)
            return RemoteUnroll(unroll, counts, Origin(rank, continues, priorities), version)

        for _ in self._turns():
            self._deliver(_despite_deaths(collect))

    def _release_after(self, rank: int, version: int) -> _Release:
        with self._changed:
            if rank not in self._ready:
                self._ready.add(rank)
                self._changed.notify_all()
            self._wait_unless_closed(lambda: self._release.version > version)
            return self._release

    def _deliver(self, delivery: RemoteUnroll) -> None:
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


_MOST_PROCESSES = 512
_MOST_ACTORS = 10_000
_ADDRESS = Kind(
    "'HOST:PORT', such as '127.0.0.1:50061'",
    lambda text: (found := re.fullmatch(r".+:([0-9]{1,5})", str(text))) and int(found[1]) < 2**16,
)


@configurable
@dataclasses.dataclass
class Collectors:
    """The value of ``TrainerConfig.collectors``. Each collector has a whole batch of environments.

    Args:
        count: collectors for each learner.
        synchronous: every collector takes one unroll with the newest weights, and the learner trains on
            them all. Otherwise they collect without pause, and the arguments below apply.
        unrolls_per_batch: how many unrolls an iteration waits for.
        queue_size: finished unrolls that may wait for the learner, beyond one at each collector.
        max_policy_lag: drop an unroll whose weights are more than this many iterations old.
        max_unrolls: a collector stops after this many, and the run ends when all have stopped.
        on_ray, ray_address, ray_cpus: run them as Ray actors that reserve so many cores each, on the
            cluster at that address or else on a new local one.
        ray_memory, ray_gpus: the bytes of memory, and the GPUs, that each actor reserves.
        device: where their policies act.
        num_shards: the buffers of replay that all collectors fill. By default each has one of its own.
        listen: the ``host:port`` at which further collectors may join, with the command ``collect``.
    """

    count: Count = 2
    synchronous: bool = True
    unrolls_per_batch: Size = 1
    queue_size: Size = 1
    max_policy_lag: Count | None = None
    max_unrolls: Size | None = None
    on_ray: bool = False
    ray_address: str | None = None
    ray_cpus: NonNegative = 0.0
    ray_memory: NonNegative = 0.0
    ray_gpus: NonNegative = 0.0
    device: str = "cpu"
    num_shards: Annotated[int, Range(1, _MOST_ACTORS)] | None = None
    listen: Annotated[str, _ADDRESS] | None = None

    def __post_init__(self) -> None:
        reserved = self.ray_cpus, self.ray_memory, self.ray_gpus
        self.placement = Placement(self.count, self.on_ray, self.ray_address, *reserved)
        if self.count > (_MOST_ACTORS if self.placement.on_ray else _MOST_PROCESSES):
            raise UserError(f"the limits are {_MOST_PROCESSES} local collectors, and {_MOST_ACTORS} on Ray.")
        if not (self.count or self.listen):
            raise UserError("Collectors.count must be at least 1, unless collectors can join at Collectors.listen.")

    def prepare(self, config: TrainerConfig) -> Callable[[Any], CollectorPool]:
        """A function that starts the collectors for an algorithm, with the gin bindings of this moment."""
        if self.listen and (config.data_parallel or in_force().get("create_environment.addresses")):
            raise UserError("collectors cannot join a run that has several learners, or environments behind servers.")
        own = config_for_a_collector(config, self.device, model_version_of(config))
        builder = PortableCall(functools.partial(CollectorProcess, own))
        return functools.partial(CollectorPool, self, builder, remote=elastic.remote_options() if self.listen else None)
