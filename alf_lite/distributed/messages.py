"""What passes between a learner and a collector that has joined it: JSON and arrays, never pickle."""

import dataclasses
import functools
import io
import json
import zipfile
from typing import Any

import numpy as np
import torch

from alf_lite.checks.errors import UserError
from alf_lite.environments.remote.options import RemoteOptions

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
