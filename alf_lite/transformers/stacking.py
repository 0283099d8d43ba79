"""``FrameStacker``: the last few observations as one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from alf_lite.checks.ranges import Size
from alf_lite.data.images import is_grey_picture, side_axes
from alf_lite.data.nest import Nest
from alf_lite.data.specs import BoundedTensorSpec, TensorSpec
from alf_lite.data.steps import Experience, TimeStep
from alf_lite.ops.sequences import episode_start_rows
from alf_lite.runtime import run
from alf_lite.settings.declaring import configurable_in
from alf_lite.transformers.leaves import Fields, LeafTransformer


class _Layout(NamedTuple):
    """How ``[N, frames, ...]`` is permuted, and the spec that it is then reshaped to."""

    order: tuple[int, ...]
    spec: TensorSpec

    @classmethod
    def of(cls, frame: TensorSpec, size: int, version: int) -> "_Layout":
        first, *rest = frame.shape or (1,)
        order, shape = tuple(range(frame.ndim + 2)), (size * first, *rest)
        if version > 1 and is_grey_picture(frame):
            shape = (size, *frame.shape)
        elif version > 1 and frame.ndim == 3 and side_axes(frame.shape, version) == (0, 1):
            order, shape = (0, 2, 3, 1, 4), (first, rest[0], size * rest[1])
            if side_axes(shape, version) != (0, 1):  # A network would not find the channels of so small an image.
                order, shape = (0, 1, 4, 2, 3), (shape[2], *shape[:2])
        if not isinstance(frame, BoundedTensorSpec):
            return cls(order, frame.with_shape(shape))
        low, high = (bound.expand(1, size, *frame.shape).permute(order).reshape(shape) for bound in frame.bounds())
        return cls(order, BoundedTensorSpec(shape, frame.dtype, low.numpy(), high.numpy()))

    def joined(self, stacks: Tensor, outer: Sequence[int]) -> Tensor:
        return stacks.permute(self.order).reshape(*outer, *self.spec.shape)


@configurable_in("alf_lite.transformers.observations")
class FrameStacker(LeafTransformer):
    """Join the last ``stack_size`` observations, oldest first: images as channels, others along their first dimension.

    An episode's first observation stands in for those before it.

    Args:
        stack_size: the number of observations.
    """

    def __init__(self, observation_spec: Nest, stack_size: Size = 4, fields: Fields = None) -> None:
        version = run.current().model_version
        super().__init__(
            observation_spec, fields, lambda *_: True, lambda spec: _Layout.of(spec, stack_size, version).spec
        )
        self._layouts = [_Layout.of(spec, stack_size, version) for spec in self.specs.values()]
        if any(_Layout.of(spec, stack_size, 1) != _Layout.of(spec, stack_size, 2) for spec in self.specs.values()):
            self.model_version = version
        self.history_length = stack_size - 1
        self.state_spec = tuple(
            TensorSpec((self.history_length, *spec.shape), spec.dtype) for spec in self.specs.values()
        )

    def transform_timestep(self, time_step: TimeStep, state: Nest) -> tuple[TimeStep, Nest]:
        first, size = time_step.is_first()[:, None], self.history_length + 1
        # Whole frames are picked, which is many times quicker than torch.where on their bytes.
        slots = torch.arange(first.shape[0] * size, device=first.device).view(-1, size)
        index = torch.where(first, slots[:, -1:], slots).flatten()
        stacks = [
            torch.cat([earlier, frame[:, None]], 1).flatten(0, 1).index_select(0, index).unflatten(0, (-1, size))
            for frame, earlier in zip(self.chosen(time_step.observation), state, strict=True)
        ]
        joined = [layout.joined(stack, (-1,)) for layout, stack in zip(self._layouts, stacks, strict=True)]
        observation = self.rebuilt(time_step.observation, joined)
        return time_step._replace(observation=observation), tuple(stack[:, 1:] for stack in stacks)

    def transform_experience(self, experience: Experience) -> Experience:
        starts = episode_start_rows(experience.is_first())
        length, width = starts.shape
        reach = torch.arange(length, device=starts.device)[:, None, None] + torch.arange(
            -self.history_length, 1, device=starts.device
        )
        index = torch.maximum(reach, starts[..., None]) * width + torch.arange(width, device=starts.device)[:, None]
        stacks = [
            layout.joined(
                frames.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, (length * width, -1)), starts.shape
            )
            for layout, frames in zip(self._layouts, self.chosen(experience.observation), strict=True)
        ]
        return experience._replace(observation=self.rebuilt(experience.observation, stacks))
