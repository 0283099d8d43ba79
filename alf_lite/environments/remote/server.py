"""``EnvironmentServer``: one replica of an environment, for one client at a time."""

import hmac
import ipaddress
import json
import logging
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from alf_lite.checks.errors import UserError, import_extra
from alf_lite.data import nest
from alf_lite.data.steps import TimeStep
from alf_lite.environments.batched import BatchedEnvironment
from alf_lite.environments.remote import wire

_log = logging.getLogger(__name__)


class EnvironmentServer:
    """Listens from the moment it is made; ``port`` 0 takes a free one, and ``address`` says which.

    The client that last reset the environment is the only one that may step it.
    """

    def __init__(
        self, make_environment: Callable[[], BatchedEnvironment], host: str, port: int, options: wire.RemoteOptions
    ) -> None:
        self._grpc = grpc = import_extra("grpc", "remote")
        self._token, self._options = options.token(), options
        self._client: str | None = None
        if not (self._token or _is_loopback(host)):
            raise UserError(f"serving on {host} needs a token. Set {wire.TOKEN_VARIABLE}, or give --token_file.")
        if bool(options.certificate_file) != bool(options.key_file):
            raise UserError("TLS needs both a certificate_file and a key_file.")
        # One thread makes and steps the environment, as graphics libraries need.
        self._thread = ThreadPoolExecutor(1)
        self._server = grpc.server(self._thread, options=[*options.grpc_options(), ("grpc.so_reuseport", 0)])
        host = f"[{host}]" if ":" in host else host
        self.address = f"{host}:{self._listen(f'{host}:{port}')}"
        self._env = self._thread.submit(make_environment).result()
        self._description = wire.encode_description(self._env.description)
        self._action = nest.map_structure(lambda spec: spec.zeros((1,)).numpy(), self._env.action_spec())
        methods = {"Describe": self._describe, "Reset": self._reset, "Step": self._step, "Render": self._render}
        handlers = {name: grpc.unary_unary_rpc_method_handler(self._guarded(each)) for name, each in methods.items()}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE, handlers)])
        self._server.start()

    def wait(self) -> None:
        self._server.wait_for_termination()

    def close(self) -> None:
        self._server.stop(None).wait()
        self._thread.submit(self._env.close).result()
        self._thread.shutdown()

    def _listen(self, address: str) -> int:
        options = self._options
        try:
            if options.key_file and options.certificate_file:
                pair = wire.read(options.key_file), wire.read(options.certificate_file)
                return self._server.add_secure_port(address, self._grpc.ssl_server_credentials([pair]))
            return self._server.add_insecure_port(address)
        except RuntimeError:
            tls = ", or the key and certificate are not a PEM pair" if options.key_file else ""
            raise UserError(f"cannot listen on {address}: it is in use or is not this machine's{tls}.") from None

    def _guarded(self, method: Callable[[bytes, str], bytes]) -> Callable[[bytes, Any], bytes]:
        codes = self._grpc.StatusCode

        def handle(request: bytes, context: Any) -> bytes:
            headers = dict(context.invocation_metadata())
            client, offered = headers.get("client", ""), headers.get("authorization", "").removeprefix("Bearer ")
            if self._token and not hmac.compare_digest(offered.encode(), self._token.encode()):
                context.abort(codes.UNAUTHENTICATED, "the token is wrong or missing")
            if method == self._step and client != self._client:
                if self._client is None:
                    context.abort(codes.NOT_FOUND, "this server has no open episode")
                context.abort(codes.ABORTED, "another client has taken the environment; each needs its own server")
            try:
                reply = method(request, client)
                self._options.check_size("the reply", len(reply))
                return reply
            except UserError as error:
                return context.abort(codes.INVALID_ARGUMENT, error.args[0])
            except Exception as error:
                _log.exception("the environment failed: %r", error)
                return context.abort(codes.INTERNAL, f"the environment raised {error!r}"[:1000])

        return handle

    def _describe(self, request: bytes, client: str) -> bytes:
        return self._description

    def _reset(self, request: bytes, client: str) -> bytes:
        try:
            seed = json.loads(request)["seed"]
            seed = seed if seed is None else int(np.uint32(seed))
        except (ValueError, KeyError, TypeError, OverflowError):
            raise UserError('Reset takes {"seed": N}, where N is null or a whole number below 2**32.') from None
        if seed is not None:
            self._env.reseed(seed)
        self._client = client
        return _encoded(self._env.reset())

    def _step(self, request: bytes, client: str) -> bytes:
        wire.fill_arrays(nest.flatten(self._action), request)
        return _encoded(self._env.step(self._action))

    def _render(self, request: bytes, client: str) -> bytes:
        picture = self._env.render()
        if picture is None:
            raise UserError("it was started without --render, so it has no pictures.")
        return struct.pack("<2i", *picture.shape[:2]) + picture.tobytes()


def _encoded(step: TimeStep) -> bytes:
    return wire.join_arrays([leaf.numpy() for leaf in nest.flatten((step[:4], step.env_info))])


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
