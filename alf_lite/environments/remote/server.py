"""``EnvironmentServer``: one replica of an environment, for one client at a time."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from alf_lite import nest
from alf_lite.data_structures import TimeStep
from alf_lite.environments.remote import wire
from alf_lite.environments.remote.wire import Listener, RemoteOptions
from alf_lite.environments.vector.batched import BatchedEnvironment
from alf_lite.errors import TooLongError, UserError, message_of

_CALLS_AT_ONCE = 8
# A client that has just closed or died lets go within this time.
_HANDOVER_SECONDS = 2.0
_IN_USE = "another client is using the environment; each needs its own server"

_log = logging.getLogger(__name__)


class EnvironmentServer:
    """Listens from the moment it is made; ``port`` 0 takes a free one, and ``address`` says which.

    Only the client that holds it may reset and step it.
    """

    def __init__(
        self, make_environment: Callable[[], BatchedEnvironment], host: str, port: int, options: RemoteOptions
    ) -> None:
        self._listener, self._options = Listener(host, port, options, _CALLS_AT_ONCE), options
        self.address, grpc = self._listener.address, self._listener.grpc
        self._codes = grpc.StatusCode
        self._holder: str | None = None
        self._free = threading.Lock()
        # One thread makes and steps the environment, as graphics libraries need.
        self._thread = ThreadPoolExecutor(1)
        self._env = self._thread.submit(make_environment).result()
        description = wire.encode_description(self._env.description)
        self._action = nest.map_structure(lambda spec: spec.zeros((1,)).numpy(), self._env.action_spec())
        methods = {"Describe": lambda _: description, "Reset": self._reset, "Step": self._step, "Render": self._render}
        handlers = {name: grpc.unary_unary_rpc_method_handler(self._guarded(each)) for name, each in methods.items()}
        handlers["Hold"] = grpc.unary_stream_rpc_method_handler(self._hold)
        self._listener.start(wire.SERVICE, handlers)

    def wait(self) -> None:
        self._listener.server.wait_for_termination()

    def close(self) -> None:
        self._listener.server.stop(None).wait()
        self._thread.submit(self._env.close).result()
        self._thread.shutdown()

    def _guarded(self, method: Callable[[bytes], bytes]) -> Callable[[bytes, Any], bytes]:
        def handle(request: bytes, context: Any) -> bytes:
            client, holder = self._caller(context), self._holder
            if method in (self._reset, self._step) and client != holder:
                if holder is None:  # As after a restart.
                    context.abort(self._codes.NOT_FOUND, "no client holds this server; call Hold first")
                context.abort(self._codes.ABORTED, _IN_USE)
            try:
                reply = self._thread.submit(method, request).result()
                self._options.check_size("the reply", len(reply))
                return reply
            except TooLongError as error:
                remedy = f"Start each server with {error.setting} = {error.lengths}"
                return context.abort(self._codes.INVALID_ARGUMENT, f"{error.problem}. {remedy}")
            except UserError as error:
                return context.abort(self._codes.INVALID_ARGUMENT, message_of(error))
            except Exception as error:
                _log.exception("the environment failed: %r", error)
                return context.abort(self._codes.INTERNAL, f"the environment raised {error!r}"[:1000])

        return handle

    def _caller(self, context: Any) -> str:
        return self._listener.admit(context).get("client", "")

    def _hold(self, request: bytes, context: Any) -> Iterator[bytes]:
        """The call stays open for as long as the client lives."""
        client, ended = self._caller(context), threading.Event()
        if not self._free.acquire(timeout=_HANDOVER_SECONDS):
            context.abort(self._codes.ABORTED, _IN_USE)

        def release() -> None:
            self._holder = None
            self._free.release()
            ended.set()

        self._holder = client
        if not context.add_callback(release):
            release()
        yield b""
        ended.wait()

    def _reset(self, request: bytes) -> bytes:
        if (seed := wire.decode_seed(request)) is not None:
            self._env.reseed(seed)
        return _encoded(self._env.reset())

    def _step(self, request: bytes) -> bytes:
        leaves = [leaf[0, ...] for leaf in nest.flatten(self._action)]
        wire.decode_into(leaves, request)
        if not all(np.isfinite(leaf).all() for leaf in leaves):
            raise UserError("an action must be finite.")
        return _encoded(self._env.step(self._action))

    def _render(self, request: bytes) -> bytes:
        if (frame := self._env.render()) is None:
            raise UserError("it was started without --render, so it has no frames.")
        return wire.encode(frame)


def _encoded(step: TimeStep) -> bytes:
    return wire.encode(wire.step_arrays(step, step.env_info, 0))
