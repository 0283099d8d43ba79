"""``ActionLayout``: any nest of actions as one vector within ±1 and one vector of choices."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_lite import nest
from alf_lite.nest import Nest
from alf_lite.networks.heads import ActionMasks, ActionRange, CategoricalProjectionNetwork, choices_of
from alf_lite.ops.distributions import DiagonalNormal, SquashedNormal, is_allowed
from alf_lite.specs import TensorSpec, has_bounds

# Just below 1, where atanh is about 7.
_EDGE = 1 - 1e-6


class ActionLayout(nn.Module):
    """The continuous leaves are ``size`` numbers, and the discrete ones are ``entries`` indices below ``choices``.

    A number without bounds is the atanh of its place within ±1, so it reaches about ±7.

    Args:
        observation_spec, action_spec: the specs of the observation, which may hold masks, and of the action.
    """

    leaves: Any

    def __init__(self, observation_spec: Nest, action_spec: Nest) -> None:
        super().__init__()
        self._spec, self._masks = action_spec, ActionMasks(observation_spec, action_spec)
        specs = nest.flatten(action_spec)
        self.leaves = nn.ModuleList((_Choices if spec.is_discrete else _Numbers)(spec) for spec in specs)
        self._numbers = [index for index, spec in enumerate(specs) if spec.is_continuous]
        self._choices = [index for index, spec in enumerate(specs) if spec.is_discrete]
        self.size, self.entries = (sum(specs[i].numel for i in each) for each in (self._numbers, self._choices))
        self.choices = max((self.leaves[index].count for index in self._choices), default=0)
        self._is_restricted = any(
            self._masks.has_mask(index) or leaf.count < self.choices or leaf.head.out_of_range is not None
            for index, leaf in enumerate(self.leaves)
            if index in self._choices
        )
        sizes = [specs[index].numel for index in range(len(specs))]
        self._places = {
            index: slice(end - sizes[index], end)
            for kind in (self._numbers, self._choices)
            for index, end in zip(kind, itertools.accumulate(sizes[each] for each in kind), strict=True)
        }

    def split(self, action: Nest) -> tuple[Any, Any]:
        """``[B, size]`` numbers and ``[B, entries]`` indices. A kind that the action lacks is ``None``."""
        parts = [leaf.flat(each) for leaf, each in zip(self.leaves, nest.flatten(action), strict=True)]
        return _joined([parts[i] for i in self._numbers], 1), _joined([parts[i] for i in self._choices], 1)

    def join(self, numbers: Any, indices: Any) -> Nest:
        """The inverse of ``split``."""
        parts = (
            leaf.shaped((numbers if index in self._numbers else indices)[:, self._places[index]])
            for index, leaf in enumerate(self.leaves)
        )
        return nest.pack_sequence_as(self._spec, parts)

    def features(self, action: Nest) -> Tensor:
        """The numbers, and each choice one-hot: ``[B, size + entries * choices]``."""
        numbers, indices = self.split(action)
        parts = [] if numbers is None else [numbers]
        if indices is not None:
            parts.append((indices[..., None] == torch.arange(self.choices, device=indices.device)).flatten(1).float())
        return _joined(parts, 1)

    def allowed(self, observation: Nest, like: Tensor) -> Tensor | None:
        """``[B, entries, choices]``: what the bounds and masks allow; or ``None`` for all. ``like`` is ``[B, ...]``."""
        if not self._is_restricted:
            return None
        options, parts = self._masks.as_options(observation), []
        for index in self._choices:
            leaf = self.leaves[index]
            policy = leaf.policy(like.new_zeros(like.shape[0], math.prod(leaf.shape), leaf.count), options[index])
            own = is_allowed(getattr(policy, "base_dist", policy).logits).reshape(like.shape[0], -1, leaf.count)
            parts.append(functional.pad(own, (0, self.choices - leaf.count)))
        return _joined(parts, 1)

    def policy(self, observation: Nest, loc: Any, scale: Any, logits: Any) -> Nest:
        """A distribution for each leaf, from Gaussians before the tanh and ``[B, entries, choices]`` logits."""
        options = self._masks.as_options(observation)
        parts = (
            leaf.policy(loc[:, self._places[index]], scale[:, self._places[index]])
            if index in self._numbers
            else leaf.policy(logits[:, self._places[index], : leaf.count], options[index])
            for index, leaf in enumerate(self.leaves)
        )
        return nest.pack_sequence_as(self._spec, parts)


def best_allowed(scores: Tensor, allowed: Tensor | None) -> Tensor:
    """The index of the highest score along the last dimension, among those that are ``allowed``."""
    return (scores if allowed is None else scores.masked_fill(~allowed, -torch.inf)).argmax(-1)


def _joined(parts: list[Tensor], axis: int) -> Any:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0] if parts else None


class _Numbers(nn.Module):
    is_bounded: Tensor

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.shape, self.range = spec.shape, ActionRange(spec)
        self.register_buffer("is_bounded", has_bounds(self.range.low, self.range.high), persistent=False)
        self._has_bounds = bool(self.is_bounded.all())

    def flat(self, action: Tensor) -> Tensor:
        unit = self.range.to_unit(action)
        return (unit if self._has_bounds else unit.where(self.is_bounded, unit.tanh())).reshape(action.shape[0], -1)

    def shaped(self, unit: Tensor) -> Tensor:
        unit = unit.reshape(unit.shape[0], *self.shape)
        if not self._has_bounds:
            unit = unit.where(self.is_bounded, unit.clamp(-_EDGE, _EDGE).atanh())
        return self.range.from_unit(unit)

    def policy(self, loc: Tensor, scale: Tensor) -> Any:
        loc, scale = (each.reshape(each.shape[0], *self.shape) for each in (loc, scale))
        if self._has_bounds:
            return SquashedNormal(loc, scale, self.range.center, self.range.radius)
        return DiagonalNormal(self.shaped(loc.tanh()), scale * self.range.radius, len(self.shape))


class _Choices(nn.Module):
    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.shape, self._dtype, (self._lowest, self.count) = spec.shape, spec.dtype, choices_of(spec)
        self.head: Any = CategoricalProjectionNetwork(1, spec)
        self.head.logits = nn.Identity()

    def flat(self, action: Tensor) -> Tensor:
        return (action.long() - self._lowest).reshape(action.shape[0], -1)

    def shaped(self, indices: Tensor) -> Tensor:
        return (indices + self._lowest).reshape(indices.shape[0], *self.shape).to(self._dtype)

    def policy(self, logits: Tensor, options: dict[str, Tensor]) -> Any:
        return self.head(logits.flatten(1), **options)[0]
