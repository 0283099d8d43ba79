"""Categorical and Gaussian policies, and functions over nests of any distributions."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributions as td
from torch import Tensor
from torch.nn.functional import softplus

from alf_lite import nest
from alf_lite.data_structures import AlgStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops.beta import ScaledBeta
from alf_lite.ops.tensors import sum_past, take_apart, where

__all__ = [
    "Categorical",
    "DiagonalNormal",
    "ScaledBeta",
    "SquashedNormal",
    "entropy",
    "epsilon_greedy",
    "kl_divergence",
    "log_prob",
    "mode",
    "rsample_with_log_prob",
    "sample",
    "tempered",
    "with_chance",
]

#: The logit of an action that must not be taken. Finite, so that gradients stay finite.
MASKED_LOGIT = -1e9


class Categorical(td.Categorical):
    """A categorical over ``lowest``, ``lowest + 1``, ..., which samples without ``multinomial``'s overhead.

    Args:
        logits, lowest: the unnormalised log-probabilities, and the value of the first choice.
    """

    def __init__(self, logits: Tensor, lowest: int = 0) -> None:
        self.logits = self._param = logits.log_softmax(-1)  # The base class would normalise and check them again.
        self._num_events = logits.shape[-1]
        td.Distribution.__init__(self, logits.shape[:-1], validate_args=False)
        self.lowest = lowest

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(-1) + self.lowest

    def sample(self, sample_shape: Any = ()) -> Tensor:
        # The first of several exponential clocks to ring is a categorical draw. The floor keeps a
        # clock that reads exactly 0 from choosing a masked action.
        clocks = self.logits.new_empty((*sample_shape, *self.logits.shape)).exponential_().clamp_(min=1e-30)
        choice = (clocks.log_() - self.logits.detach()).argmin(-1)
        return choice + self.lowest if self.lowest else choice

    def log_prob(self, value: Tensor) -> Tensor:
        index = (value.long() - self.lowest if self.lowest else value.long()).unsqueeze(-1)
        if index.shape[:-1] != self.batch_shape:
            return super().log_prob(index.squeeze(-1))
        return self.logits.gather(-1, index).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.logits.exp() * self.logits).sum(-1)


@td.register_kl(Categorical, Categorical)
def _categorical_kl(p: Categorical, q: Categorical) -> Tensor:
    return (p.logits.exp() * (p.logits - q.logits)).sum(-1)


def is_allowed(logits: Tensor) -> Tensor:
    """Which choices no mask has ruled out."""
    return logits > MASKED_LOGIT / 2


_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class DiagonalNormal(td.Distribution):
    """Independent Gaussians over the last ``event_ndim`` dimensions.

    Args:
        loc, scale: the means and the standard deviations.
        event_ndim: the number of dimensions in one action.
    """

    arg_constraints = {"loc": td.constraints.real, "scale": td.constraints.positive}  # noqa: RUF012
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, event_ndim: int = 1) -> None:
        self.loc, self.scale, self.event_ndim = loc, scale.expand_as(loc), event_ndim
        split = loc.ndim - event_ndim
        super().__init__(loc.shape[:split], loc.shape[split:], validate_args=False)

    @property
    def support(self) -> Any:
        return td.constraints.independent(td.constraints.real, self.event_ndim)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = torch.randn((*sample_shape, *self.loc.shape), dtype=self.loc.dtype, device=self.loc.device)
        return torch.addcmul(self.loc, self.scale, noise)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._sum(-0.5 * ((value - self.loc) / self.scale).square() - self.scale.log(), -_LOG_SQRT_2PI)

    def entropy(self) -> Tensor:
        return self._sum(self.scale.log(), 0.5 + _LOG_SQRT_2PI)

    def _sum(self, terms: Tensor, constant: float) -> Tensor:
        return sum_past(terms, terms.ndim - self.event_ndim) + constant * self.event_shape.numel()


@td.register_kl(DiagonalNormal, DiagonalNormal)
def _normal_kl(p: DiagonalNormal, q: DiagonalNormal) -> Tensor:
    ratio = p.scale / q.scale
    return p._sum(0.5 * (ratio.square() + ((p.loc - q.loc) / q.scale).square()) - ratio.log(), -0.5)


class SquashedNormal(td.Distribution):
    """``center + radius * tanh(x)`` for a diagonal Gaussian ``x``; both constants have the event's shape.

    Args:
        loc, scale: the mean and the standard deviation of ``x``.
        center, radius: the middle of the action's range, and half its width.
    """

    arg_constraints = DiagonalNormal.arg_constraints
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, center: Tensor, radius: Tensor) -> None:
        self.normal = DiagonalNormal(loc, scale, center.ndim)
        self.loc, self.scale, self.center, self.radius = loc, self.normal.scale, center, radius
        super().__init__(self.normal.batch_shape, self.normal.event_shape, validate_args=False)

    @property
    def mode(self) -> Tensor:
        return self.squash(self.loc)

    def squash(self, raw: Tensor) -> Tensor:
        return torch.addcmul(self.center, self.radius, raw.tanh())

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.squash(self.normal.rsample(sample_shape))

    def raw_log_prob(self, raw: Tensor) -> Tensor:
        """The log-probability of ``squash(raw)``, exact even where tanh rounds to 1."""
        log_slope = self.radius.log() + 2 * (math.log(2) - raw - softplus(-2 * raw))
        return self.normal.log_prob(raw) - self.normal._sum(log_slope, 0.0)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.raw_log_prob(((value - self.center) / self.radius).clamp(-1 + 1e-6, 1 - 1e-6).atanh())


@td.register_kl(SquashedNormal, SquashedNormal)
def _squashed_kl(p: SquashedNormal, q: SquashedNormal) -> Tensor:
    return _normal_kl(p.normal, q.normal)


def sample(distributions: Nest) -> Nest:
    """One draw from each, with no gradient.

    Args:
        distributions: a nest with one for each part of the action.
    """
    return nest.map_structure(lambda each: each.sample(), distributions)


def mode(distributions: Nest) -> Nest:
    """The likeliest action; for a transformed distribution, the image of its base's mode.

    Args:
        distributions: a nest with one for each part of the action.
    """
    return nest.map_structure(_mode, distributions)


def epsilon_greedy(distributions: Nest, epsilon: float) -> Nest:
    """For each environment, a sample with chance ``epsilon`` and otherwise the mode.

    Args:
        distributions, epsilon: a nest with one for each part of the action, and a number from 0 to 1.
    """
    greedy = mode(distributions)
    return with_chance(epsilon, sample(distributions), greedy) if epsilon else greedy


def tempered(distribution: td.Distribution, temperature: float) -> td.Distribution:
    """Logits are divided by the temperature, and a Gaussian's standard deviation is multiplied by it.

    A ``ScaledBeta``'s concentration is divided by its square, which does about the same.

    Args:
        distribution, temperature: one distribution, and a positive number.
    """
    base = distribution
    while hasattr(base, "base_dist"):
        base = base.base_dist
    leaves, build = take_apart(distribution)
    if isinstance(base, td.Categorical | td.Bernoulli):
        allowed = is_allowed(leaves[0])
        return build([torch.where(allowed, leaves[0] / temperature, leaves[0]), *leaves[1:]])
    if isinstance(base, DiagonalNormal | SquashedNormal | td.Normal):
        return build([leaves[0], leaves[1] * temperature, *leaves[2:]])
    if isinstance(base, ScaledBeta):
        return build([leaves[0], leaves[1] / temperature**2, *leaves[2:]])
    raise UserError(f"a temperature has no meaning for a {type(base).__name__}, only for what the built-in heads give.")


def policy_in(step: AlgStep) -> Nest:
    """The distribution of a step's action, if its ``info`` is that or has it as ``action_distribution``."""
    policy = nest.get_field(step.info, "action_distribution", step.info)
    parts = nest.flatten(policy)
    shapes = [each.batch_shape + each.event_shape if isinstance(each, td.Distribution) else None for each in parts]
    is_known = shapes == [action.shape for action in nest.flatten(step.output)]
    return nest.pack_sequence_as(step.output, parts) if is_known else None


