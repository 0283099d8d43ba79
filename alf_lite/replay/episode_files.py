"""Find and open ``.npz`` episodes. Anyone may have written them, so nothing is unpacked until its size is known."""

import contextlib
import functools
import io
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy

from alf_lite import nest, specs
from alf_lite.data_structures import LOST_OBSERVATION, Experience, StepType
from alf_lite.environments.spaces import code_points, stray_value
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops import tensors
from alf_lite.padding import check_length, padded_leaves
from alf_lite.specs import BoundedTensorSpec, TensorSpec

#: Version 2 adds arrays that a reader of version 1 would overlook, so only a file that has one of them states it.
FORMAT_VERSION = 2
_MAX_HEADER_BYTES = 4096
_MAX_SPECS_CHARACTERS = 2_000_000
_MAX_STEPS = 10_000_000
# An unsquashed Gaussian overshoots its bounds, but on average by less than this share of their range.
_MAX_OVERSHOOT = 0.5
# A short episode's average is noisy, so it counts as this many steps.
_LEAST_STEPS_AVERAGED = 10


class LazyArray(NamedTuple):
    """An array that is still on disk."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


#: For each array's name, a function that looks at its header.
OpenEpisode = Mapping[str, Callable[[], LazyArray]]
#: Those of an observation, an action and a reward. Without the last, rewards keep the shape that they have.
StepSpecs = tuple[Nest, Nest, TensorSpec | None]


def episode_files(source: Path) -> list[Path]:
    """That file, or each ``.npz`` in that folder and below it that is not hidden, with numbers in their order."""
    if not source.is_dir():
        return [source] if source.exists() else []

    def refuse(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}.")

    files, visited = list[Path](), set[str]()
    for folder, subfolders, names in os.walk(source, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files += [Path(folder, name) for name in names if name.lower().endswith(".npz") and not name.startswith(".")]
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)), file))


@contextlib.contextmanager
def refusing_damage(problem: str) -> Iterator[None]:
    """A damaged byte can make zipfile, zlib, NumPy or HDF5 raise almost anything."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{problem}: {' '.join(str(error).split()) or type(error).__name__:.200}") from None


@contextlib.contextmanager
def open_episode(file: Path) -> Iterator[OpenEpisode]:
    with refusing_damage(f"{file} is not a whole trajectory file"):
        if not file.is_file():  # Opening a pipe would wait for ever.
            raise ValueError("it is no plain file")
        with zipfile.ZipFile(file) as archive:
            arrays = dict[str, Callable[[], LazyArray]]()
            for member in archive.infolist():
                archive.open(member).close()  # This compares the two copies of its name, so damage hides no array.
                if (name := member.filename.removesuffix(".npy")) in arrays:
                    raise ValueError(f"it has {name!r} twice")
                arrays[name] = functools.partial(_header, archive, member)
            if "format_version" in arrays and (version := number_in(arrays, "format_version")) > FORMAT_VERSION:
                known = f"this alf_lite reads up to {FORMAT_VERSION}"
                raise UserError(f"{file} has format version {version}; {known}. Upgrade it.")
            yield arrays


def number_in(arrays: OpenEpisode, name: str) -> float:
    array = arrays[name]()
    if math.prod(array.shape) != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"{name} is not one number")
    return array.read().item()


def specs_in(file: Path) -> str:
    """The text that says which spaces the episode was recorded with, if it has one that is not too long to parse."""
    with open_episode(file) as arrays:
        if "specs" not in arrays:
            return ""
        text = arrays["specs"]()
        if text.shape or text.dtype.kind != "U":
            raise ValueError("specs is not one text")
        return text.read().item() if text.nbytes <= 4 * _MAX_SPECS_CHARACTERS else ""


def _header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> LazyArray:
    # zipfile puts no bound on what one piece of any other method unpacks to.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} is not packed as numpy.savez or numpy.savez_compressed would pack it")
    with archive.open(member) as stream:
        head = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
    read_header = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(head)

    def read() -> np.ndarray:
        with archive.open(member) as stream:  # Reading up to the last byte checks the checksum.
            values = np.frombuffer(stream.read(member.file_size), dtype, offset=head.tell())
        return values.reshape(shape, order="F" if is_fortran else "C")

    array = LazyArray(shape, dtype, read)
    if dtype.hasobject:
        raise ValueError(f"{member.filename} holds pickled objects. Save each entry as its own array of numbers")
    if min(shape, default=0) < 0 or head.tell() + array.nbytes != member.file_size:
        raise ValueError(f"{member.filename} states the shape {shape}, but has {member.file_size:,} bytes")
    return array


