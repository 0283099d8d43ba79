"""Transformers of observations that keep no state."""

from typing import Any

import torch

from alf_lite.checks.errors import UserError
from alf_lite.data.nest import Nest
from alf_lite.data.specs import BoundedTensorSpec, TensorSpec, has_bounds
from alf_lite.runtime import run
from alf_lite.settings.declaring import configurable
from alf_lite.transformers.base import DataTransformer
from alf_lite.transformers.leaves import Fields, LeafTransformer


@configurable
class ImageScaleTransformer(LeafTransformer):
    """Bytes become floats from ``min`` to ``max``. So does any other field that ``fields`` names, by its own bounds.

    Args:
        min, max: what 0 and 255, or those bounds, become.
    """

    def __init__(self, observation_spec: Nest, min: float = -1.0, max: float = 1.0, fields: Fields = None) -> None:
        super().__init__(
            observation_spec,
            fields,
            lambda _, spec: spec.dtype == torch.uint8,
            lambda spec: BoundedTensorSpec(spec.shape, "float32", min, max),
        )
        version = run.current().model_version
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
    raise UserError(
        f"ImageScaleTransformer.fields names a field of {spec.dtype} that has no range to scale by. Give its space "
        "bounds, or use ObservationNormalizer."
    )


@configurable
class PreviousStepInputs(DataTransformer):
    """Add ``prev_action`` and ``prev_reward`` to a dict observation; any other goes under ``observation``.

    Args:
        action, reward: whether to add each.
    """

    def __init__(self, observation_spec: Nest, action: bool = True, reward: bool = True) -> None:
        self._action, self._reward = action, reward
        env = run.get_env()
        if isinstance(observation_spec, dict) and run.current().model_version > 2:
            for key in self._joined({}, (), ()).keys() & observation_spec.keys():
                setting = f"PreviousStepInputs.{key.removeprefix('prev_')}"
                raise UserError(f"the observation has a key {key!r} already. Rename it, or set {setting} = False.")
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
