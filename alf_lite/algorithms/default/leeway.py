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
    """``log_factor`` starts at 0, and stays there for three rounds of episodes, whose mean return is the baseline.

    After each later round the factor grows by half. If that round was over a standard error below the baseline, it is
    halved instead.
    """

    log_factor: Tensor
    baseline: Tensor
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("log_factor", torch.zeros(()))
        self.register_buffer("baseline", torch.zeros(()))
        # The rounds so far, and the episodes and steps at the end of the last.
        self.register_buffer("counts", torch.zeros(3, dtype=torch.int64))

    def restart(self, returns: ReturnTracker) -> None:
        """The episodes so far were not this policy's."""
        self.log_factor.zero_()
        self.counts.copy_(torch.tensor([0, int(returns.episodes), 0]))

    def follow(self, returns: ReturnTracker, env_steps: int) -> None:
        rounds, episodes, steps = self.counts.tolist()
        new = int(returns.episodes) - episodes
        if new < (_SHORT_ROUND if env_steps - steps >= _ROUND_STEPS else _ROUND):
            return
        latest = returns.recent[:new]
        if rounds < _FIRST_ROUNDS:
            self.baseline.lerp_(latest.mean(), 1 / (rounds + 1))
        else:
            is_worse = latest.mean() + latest.std() / len(latest) ** 0.5 < self.baseline - 1e-6 * self.baseline.abs()
            self.log_factor.add_(torch.where(is_worse, _SHRINKING, _GROWTH)).clamp_(0, _MOST)
        self.counts.copy_(torch.tensor([rounds + 1, episodes + new, env_steps]))
