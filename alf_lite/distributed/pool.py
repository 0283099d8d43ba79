"""``Collectors``, and the pool through which a learner drives them and takes their unrolls."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import pickle
import re
import statistics
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, NamedTuple

import torch

from alf_lite import nest
from alf_lite.algorithm import Algorithm
from alf_lite.config.arguments import Count, Kind, NonNegative, Range, Size, configurable
from alf_lite.config.conf import in_force
from alf_lite.config.portable_call import PortableCall
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.context import model_version_of
from alf_lite.data_structures import ABSENT_STEP, Experience
from alf_lite.distributed.elastic import (
    MOST_JOINED,
    CollectorLeftError,
    CollectorServer,
    JoinedCollector,
    remote_options,
)
from alf_lite.distributed.ray import Placement
from alf_lite.distributed.worker import CollectorProcess, config_for_a_collector
from alf_lite.environments.access import Request
from alf_lite.environments.remote.wire import RemoteOptions
from alf_lite.errors import UserError, WorkerError, WorkerLostError
from alf_lite.ops import devices, tensors
from alf_lite.sources.base import Origin, Unroll
from alf_lite.sources.replay import Replay
from alf_lite.system.learners import Share
from alf_lite.system.seeds import derive_seeds
from alf_lite.system.worker import RestartingWorker, pack
from alf_lite.training.episodes import RolloutStats
from alf_lite.training.loop import loop_of

_MOST_PROCESSES, _MOST_ACTORS = 512, 10_000
_MOST_DEATHS_IN_A_ROW = 3
_LAGS_AVERAGED = 100
_POLL_SECONDS = 0.2
# Where a run starts no collector, those that join spread over so many of a CollectorScheduler's values.
_LEVELS_OF_THE_JOINED = 8
_ADDRESS = Kind(
    "'HOST:PORT', such as '127.0.0.1:50061'",
    lambda text: (found := re.fullmatch(r".+:([0-9]{1,5})", str(text))) and int(found[1]) < 2**16,
)

_log = logging.getLogger(__name__)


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

    def prepare(self, config: TrainerConfig) -> Callable[[Algorithm], "CollectorPool"]:
        """A function that starts the collectors for an algorithm, with the gin bindings of this moment."""
        if self.listen and (config.data_parallel or in_force().get("create_environment.addresses")):
            raise UserError("collectors cannot join a run that has several learners, or environments behind servers.")
        own = config_for_a_collector(config, self.device, model_version_of(config))
        builder = PortableCall(functools.partial(CollectorProcess, own))
        return functools.partial(CollectorPool, self, builder, remote=remote_options() if self.listen else None)


class RemoteUnroll(NamedTuple):
    """One collector's unroll. ``version`` is the iteration whose weights collected it."""

    unroll: Unroll
    stats: RolloutStats
    origin: Origin
    version: int


class _Release(NamedTuple):
    """Weights, versioned by the iteration that they start, and the run's counters then."""

    version: int
    weights: dict[str, Any]
    counters: dict[str, Any]


