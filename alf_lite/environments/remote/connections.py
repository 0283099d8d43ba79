"""Both ends of a gRPC connection, with its token and TLS."""

import hmac
import ipaddress
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from alf_lite.checks.errors import UserError, import_extra
from alf_lite.environments.remote.options import TOKEN_VARIABLE, RemoteOptions, read

# The pings end the calls of a client whose machine has vanished.
_SERVER_SETTINGS = [
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_CHANNEL_SETTINGS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
TOKEN_HINT = f"Set {TOKEN_VARIABLE}, or RemoteOptions.token_file, to the server's."


class Listener:
    """A server that has its port, and serves once started. ``port`` 0 takes a free one, and ``address`` says which."""

    def __init__(self, host: str, port: int, options: RemoteOptions, calls_at_once: int) -> None:
        self.grpc, self._token = import_extra("grpc", "remote"), options.token()
        if not (_is_loopback(host) or (self._token and options.certificate_file)):
            raise UserError(
                f"serving on {host} needs a token and TLS, which hides it. Set {TOKEN_VARIABLE} or a token_file, and "
                "RemoteOptions.certificate_file and key_file; or serve on 127.0.0.1 behind an SSH tunnel."
            )
        if bool(options.certificate_file) != bool(options.key_file):
            raise UserError("TLS needs both a certificate_file and a key_file.")
        settings = [*options.grpc_options(), *_SERVER_SETTINGS]
        self.server = self.grpc.server(ThreadPoolExecutor(calls_at_once), options=settings)
        host = f"[{host}]" if ":" in host else host
        self.address = f"{host}:{self._bind(f'{host}:{port}', options)}"

    def start(self, service: str, handlers: dict[str, Any]) -> None:
        self.server.add_generic_rpc_handlers([self.grpc.method_handlers_generic_handler(service, handlers)])
        self.server.start()

    def admit(self, context: Any) -> dict[str, str]:
        """The call's headers. A call without the token is ended."""
        headers = dict(context.invocation_metadata())
        offered = headers.get("authorization", "").removeprefix("Bearer ")
        if self._token and not hmac.compare_digest(offered.encode(), self._token.encode()):
            context.abort(self.grpc.StatusCode.UNAUTHENTICATED, "the token is wrong or missing")
        return headers

    def _bind(self, address: str, options: RemoteOptions) -> int:
        try:
            if options.key_file and options.certificate_file:
                pair = read(options.key_file), read(options.certificate_file)
                return self.server.add_secure_port(address, self.grpc.ssl_server_credentials([pair]))
            return self.server.add_insecure_port(address)
        except RuntimeError:
            tls = ", or the key and certificate are not a PEM pair" if options.key_file else ""
            raise UserError(f"cannot listen on {address}: it is in use or is not this machine's{tls}.") from None


def channel_to(address: str, options: RemoteOptions) -> Any:
    grpc, settings = import_extra("grpc", "remote"), [*options.grpc_options(), *_CHANNEL_SETTINGS]
    if options.certificate_file:
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(read(options.certificate_file)), settings)
    if options.token() and not _stays_on_this_machine(address):
        raise UserError(
            f"the token would travel to {address} in the clear. Set RemoteOptions.certificate_file for TLS, or reach "
            "it at 127.0.0.1 through an SSH tunnel."
        )
    return grpc.insecure_channel(address, settings)


def token_header(options: RemoteOptions) -> tuple[str, str]:
    return "authorization", f"Bearer {options.token()}".strip()


def _stays_on_this_machine(address: str) -> bool:
    """gRPC also takes targets that name a resolver or several hosts. Only ``host:port`` and a socket file pass."""
    host, _, port = address.rpartition(":")
    return address.startswith("unix:") or (port.isdecimal() and _is_loopback(host.removeprefix("[").removesuffix("]")))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback and "%" not in host
    except ValueError:
        return host == "localhost"
