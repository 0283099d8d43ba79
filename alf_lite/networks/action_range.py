"""``ActionRange``: between a continuous action's own units and ±1."""

import torch
from torch import Tensor, nn

from alf_lite.data.specs import BoundedTensorSpec, TensorSpec, finite_bounds, has_bounds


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
