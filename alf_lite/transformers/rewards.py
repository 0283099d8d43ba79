"""Transformers of rewards. Metrics keep the raw ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import Interval, Positive, Share
from alf_lite.data.nest import Nest
from alf_lite.ops.returns import discounted_sums, total_reward
from alf_lite.settings.declaring import configurable
from alf_lite.transformers.base import DataTransformer
from alf_lite.transformers.running import Normalizer


@configurable
class RewardScaling(DataTransformer):
    """Multiply rewards.

    Args:
        scale: a number, or a weight for each component of a vector reward.
    """

    scale: Tensor

    def __init__(self, observation_spec: Nest = (), scale: float | Sequence[float] = 1.0) -> None:
        super().__init__(observation_spec)
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float32), persistent=False)

    def transform(self, steps: Any) -> Any:
        if self.scale.numel() > 1 and (shape := steps.reward.shape[steps.step_type.ndim :]) != self.scale.shape:
            raise UserError(
                f"RewardScaling.scale has {len(self.scale)} weights, but a reward has the shape {(*shape,)}."
            )
        return steps._replace(reward=steps.reward * self.scale)


@configurable
class RewardClipping(DataTransformer):
    """Clip rewards.

    Args:
        minmax: the lowest and the highest.
    """

    def __init__(self, observation_spec: Nest = (), minmax: Interval = (-1.0, 1.0)) -> None:
        super().__init__(observation_spec)
        self._minmax = minmax

    def transform(self, steps: Any) -> Any:
        return steps._replace(reward=steps.reward.clamp(*self._minmax))


@configurable
class RewardNormalizer(Normalizer):
    """Divide rewards by the standard deviation of their discounted sum so far in the episode, then clip.

    Nothing is subtracted, since that would change whether ending an episode pays. An outlier stays out of the
    deviation. While there is no deviation, as when the first reward arrives, a reward becomes its sign.

    Args:
        clip_value: the limit, after dividing.
    """

    def __init__(self, observation_spec: Nest = (), gamma: Share = 0.99, clip_value: Positive = 10.0) -> None:
        super().__init__(observation_spec)
        self.moments = self._new_moments((), torch.float32, is_clipped=clip_value < torch.inf, is_centered=False)
        self._gamma, self._limit = gamma, clip_value
        self._running: Tensor | None = None

    def transform(self, steps: Any) -> Any:
        reward, moments = steps.reward, self.moments
        unscaled = reward.sign() if self._is_robust else reward
        scaled = torch.where(moments.variance > 0, reward / moments.deviation, unscaled)
        return steps._replace(reward=scaled.clamp_(-self._limit, self._limit))

    def _readings(self, steps: Any) -> list[Tensor]:
        return [steps.is_first(), steps.reward]

    def _take(self, readings: Sequence[Tensor], afresh: bool, alone: bool = False) -> None:
        present, is_first, reward = readings
        rewards, decay = self._screened(self.moments, total_reward(reward), present, afresh), self._gamma * ~is_first
        if self._running is None or self._running.shape != rewards[0].shape:
            self._running = torch.zeros_like(rewards[0])
        rewards = rewards.flip(0)
        if not afresh:
            rewards[-1] += decay[0] * self._running
        sums = discounted_sums(rewards, decay.flip(0))
        self._running.copy_(sums[0])
        self.moments.update(sums.flip(0).flatten(), present.flatten(), alone)
