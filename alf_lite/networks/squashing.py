"""How an actor's actions come to lie within their bounds, whatever builds the actor."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import gin
import torch.distributions as td
from torch import nn

from alf_lite.networks.action_range import ActionRange
from alf_lite.networks.projections import NormalProjectionNetwork
from alf_lite.ops.distributions import DiagonalNormal, SquashedNormal

_wanted = [False]


@contextlib.contextmanager
def squashing_heads(wanted: bool) -> Iterator[None]:
    """While an actor is built: whether ``head_for`` squashes, however deep inside that actor it is called."""
    _wanted.append(wanted)
    try:
        yield
    finally:
        _wanted.pop()


def head_for(ctor: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    """In a squashed actor, the default head becomes SAC's. Any other stays as it was chosen."""
    if not (_wanted[-1] and ctor is NormalProjectionNetwork):
        return ctor
    state_dependent = gin.get_bindings(ctor, resolve_references=False).get("state_dependent_std", True)
    return functools.partial(ctor, squash=True, state_dependent_std=state_dependent)


def squashed(distribution: Any, bounds: ActionRange) -> td.Distribution:
    """One over all real numbers is passed through tanh. One that is bounded or transformed stays as it is."""
    base = distribution.base_dist if isinstance(distribution, td.Independent) else distribution
    if isinstance(base, DiagonalNormal | td.Normal):
        return SquashedNormal(bounds.to_unit(base.loc), base.scale / bounds.radius, bounds.center, bounds.radius)
    if isinstance(base, SquashedNormal | td.TransformedDistribution) or not _is_unbounded(base):
        return distribution
    from_unit = td.AffineTransform(bounds.center, bounds.radius, cache_size=1)
    to_unit = td.AffineTransform(-bounds.center / bounds.radius, 1 / bounds.radius, cache_size=1)
    return td.TransformedDistribution(distribution, [to_unit, td.TanhTransform(cache_size=1), from_unit])


def _is_unbounded(distribution: td.Distribution) -> bool:
    try:
        support: Any = distribution.support
    except NotImplementedError:
        return False
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support is td.constraints.real
