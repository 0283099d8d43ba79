"""What passes between peers that need not trust each other: a gRPC connection, and messages that are never pickles.

A message is a safetensors file, followed by its CRC-32. The file's array ``json`` holds the value as JSON, in which
``{"@array": name}`` or ``{"@tensor": name}`` stands for another of its arrays.
"""

import contextlib
import dataclasses
import hmac
import ipaddress
import json
import math
import os
import types
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import safetensors.numpy
import torch
from gymnasium import spaces

from alf_lite import nest
from alf_lite.config.arguments import NonNegative, Positive, Range, configurable
from alf_lite.data_structures import MirrorMap, TimeStep
from alf_lite.environments.spaces import leaves_of
from alf_lite.environments.vector.shards import Description
from alf_lite.errors import UserError, WorkerError, import_extra
from alf_lite.nest import Nest
from alf_lite.padding import PaddedGraph, PaddedSequence, PaddedText, has_no_fixed_size

SERVICE = "alf_lite.Environment2"
TOKEN_VARIABLE = "ALF_LITE_TOKEN"
LONGEST_REASON = 1500

_RAISE_THE_LIMIT = "Raise RemoteOptions.max_message_bytes at both ends."
_OTHER_VERSION = "The two ends speak different versions of the protocol. Install the same release of alf_lite at both."
_REMEDIES = {
    "UNAUTHENTICATED": f"Set {TOKEN_VARIABLE}, or RemoteOptions.token_file, to the server's.",
    "RESOURCE_EXHAUSTED": _RAISE_THE_LIMIT,
    "UNIMPLEMENTED": _OTHER_VERSION,
}
# The pings end the calls of a client whose machine has vanished.
_SERVER_SETTINGS = {"so_reuseport": 0, "keepalive_time_ms": 20_000, "http2.max_pings_without_data": 0}
_CHANNEL_SETTINGS = {
    "enable_http_proxy": 0,
    "use_local_subchannel_pool": 1,
    "initial_reconnect_backoff_ms": 100,
    "max_reconnect_backoff_ms": 1000,
}
_DTYPES = ("float32", "int64", "uint8")
# With the limit of a message, these bound the time and memory that a description can ask for.
_MOST_PARTS, _MOST_DIMENSIONS, _LONGEST_PATH = 10_000, 16, 500


@configurable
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
        file = self.token_file
        token = (_read(file).decode("utf-8-sig", "replace") if file else os.getenv(TOKEN_VARIABLE, "")).strip()
        if not (token.isascii() and token.isprintable()) or (file and not token):
            raise UserError("a token must be one line of ASCII characters.")
        return token

    def grpc_options(self, others: dict[str, int]) -> list[tuple[str, int]]:
        limits = dict.fromkeys(("max_send_message_length", "max_receive_message_length"), self.max_message_bytes)
        return [(f"grpc.{name}", value) for name, value in (limits | others).items()]

    def check_size(self, what: str, size: int) -> None:
        if size > (limit := self.max_message_bytes):
            raise UserError(f"{what} takes {size:,} bytes, above the limit of {limit:,}. {_RAISE_THE_LIMIT}")


