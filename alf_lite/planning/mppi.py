"""Model predictive path integral control (Williams et al., 2015), for a batch of environments at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_MIN_STD, _MAX_STD = 0.05, 2.0


class Plan(NamedTuple):
    """A Gaussian over ``[H, B, A]`` actions, and the ``[H, B, elites, A]`` sequences that it was fitted to.

    ``logits``, ``[B, elites]``, give their weights, with the best first.
    """

    mean: Tensor
    std: Tensor
    elites: Tensor
    logits: Tensor

    def drawn_elite(self) -> Tensor:
        """For each environment, one of the sequences, with a chance of its weight."""
        below = self.logits.softmax(-1).cumsum(-1)[:, :-1] < torch.rand_like(self.logits[:, :1])
        return self.elites.take_along_dim(below.sum(-1)[None, :, None, None], 2)[:, :, 0]


def mppi(
    score: Callable[[Tensor], Tensor], mean: Tensor, proposals: Tensor, noise: Tensor, elites: int, sharpness: float
) -> Plan:
    """Good sequences of actions within ±1.

    Each iteration scores the ``[H, B, P, A]`` ``proposals`` and ``N`` samples, and fits the Gaussian to the best
    ``elites``, with weights in proportion to ``exp(sharpness * score)``.

    Args:
        score: from ``[H, B, candidates, A]`` actions to their ``[B, candidates]`` returns.
        noise: standard normal, ``[iterations, H, B or 1, N, A]``.
    """
    mean = mean[:, :, None]
    std, proposed = torch.full_like(mean, _MAX_STD), None
    for draws in noise:
        actions = torch.cat([proposals, (mean + std * draws).clamp(-1, 1)], 2)
        count = proposals.shape[2]
        scores = score(actions) if proposed is None else torch.cat([proposed, score(actions[:, :, count:])], 1)
        proposed, (best, places) = scores[:, :count], scores.topk(elites)
        chosen = actions.gather(2, places[None, :, :, None].expand(len(actions), -1, -1, actions.shape[-1]))
        weights = (logits := sharpness * best).softmax(-1)[..., None]
        mean = (weights * chosen).sum(2, keepdim=True)
        std = (weights * (chosen - mean).square()).sum(2, keepdim=True).sqrt().clamp(_MIN_STD, _MAX_STD)
    return Plan(mean[:, :, 0], std[:, :, 0], chosen, logits)
