"""Heads that turn features into the distribution of an action, within its range and under its mask."""

import math
from typing import Any

import torch
import torch.distributions as td
from torch import Tensor, nn

from alf_lite import nest
from alf_lite.config.arguments import NonNegative, NonNegativeSchedule, Positive, Size, configurable
from alf_lite.data_structures import ACTION_MASK
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.layers import initialized
from alf_lite.ops.distributions import MASKED_LOGIT, Categorical, DiagonalNormal, SquashedNormal
from alf_lite.schedules import value_of
from alf_lite.specs import BoundedTensorSpec, TensorSpec, finite_bounds, has_bounds

_MOST_CHOICES = 100_000
_LOG_STD_RANGE = (-20.0, 2.0)


class ActionRange(nn.Module):
    """The ``center`` and ``radius`` of an action's range; the radius is 1 in a dimension without one.

    Args:
        spec: of one tensor of the action.
        bounds_needed_by: a name. With it, a dimension without bounds is an error that gives this name.
    """

    center: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, spec: TensorSpec, bounds_needed_by: str | None = None) -> None:
        super().__init__()
        if bounds_needed_by:
            low, high = finite_bounds(spec, bounds_needed_by)
        elif isinstance(spec, BoundedTensorSpec):
            low, high = spec.bounds(torch.float32)
        else:
            low, high = torch.full(spec.shape, -torch.inf), torch.full(spec.shape, torch.inf)
        bounded = has_bounds(low, high)
        center = torch.where(bounded, (low + high) / 2, torch.zeros_like(low).clamp(low, high))
        radius = torch.where(bounded, (high - low) / 2, 1.0).clamp(min=1e-6)
        self.is_unit = bool((center == 0).all() and (radius == 1).all())
        for name, value in {"center": center, "radius": radius, "low": low, "high": high}.items():
            self.register_buffer(name, value, persistent=False)

    def from_unit(self, unit: Tensor) -> Tensor:
        return unit if self.is_unit else torch.addcmul(self.center, self.radius, unit)

    def to_unit(self, action: Tensor) -> Tensor:
        return action if self.is_unit else (action - self.center) / self.radius

    def clipped(self, action: Tensor) -> Tensor:
        """The action as the environment takes it."""
        return action.clamp(self.low, self.high) if action.is_floating_point() else action

    def shifted(self, action: Tensor, unit_shift: Tensor) -> Tensor:
        """``action`` moved by so many radii, and kept within bounds."""
        return torch.addcmul(action, self.radius, unit_shift).clamp(self.low, self.high)

    def uniform_like(self, action: Tensor) -> Tensor:
        return self.from_unit(torch.empty_like(action).uniform_(-1, 1))


@configurable
class CategoricalProjectionNetwork(nn.Module):
    """An independent choice for each entry of a discrete action, each within its own bounds.

    Args:
        input_size, action_spec: the number of features that it gets, and the spec of one tensor of the action.
        output_gain: the scale of the starting weights; small ones start the policy near uniform.
    """

    out_of_range: Tensor | None
    mask_places: Tensor

    def __init__(self, input_size: Size, action_spec: TensorSpec, output_gain: NonNegative = 0.01) -> None:
        super().__init__()
        self._lowest, count = choices_of(action_spec)
        self._shape = (*action_spec.shape, count)
        self.logits = initialized(nn.Linear(input_size, math.prod(self._shape)), output_gain)
        assert isinstance(action_spec, BoundedTensorSpec)
        low, high = action_spec.bounds(torch.int64)
        values = torch.arange(count) + self._lowest
        outside = (values < low[..., None]) | (values > high[..., None])
        self.register_buffer("out_of_range", outside if outside.any() else None, persistent=False)
        # For each logit, its place in a flat mask.
        places = ((~outside).flatten().cumsum(0) - 1).clamp(min=0).view(self._shape)
        self.register_buffer("mask_places", places, persistent=False)

    def forward(self, inputs: Tensor, state: Nest = (), mask: Tensor | None = None) -> tuple[td.Distribution, Nest]:
        """``mask`` is 0 for an action that must not be taken. It is shaped like the logits, or is flat."""
        logits = self.logits(inputs)
        if len(self._shape) > 1:
            logits = logits.unflatten(-1, self._shape)
        if mask is not None:
            mask = mask[..., self.mask_places] if mask.ndim < logits.ndim else mask
            logits = logits.masked_fill(mask == 0, MASKED_LOGIT)
        if self.out_of_range is not None:
            logits = logits.masked_fill(self.out_of_range, 2 * MASKED_LOGIT)
        choice = Categorical(logits, self._lowest)
        return (td.Independent(choice, len(self._shape) - 1, validate_args=False) if self._shape[1:] else choice), state


