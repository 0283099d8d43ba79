"""Transformers of observations. ``fields`` limits one to some paths of a nest, such as ``["image"]``."""

from collections.abc import Callable, Sequence
from typing import Any

import gin
import torch
from torch import Tensor, nn

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.mirror import declared_by
from alf_lite.data.nest import Nest
from alf_lite.data.specs import BoundedTensorSpec, TensorSpec
from alf_lite.data.steps import ACTION_MASK, Experience, TimeStep
from alf_lite.ops.sequences import episode_start_rows
from alf_lite.runtime import run
from alf_lite.transformers.base import DataTransformer, present_rows
from alf_lite.transformers.statistics import RunningMoments


class _LeafTransformer(DataTransformer):
    """Works on some leaves of the observation: those named, else those that ``suits`` it."""

    def __init__(
        self,
        observation_spec: Nest,
        fields: Sequence[str] | None,
        suits: Callable[[TensorSpec], bool],
        new_spec: Callable[[TensorSpec], TensorSpec],
    ) -> None:
        super().__init__()
        named = nest.flatten_with_paths(observation_spec)
        for field in fields or ():
            if not any(_lies_under(path, field) for path, _ in named):
                raise UserError(f"the observation has no field {field!r}, only {[path for path, _ in named]}.")
        self.specs: dict[int, TensorSpec] = {
            index: spec
            for index, (path, spec) in enumerate(named)
            if (
                any(_lies_under(path, field) for field in fields)
                if fields
                else suits(spec) and not _lies_under(path, ACTION_MASK)
            )
        }
        self._layout = nest.structure(observation_spec)
        self.transformed_observation_spec = self.rebuilt(
            observation_spec, [new_spec(spec) for spec in self.specs.values()]
        )

    def chosen(self, observation: Nest) -> list[Tensor]:
        leaves = nest.flatten(observation)
        return [leaves[index] for index in self.specs]

    def rebuilt(self, observation: Nest, chosen: Sequence[Any]) -> Nest:
        leaves = nest.flatten(observation)
        for index, leaf in zip(self.specs, chosen, strict=True):
            leaves[index] = leaf
        return self._layout.unflatten(leaves)


def _lies_under(path: str, field: str) -> bool:
    return path == field or path.startswith((f"{field}.", f"{field}["))


@gin.configurable
class ObservationNormalizer(_LeafTransformer):
    """Shift and scale floats and bytes to mean 0 and deviation 1, then clip to ``±clipping`` (0: do not).

    With ``mirror``, the statistics also cover each observation's mirror image, so that normalising and
    mirroring commute, as ``MirrorSymmetric`` needs.
    """

    learns = True
    mirror: Tensor | None

    def __init__(
        self, observation_spec: Nest, fields: Sequence[str] | None = None, clipping: float = 5.0, mirror: bool = False
    ) -> None:
        super().__init__(
            observation_spec,
            fields,
            lambda spec: spec.is_continuous or spec.dtype == torch.uint8,
            lambda spec: TensorSpec(spec.shape),
        )
        self.moments: Any = nn.ModuleList(RunningMoments(spec.shape) for spec in self.specs.values())
        self._limit = clipping or torch.inf
        size = sum(spec.numel for spec in self.specs.values())
        matrix = torch.tensor(declared_by(run.get_env()).observation_matrix(size)) if mirror else None
        self.register_buffer("mirror", matrix, persistent=False)

    def transform(self, steps: Any) -> Any:
        pairs = zip(self.moments, self.chosen(steps.observation), strict=True)
        leaves = [moments.normalize(leaf).clamp_(-self._limit, self._limit) for moments, leaf in pairs]
        return steps._replace(observation=self.rebuilt(steps.observation, leaves))

    def observe(self, experience: Experience) -> None:
        for moments, leaf in zip(self.moments, self.chosen(experience.observation), strict=True):
            values = present_rows(leaf, experience)
            moments.update(values if self.mirror is None else torch.cat([values, values @ self.mirror]))


@gin.configurable
class ImageScaleTransformer(_LeafTransformer):
    """Bytes become floats from ``min`` to ``max``."""

    def __init__(
        self, observation_spec: Nest, min: float = -1.0, max: float = 1.0, fields: Sequence[str] | None = None
    ) -> None:
        super().__init__(
            observation_spec,
            fields,
            lambda spec: spec.dtype == torch.uint8,
            lambda spec: BoundedTensorSpec(spec.shape, "float32", min, max),
        )
        self._lowest, self._step = min, (max - min) / 255

    def transform(self, steps: Any) -> Any:
        leaves = [(leaf * self._step).add_(self._lowest) for leaf in self.chosen(steps.observation)]
        return steps._replace(observation=self.rebuilt(steps.observation, leaves))


@gin.configurable
class FrameStacker(_LeafTransformer):
    """Join the last ``stack_size`` observations, oldest first, along their first dimension.

    An episode's first observation stands in for those before it.
    """

    def __init__(self, observation_spec: Nest, stack_size: int = 4, fields: Sequence[str] | None = None) -> None:
        if stack_size < 1:
            raise UserError(f"FrameStacker.stack_size must be at least 1, not {stack_size}.")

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


@gin.configurable
class PreviousStepInputs(DataTransformer):
    """Add ``prev_action`` and ``prev_reward`` to a dict observation; any other goes under ``observation``."""

    def __init__(self, observation_spec: Nest, action: bool = True, reward: bool = True) -> None:
        self._action, self._reward = action, reward
        env = run.get_env()
        super().__init__(self._joined(observation_spec, env.action_spec(), env.reward_spec()))

    def transform(self, steps: Any) -> Any:
        return steps._replace(observation=self._joined(steps.observation, steps.prev_action, steps.reward))

    def _joined(self, observation: Nest, action: Nest, reward: Nest) -> dict[str, Nest]:
        own = observation if isinstance(observation, dict) else {"observation": observation}
        return {
            **own,
            **({"prev_action": action} if self._action else {}),
            **({"prev_reward": reward} if self._reward else {}),
        }