def steps_of(
    name: str, arrays: OpenEpisode, step_specs: StepSpecs, max_bytes: int, info_keys: Sequence[str] = ()
) -> Experience:
    """``[T + 1]`` time steps for ``T`` transitions, with those keys in their ``env_info``."""
    observation_spec, action_spec, reward_spec = step_specs
    if missing := [field for field in ("reward", "terminated") if field not in arrays]:
        raise UserError(f"{name} lacks {' and '.join(map(repr, missing))}.")
    if not (shape := arrays["reward"]().shape):
        raise UserError(f"{name} needs a 'reward' for each step.")
    length = shape[0]
    if math.prod(flags := arrays["terminated"]().shape) != 1 and flags != (length,):
        raise UserError(f"{name} needs one 'terminated', or one for each of its {length} steps, not {flags}.")
    growing = padded_leaves(observation_spec)
    wanted = {
        "observation": (_as_recorded(observation_spec, growing, arrays), (length + 1,)),
        "action": (action_spec, (length,)),
        "reward": (TensorSpec(reward_spec.shape if reward_spec else shape[1:]), (length,)),
        "terminated": (BoundedTensorSpec((), torch.int64, 0, 1), flags),
        **({"discount": (TensorSpec(()), (length,))} if "discount" in arrays else {}),
    }
    padding = sum(leaf.numel * leaf.dtype.itemsize for leaf in nest.flatten(observation_spec)) * bool(growing)
    if (size := _checked_size(name, arrays, wanted) + padding * (length + 1)) > max_bytes or length > _MAX_STEPS:
        raise UserError(
            f"{name} has {length:,} steps and unpacks to {size / 1e9:,.1f} GB. An episode may have {_MAX_STEPS:,} "
            f"steps and, with this memory, {max_bytes / 1e9:,.1f} GB. Split it into shorter ones."
        )
    layout = {root: spec for root, (spec, _) in wanted.items()}
    fields = nest.map_structure_with_paths(lambda path, leaf: _tensor(f"{name}: {path}", arrays[path](), leaf), layout)
    if growing:
        fields["observation"] = nest.map_structure(_extended, fields["observation"], observation_spec)
    if "specs" not in arrays:  # Where a file states its bounds, those are compared.
        nest.map_structure(lambda action, spec: _check_units(name, action, spec), fields["action"], action_spec)

    action, no_action, reward = fields["action"], specs.zeros(action_spec, (1,)), fields["reward"]
    steps = Experience(
        torch.full((length + 1,), StepType.MID, dtype=torch.int32),
        torch.cat([reward.new_zeros(1, *reward.shape[1:]), reward]),
        _discounts(name, length, fields["terminated"].flatten(), fields.get("discount")),
        fields["observation"],
        tensors.concat([no_action, action], 0),
        torch.zeros(length + 1, dtype=torch.int32),
        nest.map_structure(_as_executed, tensors.concat([action, no_action], 0), action_spec),
    )
    if info_keys:
        steps = steps._replace(env_info={key: _info(name, arrays, key, length) for key in info_keys})
    if length and LOST_OBSERVATION in arrays and number_in(arrays, LOST_OBSERVATION):
        steps = tensors.map_tensors(lambda leaf: leaf[:-1], steps)
    steps.step_type[0], steps.step_type[-1] = StepType.FIRST, StepType.LAST
    return steps


