"""Collectors that join a running job: the learner's server, and the client."""

import contextlib
import dataclasses
import functools
import io
import json
import logging
import queue
import threading
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_lite.config import record
from alf_lite.config.conf import refuse_missing
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.distributed.worker import CollectorProcess, config_for_a_collector
from alf_lite.environments.access import Request
from alf_lite.environments.remote import wire
from alf_lite.environments.remote.wire import Listener, RemoteOptions
from alf_lite.errors import UserError, WorkerError, WorkerLostError, import_extra, message_of
from alf_lite.metrics import Episode
from alf_lite.ops import tensors
from alf_lite.sources.base import Unroll
from alf_lite.system.learners import Share
from alf_lite.training.episodes import RolloutStats

SERVICE, METHOD = "alf_lite.Learner1", "Join"

_ARRAY, _TENSOR = "@array", "@tensor"
# These say where and how a process runs. All other settings must be the learner's.
_MAY_DIFFER = (
    "Collectors.",
    "RemoteOptions.",
    "create_environment.num_workers",
    *(f"TrainerConfig.{name}" for name in ("root_dir", "random_seed", "device", "num_threads", "compile")),
    *(f"TrainerConfig.{name}" for name in ("collectors", "callbacks", "replay_device", "init_from")),
)


def remote_options() -> RemoteOptions:
    """The conf's, with room for any weights and unrolls. No message is read before its token has been checked."""
    return dataclasses.replace(RemoteOptions(), max_message_bytes=2**31 - 1)


def encode(value: Any) -> bytes:
    """Tuples arrive as lists. A tensor that appears twice travels once."""
    arrays: dict[str, Any] = {}

    def named(leaf: Any) -> Any:
        if isinstance(leaf, np.generic):
            return leaf.item()
        if isinstance(leaf, torch.Tensor) or (isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject):
            arrays[name := str(id(leaf))] = leaf.numpy(force=True) if isinstance(leaf, torch.Tensor) else leaf
            return {_TENSOR if isinstance(leaf, torch.Tensor) else _ARRAY: name}
        raise UserError(
            f"a {type(leaf).__name__} cannot pass between a learner and a collector that has joined it. Use numbers, "
            "text, arrays, and lists or dicts of them."
        )

    text = np.frombuffer(json.dumps(value, default=named).encode(), np.uint8)
    np.savez(file := io.BytesIO(), allow_pickle=False, text=text, **arrays)
    return file.getvalue()


def decode(message: bytes) -> Any:
    try:
        return _decoded(message)
    except Exception as error:  # A damaged byte can make zipfile, JSON or NumPy raise almost anything.
        raise UserError(f"a message between a learner and a collector cannot be read ({error!r:.200}).") from None


def _decoded(message: bytes) -> Any:
    with np.load(io.BytesIO(message), allow_pickle=False) as archive:
        if sum(entry.file_size for entry in archive.zip.infolist()) > len(message):
            raise zipfile.BadZipFile("it would grow when unpacked")
        read = functools.cache(archive.__getitem__)

        def restored(entry: dict[str, Any]) -> Any:
            if _TENSOR in entry:
                return torch.from_numpy(read(entry[_TENSOR]))
            return read(entry[_ARRAY]) if _ARRAY in entry else entry

        return json.loads(read("text").tobytes(), object_hook=restored)


def shared_settings(conf_text: str) -> dict[str, str]:
    """The bindings on which both ends must agree, as text. Neither end ever applies the other's."""
    lines = (line.partition(" = ") for line in conf_text.splitlines() if not line.startswith("#"))
    return {key: value for key, _, value in lines if value and not key.rpartition("/")[2].startswith(_MAY_DIFFER)}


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
            self.outbox.put(encode([method, arguments]))
            try:
                error, result = decode(next(self._inbox))
            except Exception as failure:
                raise WorkerLostError(f"{self.name} has left.") from failure
        if error:
            raise UserError(f"{self.name}: {error}")
        return result

    def collect(self, weights: Any, counters: dict[str, Any]) -> tuple[Unroll, RolloutStats, Tensor | None]:
        leaves, length, (steps, episodes, *others), priorities = self.call("collect", weights, counters)
        expected, build = tensors.take_apart(self._example[:2])
        layouts = ([(leaf.shape[1:], leaf.dtype) for leaf in each] for each in (leaves, expected))
        if next(layouts) != next(layouts) or len({len(leaf) for leaf in leaves}) != 1:
            raise UserError("its unroll has other fields or shapes than the run's. Check that both have the same code.")
        raw, experience = build(leaves)
        counts = RolloutStats(int(steps), [_episode(*each) for each in episodes], *others)
        return Unroll(raw, experience, length), counts, priorities