class CollectorPool:
    """Starts the collectors, and returns once each has built its environments. A thread drives each one.

    With ``remote``, further collectors may join at ``server.address``.
    """

    def __init__(
        self, options: Collectors, builder: PortableCall, algorithm: Algorithm, remote: RemoteOptions | None = None
    ) -> None:
        self._options, self._algorithm, self._loop = options, algorithm, loop_of(algorithm).build()
        self._run = run = self._loop.run
        # Every call and the latest value of each attribute, packed, for a collector that joins or replaces a dead one.
        self._requests: dict[object, bytes] = {}
        self._collectors: dict[int, RestartingWorker | JoinedCollector] = {}
        self._reaching, self._first_iteration = threading.Lock(), run.iteration
        self._further_ranks = itertools.count(options.count)
        self._last: Unroll | None = None
        self._lags: collections.deque[int] = collections.deque(maxlen=_LAGS_AVERAGED)
        self._dropped, self._interrupted = 0, set[int]()
        self._threads: list[threading.Thread] = []
        self.server: CollectorServer | None = None
        # The rest is shared with the threads, under this lock.
        self._changed = threading.Condition()
        self._release = _Release(-1, {}, {})
        self._queue: collections.deque[RemoteUnroll] = collections.deque()
        self._waiting: collections.deque[int] = collections.deque()
        self._running: set[int] = set()
        self._error: Exception | None = None
        self._closed = self._is_taking = self._has_finished_one = False
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            if remote and options.listen:
                self.server = CollectorServer(options.listen, remote, run.conf_text, self._loop.example)
            for rank in range(options.count):
                self._start(rank, builder)
            with self._changed:
                self._changed.wait_for(lambda: self._error or len(self._running) == options.count)
            if self._error:
                raise self._error
            if self.server:
                self.server.open(self._drive_joined)
            on_failure.pop_all()

    def collect(self) -> tuple[Unroll | None, list[RolloutStats]]:
        """Hand out the present weights, then wait for a batch of unrolls that are fresh enough."""
        counters = {**self._run.state_dict(), "attributes": self._loop.learner.changes.changed_attributes()}
        weights = nest.map_structure(_copy_on_host, self._algorithm.state_dict())
        with self._changed:
            self._release, self._is_taking = _Release(self._run.iteration, weights, counters), True
            self._changed.notify_all()
            if self._last and not (self._queue or self._error) and self._running and self._can_replay():
                return self._last._replace(length=0, origins=(), lengths=()), []
        kept: list[RemoteUnroll] = []
        stats = []
        while arrived := self._next(kept):
            stats.append(arrived.stats)
            kept += self._if_fresh(arrived)
        if self._is_taking:  # No more will come, or the run is being stopped.
            return None, stats
        if self._options.synchronous:
            kept.sort(key=lambda each: each.origin.rank)
            stats = [each.stats for each in kept]
        self._last = side_by_side(kept, self._algorithm.device)
        return self._last, stats

    def statistics(self) -> dict[str, float]:
        lag, lives = statistics.fmean(self._lags or [0]), [each.life for each in list(self._collectors.values())]
        joined = {"joined_collectors": len(lives) - self._options.count} if self.server else {}
        return {"policy_lag": lag, "dropped_unrolls": self._dropped, "replaced_collectors": sum(lives), **joined}

    def reach(self, request: Request) -> list[Any]:
        """Have every collector's environments answer, each once its present unroll is done."""

        def ask(collector: RestartingWorker | JoinedCollector) -> list[Any]:
            with contextlib.suppress(CollectorLeftError):
                return _despite_deaths(collector.call, "reach", request)
            return []

        packed = pack(request)
        with self._reaching:
            answers = _in_parallel(ask, list(self._collectors.values()))
            if request.kind != "get_attr":
                self._requests.pop(key := request.name if request.kind == "set_attr" else object(), None)
                self._requests[key] = packed
        return [each for answer in answers for each in answer]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        _in_parallel(lambda collector: collector.close(), list(self._collectors.values()))
        if self.server:
            self.server.close()
        for thread in self._threads:
            thread.join()

    def _can_replay(self) -> bool:
        """Whether to train on replay alone. That would age every unroll, and put learners out of step."""
        options, run, source = self._options, self._run, self._loop.source
        if options.synchronous or options.max_policy_lag is not None or run.learners.size > 1 or run.warming_up:
            return False
        return isinstance(source, Replay) and source.shards.is_ready and source.can_sample

    def _next(self, kept: list[RemoteUnroll]) -> RemoteUnroll | None:
        """The next unroll; ``None`` if ``kept`` is a whole batch, which clears ``_is_taking``, or none will come."""
        options, has_said = self._options, False

        def is_a_batch() -> bool:
            if not options.synchronous:
                return len(kept) >= options.unrolls_per_batch
            return bool(kept) and not self._queue and self._running <= {each.origin.rank for each in kept}

        with self._changed:
            while not self._error and not (is_a_batch() or self._queue):
                if not self._running and (not self.server or self._has_finished_one):
                    return None
                if self.server and self._run.is_hurried:
                    return None
                if self.server and not (self._running or has_said):
                    _log.info("waiting for a collector to join at %s", self.server.address)
                    has_said = True
                self._changed.wait(_POLL_SECONDS if self.server else None)
            if self._error:
                raise self._error
            self._is_taking = not is_a_batch()
            self._changed.notify_all()
            return self._queue.popleft() if self._is_taking else None

    def _if_fresh(self, arrived: RemoteUnroll) -> list[RemoteUnroll]:
        lag, limit, rank = self._run.iteration - arrived.version, self._options.max_policy_lag, arrived.origin.rank
        if limit is not None and lag > limit:
            self._dropped += 1
            self._interrupted.add(rank)
            return []
        self._lags.append(lag)
        if rank in self._interrupted:
            self._interrupted.remove(rank)
            return [arrived._replace(origin=arrived.origin._replace(continues=False))]
        return [arrived]

    def _start(self, rank: int, builder: PortableCall) -> None:
        """Ray ties a local cluster's life to the thread that starts it, so the first worker starts in the caller's."""
        count, learners = self._options.count, self._run.learners
        arguments = functools.partial(self._arguments, Share(learners.rank * count + rank, learners.size * count))
        start = functools.partial(self._options.placement.start, f"collector {rank}")
        self._collectors[rank] = RestartingWorker(start, builder, arguments)
        self._threads.append(threading.Thread(target=self._drive, args=(rank,), daemon=True))
        self._threads[-1].start()

    def _arguments(self, share: Share, life: int) -> tuple[Share, int, bool, list[Request]]:
        """Those of a ``CollectorProcess``, after its config."""
        (seed,) = derive_seeds(self._run.seed, 1, self._first_iteration, share.rank, life)
        return share, seed, self._algorithm.uses_replay(), [*map(pickle.loads, list(self._requests.values()))]

    # The threads' side.

    def _drive_joined(self, collector: JoinedCollector) -> None:
        count, rank = self._options.count, next(self._further_ranks)
        share = Share(rank, count or _LEVELS_OF_THE_JOINED)
        collector.build_with(lambda: (self._run.model_version, *self._arguments(share, 0)))
        with self._reaching:
            if len(self._collectors) - count >= MOST_JOINED:
                raise UserError(f"the limit is {MOST_JOINED} joined collectors.")
            self._collectors[rank] = collector
        try:
            self._drive(rank)
        finally:
            del self._collectors[rank]

    def _drive(self, rank: int) -> None:
        """If a collector that the run has started fails, so does the run. One that has joined is only turned away."""
        try:
            self._keep_collecting(rank)
        except Exception as error:
            if rank < self._options.count:
                self._error = self._error or error
            elif not self._closed:
                raise
        finally:
            with self._changed:
                self._running.discard(rank)
                self._changed.notify_all()

    def _keep_collecting(self, rank: int) -> None:
        """Collect until ``max_unrolls``. The end of the run, or of the collector, raises ``WorkerError``."""
        options, collector = self._options, self._collectors[rank]
        _despite_deaths(collector.call)
        with self._changed:
            self._running.add(rank)
            self._changed.notify_all()
            # The version of the weights that the collector holds, and the life in which it got them. A synchronous
            # learner that is already updating has no use for an unroll of its last weights.
            version, life = self._release.version - self._is_taking, -1

        def collect() -> RemoteUnroll:
            nonlocal version, life
            collector.call()
            with self._changed:
                self._wait_unless_closed(lambda: self._release.version > (version if options.synchronous else -1))
                release = self._release
            with collector.lock:
                continues = life == collector.life
                weights = None if continues and release.version == version else release.weights
                unroll, stats, priorities = collector.call("collect", weights, release.counters)
                version, life = release.version, collector.life
            return RemoteUnroll(unroll, stats, Origin(rank, continues and not stats.restarted, priorities), version)

        for _ in range(options.max_unrolls) if options.max_unrolls else itertools.count():
            self._enqueue(_despite_deaths(collect))
        self._has_finished_one = True

    def _enqueue(self, collected: RemoteUnroll) -> None:
        """Collectors take turns, so that none is starved while the queue is full."""
        room = math.inf if self._options.synchronous else self._options.queue_size
        with self._changed:
            self._waiting.append(rank := collected.origin.rank)
            self._wait_unless_closed(lambda: self._waiting[0] == rank and len(self._queue) < room)
            self._waiting.popleft()
            self._queue.append(collected)
            self._changed.notify_all()

    def _wait_unless_closed(self, condition: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._closed or condition())
        if self._closed:
            raise WorkerError("the collectors have been closed.")


