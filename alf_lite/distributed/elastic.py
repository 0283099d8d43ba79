"""Collectors that join a running job: the learner's server, and the client."""

import contextlib
import dataclasses
import logging
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from alf_lite.config import record
from alf_lite.config.conf import refuse_missing
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.distributed.worker import CollectorProcess, config_for_a_collector
from alf_lite.environments.access import Request
from alf_lite.environments.remote import wire
from alf_lite.environments.remote.wire import Listener, RemoteOptions, decode, encode, import_grpc
from alf_lite.errors import UserError, WorkerError, message_of
from alf_lite.metrics import Episode
from alf_lite.ops import tensors
from alf_lite.sources.base import Unroll
from alf_lite.system.learners import Share
from alf_lite.training.episodes import RolloutStats

SERVICE, METHOD = "alf_lite.Learner2", "Join"
MOST_JOINED = 256

_SPARE_THREADS, _CLOSING_SECONDS, _DIFFERENCES_SHOWN = 8, 1.0, 5
# These say where and how a process runs. All other settings must be the learner's.
_MAY_DIFFER = (
    "Collectors.",
    "RemoteOptions.",
    "create_environment.num_workers",
    *(f"TrainerConfig.{name}" for name in ("root_dir", "random_seed", "device", "num_threads", "compile")),
    *(f"TrainerConfig.{name}" for name in ("collectors", "callbacks", "replay_device", "init_from")),
)

_log = logging.getLogger(__name__)


def remote_options() -> RemoteOptions:
    """The conf's, with room for any weights and unrolls. No message is read before its token has been checked."""
    return dataclasses.replace(RemoteOptions(), max_message_bytes=2**31 - 1)


def shared_settings(conf_text: str) -> dict[str, str]:
    """The bindings on which both ends must agree, as text. Neither end ever applies the other's."""
    lines = (line.partition(" = ") for line in conf_text.splitlines() if not line.startswith("#"))
    return {key: value for key, _, value in lines if value and not key.rpartition("/")[2].startswith(_MAY_DIFFER)}


class CollectorLeftError(WorkerError):
    """A collector that had joined has gone. None takes its place."""


class JoinedCollector:
    """The learner's end, which is called as a ``RestartingWorker`` is. Its unrolls must look like ``example``."""

    life = 0

    def __init__(self, name: str, inbox: Iterator[bytes], example: Unroll) -> None:
        self.name, self._inbox, self._example = name, inbox, example
        self.outbox, self.lock = queue.SimpleQueue[bytes | None](), threading.RLock()
        #: Why it is turned away, if it is.
        self.refusal = ""
        self._build_arguments: Callable[[], Sequence[Any]] | None = None

    def build_with(self, arguments: Callable[[], Sequence[Any]]) -> None:
        """Have the next call build its environments and its algorithm first."""
        self._build_arguments = arguments

    def call(self, method: str | None = None, *arguments: Any) -> Any:
        with self.lock:
            if build_arguments := self._build_arguments:
                self._build_arguments = None
                self._exchange("build", *build_arguments())
                _log.info("%s has joined", self.name)
            result: Any = method and self._exchange(method, *arguments)
        return self._checked_unroll(*result) if method == "collect" else result

    def close(self) -> None:
        self.outbox.put(None)

    def _exchange(self, *call: Any) -> Any:
        self.outbox.put(encode(call))
        try:
            error, result = decode(next(self._inbox))
        except Exception as failure:
            raise CollectorLeftError(f"{self.name} has left.") from failure
        if error:
            raise UserError(f"{self.name}: {error}")
        return result

    def _checked_unroll(
        self, leaves: Any, length: Any, stats: Any, priorities: Any
    ) -> tuple[Unroll, RolloutStats, Any]:
        expected, build = tensors.take_apart(self._example[:2])
        theirs, ours = ([(leaf.shape[1:], leaf.dtype) for leaf in each] for each in (leaves, expected))
        if theirs != ours or len({len(leaf) for leaf in leaves}) != 1:
            raise UserError("its unroll has other fields or shapes than the run's. Check that both have the same code.")
        (raw, experience), (steps, episodes, *others) = build(leaves), stats
        stats = RolloutStats(int(steps), [_episode(*each) for each in episodes], *others)
        return Unroll(raw, experience, length), stats, priorities


def _episode(env_steps: Any, env_id: Any, total_reward: Any, length: Any, info: Any) -> Episode:
    """These go into the logs, which hold only numbers."""
    numbers = {key: float(value) for key, value in info.items()}
    return Episode(int(env_steps), int(env_id), np.array(total_reward, float), int(length), numbers)


