"""``CategoricalCritics``: distributions of the return, for any mixture of continuous and discrete actions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_lite.config.arguments import Size
from alf_lite.networks.actions import ActionLayout, best_allowed
from alf_lite.networks.entities import TOKEN_SIZE
from alf_lite.networks.stacked import StackedLinear, StackedMlp

#: The atoms run from minus this to this.
SUPPORT_LIMIT = 5.0
# With many choices, each gets a few smooth shapes over the atoms, so that all of them together have so many outputs.
_MOST_OUTPUTS, _FEWEST_SHAPES = 1024, 4
# A pointer head has outputs for each choice too, so there each gets at most so many.
_POINTED_SHAPES = 12
_OUTPUT_GAIN = 0.01
# Logits must grow large before the tails stop pulling a mean towards 0. This lets them grow so many times as fast.
_LOGIT_SCALE = 4.0


class ReturnLogits(NamedTuple):
    """``[critics, B, atoms]`` logits, and the ``[critics, B, entries, choices, atoms]`` that each choice adds."""

    shared: Tensor
    added: Any

    def of(self, indices: Tensor | None) -> Tensor:
        """The ``[critics, B, atoms]`` logits of these ``[B, entries]`` choices."""
        if indices is None:
            return self.shared
        index = indices[None, :, :, None, None].expand(self.added.shape[0], -1, -1, 1, self.added.shape[-1])
        return self.shared + self.added.gather(3, index).sum((2, 3))

    def of_each(self) -> Tensor:
        """Shaped like ``added``: the logits of each choice, with the other entries at their averages."""
        shared = self.shared[:, :, None, None]
        if self.added.shape[2] > 1:
            means = self.added.mean(3, keepdim=True)
            shared = shared + means.sum(2, keepdim=True) - means
        return shared + self.added


class CategoricalCritics(nn.Module):
    """The continuous part of the action is an input. Each choice of the discrete part adds to the output's logits.

    Where the observation has lists, choice ``k`` also reads the tokens of members ``k`` and ``k - 1``. That is a
    pointer head, for actions that pick a member, whether or not the first choice means something else.

    Args:
        count: the number of critics.
        actions: the layout of the action.
        feature_size, memory_size, lists: the sizes of the first two inputs, and the number of lists with tokens.
        widths, num_atoms: those of the hidden layers, and the size of each distribution.
    """

    support: Tensor
    shapes: Tensor | None

    def __init__(
        self,
        count: Size,
        actions: ActionLayout,
        feature_size: int,
        widths: Sequence[Size],
        memory_size: int = 0,
        lists: int = 0,
        num_atoms: Size = 51,
    ) -> None:
        super().__init__()
        self._entries, self._choices = actions.entries, actions.choices
        total = actions.entries * actions.choices
        rank = min(num_atoms, max(_FEWEST_SHAPES, _MOST_OUTPUTS // max(total, 1)))
        rank = min(rank, _POINTED_SHAPES) if lists else rank
        self.body = StackedMlp(count, feature_size, widths, memory_size, actions.size)
        self.output = StackedLinear(count, widths[-1], num_atoms + total * rank, _OUTPUT_GAIN)
        self.pointers = nn.ModuleList(_Pointer(count, widths[-1], self._entries * rank) for _ in range(lists) if total)
        self.register_buffer("support", torch.linspace(-SUPPORT_LIMIT, SUPPORT_LIMIT, num_atoms), persistent=False)
        waves = torch.arange(1, rank + 1)[:, None] * torch.linspace(0, math.pi, num_atoms)
        self.register_buffer("shapes", waves.cos() if rank < num_atoms else None, persistent=False)

    def forward(self, projected: Tensor, numbers: Tensor | None, tokens: Sequence[Tensor] = ()) -> ReturnLogits:
        """``projected`` comes from ``body.project``, and ``numbers`` is the action's continuous part."""
        hidden, atoms = self.body.forward(projected, numbers), self.support.shape[0]
        output = self.output.forward(_LOGIT_SCALE * hidden)
        if not self._entries:
            return ReturnLogits(output, None)
        shared, added = output.split([atoms, output.shape[-1] - atoms], -1)
        added = added.unflatten(-1, (self._entries, self._choices, -1))
        for pointer, own in zip(self.pointers, tokens, strict=True):
            added = added + pointer(hidden, own, self._choices).unflatten(-1, (self._entries, -1)).transpose(2, 3)
        return ReturnLogits(shared, added if self.shapes is None else added @ self.shapes)

    def mean(self, logits: Tensor) -> Tensor:
        """The expected return, in the units of ``support``."""
        return (logits.softmax(-1) * self.support).sum(-1)

    def values(self, logits: ReturnLogits, preference: Tensor | None = None) -> Tensor:
        """``[B, entries, choices]`` expected returns, averaged over the critics, plus any ``preference``."""
        values = self.mean(logits.of_each()).mean(0)
        return values if preference is None else values + preference

    def of_the_best(self, logits: ReturnLogits, allowed: Tensor | None, preference: Tensor | None = None) -> Tensor:
        """``[critics, B, atoms]`` logits, of the best allowed choices if there are choices."""
        with torch.no_grad():
            best = best_allowed(self.values(logits, preference), allowed) if self._entries else None
        return logits.of(best)


class _Pointer(nn.Module):
    def __init__(self, count: int, width: int, outputs: int) -> None:
        super().__init__()
        self.member = StackedLinear(count, 2 * TOKEN_SIZE, TOKEN_SIZE, bias=False)
        self.context = StackedLinear(count, width, TOKEN_SIZE)
        self.output = StackedLinear(count, TOKEN_SIZE, outputs, _OUTPUT_GAIN)

    def forward(self, hidden: Tensor, tokens: Tensor, choices: int) -> Tensor:
        """``[critics, B, choices, outputs]`` from ``[B, members, size]`` tokens."""
        tokens = functional.pad(tokens[:, :choices], (0, 0, 1, max(choices - tokens.shape[1], 0)))
        pairs = torch.cat([tokens[:, 1:], tokens[:, :-1]], -1).flatten(0, 1)
        joint = (self.member(pairs).unflatten(1, (-1, choices)) + self.context(hidden)[:, :, None]).relu()
        return self.output(_LOGIT_SCALE * joint.flatten(1, 2)).unflatten(1, (-1, choices))
