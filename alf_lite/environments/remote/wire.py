"""A gRPC connection with its token and TLS, and the messages that pass over it, which are never pickles."""

import contextlib
import dataclasses
import hmac
import ipaddress
import json
import math
import os
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from gymnasium import spaces

from alf_lite import nest
from alf_lite.config.arguments import NonNegative, Positive, Range, configurable_in
from alf_lite.data_structures import MirrorMap, TimeStep
from alf_lite.environments.spaces import Leaf, leaves_of
from alf_lite.environments.vector.shards import Description, StepArrays
from alf_lite.errors import UserError, import_extra
from alf_lite.nest import Nest

TOKEN_VARIABLE = "ALF_LITE_TOKEN"


@configurable_in("alf_lite.environments.remote.wire")
@dataclasses.dataclass
class RemoteOptions:
    """How an environment, or a learner that collectors join, is served or reached.

    Args:
        token_file: holds the shared secret; by default it is the variable ``ALF_LITE_TOKEN``.
        certificate_file: switches TLS on, as a token needs beyond loopback. The server's chain or, for a client,
            the authority to trust.
        key_file: the server's private key.
        max_message_bytes: the largest message, in either direction.
        deadline_seconds: how long one call may take.
        reconnect_seconds: how long a client waits for a server that is away.
    """

    token_file: str | None = None
    certificate_file: str | None = None
    key_file: str | None = None
    max_message_bytes: Annotated[int, Range(1, 2**31 - 1)] = 4 * 2**20
    deadline_seconds: Positive = 30.0
    reconnect_seconds: NonNegative = 60.0

    def token(self) -> str:
        text = (
            read(self.token_file).decode("utf-8-sig", "replace") if self.token_file else os.getenv(TOKEN_VARIABLE, "")
        )
        token = text.strip()
        if not (token.isascii() and token.isprintable()) or (self.token_file and not token):
            raise UserError("a token must be one line of ASCII characters.")
        return token

    def grpc_options(self) -> list[tuple[str, int]]:
        return [(f"grpc.max_{way}_message_length", self.max_message_bytes) for way in ("send", "receive")]

    def check_size(self, what: str, size: int) -> None:
        if size > self.max_message_bytes:
            raise UserError(
                f"{what} takes {size:,} bytes, above the limit of {self.max_message_bytes:,}. "
                "Raise RemoteOptions.max_message_bytes at both ends."
            )


def read(path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None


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


SERVICE = "alf_lite.Environment1"

_DTYPES = ("float32", "int64", "uint8")
# With the limit of a message, these bound the time and memory that a description can ask for.
_MOST_PARTS, _MOST_DIMENSIONS, _LONGEST_PATH = 10_000, 16, 500
_SIZES = struct.Struct("<2i")


def encode_description(description: Description) -> bytes:
    mirror = description.mirror_map
    fields = {
        "observation": _encoded(leaves_of(description.observation_space, "observation")),
        "action": _encoded(leaves_of(description.action_space, "action")),
        "reward_shape": description.reward_shape,
        "info_keys": description.info_keys,
        "mirror_map": mirror and [np.asarray(part).tolist() for part in mirror],
        "render_fps": description.render_fps,
    }
    return json.dumps(fields, sort_keys=True).encode()


def decode_description(message: bytes, options: RemoteOptions) -> Description:
    """Every leaf becomes a ``Box``, which has the same spec as the space that the server has."""
    try:
        fields = json.loads(message)
        keys, mirror, fps = fields["info_keys"], fields["mirror_map"], fields["render_fps"]
        _require(_is_list_of(keys, str) and len(set(keys)) == len(keys) <= _MOST_PARTS, "info_keys must be names")
        _require(fps is None or (type(fps) in (int, float) and 0 <= fps < 1e9), "render_fps must be a rate")
        if mirror is not None:
            _require(_is_list_of(mirror, list) and len(mirror) in (3, 4), "mirror_map must be lists")
            _require(all(_is_list_of(part, int, float) for part in mirror), "mirror_map must hold numbers")
        reward_shape = _shape(fields["reward_shape"])
        observation = _SpaceReader(options, 4 * (2 + math.prod(reward_shape) + len(keys))).read(fields["observation"])
        action = _SpaceReader(options, 0).read(fields["action"])
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, ArithmeticError, RecursionError) as error:
        raise UserError(f"the description cannot be read ({error!r:.200}).") from None
    return Description(observation, action, reward_shape, tuple(keys), mirror and MirrorMap(*mirror), fps)


def decode_seed(request: bytes) -> int | None:
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        if (seed := json.loads(request)["seed"]) is None or (type(seed) is int and 0 <= seed < 2**32):
            return seed
    raise UserError('Reset takes {"seed": N}, where N is null or a whole number below 2**32.')


