"""Gumbel search (Danihelka et al., 2022), on a whole batch of trees at once.

Node 0 is the root, and simulation ``n`` adds node ``n``. The batch is each tensor's last dimension, where torch
reduces over a few actions fastest.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite.ops.categorical import is_allowed
from alf_lite.ops.distributions import MASKED_LOGIT

# The paper's c_visit and c_scale.
_VISIT_OFFSET, _VALUE_SCALE = 50.0, 0.1


class Node(NamedTuple):
    """What a model says of ``[B]`` states, and of the steps into them. A negative discount passes the turn."""

    latent: Tensor
    logits: Tensor
    value: Tensor
    reward: Any = ()
    discount: Any = ()


class SearchResult(NamedTuple):
    """The action that won, the improved policy's ``[B, A]`` logits, and that policy's value."""

    action: Tensor
    logits: Tensor
    value: Tensor


class GumbelSearch(nn.Module):
    """Sequential halving among at most ``considered`` actions at the root, and a deterministic rule below it."""

    schedule: Tensor

    def __init__(self, simulations: int, considered: int) -> None:
        super().__init__()
        schedule = [_halving(count, simulations) for count in range(considered + 1)]
        self.register_buffer("schedule", torch.tensor(schedule).T.float(), persistent=False)

    def forward(self, root: Node, expand: Callable[[Tensor, Tensor], Node], gumbel: Tensor) -> SearchResult:
        """``root.logits`` are masked, ``expand`` takes latents and actions, and ``gumbel`` is ``[B, A]`` noise."""
        tree, allowed = _Tree(root, len(self.schedule) + 1), is_allowed(root.logits.T)

        def best_at_root(improved: Tensor, visits: Tensor, wanted: Tensor) -> Tensor:
            return (gumbel.T + improved).masked_fill((visits != wanted) | ~allowed, -torch.inf).argmax(0)

        counts = allowed.sum(0).clamp(max=self.schedule.shape[1] - 1)
        for wanted in self.schedule.index_select(1, counts):
            improved, visits, _ = tree.improved(tree.size)
            choices = (improved.softmax(1) - visits / (1 + visits.sum(1, keepdim=True))).max(1).indices
            choices[0] = best_at_root(improved[0], visits[0], wanted)
            tree.grow(choices, expand)
        improved, visits, q = (each[0] for each in tree.improved(1))
        action = best_at_root(improved, visits, visits.amax(0))
        return SearchResult(action, improved.T, (improved.softmax(0) * q).sum(0))


class _Tree:
    def __init__(self, root: Node, capacity: int) -> None:
        batch, actions = root.logits.shape
        self.size, self._columns = 1, torch.arange(batch, device=root.value.device)
        self._latents = root.latent.new_zeros(capacity, *root.latent.shape)
        self._logits = root.logits.new_zeros(capacity, actions, batch)
        # A child of 0 is one that has not been expanded.
        self._children = torch.zeros_like(self._logits, dtype=torch.int64)
        # The visits and the summed returns are those of the step into each node.
        self._values, self._visits, self._returns = (root.value.new_zeros(capacity, batch) for _ in range(3))
        # For a node and each one on its path: 1, the discounted rewards since the step into that one, and the discount.
        self._paths = root.value.new_zeros(capacity, batch, 3, capacity)
        self._latents[0], self._logits[0], self._values[0] = root.latent, root.logits.T, root.value

    def improved(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """For the first nodes, ``[count, A, B]``: ``logits + sigma(q)``, the visits, and the completed ``q``."""
        logits, children = self._logits[:count], self._children[:count]
        visits, returns = (
            each.gather(0, children.flatten(0, 1)).view_as(logits) for each in (self._visits, self._returns)
        )
        q, total = returns / visits.clamp(min=1), visits.sum(1, keepdim=True)
        prior = logits.masked_fill(visits == 0, MASKED_LOGIT).softmax(1)
        mixed = (self._values[:count, None] + total * (prior * q).sum(1, keepdim=True)) / (1 + total)
        q = torch.where(visits > 0, q, mixed)
        low, high = q.amin(1, keepdim=True), q.amax(1, keepdim=True)
        scale = _VALUE_SCALE * (_VISIT_OFFSET + visits.amax(1, keepdim=True)) / (high - low).clamp(min=1e-6)
        return logits + scale * (q - low), visits, q

    def grow(self, choices: Tensor, expand: Callable[[Tensor, Tensor], Node]) -> None:
        """Follow each node's ``[size, B]`` choice down from the root, add a leaf there, and back its value up."""
        new, columns = self.size, self._columns
        following = self._children[:new].gather(1, choices[:, None])[:, 0]
        following = torch.where(following > 0, following, torch.arange(new, device=choices.device)[:, None])
        for _ in range((new - 1).bit_length()):  # Each pass doubles the distance that an entry jumps.
            following = following.gather(0, following)
        parent = following[0]
        action = choices[parent, columns]
        leaf = expand(self._latents[parent, columns], action)
        self._children[parent, action, columns] = torch.full_like(parent, new)
        self._latents[new], self._logits[new], self._values[new] = leaf.latent, leaf.logits.T, leaf.value

        path = self._paths[parent, columns]
        path[:, ::2, new].fill_(1)
        on_path, earned, discount = path.unbind(1)
        earned, discount = earned + discount * leaf.reward[:, None], discount * leaf.discount[:, None]
        self._paths[new] = torch.stack([on_path, earned, discount], 1)
        self._visits += on_path.T
        self._returns += (earned + discount * leaf.value[:, None]).T
        self.size += 1


def _halving(count: int, simulations: int) -> list[int]:
    """For each simulation, how often the root's next action has been visited, when ``count`` actions take part."""
    if count < 2:
        return list(range(simulations))
    phases, visits, order = math.ceil(math.log2(count)), 0, list[int]()
    while len(order) < simulations:
        for _ in range(max(1, simulations // (phases * count))):
            order, visits = order + [visits] * count, visits + 1
        count = max(2, count // 2)
    return order[:simulations]