def _read(path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None


class Listener:
    """A server that has its port, and serves once started. ``port`` 0 takes a free one, and ``address`` says which."""

    def __init__(self, host: str, port: int, options: RemoteOptions, calls_at_once: int) -> None:
        self.grpc, self._token = import_grpc(), options.token()
        if not (_is_loopback(host) or (self._token and options.certificate_file)):
            raise UserError(
                f"serving on {host} needs a token and TLS, which hides it. Set {TOKEN_VARIABLE} or a token_file, and "
                "RemoteOptions.certificate_file and key_file; or serve on 127.0.0.1 behind an SSH tunnel."
            )
        if bool(options.certificate_file) != bool(options.key_file):
            raise UserError("TLS needs both a certificate_file and a key_file.")
        self.server = self.grpc.server(
            ThreadPoolExecutor(calls_at_once), options=options.grpc_options(_SERVER_SETTINGS)
        )
        host = f"[{host}]" if ":" in host else host
        self.address = f"{host}:{self._bind(f'{host}:{port}', options)}"

    def start(self, service: str, handlers: dict[str, Any]) -> None:
        def refuse(requests: Any, context: Any) -> None:
            context.abort(self.grpc.StatusCode.FAILED_PRECONDITION, f"it serves {service}. {_OTHER_VERSION}")

        any_other = types.SimpleNamespace(service=lambda call: self.grpc.stream_stream_rpc_method_handler(refuse))
        self.server.add_generic_rpc_handlers([self.grpc.method_handlers_generic_handler(service, handlers), any_other])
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
                pair = _read(options.key_file), _read(options.certificate_file)
                return self.server.add_secure_port(address, self.grpc.ssl_server_credentials([pair]))
            return self.server.add_insecure_port(address)
        except RuntimeError:
            tls = ", or the key and certificate are not a PEM pair" if options.key_file else ""
            raise UserError(f"cannot listen on {address}: it is in use or is not this machine's{tls}.") from None


def channel_to(address: str, options: RemoteOptions) -> Any:
    grpc, settings = import_grpc(), options.grpc_options(_CHANNEL_SETTINGS)
    if options.certificate_file:
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(_read(options.certificate_file)), settings)
    if options.token() and not _stays_on_this_machine(address):
        raise UserError(
            f"the token would travel to {address} in the clear. Set RemoteOptions.certificate_file for TLS, or reach "
            "it at 127.0.0.1 through an SSH tunnel."
        )
    return grpc.insecure_channel(address, settings)


def token_header(options: RemoteOptions) -> tuple[str, str]:
    return "authorization", f"Bearer {options.token()}".strip()


class AwayError(WorkerError):
    """A server cannot be reached, was too slow, or has restarted."""


def explained(server: str, error: Any) -> Exception:
    """What a client raises for gRPC's error."""
    code, details = error.code().name, " ".join(str(error.details())[:LONGEST_REASON].split()).rstrip(".!")
    if code in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "NOT_FOUND", "CANCELLED"):
        return AwayError(f"{server} cannot be reached ({details}).")
    if code == "INTERNAL":
        return WorkerError(f"{server} failed: {details}. Its own output has the traceback.")
    return UserError(f"{server} refused a call: {details}. {_REMEDIES.get(code, '')}".strip())


def _stays_on_this_machine(address: str) -> bool:
    """gRPC also takes targets that name a resolver or several hosts. Only ``host:port`` and a socket file pass."""
    host, _, port = address.rpartition(":")
    return address.startswith("unix:") or (port.isdecimal() and _is_loopback(host.removeprefix("[").removesuffix("]")))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback and "%" not in host
    except ValueError:
        return host == "localhost"


def encode(value: Any) -> bytes:
    """Tuples arrive as lists. An array that appears twice travels once."""
    arrays: dict[str, np.ndarray] = {}
    names: dict[int, str] = {}

    def named(leaf: Any) -> Any:
        if isinstance(leaf, np.generic):
            return leaf.item()
        array = leaf.numpy(force=True) if isinstance(leaf, torch.Tensor) else leaf
        if not (isinstance(array, np.ndarray) and array.dtype.kind in "biufc"):
            raise UserError(
                f"a {type(leaf).__name__} cannot pass between a learner and a collector that has joined it. Use "
                "numbers, text, arrays of numbers, and lists or dicts of them."
            )
        name = names.setdefault(id(leaf), str(len(names)))
        arrays[name] = np.asarray(array, order="C")  # safetensors copies an array's memory, whatever its strides.
        return {"@array" if array is leaf else "@tensor": name}

    arrays["json"] = np.frombuffer(json.dumps(value, default=named).encode(), np.uint8)
    content = safetensors.numpy.save(arrays)
    return content + _checksum(content)


