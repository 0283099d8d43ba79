"""``FrameStacker``: the last few observations as one."""

from collections.abc import Sequence

import torch

from alf_lite.checks.ranges import Size
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.data.steps import Experience, TimeStep
from alf_lite.ops.sequences import episode_start_rows
from alf_lite.settings.declaring import configurable_in
from alf_lite.transformers.leaves import LeafTransformer


@configurable_in("alf_lite.transformers.observations")
class FrameStacker(LeafTransformer):
    """Join the last ``stack_size`` observations, oldest first, along their first dimension.

    An episode's first observation stands in for those before it.
    """

    def __init__(self, observation_spec: Nest, stack_size: Size = 4, fields: Sequence[str] | None = None) -> None:
        def stacked(spec: TensorSpec) -> TensorSpec:
            first, *rest = spec.shape or (1,)
            return spec.with_shape((stack_size * first, *rest))

        super().__init__(observation_spec, fields, lambda spec: True, stacked)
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
        observation = self.rebuilt(
            time_step.observation, [stack.flatten(1, min(2, stack.ndim - 1)) for stack in stacks]
        )
        return time_step._replace(observation=observation), tuple(stack[:, 1:] for stack in stacks)

    def transform_experience(self, experience: Experience) -> Experience:
        starts = episode_start_rows(experience.is_first())
        length, width = starts.shape
        reach = torch.arange(length, device=starts.device)[:, None, None] + torch.arange(
            -self.history_length, 1, device=starts.device
        )
        index = torch.maximum(reach, starts[..., None]) * width + torch.arange(width, device=starts.device)[:, None]
        stacks = [
            frames.flatten(0, 1).index_select(0, index.flatten()).view(length, width, -1, *frames.shape[3:])
            for frames in self.chosen(experience.observation)
        ]
        return experience._replace(observation=self.rebuilt(experience.observation, stacks))