def with_chance(chance: float, chosen: Nest, otherwise: Nest) -> Nest:
    """For each environment, ``chosen`` with the given chance.

    Args:
        chance: from 0 to 1.
        chosen, otherwise: nests of ``[B, ...]`` tensors.
    """
    if type(chosen) is Tensor:  # The usual case, at every step of DQN.
        draws = torch.rand(chosen.shape[:1] + (1,) * (chosen.ndim - 1), device=chosen.device)
        return torch.where(draws < chance, chosen, otherwise)
    leaf = nest.flatten(chosen)[0]
    return where(torch.rand(leaf.shape[0], device=leaf.device) < chance, chosen, otherwise)


def log_prob(distributions: Nest, actions: Nest, outer_rank: int = 2) -> Tensor:
    """The log-probability of the actions.

    Args:
        distributions, actions: nests with the same layout.
        outer_rank: how many leading dimensions are kept. The others, and the parts of a nest, are summed.
    """
    pairs = zip(nest.flatten(distributions), nest.flatten(actions), strict=True)
    return _total((each.log_prob(action) for each, action in pairs), outer_rank)


def entropy(distributions: Nest, outer_rank: int = 2) -> Tensor:
    """Exact where there is a formula, else estimated from one sample.

    Args:
        distributions: a nest with one for each part of the action.
        outer_rank: how many leading dimensions are kept. The others, and the parts of a nest, are summed.
    """
    return _total(map(_entropy, nest.flatten(distributions)), outer_rank)


