"""Functions over nests of any distributions.

Log-probabilities, entropies and divergences are summed over the nest and over every dimension past
the first ``outer_rank``.
"""

import functools
import operator
from collections.abc import Iterable

import torch
import torch.distributions as td
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.steps import AlgStep
from alf_lite.ops.categorical import MASKED_LOGIT as MASKED_LOGIT
from alf_lite.ops.categorical import Categorical, is_allowed
from alf_lite.ops.choosing import where
from alf_lite.ops.normal import DiagonalNormal, SquashedNormal
from alf_lite.ops.tensors import sum_past, take_apart

__all__ = [
    "Categorical",
    "DiagonalNormal",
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


def sample(distributions: Nest) -> Nest:
    """One draw from each, with no gradient."""
    return nest.map_structure(lambda each: each.sample(), distributions)


def mode(distributions: Nest) -> Nest:
    """The likeliest action; for a transformed distribution, the image of its base's mode."""
    return nest.map_structure(_mode, distributions)


def epsilon_greedy(distributions: Nest, epsilon: float) -> Nest:
    """For each environment, a sample with chance ``epsilon`` and otherwise the mode.

    Args:
        epsilon: from 0 to 1.
    """
    greedy = mode(distributions)
    return with_chance(epsilon, sample(distributions), greedy) if epsilon else greedy


def tempered(distribution: td.Distribution, temperature: float) -> td.Distribution:
    """Logits are divided by the temperature, and a Gaussian's standard deviation is multiplied by it.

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
    raise UserError(f"a temperature has no meaning for a {type(base).__name__}, only for categoricals and Gaussians.")


def policy_in(step: AlgStep) -> Nest:
    """The distribution of a step's action, if its ``info`` is that or has it as ``action_distribution``."""
    policy = nest.get_field(step.info, "action_distribution", step.info)
    shapes = [
        each.batch_shape + each.event_shape if isinstance(each, td.Distribution) else None
        for each in nest.flatten(policy)
    ]
    is_known = shapes == [action.shape for action in nest.flatten(step.output)]
    return nest.pack_sequence_as(step.output, nest.flatten(policy)) if is_known else None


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
        actions: a nest like the distributions'.
    """
    pairs = zip(nest.flatten(distributions), nest.flatten(actions), strict=True)
    return _total((each.log_prob(action) for each, action in pairs), outer_rank)


def entropy(distributions: Nest, outer_rank: int = 2) -> Tensor:
    """Exact where there is a formula, else estimated from one sample."""
    return _total(map(_entropy, nest.flatten(distributions)), outer_rank)


def kl_divergence(first: Nest, second: Nest, outer_rank: int = 2) -> Tensor:
    """``KL(first || second)``, in nats.

    Args:
        first, second: nests of distributions with the same layout.
    """
    pairs = zip(nest.flatten(first), nest.flatten(second), strict=True)
    return _total((td.kl_divergence(p, q) for p, q in pairs), outer_rank)


def rsample_with_log_prob(distribution: td.Distribution, outer_rank: int = 2) -> tuple[Tensor, Tensor]:
    """A reparameterised sample and its log-probability, without inverting any squashing.

    Args:
        distribution: one continuous distribution.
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
    # Some have no single mode, such as a fair Bernoulli, and torch reports NaN.
    value = distribution.mode
    return torch.where(value.isnan(), distribution.sample(), value) if _may_lack_mode(distribution) else value


def _may_lack_mode(distribution: td.Distribution) -> bool:
    base = getattr(distribution, "base_dist", distribution)
    return not isinstance(base, DiagonalNormal | SquashedNormal | td.Categorical | td.Normal)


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
