"""Transformers of observations that keep no state."""

from collections.abc import Sequence
from typing import Any

import torch

from alf_lite.data.nest import Nest
from alf_lite.data.specs import BoundedTensorSpec
from alf_lite.runtime import run
from alf_lite.settings.declaring import configurable
from alf_lite.transformers.base import DataTransformer
from alf_lite.transformers.leaves import LeafTransformer


@configurable
class ImageScaleTransformer(LeafTransformer):
    """Bytes become floats from ``min`` to ``max``.

    Args:
        min, max: what 0 and 255 become.
    """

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


@configurable
class PreviousStepInputs(DataTransformer):
    """Add ``prev_action`` and ``prev_reward`` to a dict observation; any other goes under ``observation``.

    Args:
        action, reward: whether to add each.
    """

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