class CollectorServer:
    """Admits the collectors that have the token and the run's settings. ``serve`` runs in a thread for each."""

    def __init__(self, address: str, options: RemoteOptions, conf_text: str, example: Unroll) -> None:
        host, _, port = address.rpartition(":")
        self._listener = Listener(host.strip("[]"), int(port), options, MOST_JOINED + _SPARE_THREADS)
        self.address, self._example, self._settings = self._listener.address, example, shared_settings(conf_text)

    def open(self, serve: Callable[[JoinedCollector], None]) -> None:
        self._serve, handler = serve, self._listener.grpc.stream_stream_rpc_method_handler(self._join)
        self._listener.start(SERVICE, {METHOD: handler})
        _log.info("collectors can join at %s", self.address)

    def close(self) -> None:
        self._listener.server.stop(_CLOSING_SECONDS).wait()

    def _join(self, inbox: Iterator[bytes], context: Any) -> Iterator[bytes]:
        self._listener.admit(context)
        collector = JoinedCollector(f"the collector at {context.peer()}", inbox, self._example)
        threading.Thread(target=self._attend, args=(collector, next(inbox, b"")), daemon=True).start()
        yield from iter(collector.outbox.get, None)
        if collector.refusal:
            _log.warning("%s is refused: %s", collector.name, collector.refusal)
            context.abort(self._listener.grpc.StatusCode.FAILED_PRECONDITION, collector.refusal[: wire.LONGEST_REASON])

    def _attend(self, collector: JoinedCollector, greeting: bytes) -> None:
        """Whatever goes wrong with a joined collector, the run goes on."""
        try:
            _refuse_other_settings(dict(decode(greeting)), self._settings)
            self._serve(collector)
        except CollectorLeftError as error:
            _log.info("%s", error)
        except Exception as error:
            collector.refusal = str(error) if isinstance(error, UserError) else repr(error)
        finally:
            collector.close()


def _refuse_other_settings(theirs: dict[str, str], ours: dict[str, str]) -> None:
    if found := [key for key in sorted(ours.keys() | theirs.keys()) if ours.get(key) != theirs.get(key)]:
        shown = [
            f"{key} is {theirs.get(key, 'unset')}, and the run's is {ours.get(key, 'unset')}"
            for key in found[:_DIFFERENCES_SHOWN]
        ]
        more = f"; and {len(found) - len(shown)} more" * (len(found) > len(shown))
        raise UserError(f"it has another conf. {'; '.join(shown)}{more}. Give it the run's config.gin.")


def join(address: str, device: str = "cpu", max_unrolls: int = 0) -> int:
    """Within ``Conf.applied()``: collect until the run ends, or for so many unrolls. Returns their number."""
    refuse_missing()
    config, outbox, unrolls = TrainerConfig(None), queue.SimpleQueue[bytes | None](), 0
    outbox.put(encode(shared_settings(record.conf_of(config, 0).text())))
    with contextlib.ExitStack() as resources:
        resources.callback(outbox.put, None)
        for message in resources.enter_context(contextlib.closing(_calls_from(address, iter(outbox.get, None)))):
            if max_unrolls and unrolls == max_unrolls:  # This call shows that the last unroll has arrived.
                break
            match decode(message):
                case ["build", model_version, share, seed, for_replay, requests]:
                    own, requests = config_for_a_collector(config, device, model_version), starmap(Request, requests)
                    collector = CollectorProcess(own, Share(*share), seed, for_replay, list(requests))
                    resources.callback(collector.close)
                    _log.info("joined as collector %d", share[0])
                    outbox.put(encode([None, None]))
                case ["collect", weights, counters]:
                    unroll, stats, priorities = collector.collect(weights, counters)
                    outbox.put(encode([None, (tensors.take_apart(unroll[:2])[0], unroll.length, stats, priorities)]))
                    unrolls += 1
                case ["reach", request]:
                    try:  # A request that fails is the learner's mistake. Any other failure ends this process.
                        outbox.put(encode([None, collector.reach(Request(*request))]))
                    except UserError as error:
                        outbox.put(encode([message_of(error), None]))
                case _:
                    raise UserError(f"the learner at {address} made a call that a collector does not know.")
    return unrolls


def _calls_from(address: str, answers: Iterator[bytes]) -> Generator[bytes, None, None]:
    grpc, options, name = import_grpc(), remote_options(), f"the learner at {address}"
    with wire.channel_to(address, options) as channel:
        try:
            grpc.channel_ready_future(channel).result(max(options.reconnect_seconds, 1))
            yield from channel.stream_stream(f"/{SERVICE}/{METHOD}")(answers, metadata=[wire.token_header(options)])
        except grpc.FutureTimeoutError:
            raise UserError(
                f"{name} has not answered for {options.reconnect_seconds:g} s. Check that it runs with "
                "Collectors.listen, and that both ends use TLS or neither does."
            ) from None
        except grpc.RpcError as error:
            raise wire.explained(name, error) from None