def decode(message: bytes) -> Any:
    """safetensors checks that the arrays fill the message exactly, so they take no more memory than it does."""

    def restored(entry: dict[str, Any]) -> Any:
        if "@tensor" in entry:
            return torch.from_numpy(arrays[entry["@tensor"]])
        return arrays[entry["@array"]] if "@array" in entry else entry

    with _reading("a message"):
        _require(_checksum(content := message[:-4]) == message[-4:], "its checksum is wrong")
        arrays = safetensors.numpy.load(content)
        return json.loads(arrays["json"].tobytes(), object_hook=restored)


def decode_into(arrays: Sequence[np.ndarray], message: bytes) -> None:
    """The message must list arrays of exactly these shapes and dtypes."""
    given, wanted = decode(message), [(each.shape, each.dtype) for each in arrays]
    if not _is_list_of(given, np.ndarray) or [(each.shape, each.dtype) for each in given] != wanted:
        raise UserError("a message has other arrays than the environment's specs need.")
    for array, values in zip(arrays, given, strict=True):
        array[...] = values


def step_arrays(step: TimeStep, info: Nest, index: int) -> list[np.ndarray]:
    """One environment's arrays in a reply to ``Reset`` or ``Step``, in their order, as views."""
    leaves = nest.flatten((step.step_type, step.reward, step.discount, step.observation, info))
    return [np.asarray(leaf)[index, ...] for leaf in leaves]


def encode_description(description: Description) -> bytes:
    mirror = description.mirror_map
    fields = {
        "observation": _encoded_space(description.observation_space),
        "action": _encoded_space(description.action_space),
        "reward_shape": description.reward_shape,
        "info_keys": description.info_keys,
        "mirror_map": mirror and [np.asarray(part).tolist() for part in mirror],
        "render_fps": description.render_fps,
    }
    return encode(fields)


def decode_description(message: bytes, options: RemoteOptions) -> Description:
    """Every array becomes a ``Box``, which has the same spec as the space that the server has."""
    fields = decode(message)
    with _reading("the description"):
        keys, mirror, fps = fields["info_keys"], fields["mirror_map"], fields["render_fps"]
        _require(_is_list_of(keys, str) and len(set(keys)) == len(keys) <= _MOST_PARTS, "info_keys must be names")
        _require(fps is None or (type(fps) in (int, float) and 0 <= fps < 1e9), "render_fps must be a rate")
        if mirror is not None:
            _require(_is_list_of(mirror, list) and len(mirror) in (3, 4), "mirror_map must be lists")
            _require(all(_is_list_of(part, int, float) for part in mirror), "mirror_map must hold numbers")
        reward_shape = _shape(fields["reward_shape"])
        observation = _SpaceReader(options, 4 * (2 + math.prod(reward_shape) + len(keys))).read(fields["observation"])
        action = _SpaceReader(options, 0).read(fields["action"])
        _require(not has_no_fixed_size(action), "an action must have a fixed size")
    return Description(observation, action, reward_shape, tuple(keys), mirror and MirrorMap(*mirror), fps)


def decode_seed(request: bytes) -> int | None:
    if (seed := decode(request)) is None or (type(seed) is int and 0 <= seed < 2**32):
        return seed
    raise UserError("Reset takes a seed, which is null or a whole number below 2**32.")


def decode_frame(message: bytes) -> np.ndarray:
    match decode(message):
        case np.ndarray(shape=(_, _, 3)) as frame if frame.dtype == np.uint8 and frame.size:
            return frame
    raise UserError("a frame must be an array of [H, W, 3] bytes.")


