"""``EntropyTarget``: an entropy bonus whose weight keeps a policy's entropy from falling below a target."""

from typing import Any

import torch
import torch.distributions as td
from torch import Tensor, nn

from alf_lite import nest
from alf_lite.config.arguments import NonNegative, Schedule, ShareSchedule, configurable
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.heads import ActionRange
from alf_lite.ops import distributions
from alf_lite.ops.tensors import sum_past
from alf_lite.schedules import value_of
from alf_lite.specs import TensorSpec
from alf_lite.system.learners import batch_mean


@configurable
class EntropyTarget(nn.Module):
    """The multiplier of the constraint ``H(pi) >= target``, set by proportional-integral control (Stooke et al., 2020).

    The continuous and the discrete part of an action each have a weight, which starts at 0. The shortfall ``e`` of the
    first is in nats for each dimension, and that of the second is a share of the most that it can have. Each ``adapt``
    sets ``I = max(0, I + integral_gain * e)`` and ``weight = max(0, I + proportional_gain * e)``.

    Args:
        action_spec: the nest of specs of one action.
        target_entropy: of the continuous part, in nats, as if its bounds were ±1.
        target_entropy_share: of the discrete part, as a share of the most that it can have under its mask.
        proportional_gain: the default suits advantages whose size is about 1 or less.
        continuous_integral_gain, discrete_integral_gain: for each part. A Gaussian's deviation answers slowly to its
            weight, so a high gain would overshoot.
    """

    #: Each has two entries: continuous, discrete. ``entropy`` is as it was last measured, in the units of the targets.
    weight: Tensor
    integral: Tensor
    entropy: Tensor

    def __init__(
        self,
        action_spec: Nest,
        target_entropy: Schedule | None = None,
        target_entropy_share: ShareSchedule | None = None,
        proportional_gain: NonNegative = 1.0,
        continuous_integral_gain: NonNegative = 0.03,
        discrete_integral_gain: NonNegative = 0.25,
    ) -> None:
        super().__init__()
        self.target_entropy, self.target_entropy_share = target_entropy, target_entropy_share
        self.proportional_gain = proportional_gain
        self.integral_gains = continuous_integral_gain, discrete_integral_gain
        self._specs = nest.flatten(action_spec)
        continuous = [spec for spec in self._specs if spec.is_continuous]
        if target_entropy is not None and not continuous:
            raise UserError("target_entropy is for continuous actions. Set target_entropy_share.")
        if target_entropy_share is not None and len(continuous) == len(self._specs):
            raise UserError("target_entropy_share is for discrete actions. Set target_entropy.")
        self._size = sum(spec.numel for spec in continuous)
        self._log_volume = sum(float(ActionRange(spec).radius.log().sum()) for spec in continuous)
        self._log_choices = [_log_choices(spec) if spec.is_discrete else 0.0 for spec in self._specs]
        for name in ("weight", "integral", "entropy"):
            self.register_buffer(name, torch.zeros(2))

    def bonus(self, policy: Nest) -> Tensor:
        """The weighted entropy of ``[T, B]`` distributions, to take off a loss."""
        return self._entropies(policy) @ self.weight

    @torch.no_grad()
    def adapt(self, policy: Nest, valid: Tensor) -> None:
        """Move the weights by the mean entropy of ``[T, B]`` distributions, over all learners' valid time steps."""
        continuous, discrete = self._entropies(policy).unbind(-1)
        shortfall = torch.zeros_like(self.weight)
        if self.target_entropy is not None:
            unit_free = continuous - self._log_volume
            self.entropy[0] = batch_mean(unit_free, valid)
            shortfall[0] = batch_mean(value_of(self.target_entropy) - unit_free, valid) / self._size
        if self.target_entropy_share is not None:
            most = self._most_entropy(policy, discrete)
            # Where the masks leave no choice, nothing falls short.
            unit = batch_mean(most, valid).clamp(min=1e-6)
            self.entropy[1] = batch_mean(discrete, valid) / unit
            shortfall[1] = batch_mean(value_of(self.target_entropy_share) * most - discrete, valid) / unit
        self.integral.add_(shortfall.new_tensor(self.integral_gains) * shortfall).clamp_(min=0)
        self.weight.copy_(self.integral + self.proportional_gain * shortfall).clamp_(min=0)

    def describe(self) -> dict[str, float]:
        """The weight and the measured entropy of each part that has a target, to log."""
        numbers: dict[str, Tensor] = {}
        if self.target_entropy is not None:
            numbers |= {"continuous_weight": self.weight[0], "continuous_entropy": self.entropy[0]}
        if self.target_entropy_share is not None:
            numbers |= {"discrete_weight": self.weight[1], "discrete_share": self.entropy[1]}
        return {f"entropy_target/{name}": float(value) for name, value in numbers.items()}

    def _entropies(self, policy: Nest) -> Tensor:
        """``[T, B, 2]``: continuous, discrete."""
        parts = [distributions.entropy(each) for each in nest.flatten(policy)]
        totals = [torch.zeros_like(parts[0])] * 2
        for part, spec in zip(parts, self._specs, strict=True):
            totals[spec.is_discrete] = totals[spec.is_discrete] + part
        return torch.stack(totals, -1)

    def _most_entropy(self, policy: Nest, like: Tensor) -> Tensor:
        """That of a uniform choice among the discrete actions that are allowed at each time step."""
        most = torch.zeros_like(like)
        for part, unmasked in zip(nest.flatten(policy), self._log_choices, strict=True):
            base: Any = getattr(part, "base_dist", part)
            is_categorical = isinstance(base, td.Categorical)
            most += sum_past(distributions.is_allowed(base.logits).sum(-1).log(), 2) if is_categorical else unmasked
        return most


def _log_choices(spec: TensorSpec) -> float:
    bounds = ActionRange(spec)
    return float((bounds.high - bounds.low + 1).log().sum())
