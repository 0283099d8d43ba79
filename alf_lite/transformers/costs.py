"""``CostPenalty``: what ``TrainerConfig.cost_limits`` takes off each reward, and how that follows the episodes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from alf_lite import context
from alf_lite.data_structures import Experience
from alf_lite.errors import UserError
from alf_lite.metrics import Episode, sum_name
from alf_lite.nest import Nest
from alf_lite.system import learners
from alf_lite.transformers.base import DataTransformer

# Over a whole run at an error of 1, the logarithm of a multiplier grows by the first. The second acts at once.
_INTEGRAL_GAIN, _PROPORTIONAL_GAIN = 10.0, 0.25
_ERRORS, _MULTIPLIERS = (-1.0, 3.0), (1e-3, 1e4)
# Episodes are averaged over this share of the run, but over at least so many.
_WINDOW, _FEWEST_EPISODES = 0.02, 8
_STANDARD_ERRORS, _LEAST_MARGIN, _MOST_MARGIN = 2.0, 0.1, 0.5
# From this progress on, no multiplier falls, since too little of the run is left to undo an overshoot.
_LAST_RELAXING = 0.8


class CostPenalty(DataTransformer):
    """A reward loses ``weight * cost`` for each key. The weights are Lagrange multipliers under PI control.

    At a multiplier of 1, where each starts, a usual cost cancels a usual reward. The control is of its logarithm, by
    the relative error of the episodes' mean cost, so no unit matters (after Stooke et al., 2020). It aims below the
    limit by two standard errors of that mean. A policy without its noise may cost more, so the latest evaluation's
    error counts where it is the larger.

    Args:
        observation_spec: the specs of the observation that it gets.
        limits: for each key of ``env_info``, the most that its sum over an episode may be on average.
    """

    learns = True
    limits: Tensor
    weights: Tensor
    integrals: Tensor
    episodes: Tensor
    evaluated: Tensor
    sizes: Tensor
    progress: Tensor

    def __init__(self, observation_spec: Nest, limits: Mapping[str, float]) -> None:
        super().__init__(observation_spec)
        self.env_info_keys, count = list(limits), len(limits)
        self.register_buffer("limits", torch.tensor([*map(float, limits.values())]), persistent=False)
        self.register_buffer("weights", torch.zeros(count))
        self.register_buffer("integrals", torch.zeros(count))
        # Sums of 1, the cost and its square: fading ones over training's episodes, and those of an evaluation.
        self.register_buffer("episodes", torch.zeros(3, count))
        self.register_buffer("evaluated", torch.zeros(3, count))
        # Sums over all steps of 1 and the reward's size, and of each cost's size and square.
        self.register_buffer("sizes", torch.zeros(2, 1 + count))
        self.register_buffer("progress", torch.zeros(()))

    def transform(self, steps: Any) -> Any:
        """A policy that only acts is given no info, and reads no penalty."""
        if not (isinstance(steps.env_info, dict) and self.env_info_keys[0] in steps.env_info):
            return steps
        return steps._replace(reward=steps.reward - (self._costs(steps) * self.weights).sum(-1))

    def observe_episode(self, episode: Episode) -> None:
        self.episodes += self._powers(episode)

    def observe_evaluation(self, episodes: Sequence[Episode]) -> None:
        self.evaluated.copy_(sum(map(self._powers, episodes), torch.zeros_like(self.evaluated)))

    def observe(self, experience: Experience) -> None:
        costs, counts = self._costs(experience).flatten(0, 1).abs(), ~experience.is_first().flatten()[:, None]
        rewards = experience.reward.reshape(-1, 1).abs() * counts
        found = torch.stack([torch.cat([counts, costs], 1), torch.cat([rewards, costs**2], 1)]).sum(1)
        shared = learners.in_force.gather((found.cpu(), self.evaluated.cpu()))  # Only the first learner evaluates.
        self.sizes += torch.stack([each for each, _ in shared]).sum(0).to(found.device)
        self.evaluated.copy_(shared[0][1])
        progress, errors = context.current().progress, self._larger_errors()
        passed, integrated = (
            (progress - self.progress).clamp(min=0),
            errors.clamp(min=0 if progress > _LAST_RELAXING else -1),
        )
        low, high = map(math.log, _MULTIPLIERS)
        self.integrals.add_(_INTEGRAL_GAIN * passed * integrated).clamp_(low, high)
        means = self.sizes[1] / self.sizes[0]
        usual = means.where(means > 0, 1)
        multipliers = (self.integrals + _PROPORTIONAL_GAIN * errors).exp()
        self.weights.copy_(multipliers * usual[0] / usual[1:])
        self.episodes *= torch.maximum((-passed / _WINDOW).exp(), _FEWEST_EPISODES / self.episodes[0]).clamp(max=1)
        self.progress.fill_(progress)

    @property
    def is_held(self) -> bool:
        """Whether the latest evaluation's means lie below the limits by two standard errors."""
        mean, margin = _mean_and_margin(self.evaluated)
        return bool((mean + margin <= self.limits).all())

    @property
    def is_pressing(self) -> bool:
        """Whether a weight is rising, because episodes cost more than it aims for."""
        return bool((self._larger_errors() > 0).any())

    def describe_training(self) -> dict[str, float]:
        return {f"{key}_weight": weight for key, weight in zip(self.env_info_keys, self.weights.tolist(), strict=True)}

    def _costs(self, steps: Any) -> Tensor:
        """The info of a reset counts for nothing, as its reward does."""
        costs = torch.stack([steps.env_info[key].float() for key in self.env_info_keys], -1)
        return torch.where(costs.isnan() | steps.is_first()[..., None], 0, costs)

    def _powers(self, episode: Episode) -> Tensor:
        sums = [episode.info[sum_name(key)] for key in self.env_info_keys]
        for key in (key for key, total in zip(self.env_info_keys, sums, strict=True) if not math.isfinite(total)):
            raise UserError(
                f"cost_limits names {key!r}, but an episode had no finite sum of that. Have the info of each step give "
                "it as a number, which is 0 where there is no cost."
            )
        costs = self.limits.new_tensor(sums)
        return torch.stack([torch.ones_like(costs), costs, costs**2])

    def _larger_errors(self) -> Tensor:
        errors = self._errors(self.episodes)
        return errors.where(self.evaluated[0] == 0, errors.maximum(self._errors(self.evaluated)))

    def _errors(self, sums: Tensor) -> Tensor:
        """How far each mean lies above its aim, as a share of the limit. It is 0 until that cost has been seen."""
        (mean, margin), size = _mean_and_margin(sums), self.limits.abs()
        aim = self.limits - margin.clamp(_LEAST_MARGIN * size, _MOST_MARGIN * size)
        errors = ((mean - aim) / size.clamp(min=1e-30)).clamp(*_ERRORS)
        return errors * (sums[0] > 0) * (self.sizes[0, 1:] > 0)


def exceeds_limits(stages: Iterable[Any]) -> bool:
    """Whether a run with these stages of its data transformer has a ``CostPenalty`` that is pressing."""
    return any(isinstance(each, CostPenalty) and each.is_pressing for each in stages)


def _mean_and_margin(sums: Tensor) -> tuple[Tensor, Tensor]:
    count = sums[0].clamp(min=1)
    mean, square = sums[1:] / count
    return mean, _STANDARD_ERRORS * ((square - mean**2).clamp(min=0) / count).sqrt()
