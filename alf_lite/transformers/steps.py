"""Transformers that learn nothing: they scale, clip, stack or extend steps. Metrics keep the raw rewards."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alf_lite import context
from alf_lite.config.arguments import Interval, Size, configurable
from alf_lite.data_structures import Experience, TimeStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops.sequences import episode_starts, gathered
from alf_lite.specs import BoundedTensorSpec, TensorSpec, has_bounds, is_grey_image, side_axes
from alf_lite.transformers.base import DataTransformer, Fields, LeafTransformer


@configurable
class ImageScaleTransformer(LeafTransformer):
    """Bytes become floats from ``min`` to ``max``. So does any other field that ``fields`` names, by its own bounds.

    Args:
        observation_spec, fields: the specs of its input, and the paths in it to scale, such as ``['image']``.
        min, max: what 0 and 255, or those bounds, become.
    """

    def __init__(self, observation_spec: Nest, min: float = -1.0, max: float = 1.0, fields: Fields = None) -> None:
        super().__init__(observation_spec, fields, lambda _, spec: spec.dtype == torch.uint8)
        scaled = [BoundedTensorSpec(spec.shape, "float32", min, max) for spec in self.specs.values()]
        self.transformed_observation_spec = self.rebuilt(observation_spec, scaled)
        version = context.current().model_version
        ranges = [_range_of(spec) if version > 2 else (0, 255) for spec in self.specs.values()]
        self._lines = [(step := (max - min) / (high - low), min - low * step) for low, high in ranges]

    def transform(self, steps: Any) -> Any:
        pairs = zip(self.chosen(steps.observation), self._lines, strict=True)
        leaves = [(leaf * step).add_(start).float() for leaf, (step, start) in pairs]
        return steps._replace(observation=self.rebuilt(steps.observation, leaves))


def _range_of(spec: TensorSpec) -> tuple[float, float]:
    if spec.dtype == torch.uint8:
        return 0, 255
    if isinstance(spec, BoundedTensorSpec) and has_bounds(*spec.bounds(torch.float32)).all():
        low, high = float(spec.minimum.min()), float(spec.maximum.max())
        if 0 < high - low < 2**62:
            return low, high
    remedy = "Give its space bounds, or use ObservationNormalizer."
    raise UserError(f"ImageScaleTransformer.fields names a field of {spec.dtype} with no range to scale by. {remedy}")


@configurable
class PreviousStepInputs(DataTransformer):
    """Add ``prev_action`` and ``prev_reward`` to a dict observation; any other goes under ``observation``.

    Args:
        observation_spec: the specs of the observation that it gets.
        action, reward: whether to add each.
    """

    def __init__(self, observation_spec: Nest, action: bool = True, reward: bool = True) -> None:
        self._keys = [key for key, is_added in {"prev_action": action, "prev_reward": reward}.items() if is_added]
        env = context.get_env()
        if isinstance(observation_spec, dict) and context.current().model_version > 2:
            for key in observation_spec.keys() & self._keys:
                setting = f"PreviousStepInputs.{key.removeprefix('prev_')}"
                raise UserError(f"the observation has a key {key!r} already. Rename it, or set {setting} = False.")
        super().__init__(self._joined(observation_spec, env.action_spec(), env.reward_spec()))

    def transform(self, steps: Any) -> Any:
        return steps._replace(observation=self._joined(steps.observation, steps.prev_action, steps.reward))

    def _joined(self, observation: Nest, action: Nest, reward: Nest) -> dict[str, Nest]:
        own = observation if isinstance(observation, dict) else {"observation": observation}
        return own | {key: action if key == "prev_action" else reward for key in self._keys}


class _Layout(NamedTuple):
    """How ``[N, frames, ...]`` is permuted, and the spec that it is then reshaped to."""

    order: tuple[int, ...]
    spec: TensorSpec

    @classmethod
    def of(cls, frame: TensorSpec, size: int, version: int) -> "_Layout":
        first, *rest = frame.shape or (1,)
        order, shape = tuple(range(frame.ndim + 2)), (size * first, *rest)
        if version > 1 and is_grey_image(frame):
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


@configurable
class FrameStacker(LeafTransformer):
    """Join the last ``stack_size`` observations, oldest first: images as channels, others along their first dimension.

    An episode's first observation stands in for those before it.

    Args:
        observation_spec, fields: the specs of its input, and the paths in it to stack; by default all.
        stack_size: the number of observations.
    """

    def __init__(self, observation_spec: Nest, stack_size: Size = 4, fields: Fields = None) -> None:
        version = context.current().model_version
        super().__init__(observation_spec, fields, lambda *_: True)
        frames = self.specs.values()
        self._layouts = [_Layout.of(spec, stack_size, version) for spec in frames]
        self.transformed_observation_spec = self.rebuilt(observation_spec, [layout.spec for layout in self._layouts])
        if any(_Layout.of(spec, stack_size, 1) != _Layout.of(spec, stack_size, 2) for spec in frames):
            self.model_version = version
        self.history_length = stack_size - 1
        self.state_spec = tuple(TensorSpec((self.history_length, *spec.shape), spec.dtype) for spec in frames)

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
        starts = episode_starts(experience.is_first())
        (length, width), arange = starts.shape, functools.partial(torch.arange, device=starts.device)
        reach = arange(length)[:, None, None] + arange(-self.history_length, 1)
        index = (torch.maximum(reach, starts[..., None]) * width + arange(width)[:, None]).flatten(0, 1)
        picked = gathered([frames.flatten(0, 1) for frames in self.chosen(experience.observation)], index)
        stacks = [layout.joined(frames, starts.shape) for layout, frames in zip(self._layouts, picked, strict=True)]
        return experience._replace(observation=self.rebuilt(experience.observation, stacks))


@configurable
class RewardScaling(DataTransformer):
    """Multiply rewards.

    Args:
        observation_spec: the specs of the observation that it gets.
        scale: a number, or a weight for each component of a vector reward.
    """

    scale: Tensor

    def __init__(self, observation_spec: Nest = (), scale: float | Sequence[float] = 1.0) -> None:
        super().__init__(observation_spec)
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float32), persistent=False)

    def transform(self, steps: Any) -> Any:
        if self.scale.numel() > 1 and (shape := steps.reward.shape[steps.step_type.ndim :]) != self.scale.shape:
            raise UserError(f"RewardScaling has {len(self.scale)} weights, but a reward has the shape {(*shape,)}.")
        return steps._replace(reward=steps.reward * self.scale)

    def unscaled(self, value: Tensor) -> Tensor:
        """The weights of a vector reward say what its sum is, and are no unit."""
        return value / self.scale if self.scale.numel() == 1 else value


@configurable
class RewardClipping(DataTransformer):
    """Clip rewards.

    Args:
        observation_spec: the specs of the observation that it gets.
        minmax: the lowest and the highest.
    """

    def __init__(self, observation_spec: Nest = (), minmax: Interval = (-1.0, 1.0)) -> None:
        super().__init__(observation_spec)
        self._minmax = minmax

    def transform(self, steps: Any) -> Any:
        return steps._replace(reward=steps.reward.clamp(*self._minmax))