def side_by_side(parts: Sequence[RemoteUnroll], device: torch.device) -> Unroll:
    """The unroll that a learner trains on."""
    longest = max(len(each.unroll.raw.valid) for each in parts)
    joined = tensors.concat([[_padded(steps, longest) for steps in each.unroll[:2]] for each in parts], 1)
    if device.type != "cpu":
        leaves, build = tensors.take_apart(joined, [])  # With a distribution's unbatched tensors, such as its bounds.
        joined = build(devices.moved(leaves, device))
    origins, lengths = zip(*((each.origin, each.unroll.length) for each in parts), strict=True)
    return Unroll(joined[0], joined[1], max(lengths), None, origins, lengths if len(set(lengths)) > 1 else ())


def _padded(steps: Experience, wanted: int) -> Experience:
    """Complete episodes differ in length. The time steps that are added look like those of an absent agent."""
    if (length := len(steps.valid)) == wanted:
        return steps
    kept = torch.arange(wanted).clamp(max=length - 1)
    steps = tensors.map_tensors(lambda leaf: leaf[kept], steps)
    for name, blank in {**ABSENT_STEP, "valid": False}.items():
        getattr(steps, name)[length:] = blank
    return steps


def _copy_on_host(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def _in_parallel(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(len(items) or 1) as threads:
        return list(threads.map(function, items))


def _despite_deaths(attempt: Callable[..., Any], *arguments: Any) -> Any:
    for deaths in itertools.count(1):
        try:
            return attempt(*arguments)
        except WorkerLostError as error:
            if deaths == _MOST_DEATHS_IN_A_ROW:
                raise WorkerError(f"{error} It died {deaths} times without finishing an unroll.") from None
            _log.warning("%s A new one takes its place.", error)
