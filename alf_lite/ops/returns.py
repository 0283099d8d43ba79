"""Returns and advantages over ``[T, B]`` rows, where row ``t + 1`` holds what row ``t``'s action earned.

Nothing crosses an episode boundary: a sum stops at LAST, where ``discount`` decides whether the final
observation's value counts. The result on a LAST row itself is meaningless and is masked by ``valid``.
"""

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
    """``[T, B]`` rewards, summing the components of a vector reward."""
    return reward.flatten(2).sum(2) if reward.ndim > 2 else reward


def td_targets(reward: Tensor, discount: Tensor, value: Tensor, gamma: float) -> Tensor:
    """One-step targets ``r[t+1] + gamma * d[t+1] * v[t+1]``: ``[T, B]`` in, ``[T-1, B]`` out."""
    return reward[1:] + gamma * discount[1:] * value[1:]


def discounted_sums(terms: Tensor, decay: Tensor) -> Tensor:
    """``s[t] = terms[t] + decay[t] * s[t+1]``, with nothing past the end.

    Each pass doubles the span that is summed, so ``T`` rows take ``log2(T)`` passes.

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
    """GAE, ``A[t] = delta[t] + gamma * lambda * d[t+1] * A[t+1]``: ``[T, B]`` in, ``[T-1, B]`` out."""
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
) -> tuple[Tensor, Tensor]:
    """V-trace's advantages and value targets ``vs`` (Espeholt et al., 2018): ``[T, B]`` in, ``[T-1, B]`` out.

    With ``rho`` and ``c`` the clipped ratios ``pi(a) / mu(a)`` of the trained to the acting policy,
    ``vs[t] - V[t] = rho[t] * delta[t] + gamma * lambda * d[t+1] * c[t] * (vs[t+1] - V[t+1])``. The
    advantage is the same with ``rho`` for ``c``, so on-policy it is GAE.

    Args:
        log_ratio: ``log pi(a) - log mu(a)`` of each row's action.
    """
    rho, advantage, target = vtrace_parts(
        reward, discount, is_last, value, log_ratio, gamma, td_lambda, rho_clip, c_clip
    )
    return rho * advantage, target


def vtrace_parts(
    reward: Tensor,
    discount: Tensor,
    is_last: Tensor,
    value: Tensor,
    log_ratio: Tensor,
    gamma: float,
    td_lambda: float,
    rho_clip: float,
    c_clip: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """``rho``, the advantage before it is multiplied by that, and the value target."""
    ratio = log_ratio[:-1].exp()
    rho, decay = ratio.clamp(max=rho_clip), gamma * td_lambda * discount[1:] * ~is_last[:-1]
    errors = torch.where(is_last[:-1], 0.0, td_targets(reward, discount, value, gamma) - value[:-1])
    corrections = discounted_sums(rho * errors, decay * ratio.clamp(max=c_clip))
    later = torch.cat([corrections[1:], torch.zeros_like(corrections[:1])])
    return rho, errors + decay * later, value[:-1] + corrections


class NStepReturn(NamedTuple):
    """The target of row ``t`` is ``reward[t] + factor[t] * value[row[t]]``, column by column."""

    reward: Tensor
    factor: Tensor
    row: Tensor


def n_step_returns(reward: Tensor, discount: Tensor, is_last: Tensor, gamma: float, n: int) -> NStepReturn:
    """Up to ``n`` discounted rewards and where to bootstrap after them: ``[T, B]`` in, ``[T-n, B]`` out.

    Args:
        n: the most steps that are summed. A sum stops earlier where its episode ends.
    """
    length = reward.shape[0] - n
    total, factor = reward[1 : length + 1], gamma * discount[1 : length + 1]
    row = torch.arange(1, length + 1, device=reward.device)[:, None].expand_as(total)
    going = None
    for ahead in range(2, n + 1):
        not_ended = ~is_last[ahead - 1 : ahead - 1 + length]
        going = not_ended if going is None else going & not_ended
        total = total + going * factor * reward[ahead : ahead + length]
        factor = torch.where(going, factor * gamma * discount[ahead : ahead + length], factor)
        row = row + going
    return NStepReturn(total, factor, row)
