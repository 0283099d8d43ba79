"""From the arrays of one stored episode to its steps. What does not fit the specs is refused, naming the episode."""

import math

import numpy as np
import torch

from alf_lite.checks.errors import UserError
from alf_lite.checks.members import stray_value
from alf_lite.data import nest, specs
from alf_lite.data.nest import Nest
from alf_lite.data.specs import BoundedTensorSpec, TensorSpec
from alf_lite.data.steps import LOST_OBSERVATION, Experience, StepType
from alf_lite.data.text import code_points
from alf_lite.ops import tensors
from alf_lite.replay.episode_files import LazyArray, OpenEpisode, number_in

_MAX_STEPS = 10_000_000
# An unsquashed Gaussian overshoots its bounds, but on average by less than this share of their range.
_MAX_OVERSHOOT = 0.5
# A short episode's average is noisy, so it counts as this many steps.
_LEAST_STEPS_AVERAGED = 10


def steps_of(
    name: str,
    arrays: OpenEpisode,
    observation_spec: Nest,
    action_spec: Nest,
    reward_spec: TensorSpec | None,
    max_bytes: int,
) -> Experience:
    """``[T + 1]`` rows for ``T`` steps. Without a ``reward_spec``, rewards keep the shape that they have."""
    if missing := [field for field in ("reward", "terminated") if field not in arrays]:
        raise UserError(f"{name} lacks {' and '.join(map(repr, missing))}.")
    if not (shape := arrays["reward"]().shape):
        raise UserError(f"{name} needs a 'reward' for each step.")
    length = shape[0]
    if math.prod(flags := arrays["terminated"]().shape) != 1 and flags != (length,):
        raise UserError(f"{name} needs one 'terminated', or one for each of its {length} steps, not {flags}.")
    wanted = {
        "observation": (observation_spec, (length + 1,)),
        "action": (action_spec, (length,)),
        "reward": (TensorSpec(reward_spec.shape if reward_spec else shape[1:]), (length,)),
        "terminated": (BoundedTensorSpec((), torch.int64, 0, 1), flags),
        **({"discount": (TensorSpec(()), (length,))} if "discount" in arrays else {}),
    }
    if (size := _checked_size(name, arrays, wanted)) > max_bytes or length > _MAX_STEPS:
        raise UserError(
            f"{name} has {length:,} steps and unpacks to {size / 1e9:,.1f} GB. An episode may have {_MAX_STEPS:,} "
            f"steps and, with this memory, {max_bytes / 1e9:,.1f} GB. Split it into shorter ones."
        )
    fields = {
        root: nest.pack_sequence_as(
            spec,
            [_tensor(f"{name}: {path}", arrays[path](), leaf) for path, leaf in nest.flatten_with_paths(spec, root)],
        )
        for root, (spec, _) in wanted.items()
    }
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
    if length and LOST_OBSERVATION in arrays and number_in(arrays, LOST_OBSERVATION):
        steps = tensors.map_tensors(lambda leaf: leaf[:-1], steps)
    steps.step_type[0], steps.step_type[-1] = StepType.FIRST, StepType.LAST
    return steps


def _checked_size(name: str, arrays: OpenEpisode, wanted: dict[str, tuple[Nest, tuple[int, ...]]]) -> int:
    """The bytes that reading will take. It looks only at headers, and refuses those that do not fit."""
    size = 0
    for root, (spec, rows) in wanted.items():
        for path, leaf in nest.flatten_with_paths(spec, root):
            array = arrays[path]() if path in arrays else None
            is_text = array and (root, array.dtype.kind, leaf.dtype, leaf.ndim) == ("observation", "U", torch.int64, 1)
            shape = rows if is_text else (*rows, *leaf.shape)
            if not array or array.shape != shape:
                found = array.shape if array else "missing"
                raise UserError(f"{name} does not fit this environment: {path} is {found}, not {shape}.")
            if array.dtype.kind not in "biuf" and not is_text:
                raise UserError(f"{name}: {path} holds something other than numbers, of the dtype {array.dtype!s:.80}.")
            size += max(array.nbytes, math.prod(rows) * leaf.numel * leaf.dtype.itemsize)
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
        cast = values.astype(
            np.float32 if spec.dtype == torch.bfloat16 else str(spec.dtype).removeprefix("torch."), "C"
        )
    if not (kept := cast == values if spec.is_discrete else np.isfinite(cast)).all():
        raise UserError(f"{name} holds {values[~kept][0]!s}, which {cast.dtype} cannot hold.")
    return torch.from_numpy(cast).to(spec.dtype)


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