@configurable
class NormalProjectionNetwork(nn.Module):
    """A diagonal Gaussian over a continuous action, in the action's own units.

    Args:
        input_size, action_spec: the number of features that it gets, and the spec of one tensor of the action.
        init_std: the starting standard deviation, as a share of half the action's range where that is finite.
        state_dependent_std: compute the standard deviation from the features.
        squash: pass the Gaussian through tanh into the bounds, as SAC does. Otherwise the
            environment clips a sample that lies outside.
        output_gain: the scale of the starting weights; small ones start the policy near the centre.
        min_std: a floor under the standard deviation, in the units of ``init_std``. A falling schedule keeps
            exploration up early, where an entropy bonus on clipped actions would let it grow without limit.
    """

    def __init__(
        self,
        input_size: Size,
        action_spec: TensorSpec,
        init_std: Positive = 0.5,
        state_dependent_std: bool = False,
        squash: bool = False,
        output_gain: NonNegative = 0.01,
        min_std: NonNegativeSchedule = 0.0,
    ) -> None:
        super().__init__()
        self._shape, self._squash, self._min_std = action_spec.shape, squash, min_std
        self.mean = initialized(nn.Linear(input_size, action_spec.numel), output_gain)
        self._log_init_std = math.log(init_std)
        if state_dependent_std:
            self.log_std: Any = initialized(nn.Linear(input_size, action_spec.numel), output_gain)
        else:
            self.log_std = nn.Parameter(torch.full(self._shape, self._log_init_std))
        self.range = ActionRange(action_spec, "a squashed Gaussian" if squash else None)

    def forward(self, inputs: Tensor, state: Nest = ()) -> tuple[td.Distribution, Nest]:
        loc, log_std = self._shaped(self.mean(inputs)), self.log_std
        if isinstance(log_std, nn.Module):
            log_std = (self._shaped(log_std(inputs)) + self._log_init_std).clamp(*_LOG_STD_RANGE)
        scale = log_std.exp().clamp(min=value_of(self._min_std)) if self._min_std else log_std.exp()
        if self._squash:
            return SquashedNormal(loc, scale, self.range.center, self.range.radius), state
        if not self.range.is_unit:
            loc, scale = self.range.from_unit(loc), self.range.radius * scale
        return DiagonalNormal(loc, scale, len(self._shape)), state

    def _shaped(self, flat: Tensor) -> Tensor:
        return flat if len(self._shape) == 1 else flat.reshape(*flat.shape[:-1], *self._shape)


def choices_of(spec: TensorSpec) -> tuple[int, int]:
    """The lowest value of a discrete action, and the number of values from there to the highest."""
    if isinstance(spec, BoundedTensorSpec) and spec.is_discrete:
        lowest = int(spec.minimum.min())
        count = int(spec.maximum.max()) - lowest + 1
        if count <= _MOST_CHOICES:
            return lowest, count
    raise UserError(f"a discrete action needs integer bounds at most {_MOST_CHOICES} apart, not {spec}.")


class ActionMasks:
    """Where there is one discrete action, the mask is all its own. Otherwise each mask lies at its action's path.

    A ``MultiDiscrete`` action's mask is one vector with each entry's choices in turn, a tuple of such parts, or a
    matrix with a row for each entry. Any other shape is refused here.
    """

    def __init__(self, observation_spec: Nest, action_spec: Nest) -> None:
        actions = nest.flatten_with_paths(action_spec)
        discrete = {path: index for index, (path, spec) in enumerate(actions) if spec.is_discrete}
        masks = nest.flatten_with_paths(whole := nest.get_field(observation_spec, ACTION_MASK))
        self._count, self._owners = len(actions), list[int]()
        for path, _ in masks:
            owners = [index for own, index in discrete.items() if own in (path, path.rpartition("[")[0])]
            if not (owners or (len(discrete) == 1 and not isinstance(whole, dict))):
                paths = [path for path, _ in masks]
                raise UserError(f"{ACTION_MASK} has masks at {paths}, but the discrete actions are at {[*discrete]}.")
            self._owners.append((owners or [*discrete.values()])[0])
        for index in set(self._owners):
            shapes = [spec.shape for (_, spec), owner in zip(masks, self._owners, strict=True) if owner == index]
            spec = actions[index][1]
            matrix, (low, high) = (*spec.shape, choices_of(spec)[1]), spec.bounds(torch.int64)
            counts = (high - low + 1).flatten().tolist()
            if shapes not in ([matrix], [(sum(counts),)], [(count,) for count in counts]):
                found = f"{ACTION_MASK} has the shape {', '.join(map(str, shapes))}"
                raise UserError(f"{found}, but it needs one entry for each choice of the action: {(sum(counts),)}.")

    def has_mask(self, index: int) -> bool:
        return index in self._owners

    def as_options(self, observation: Nest) -> list[dict[str, Tensor]]:
        """For each tensor of the action, the keyword arguments of its projection network."""
        options: list[dict[str, Tensor]] = [{} for _ in range(self._count)]
        if not self._owners:
            return options
        for index, mask in zip(self._owners, nest.flatten(nest.get_field(observation, ACTION_MASK)), strict=True):
            options[index]["mask"] = torch.cat([options[index]["mask"], mask], -1) if options[index] else mask
        return options

    def masked(self, values: Tensor, observation: Nest, low: float = MASKED_LOGIT) -> Tensor:
        """For one discrete action: the values, with a very low one for each choice that is not allowed."""
        return values.masked_fill(self.as_options(observation)[0]["mask"] == 0, low) if self._owners else values

    def best(self, values: Tensor, observation: Nest) -> Tensor:
        """For one discrete action: the index of the highest value among those that are allowed."""
        return self.masked(values, observation, -torch.inf).argmax(-1)
