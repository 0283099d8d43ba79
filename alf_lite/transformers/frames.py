"""``FrameShrinker``: large frames become small ones, before replay stores them."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alf_lite.config.arguments import Size, configurable
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.specs import LARGE_SIDE, BoundedTensorSpec, TensorSpec, image_axes
from alf_lite.transformers.base import Fields, LeafTransformer


def is_frame(spec: TensorSpec) -> bool:
    """Whether it is a large image of bytes or floats, and so no grid of categories."""
    axes = image_axes(spec) if spec.dtype == torch.uint8 or spec.is_continuous else None
    return axes is not None and min(spec.shape[axis] for axis in axes) >= LARGE_SIDE


class _Plan(NamedTuple):
    """The side of a square of pixels; the axes, with the sides last; and the shape of the result."""

    factor: int
    order: list[int]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, spec: TensorSpec, longest_side: int) -> "_Plan":
        if not (axes := image_axes(spec)):
            raise UserError(f"FrameShrinker.fields names a field of shape {spec.shape}, which is no image.")
        sides, channels = [spec.shape[axis] for axis in axes], sorted(set(range(spec.ndim)) - set(axes))
        factor = max(min(math.ceil(max(sides) / longest_side), min(sides) // LARGE_SIDE), 1)
        shape = (spec.numel // math.prod(sides), *(math.ceil(side / factor) for side in sides))
        return cls(factor, [axis - spec.ndim for axis in (*channels, *axes)], shape)

    def shrunk(self, frames: Tensor, outer: int) -> Tensor:
        """Its own results stay as they are. The last row and the last column fill up their squares."""
        if frames.shape[outer:] == self.shape:
            return frames
        total = frames
        for axis, side in zip(self.order[-2:], self.shape[-2:], strict=True):
            if missing := side * self.factor - total.shape[axis]:
                total = torch.cat([total, *[total.narrow(axis, total.shape[axis] - 1, 1)] * missing], axis)
            total = functools.reduce(
                torch.add, map(Tensor.float, total.unflatten(axis, (-1, self.factor)).unbind(axis))
            )
        mean = (total / self.factor**2).permute(*range(outer), *self.order).reshape(*frames.shape[:outer], *self.shape)
        return (mean if frames.is_floating_point() else mean.floor()).to(frames.dtype).contiguous()


@configurable
class FrameShrinker(LeafTransformer):
    """Each square of pixels becomes its mean, in ``[channels, height, width]``.

    As the first transformer, it also shrinks what replay keeps.

    Args:
        observation_spec, fields: the specs of its input, and the paths in it to shrink; by default all frames.
        longest_side: the squares are the smallest that bring the longer side within this. No side falls below 36.
    """

    shrinks = True

    def __init__(self, observation_spec: Nest, longest_side: Size = 96, fields: Fields = None) -> None:
        super().__init__(observation_spec, fields, lambda _, spec: is_frame(spec))
        self._plans = [_Plan.of(spec, longest_side) for spec in self.specs.values()]
        small = [_spec_of(spec, plan.shape) for spec, plan in zip(self.specs.values(), self._plans, strict=True)]
        self.transformed_observation_spec = self.rebuilt(observation_spec, small)

    def transform(self, steps: Any) -> Any:
        pairs = zip(self.chosen(steps.observation), self._plans, strict=True)
        small = [plan.shrunk(frames, steps.step_type.ndim) for frames, plan in pairs]
        return steps._replace(observation=self.rebuilt(steps.observation, small))


def _spec_of(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    if isinstance(spec, BoundedTensorSpec):
        return BoundedTensorSpec(shape, spec.dtype, spec.minimum.min(), spec.maximum.max())
    return TensorSpec(shape, spec.dtype)
