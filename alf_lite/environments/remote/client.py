"""``RemoteShard``: a batch of environments, each behind a server of its own."""

import contextlib
import logging
import operator
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from alf_lite import nest
from alf_lite.data_structures import LOST_OBSERVATION, StepType
from alf_lite.environments.remote import wire
from alf_lite.environments.remote.wire import RemoteOptions, import_grpc
from alf_lite.environments.spaces import stray_value
from alf_lite.environments.vector.shards import Description, Shard
from alf_lite.errors import UserError
from alf_lite.nest import Nest

_RETRY_SECONDS = 0.1
# A server may take this long to refuse a hold.
_HOLD_SECONDS = 3.0

_log = logging.getLogger(__name__)


class _Server:
    def __init__(self, address: str, options: RemoteOptions) -> None:
        self._grpc = import_grpc()
        self.name, self._options = f"the environment server at {address}", options
        self._headers = ("client", secrets.token_hex(8)), wire.token_header(options)
        self._hold: Any = None
        self.channel = wire.channel_to(address, options)

    def send(self, method: str, request: bytes = b"") -> None:
        call = self.channel.unary_unary(f"/{wire.SERVICE}/{method}")
        self._pending = call.future(request, self._options.deadline_seconds, self._headers)

    def hold(self) -> None:
        """Keep other clients away until ``let_go``, or until this process or the server ends."""
        if not (self._hold and self._hold.is_active()):
            call = self.channel.unary_stream(f"/{wire.SERVICE}/Hold")
            self._hold = call(b"", None, self._headers)
            # A server that froze would never answer.
            deadline = threading.Timer(self._options.deadline_seconds + _HOLD_SECONDS, self._hold.cancel)
            deadline.start()
            try:
                self._answer(lambda: next(self._hold, b""))
            finally:
                deadline.cancel()

    def let_go(self) -> None:
        if self._hold:
            self._hold.cancel()

    def receive(self) -> bytes:
        return self._answer(self._pending.result)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Around reading its message."""
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from None

    def _answer(self, result: Callable[[], bytes]) -> bytes:
        try:
            return result()
        except self._grpc.RpcError as error:
            raise wire.explained(self.name, error) from None

    def insist(self, method: str, request: bytes = b"") -> bytes:
        """Call until the server answers, for at most ``reconnect_seconds``."""
        limit = self._options.reconnect_seconds
        give_up_at, warn_at = time.monotonic() + limit, time.monotonic() + min(2.0, limit)
        while True:
            try:
                if method == "Reset":
                    self.hold()
                self.send(method, request)
                return self.receive()
            except wire.AwayError as error:
                if time.monotonic() >= give_up_at:
                    remedy = "Check that it runs, and that both ends use TLS or neither does."
                    raise UserError(f"{error} It has not answered for {limit:g} s. {remedy}") from None
                if time.monotonic() >= warn_at:
                    _log.warning("waiting up to %g s for %s.", limit, self.name)
                    warn_at = give_up_at
            time.sleep(_RETRY_SECONDS)


class RemoteShard(Shard):
    """The servers step at the same time. If one is lost, its episode is truncated at the last observation."""

    def __init__(self, addresses: Sequence[str], seeds: Sequence[int], options: RemoteOptions) -> None:
        self._servers, self._options = [_Server(address, options) for address in addresses], options
        self._lost, self._later_seeds = set[int](), np.random.default_rng(seeds)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._served = served = self._describe(self._servers[0])
            super().__init__(served._replace(info_keys=(*dict.fromkeys([*served.info_keys, LOST_OBSERVATION]),)), seeds)
            for server in self._servers[1:]:
                self._check_specs(server)
            on_failure.pop_all()

    def attach(self, descriptor: int, batch_size: int, env_ids: range, lengths: Mapping[str, int] | None) -> None:
        super().attach(descriptor, batch_size, env_ids, lengths)
        info = {key: self._arrays.env_info[key] for key in self._served.info_keys}
        self._replies = [wire.step_arrays(self._arrays, info, index) for index in range(len(env_ids))]

    def render(self) -> np.ndarray:
        reply = self._servers[0].insist("Render")
        with self._servers[0].blamed():
            return wire.decode_frame(reply)

    def let_go(self) -> None:
        for server in self._servers:
            server.let_go()

    def close(self) -> None:
        self.let_go()
        for server in self._servers:
            server.channel.close()

    def _reset(self, seeds: Sequence[int] | None) -> None:
        for index in range(len(self._servers)):
            self._start_episode(index, seeds[index] if seeds else None)
        self._lost.clear()

    def _step(self, actions: Nest) -> None:
        for index in sorted(self._lost):
            self._start_episode(index, None)
        restarted, self._lost = self._lost, set()
        stepping = [index for index in range(len(self._servers)) if index not in restarted]
        for index in stepping:
            self._servers[index].send("Step", wire.encode([leaf[index, ...] for leaf in nest.flatten(actions)]))
        for index in stepping:
            try:
                self._write(index, self._servers[index].receive(), self._arrays.step_type[index] == StepType.LAST)
            except wire.AwayError as error:
                _log.warning("%s Its episode is truncated.", error)
                self._lost.add(index)
                if self._arrays.step_type[index] == StepType.LAST:
                    self._start_episode(index, None)
                    self._lost.remove(index)
                else:
                    arrays = self._arrays
                    arrays.step_type[index], arrays.reward[index], arrays.discount[index] = StepType.LAST, 0, 1
                    arrays.env_info[LOST_OBSERVATION][index] = 1  # So the step that got no answer is not trained on.

    def _start_episode(self, index: int, seed: int | None) -> None:
        if index in self._lost:
            self._check_specs(self._servers[index])
            seed = int(self._later_seeds.integers(2**30))
        self._write(index, self._servers[index].insist("Reset", wire.encode(seed)), True)

    def _write(self, index: int, reply: bytes, starts: bool) -> None:
        self._arrays.env_info[LOST_OBSERVATION][index] = 0
        with self._servers[index].blamed():
            wire.decode_into(self._replies[index], reply)
            kind, discount = self._arrays.step_type[index], self._arrays.discount[index]
            if kind not in ((StepType.FIRST,) if starts else (StepType.MID, StepType.LAST)) or not 0 <= discount <= 1:
                where = "at the start of" if starts else "within"
                raise UserError(f"a step {where} an episode has the step_type {kind} and the discount {discount}.")
            for leaf, array in self._observations:
                if leaf.may_reject(array.dtype) and (stray := stray_value(array[index, ...], leaf.low, leaf.high)):
                    raise UserError(f"{leaf.name!r} has the value {stray}.")

    def _describe(self, server: _Server) -> Description:
        message = server.insist("Describe")
        with server.blamed():
            return wire.decode_description(message, self._options)

    def _check_specs(self, server: _Server) -> None:
        description = self._describe(server)
        for field in ("observation_space", "action_space", "reward_shape", "info_keys"):
            theirs, ours = getattr(description, field), getattr(self._served, field)
            if theirs != ours:
                raise UserError(f"{server.name} has the {field} {theirs}, but this run's is {ours}.")
        shapes = ([leaf.shape for leaf in nest.flatten(each.leaves())] for each in (description, self._served))
        if operator.ne(*shapes):
            raise UserError(f"{server.name} has other padded_lengths than this run.")
