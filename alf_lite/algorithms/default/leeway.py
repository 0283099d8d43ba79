"""``Leeway``: how far a policy may stray from recorded actions, which follows whether straying has done it harm."""

import math

import torch
from torch import Tensor, nn

from alf_lite.algorithms.default.returns import ReturnTracker

# A round of episodes is so many, or fewer once they have taken so many steps.
_ROUND, _SHORT_ROUND, _ROUND_STEPS = 24, 8, 4000
_FIRST_ROUNDS = 3
_GROWTH, _SHRINKING, _MOST = math.log(1.5), math.log(0.5), math.log(400)


class Leeway(nn.Module):
    """``log_factor`` starts at 0. The baseline is the mean return of the rounds of episodes that are played there.

    From the fourth round on, the factor grows by half after each. If that round was over a standard error below the
    baseline, it is halved instead. While episodes exceed a limit on costs it grows anyway, since they must change.
    """

    log_factor: Tensor
    baseline: Tensor
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("log_factor", torch.zeros(()))
        self.register_buffer("baseline", torch.zeros(()))
        # The rounds in the baseline, and the episodes and steps at the end of the last.
        self.register_buffer("counts", torch.zeros(3, dtype=torch.int64))

    def restart(self, returns: ReturnTracker) -> None:
        """The episodes so far were not this policy's."""
        self.log_factor.zero_()
        self.counts.copy_(torch.tensor([0, int(returns.episodes), 0]))

    def follow(self, returns: ReturnTracker, env_steps: int, exceeds_limits: bool = False) -> None:
        rounds, episodes, steps = self.counts.tolist()
        new = int(returns.episodes) - episodes
        if new < (_SHORT_ROUND if env_steps - steps >= _ROUND_STEPS else _ROUND):
            return
        latest = returns.recent[:new]
        if is_at_the_start := not self.log_factor:  # Otherwise a few lucky episodes could hold it there for good.
            self.baseline.lerp_(latest.mean(), 1 / (rounds + 1))
        if rounds >= _FIRST_ROUNDS:
            is_worse = latest.mean() + latest.std() / len(latest) ** 0.5 < self.baseline - 1e-6 * self.baseline.abs()
            self.log_factor.add_(torch.where(is_worse & (not exceeds_limits), _SHRINKING, _GROWTH)).clamp_(0, _MOST)
        self.counts.copy_(torch.tensor([rounds + is_at_the_start, episodes + new, env_steps]))