def _encoded_space(space: Any) -> dict[str, Any]:
    """Of a space, or of the nest of ``Leaf`` that one of a fixed size comes to."""
    if isinstance(space, PaddedSequence):
        return {"sequence": _encoded_space(space.feature_space), "stack": bool(space.stack), "length": space.length}
    if isinstance(space, PaddedGraph):
        edge = None if space.edge_space is None else _encoded_space(space.edge_space)
        return {"graph": [_encoded_space(space.node_space), edge], "lengths": [space.num_nodes, space.num_edges]}
    if isinstance(space, PaddedText):
        return {"string": space.length}
    if isinstance(space, spaces.Space) and not has_no_fixed_size(space):
        space = leaves_of(space, "observation")
    if isinstance(space, dict | spaces.Dict):
        if not all(isinstance(key, str) for key in space):  # As text, they would sort in another order.
            raise UserError(f"a served Dict space needs strings as its keys, not {list(space)}.")
        return {"dict": {key: _encoded_space(space[key]) for key in sorted(space)}}
    if isinstance(space, tuple | spaces.Tuple):
        return {"tuple": [_encoded_space(part) for part in space]}
    low, high = map(np.asarray, space.short_bounds())
    return {"shape": space.shape, "low": low, "high": high}


class _SpaceReader:
    """Reads one space. Each array is counted against the limit of a message before it is made."""

    def __init__(self, options: RemoteOptions, size: int) -> None:
        self._options, self._size, self._parts = options, size, 0
        options.check_size("a step", size)

    def read(self, node: Any, path: str = "", copies: int = 1) -> spaces.Space[Any]:
        """``copies`` is the length of the list that it is an item of."""
        self._parts += 1
        _require(self._parts <= _MOST_PARTS and len(path) <= _LONGEST_PATH, "a space has too many or too deep parts")
        match node:
            case {"dict": dict(parts)}:
                return spaces.Dict({key: self.read(part, f"{path}/{key:20}", copies) for key, part in parts.items()})
            case {"tuple": list(members)}:
                return spaces.Tuple(
                    [self.read(part, f"{path}/{place:20}", copies) for place, part in enumerate(members)]
                )
            case {"shape": sizes, "low": np.ndarray() as low, "high": np.ndarray() as high}:
                _require(low.dtype == high.dtype and low.dtype in _DTYPES, f"a dtype must be one of {_DTYPES}")
                _require({low.shape, high.shape} <= {(), shape := _shape(sizes)}, "a bound must fit its shape")
                self._count(math.prod(shape) * low.itemsize * copies)
                _require(bool((low <= high).all()), "low must not lie above high")
                return spaces.Box(np.full(shape, low), np.full(shape, high), shape, low.dtype.type)
            case {"sequence": item, "stack": bool(stack), "length": length}:
                return PaddedSequence(self._item(item, path, length, 1), stack, length)
            case {"graph": [item, edge], "lengths": [nodes, edges]}:
                edge_space = self._item({"tuple": []} if edge is None else edge, path, edges, 3)
                return PaddedGraph(self._item(item, path, nodes, 1), None if edge is None else edge_space, nodes, edges)
            case {"string": length}:
                self._count(8 * _shape([length])[0])
                return PaddedText(length)
        raise ValueError("a space must be a dict, a tuple, a list, a graph, a string, or a shape with its bounds")

    def _item(self, node: Any, path: str, length: Any, integers: int) -> spaces.Space[Any]:
        """Each place of a list also has that many ``integers``: its flag, and an edge's links."""
        _require(_shape([length]) > (0,), "a length must be above 0")
        self._count(8 * integers * length)
        return self.read(node, f"{path}/{'items':20}", length)

    def _count(self, size: int) -> None:
        self._size += size
        self._options.check_size("a step", self._size)


def _shape(sizes: Any) -> tuple[int, ...]:
    is_short = _is_list_of(sizes, int) and len(sizes) <= _MOST_DIMENSIONS and min(sizes, default=0) >= 0
    # NumPy must be able to index even an empty array.
    _require(is_short and math.prod(filter(None, sizes)) < 2**31, "a shape must be sizes")
    return tuple(sizes)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")


def _is_list_of(value: Any, *kinds: type) -> bool:
    return type(value) is list and all(type(each) in kinds for each in value)


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise ValueError(reason)


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A wrong byte can make safetensors, JSON or NumPy raise almost anything.
        raise UserError(f"{what} cannot be read ({error!r:.200}).") from None


def import_grpc() -> Any:
    """With its fork support, gRPC starts threads in a forked child, which can end it before it has become ffmpeg."""
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    return import_extra("grpc", "remote")
