"""What passes between an environment's server and its client: JSON and raw arrays, never pickle."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.mirror import MirrorMap
from alf_lite.data.nest import Nest
from alf_lite.data.steps import TimeStep
from alf_lite.environments.remote.options import RemoteOptions
from alf_lite.environments.shards import Description, StepArrays
from alf_lite.environments.spaces import Leaf, leaves_of

SERVICE = "alf_lite.Environment1"

_DTYPES = ("float32", "int64", "uint8")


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

    def space(node: dict[str, Any]) -> spaces.Space[Any]:
        if "dict" in node:
            return spaces.Dict({key: space(part) for key, part in node["dict"].items()})
        if "tuple" in node:
            return spaces.Tuple(map(space, node["tuple"]))
        dtype: Any = np.dtype(_DTYPES[_DTYPES.index(node["dtype"])])
        options.check_size(f"an array of shape {node['shape']}", math.prod(node["shape"]) * dtype.itemsize)
        low, high = (np.broadcast_to(np.array(node[end], dtype), node["shape"]).copy() for end in ("low", "high"))
        return spaces.Box(low, high, low.shape, dtype)

    fields = json.loads(message)
    return Description(
        space(fields["observation"]),
        space(fields["action"]),
        tuple(fields["reward_shape"]),
        tuple(fields["info_keys"]),
        fields["mirror_map"] and MirrorMap(*fields["mirror_map"]),
        fields["render_fps"],
    )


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
        return {"dict": {key: _encoded(part) for key, part in leaves.items()}}
    if isinstance(leaves, tuple):
        return {"tuple": [_encoded(part) for part in leaves]}
    assert isinstance(leaves, Leaf)
    low, high = (bound.tolist() for bound in leaves.short_bounds())
    return {"shape": leaves.shape, "dtype": leaves.dtype.name, "low": low, "high": high}
