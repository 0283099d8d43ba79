"""``Clipping``: a user's own batch gets its actions within their bounds, as our batches see to for themselves."""

from typing import Any

import torch
from torch import Tensor

from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.specs import BoundedTensorSpec
from alf_lite.data.steps import TimeStep
from alf_lite.ops.choosing import where


def needs_clipping(env: Any) -> bool:
    return not getattr(env, "gym_spaces", None) and any(map(_has_bounds, nest.flatten(env.action_spec())))


class Clipping:
    def __init__(self, action_spec: Nest, device: torch.device) -> None:
        self._bounds = [
            [bound.to(device) for bound in spec.bounds()] if _has_bounds(spec) else None
            for spec in nest.flatten(action_spec)
        ]

    def clipped(self, action: Nest) -> Nest:
        pairs = zip(nest.flatten(action), self._bounds, strict=True)
        return nest.structure(action).unflatten([leaf.clamp(*bounds) if bounds else leaf for leaf, bounds in pairs])

    def with_unclipped(self, step: TimeStep, action: Nest) -> TimeStep:
        """A policy sees its previous action as it chose it. What the environment reports otherwise is left alone."""

        def restored(given: Tensor, clipped: Tensor, own: Tensor) -> Tensor:
            return own.detach().where(given == clipped, given) if given.shape == own.shape else given

        if nest.structure(step.prev_action) != nest.structure(action):
            return step
        previous = nest.map_structure(restored, step.prev_action, self.clipped(action), action)
        return step._replace(prev_action=where(step.is_first(), step.prev_action, previous))


def _has_bounds(spec: Any) -> bool:
    return isinstance(spec, BoundedTensorSpec) and spec.is_continuous