def kl_divergence(first: Nest, second: Nest, outer_rank: int = 2) -> Tensor:
    """``KL(first || second)``, in nats.

    Args:
        first, second: nests of distributions with the same layout.
        outer_rank: how many leading dimensions are kept. The others, and the parts of a nest, are summed.
    """
    pairs = zip(nest.flatten(first), nest.flatten(second), strict=True)
    return _total((td.kl_divergence(p, q) for p, q in pairs), outer_rank)


def rsample_with_log_prob(distribution: td.Distribution, outer_rank: int = 2) -> tuple[Tensor, Tensor]:
    """A reparameterised sample and its log-probability, without inverting any squashing.

    Args:
        distribution: one continuous distribution.
        outer_rank: how many leading dimensions are kept. The others are summed.
    """
    if isinstance(distribution, SquashedNormal):
        raw = distribution.normal.rsample()
        return distribution.squash(raw), sum_past(distribution.raw_log_prob(raw), outer_rank)
    action = distribution.rsample()
    return action, sum_past(distribution.log_prob(action), outer_rank)


def _mode(distribution: td.Distribution) -> Tensor:
    if isinstance(distribution, td.TransformedDistribution):
        return td.ComposeTransform(distribution.transforms)(_mode(distribution.base_dist))
    if isinstance(distribution, td.MixtureSameFamily):
        modes, axis = _mode(distribution.component_distribution), len(distribution.batch_shape)
        likeliest = distribution.mixture_distribution.mode
        return modes.take_along_dim(likeliest.reshape(*likeliest.shape, *[1] * (modes.ndim - axis)), axis).squeeze(axis)
    value, base = distribution.mode, getattr(distribution, "base_dist", distribution)
    if isinstance(base, DiagonalNormal | SquashedNormal | ScaledBeta | td.Categorical | td.Normal):
        return value
    # Some have no single mode, such as a fair Bernoulli, and torch reports NaN.
    return torch.where(value.isnan(), distribution.sample(), value)


def _entropy(distribution: td.Distribution) -> Tensor:
    try:
        return distribution.entropy()
    except NotImplementedError:
        if distribution.has_rsample:
            return -rsample_with_log_prob(distribution, len(distribution.batch_shape))[1]
        # The value is -log p; the square's gradient, -log p * grad log p, is the entropy's.
        log_p = distribution.log_prob(distribution.sample())
        return -log_p.detach() - 0.5 * (log_p.square() - log_p.square().detach())


def _total(parts: Iterable[Tensor], outer_rank: int) -> Tensor:
    return functools.reduce(operator.add, (sum_past(part, outer_rank) for part in parts))
