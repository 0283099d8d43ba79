"""Returns and advantages over ``[T, B]`` time steps, where step ``t + 1`` holds what step ``t``'s action earned.

Nothing crosses an episode boundary: a sum stops at LAST, where ``discount`` decides whether the final
observation's value counts. The result on a LAST step itself is meaningless and is masked by ``valid``.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = [
    "NStepReturn",
    "discounted_sums",
    "generalized_advantages",
    "n_step_returns",
    "td_targets",
    "total_reward",
    "vtrace",
]


def total_reward(reward: Tensor) -> Tensor:
    """``[T, B]`` rewards, summing the components of a vector reward.

    Args:
        reward: ``[T, B]``, with any further dimensions.
    """
    return reward.flatten(2).sum(2) if reward.ndim > 2 else reward


def td_targets(reward: Tensor, discount: Tensor, value: Tensor, gamma: float) -> Tensor:
    """One-step targets ``r[t+1] + gamma * d[t+1] * v[t+1]``: ``[T, B]`` in, ``[T-1, B]`` out.

    Args:
        reward, discount: what the action before each step earned, and 0 where it terminated the episode, else 1.
        value, gamma: each step's estimated value, and the discount for each step.
    """
    return reward[1:] + gamma * discount[1:] * value[1:]


def discounted_sums(terms: Tensor, decay: Tensor) -> Tensor:
    """``s[t] = terms[t] + decay[t] * s[t+1]``, with nothing past the end.

    Each pass doubles the span that is summed, so ``T`` steps take ``log2(T)`` passes.

    Args:
        terms, decay: ``[T, B]`` each.
    """
    span = 1
    while span < len(terms):
        terms = torch.cat([terms[:-span] + decay[:-span] * terms[span:], terms[-span:]])
        decay = torch.cat([decay[:-span] * decay[span:], decay[-span:]])
        span *= 2
    return terms


def generalized_advantages(
    reward: Tensor, discount: Tensor, is_last: Tensor, value: Tensor, gamma: float, td_lambda: float
) -> Tensor:
    """GAE, ``A[t] = delta[t] + gamma * lambda * d[t+1] * A[t+1]``: ``[T, B]`` in, ``[T-1, B]`` out.

    Args:
        reward, discount: what the action before each step earned, and 0 where it terminated the episode, else 1.
        is_last, value: whether each step ends its episode, and its estimated value.
        gamma, td_lambda: the discount for each step, and from 0 for one-step targets to 1 for whole returns.
    """
    errors = torch.where(is_last[:-1], 0.0, td_targets(reward, discount, value, gamma) - value[:-1])
    return discounted_sums(errors, gamma * td_lambda * discount[1:] * ~is_last[:-1])


def vtrace(
    reward: Tensor,
    discount: Tensor,
    is_last: Tensor,
    value: Tensor,
    log_ratio: Tensor,
    gamma: float,
    td_lambda: float = 1.0,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
    rescale: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """V-trace's advantages and value targets ``vs`` (Espeholt et al., 2018): ``[T, B]`` in, ``[T-1, B]`` out.

    With ``rho`` and ``c`` the clipped ratios ``pi(a) / mu(a)`` of the trained to the acting policy,
    ``vs[t] - V[t] = rho[t] * delta[t] + gamma * lambda * d[t+1] * c[t] * (vs[t+1] - V[t+1])``. The
    advantage is the same with ``rho`` for ``c``, so on-policy it is GAE.

    Args:
        reward, discount: what the action before each step earned, and 0 where it terminated the episode, else 1.
        is_last, value: whether each step ends its episode, and its estimated value.
        gamma, td_lambda: the discount for each step, and from 0 for one-step targets to 1 for whole returns.
        log_ratio: ``log pi(a) - log mu(a)`` of each step's action.
        rho_clip, c_clip: the limits on the ratio: in each error, and in the trace.
        rescale: changes the advantages, as by standardising them, before ``rho`` weighs them.
    """
    ratio = log_ratio[:-1].exp()
    rho, decay = ratio.clamp(max=rho_clip), gamma * td_lambda * discount[1:] * ~is_last[:-1]
    errors = torch.where(is_last[:-1], 0.0, td_targets(reward, discount, value, gamma) - value[:-1])
    corrections = discounted_sums(rho * errors, decay * ratio.clamp(max=c_clip))
    later = torch.cat([corrections[1:], torch.zeros_like(corrections[:1])])
    advantage = errors + decay * later
    return rho * (rescale(advantage) if rescale else advantage), value[:-1] + corrections


class NStepReturn(NamedTuple):
    """The target of step ``t`` is ``reward[t] + factor[t] * value[row[t]]``, column by column."""

    reward: Tensor
    factor: Tensor
    row: Tensor


def n_step_returns(reward: Tensor, discount: Tensor, is_last: Tensor, gamma: float, n: int) -> NStepReturn:
    """Up to ``n`` discounted rewards and where to bootstrap after them: ``[T, B]`` in, ``[T-n, B]`` out.

    Args:
        reward, discount: what the action before each step earned, and 0 where it terminated the episode, else 1.
        is_last, gamma: whether each step ends its episode, and the discount for each step.
        n: the most steps that are summed. A sum stops earlier where its episode ends.
    """
    length = reward.shape[0] - n
    total, factor = reward[1 : length + 1], gamma * discount[1 : length + 1]
    index = torch.arange(1, length + 1, device=reward.device)[:, None].expand_as(total)
    going = None
    for ahead in range(2, n + 1):
        not_ended = ~is_last[ahead - 1 : ahead - 1 + length]
        going = not_ended if going is None else going & not_ended
        total = total + going * factor * reward[ahead : ahead + length]
        factor = torch.where(going, factor * gamma * discount[ahead : ahead + length], factor)
        index = index + going
    return NStepReturn(total, factor, index)
