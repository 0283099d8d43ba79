"""The distribution of a discrete action."""

from typing import Any

import torch.distributions as td
from torch import Tensor

from alf_lite.ops import torch_private

#: The logit of an action that must not be taken. Finite, so that gradients stay finite.
MASKED_LOGIT = -1e9


class Categorical(td.Categorical):
    """A categorical over ``lowest``, ``lowest + 1``, ..., which samples without ``multinomial``'s overhead.

    Args:
        logits, lowest: the unnormalised log-probabilities, and the value of the first choice.
    """

    def __init__(self, logits: Tensor, lowest: int = 0) -> None:
        torch_private.set_logits(self, logits.log_softmax(-1))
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
