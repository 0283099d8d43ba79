"""``join``: collect for a learner that is already running. ``joining.py`` is the other end."""

import contextlib
import logging
import queue
from collections.abc import Iterator
from typing import Any

from alf_lite.checks.errors import UserError, WorkerError, import_extra, message_of
from alf_lite.distributed import messages
from alf_lite.distributed.collector_process import CollectorProcess, config_for_a_collector
from alf_lite.environments.access import Request
from alf_lite.environments.create import make_environment
from alf_lite.environments.remote import connections
from alf_lite.ops import tensors
from alf_lite.processes.learners import Share
from alf_lite.settings import record
from alf_lite.settings.conf import refuse_missing
from alf_lite.settings.trainer_config import TrainerConfig

_log = logging.getLogger(__name__)


class _Guest:
    """The calls that a learner makes. Their arguments and results are plain values and arrays."""

    def __init__(self, config: TrainerConfig, device: str, resources: contextlib.ExitStack) -> None:
        self._config, self._device, self._resources, self.unrolls = config, device, resources, 0

    def build(self, share: list[int], seed: int, for_replay: bool, requests: list[Any], model_version: int) -> None:
        config = config_for_a_collector(self._config, self._device, model_version)

        def make(seed: int, share: Share) -> Any:
            return make_environment(config, seed=seed, share=share)

        self._process = CollectorProcess(config, make, Share(*share), seed, for_replay, [Request(*r) for r in requests])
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
        method, arguments = messages.decode(message)
        if method != "reach":
            call: Any = {"build": self.build, "collect": self.collect}[method]
            return messages.encode([None, call(*arguments)])
        try:
            return messages.encode([None, self.reach(*arguments)])
        except UserError as error:
            return messages.encode([message_of(error), None])


def join(address: str, device: str = "cpu", max_unrolls: int = 0) -> int:
    """Within ``Conf.applied()``: collect until the run ends, or for so many unrolls. Returns their number."""
    refuse_missing()
    config, outbox = TrainerConfig(None), queue.SimpleQueue[bytes | None]()
    outbox.put(messages.encode(messages.shared_settings(record.conf_of(config, 0).text())))
    with contextlib.ExitStack() as resources:
        guest = _Guest(config, device, resources)
        resources.callback(outbox.put, None)
        for message in resources.enter_context(contextlib.closing(_calls_from(address, iter(outbox.get, None)))):
            if max_unrolls and guest.unrolls == max_unrolls:  # This call shows that the last unroll has arrived.
                break
            outbox.put(guest.answer(message))
    return guest.unrolls


def _calls_from(address: str, answers: Iterator[bytes]) -> Any:
    grpc, options, name = import_extra("grpc", "remote"), messages.remote_options(), f"the learner at {address}"
    with connections.channel_to(address, options) as channel:
        try:
            grpc.channel_ready_future(channel).result(max(options.reconnect_seconds, 1))
            call = channel.stream_stream(f"/{messages.SERVICE}/{messages.METHOD}")
            yield from call(answers, metadata=[connections.token_header(options)])
        except grpc.FutureTimeoutError:
            raise UserError(
                f"{name} has not answered for {options.reconnect_seconds:g} s. Check that it runs with "
                "Collectors.listen, and that both ends use TLS or neither does."
            ) from None
        except grpc.RpcError as error:
            code, details = error.code().name, str(error.details()).rstrip(".")
            if code in ("UNAVAILABLE", "CANCELLED"):
                raise WorkerError(f"{name} has gone ({details}).") from None
            hint = f" {connections.TOKEN_HINT}" * (code == "UNAUTHENTICATED")
            raise UserError(f"{name} refused this collector: {details}.{hint}") from None