def encode_picture(picture: np.ndarray) -> bytes:
    return _SIZES.pack(*picture.shape[:2]) + picture.tobytes()


def decode_picture(message: bytes) -> np.ndarray:
    height, width = _SIZES.unpack_from(message) if len(message) >= _SIZES.size else (0, 0)
    if min(height, width) < 1 or len(message) != _SIZES.size + 3 * height * width:
        raise UserError(f"a message of {len(message):,} bytes is no picture of {height} by {width}.")
    return np.frombuffer(message, np.uint8, offset=_SIZES.size).reshape(height, width, 3)


def reply_fields(step: TimeStep | StepArrays, info: Nest) -> list[Any]:
    """The arrays of a reply to ``Reset`` or ``Step``, in their order."""
    return nest.flatten((step.step_type, step.reward, step.discount, step.observation, info))


def join_arrays(arrays: Sequence[np.ndarray]) -> bytes:
    return b"".join(array.tobytes() for array in arrays)


def fill_arrays(arrays: Sequence[np.ndarray], message: bytes) -> None:
    """The inverse of ``join_arrays``, in place."""
    if len(message) != (size := sum(array.nbytes for array in arrays)):
        raise UserError(f"a message has {len(message):,} bytes where the environment's specs need {size:,}.")
    offset = 0
    for array in arrays:
        array[...] = np.frombuffer(message, array.dtype, array.size, offset).reshape(array.shape)
        offset += array.nbytes


def _encoded(leaves: Nest) -> dict[str, Any]:
    if isinstance(leaves, dict):
        if not all(isinstance(key, str) for key in leaves):  # As text, they would sort in another order.
            raise UserError(f"a served Dict space needs strings as its keys, not {list(leaves)}.")
        return {"dict": {key: _encoded(part) for key, part in leaves.items()}}
    if isinstance(leaves, tuple):
        return {"tuple": [_encoded(part) for part in leaves]}
    assert isinstance(leaves, Leaf)
    low, high = (bound.tolist() for bound in leaves.short_bounds())
    return {"shape": leaves.shape, "dtype": leaves.dtype.name, "low": low, "high": high}


class _SpaceReader:
    """Reads one space. Each array is counted against the limit of a message before it is made."""

    def __init__(self, options: RemoteOptions, size: int) -> None:
        self._options, self._size, self._parts = options, size, 0
        options.check_size("a step", size)

    def read(self, node: Any, path: str = "") -> spaces.Space[Any]:
        self._parts += 1
        _require(self._parts <= _MOST_PARTS and len(path) <= _LONGEST_PATH, "a space has too many or too deep parts")
        _require(type(node) is dict, "a space must be an object")
        if "dict" in node:
            _require(type(node["dict"]) is dict, "a dict must be an object")
            return spaces.Dict({key: self.read(part, f"{path}/{key:20}") for key, part in node["dict"].items()})
        if "tuple" in node:
            _require(type(node["tuple"]) is list, "a tuple must be a list")
            return spaces.Tuple([self.read(part, f"{path}/{place:20}") for place, part in enumerate(node["tuple"])])
        _require(node["dtype"] in _DTYPES, f"a dtype must be one of {_DTYPES}")
        dtype, shape = np.dtype(node["dtype"]), _shape(node["shape"])
        self._size += math.prod(shape) * dtype.itemsize
        self._options.check_size("a step", self._size)
        low, high = (_bound(node[end], shape, dtype) for end in ("low", "high"))
        _require(bool((low <= high).all()), "low must not lie above high")
        return spaces.Box(low, high, shape, dtype)


def _shape(sizes: Any) -> tuple[int, ...]:
    is_short = _is_list_of(sizes, int) and len(sizes) <= _MOST_DIMENSIONS
    # NumPy must be able to index even an empty array.
    _require(
        is_short and min(sizes, default=0) >= 0 and math.prod(filter(None, sizes)) < 2**31, "a shape must be sizes"
    )
    return tuple(sizes)


def _bound(given: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """One number, or one for each entry. As objects, they take no more memory than the message did."""
    numbers = np.array(given, object)
    fits = numbers.shape in ((), shape) or numbers.size == 0 == math.prod(shape)
    _require(
        fits and _is_list_of(numbers.ravel().tolist(), int, float if dtype.kind == "f" else int), "a bound must fit"
    )
    with np.errstate(over="raise"):
        return np.full(shape, numbers.astype(dtype) if numbers.size else 0, dtype)


def _is_list_of(value: Any, *kinds: type) -> bool:
    return type(value) is list and all(type(each) in kinds for each in value)


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise UserError(f"the description cannot be read: {rule}.")