def _episode(env_steps: Any, env_id: Any, total_reward: Any, length: Any, info: Any) -> Episode:
    """These go into the logs, which hold only numbers."""
    numbers = {key: float(value) for key, value in info.items()}
    return Episode(int(env_steps), int(env_id), np.array(total_reward, float), int(length), numbers)


class CollectorServer:
    """Admits the collectors that have the token and the run's settings. ``serve`` runs in a thread for each."""

    def __init__(self, address: str, options: Any, conf_text: str, example: Unroll) -> None:
        host, _, port = address.rpartition(":")
        self._listener = Listener(host.strip("[]"), int(port), options, MOST_JOINED + _SPARE_THREADS)
        self.address, self._example = self._listener.address, example
        self._settings, self._seats = shared_settings(conf_text), threading.Semaphore(MOST_JOINED)

    def open(self, serve: Callable[[JoinedCollector], None]) -> None:
        self._serve, handler = serve, self._listener.grpc.stream_stream_rpc_method_handler(self._join)
        self._listener.start(SERVICE, {METHOD: handler})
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
            ours, theirs = self._settings, dict(decode(greeting))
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


class _CollectorClient:
    """The calls that a learner makes. Their arguments and results are plain values and arrays."""

    def __init__(self, config: TrainerConfig, device: str, resources: contextlib.ExitStack) -> None:
        self._config, self._device, self._resources, self.unrolls = config, device, resources, 0

    def build(self, share: list[int], seed: int, for_replay: bool, requests: list[Any], model_version: int) -> None:
        config = config_for_a_collector(self._config, self._device, model_version)

        self._process = CollectorProcess(config, Share(*share), seed, for_replay, [Request(*r) for r in requests])
        self._resources.callback(self._process.close)
        _log.info("joined as collector %d", share[0])

    def collect(self, weights: Any, counters: dict[str, Any]) -> Any:
        unroll, counts, priorities = self._process.take(weights, counters)
        self.unrolls += 1
        return tensors.take_apart(unroll[:2])[0], unroll.length, counts, priorities

    def reach(self, request: list[Any]) -> list[Any]:
        return self._process.answers(Request(*request))

    def answer(self, message: bytes) -> bytes:
        """A request that fails is the learner's mistake. Any other failure ends this process."""
        method, arguments = decode(message)
        if method != "reach":
            call: Any = {"build": self.build, "collect": self.collect}[method]
            return encode([None, call(*arguments)])
        try:
            return encode([None, self.reach(*arguments)])
        except UserError as error:
            return encode([message_of(error), None])


def join(address: str, device: str = "cpu", max_unrolls: int = 0) -> int:
    """Within ``Conf.applied()``: collect until the run ends, or for so many unrolls. Returns their number."""
    refuse_missing()
    config, outbox = TrainerConfig(None), queue.SimpleQueue[bytes | None]()
    outbox.put(encode(shared_settings(record.conf_of(config, 0).text())))
    with contextlib.ExitStack() as resources:
        guest = _CollectorClient(config, device, resources)
        resources.callback(outbox.put, None)
        for message in resources.enter_context(contextlib.closing(_calls_from(address, iter(outbox.get, None)))):
            if max_unrolls and guest.unrolls == max_unrolls:  # This call shows that the last unroll has arrived.
                break
            outbox.put(guest.answer(message))
    return guest.unrolls


def _calls_from(address: str, answers: Iterator[bytes]) -> Any:
    grpc, options, name = import_extra("grpc", "remote"), remote_options(), f"the learner at {address}"
    with wire.channel_to(address, options) as channel:
        try:
            grpc.channel_ready_future(channel).result(max(options.reconnect_seconds, 1))
            call = channel.stream_stream(f"/{SERVICE}/{METHOD}")
            yield from call(answers, metadata=[wire.token_header(options)])
        except grpc.FutureTimeoutError:
            raise UserError(
                f"{name} has not answered for {options.reconnect_seconds:g} s. Check that it runs with "
                "Collectors.listen, and that both ends use TLS or neither does."
            ) from None
        except grpc.RpcError as error:
            code, details = error.code().name, str(error.details()).rstrip(".")
            if code in ("UNAVAILABLE", "CANCELLED"):
                raise WorkerError(f"{name} has gone ({details}).") from None
            hint = f" {wire.TOKEN_HINT}" * (code == "UNAUTHENTICATED")
            raise UserError(f"{name} refused this collector: {details}.{hint}") from None
