"""``ReturnTracker``: what a run's own returns say about their scale, the horizon, and whether rewards have arrived."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite.data_structures import Experience, TimeStep
from alf_lite.ops.losses import masked_mean
from alf_lite.ops.returns import total_reward
from alf_lite.specs import TensorSpec
from alf_lite.system import learners
from alf_lite.transformers.base import presence

_GROUPS, _RECENT = 8, 64
#: The largest discounted return is scaled to this.
SCALED_PEAK = 4.0
_SHORTEST_HORIZON, USUAL_HORIZON, _LONGEST_RECORDED = 20, 100, 300
_EVIDENCE_STEPS, _EVIDENCE_EPISODES = 10_000, 8


class _Sums(NamedTuple):
    """Of an episode's rewards: discounted back from the present, discounted from its start, and plain."""

    behind: Tensor
    ahead: Tensor
    total: Tensor
    length: Tensor
    group: Tensor


class ReturnTracker(nn.Module):
    """Call it at each step while collecting, and hand what it returned to ``observe``.

    ``horizon`` is the longest episode's length, kept within 20 and 100 steps. It doubles while the policy earns
    over twice as much early in its episodes as it does on average, since it is then borrowing from beyond its horizon.

    ``scale`` is the largest discounted return over 4, or 0 before any reward. Episodes fall into eight groups, and the
    group with the largest is left out, so that one wild reward does not set it.

    ``flatness`` is the share of recent episodes whose return equals the worst so far. Until one has ended, the open
    episodes' mean rewards stand in for returns.
    """

    horizon: Tensor
    scale: Tensor
    flatness: Tensor
    peaks: Tensor
    episodes: Tensor
    recent: Tensor
    worst: Tensor
    evidence: Tensor
    borrowed: Tensor
    starts_from_recorded = False

    def __init__(self) -> None:
        super().__init__()
        self.state_spec = TensorSpec((5,))
        for name, value in {"horizon": _SHORTEST_HORIZON, "scale": 0, "flatness": 1, "worst": 0}.items():
            self.register_buffer(name, torch.tensor(float(value)))
        self.register_buffer("peaks", torch.zeros(_GROUPS))
        self.register_buffer("episodes", torch.tensor(0))
        self.register_buffer("recent", torch.zeros(_RECENT))
        # The last verdict on the horizon. Since then: the episodes, their steps, and their early and mean rewards.
        self.register_buffer("borrowed", torch.tensor(False))
        self.register_buffer("evidence", torch.zeros(4))

    def forward(self, time_step: TimeStep, reward: Tensor, gamma: Tensor | float, state: Tensor) -> Tensor:
        """The episode's ``[B, 5]`` sums with this step's reward. They are the next state too.

        Only the scale follows that reward. Episodes are compared by the task's own, since a penalty's weight moves.
        """
        own = time_step.untransformed.reward.reshape(len(reward), -1).sum(1) if time_step.untransformed else reward
        behind, ahead, total, length, group = state.unbind(1)
        is_first = time_step.is_first()
        group = torch.where(is_first, (_GROUPS * torch.rand_like(group)).floor(), group)
        sums = _Sums(gamma * behind + reward, ahead + gamma**length * own, total + own, length + ~is_first, group)
        return torch.stack(sums, 1)

    def observe_recorded(self, episode: Experience, gamma: Callable[[], Any]) -> None:
        """Take in a whole ``[T, 1]`` episode. One that terminates allows a horizon of up to 300 steps.

        With no steps of its own, a policy can only foresee a failure from how the recorded ones came about.
        """
        reward, goes_on = total_reward(episode.reward)[:, 0], episode.discount[-1] > 0
        self.horizon.clamp_(min=min(len(reward) - 1, USUAL_HORIZON if goes_on else _LONGEST_RECORDED))
        factor = float(gamma())
        behind = reward.new_tensor([*itertools.accumulate(reward.tolist(), lambda total, each: factor * total + each)])
        length = torch.arange(len(reward), device=reward.device).float()
        sums = _Sums(behind, behind, behind, length, (self.episodes % _GROUPS).expand_as(length))
        self._follow_peaks(sums, length > 0, episode.is_last()[:, 0] & goes_on, factor)
        self.episodes.add_(1)

    def observe(self, steps: Experience, sums: Tensor, gamma: Tensor | float) -> None:
        """Take in ``[T, B]`` collected steps and their sums, together with those of any other learners."""
        flags = presence(steps), steps.is_last(), steps.discount > 0
        rows = torch.cat([sums, torch.stack(flags, -1)], -1).flatten(0, 1)
        if learners.in_force.size > 1:
            rows = torch.cat(learners.in_force.gather(rows.cpu())).to(rows.device)
        if len(rows):
            own, (is_present, is_last, goes_on) = _Sums(*rows.T[:5]), rows.T[5:] > 0
            counts = is_present & (own.length > 0)
            self._follow_peaks(own, counts, is_last & goes_on, gamma)
            self._follow_flatness(own, counts, counts & is_last)
            self._follow_horizon(own, counts & is_last, gamma)

    def reason(self) -> str:
        """Why the horizon is what it is."""
        start = f"The horizon is {float(self.horizon):,.0f} steps"
        if self.starts_from_recorded:
            return f"{start}. It starts at the length of the longest recorded episode, within the limits for those."
        if self.horizon > USUAL_HORIZON:
            return f"{start}. With a shorter one, the policy earned most of its reward early in its episodes."
        return f"{start}: the longest episode's length, kept within {_SHORTEST_HORIZON} and {USUAL_HORIZON}."

    def _follow_peaks(self, sums: _Sums, counts: Tensor, is_truncated: Tensor, gamma: Tensor | float) -> None:
        """A truncated episode's value goes on past its end, so its return counts as if that episode were repeated."""
        sizes = sums.behind.abs() / torch.where(is_truncated, 1 - gamma**sums.length, 1).clamp(min=1e-3)
        self.peaks.scatter_reduce_(0, sums.group.long(), sizes * counts, "amax")
        first, second = self.peaks.topk(2).values
        self.scale.copy_(torch.where(second > 0, second, first) / SCALED_PEAK)

    def _follow_flatness(self, sums: _Sums, counts: Tensor, has_ended: Tensor) -> None:
        """``recent`` holds the newest returns first."""
        worst = sums.total.where(has_ended, torch.inf).min().minimum(self.worst.where(self.episodes > 0, torch.inf))
        is_held = torch.cat([has_ended.flip(0), torch.ones_like(self.recent, dtype=torch.bool)])
        order = (~is_held).byte().argsort(stable=True)[:_RECENT]
        self.recent.copy_(torch.cat([sums.total.flip(0), self.recent])[order])
        self.episodes.add_(has_ended.sum())
        self.worst.copy_(worst.where(self.episodes > 0, 0))
        ties = masked_mean((self.recent == worst).float(), torch.arange(_RECENT, device=worst.device) < self.episodes)
        rates = (sums.total / sums.length).where(counts, torch.inf)
        open_ties = masked_mean(rates.isclose(rates.min(), rtol=1e-4, atol=0).float(), counts)
        self.flatness.copy_(torch.where(self.episodes > 0, ties, open_ties.where(counts.any(), self.flatness)))

    def _follow_horizon(self, sums: _Sums, has_ended: Tensor, gamma: Tensor | float) -> None:
        early = sums.ahead * (1 - gamma) / (1 - gamma**sums.length).clamp(min=1e-9)
        found = torch.stack([torch.ones_like(early), sums.length, early, sums.total / sums.length])
        episodes, steps, early, mean = self.evidence.add_(found.where(has_ended, 0).sum(1))
        is_enough = (episodes >= _EVIDENCE_EPISODES) & (steps >= _EVIDENCE_STEPS)
        horizon = self.horizon.maximum(sums.length.max().clamp(max=USUAL_HORIZON))
        borrows = is_enough & (steps > 2 * horizon * episodes) & (early > (2 * mean).clamp(min=0))
        self.horizon.copy_(torch.where(borrows & self.borrowed, 2 * horizon, horizon))
        self.borrowed.copy_(torch.where(is_enough, borrows, self.borrowed))
        self.evidence.mul_(~is_enough)