def _as_recorded(observation_spec: Nest, growing: Mapping[str, str], arrays: OpenEpisode) -> Nest:
    """The spec with the lengths that the episode's lists and strings have, which may be shorter."""
    lengths, leaves = dict[str, int](), []
    for path, spec in nest.flatten_with_paths(observation_spec, "observation"):
        if path in growing and path in arrays:
            array = arrays[path]()
            if array.dtype.kind == "U" and spec.ndim == 1:
                check_length(path, array.dtype.itemsize // 4, spec.shape[0])
            elif len(array.shape) > 1:
                length = lengths.setdefault(growing[path], array.shape[1])
                check_length(growing[path], length, spec.shape[0])
                spec = spec.with_shape((length, *spec.shape[1:]))
        leaves.append(spec)
    return nest.pack_sequence_as(observation_spec, leaves)


def _extended(steps: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    if steps.shape[1:] == spec.shape:
        return steps
    padding = specs.padding_of(spec)[steps.shape[1] :]
    return torch.cat([steps, padding.expand(len(steps), *padding.shape)], 1)


def _checked_size(name: str, arrays: OpenEpisode, wanted: dict[str, tuple[Nest, tuple[int, ...]]]) -> int:
    """The bytes that reading will take. It looks only at headers, and refuses those that do not fit."""
    size = 0
    for root, (spec, outer) in wanted.items():
        for path, leaf in nest.flatten_with_paths(spec, root):
            array = arrays[path]() if path in arrays else None
            is_text = array and (root, array.dtype.kind, leaf.dtype, leaf.ndim) == ("observation", "U", torch.int64, 1)
            shape = outer if is_text else (*outer, *leaf.shape)
            if not array or array.shape != shape:
                found = array.shape if array else "missing"
                raise UserError(f"{name} does not fit this environment: {path} is {found}, not {shape}.")
            if array.dtype.kind not in "biuf" and not is_text:
                raise UserError(f"{name}: {path} holds something other than numbers, of the dtype {array.dtype!s:.80}.")
            size += max(array.nbytes, math.prod(outer) * leaf.numel * leaf.dtype.itemsize)
    return size


def _tensor(name: str, array: LazyArray, spec: TensorSpec) -> torch.Tensor:
    values = array.read()
    if values.dtype.kind == "U":
        values = code_points(values, spec.numel, name)
    if not np.isfinite(values).all():
        raise UserError(f"{name} holds NaN or infinity.")
    if isinstance(spec, BoundedTensorSpec) and spec.is_discrete:  # noqa: SIM102
        if stray := stray_value(values, spec.minimum, spec.maximum):
            raise UserError(f"{name} holds {stray}.")
    with np.errstate(all="ignore"):  # NumPy has no bfloat16, whose range is that of float32.
        cast = values.astype(str(spec.dtype).removeprefix("torch.").replace("bfloat16", "float32"), "C")
    if not (kept := cast == values if spec.is_discrete else np.isfinite(cast)).all():
        raise UserError(f"{name} holds {values[~kept][0]!s}, which {cast.dtype} cannot hold.")
    return torch.from_numpy(cast).to(spec.dtype)


def _info(name: str, arrays: OpenEpisode, key: str, length: int) -> torch.Tensor:
    """NaN stands for a step that lacks the key, as it does in an environment's own steps."""
    if (path := f"env_info.{key}") not in arrays:
        raise UserError(
            f"{name} lacks {path!r}, and this run reads that key of each step's info. alf_lite.record saves every "
            "number of the info, and play --out --save_infos saves those of create_environment.info_keys."
        )
    if (array := arrays[path]()).shape != (length + 1,) or array.dtype.kind not in "biuf":
        raise UserError(f"{name}: {path} must hold {length + 1} numbers: one for the reset, and one for each step.")
    with np.errstate(over="ignore"):
        values = torch.from_numpy(array.read().astype(np.float32))
    if values.isinf().any():
        raise UserError(f"{name}: {path} holds a number that is infinite, or too large for float32.")
    return values


def _discounts(name: str, length: int, terminated: torch.Tensor, given: torch.Tensor | None) -> torch.Tensor:
    if terminated[:-1].any():
        raise UserError(f"{name} is terminated before its last step. Put each episode in a file of its own.")
    has_ended, discount = bool(terminated.any()), torch.ones(length + 1)
    discount[-1] = not has_ended
    if given is not None and length:
        if ((given < 0) | (given > 1)).any() or bool(given[-1] == 0) != has_ended:
            raise UserError(f"{name}: discount must run from 0 to 1, and end in 0 just if terminated is true.")
        discount[1:] = given
    return discount


def _check_units(name: str, action: torch.Tensor, spec: TensorSpec) -> None:
    """Actions that were meant for other bounds would be clipped to these, and teach only the two extremes."""
    if spec.is_continuous and isinstance(spec, BoundedTensorSpec):
        low, high = spec.bounds()
        overshoot = ((action - action.clamp(low, high)).abs() / (high - low))[:, high > low]
        if overshoot.sum() > _MAX_OVERSHOOT * spec.numel * max(len(action), _LEAST_STEPS_AVERAGED):
            raise UserError(
                f"{name} does not fit this environment: its actions run from {action.min():g} to {action.max():g}, "
                f"but their bounds are {low.min():g} and {high.max():g}. Convert them, or clip them if that is meant."
            )


def _as_executed(action: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """The environment got each action clipped to its bounds. This also puts the placeholder on LAST within them."""
    return action.clamp(*spec.bounds()) if isinstance(spec, BoundedTensorSpec) else action
