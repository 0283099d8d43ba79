"""Attention over a padded list of entities, or over the nodes of a graph. No weight depends on the padding."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_lite import nest
from alf_lite.nest import Nest
from alf_lite.networks.fields import Field, Sketch, Vectors
from alf_lite.networks.stacked import activated
from alf_lite.ops.distributions import MASKED_LOGIT

#: The size of each member's token.
TOKEN_SIZE = 32
_HEADS, _MESSAGE_ROUNDS = 2, 2


class _Members(nn.Module):
    """``[B, N, size]`` features of a list's items, with statistics that all places share and padding stays out of."""

    def __init__(self, items: Nest) -> None:
        super().__init__()
        specs = [spec.with_shape(spec.shape[1:]) for spec in nest.flatten(items)]
        self.vectors = Vectors({f"leaf_{index}": spec for index, spec in enumerate(specs)})
        self.size = self.vectors.size

    def forward(self, items: Nest, present: Tensor) -> Tensor:
        if not self.size:
            return present.new_zeros(*present.shape, 0)
        return self.vectors(self._merged(items, 0)).unflatten(0, (-1, present.shape[1])) * present[..., None]

    def observe(self, items: Nest, present: Tensor) -> None:
        self.vectors.observe(self._merged(items, 1), present.flatten(1))

    def _merged(self, items: Nest, axis: int) -> dict[str, Tensor]:
        return {f"leaf_{index}": leaf.flatten(axis, axis + 1) for index, leaf in enumerate(nest.flatten(items))}


class Entities(Field):
    """One block of self-attention over ``{"items", "present"}``. The features are the tokens' mean, peak and number.

    Each member also knows its place in the list, in case the order means something.
    """

    def __init__(self, spec: dict[str, Nest]) -> None:
        super().__init__()
        self.members, self.size = _Members(spec["items"]), 2 * TOKEN_SIZE + 1
        self.embedding = nn.Linear(self.members.size + 1, TOKEN_SIZE)
        self.attention = nn.Linear(TOKEN_SIZE, 3 * TOKEN_SIZE)
        self.output = nn.Linear(2 * TOKEN_SIZE, TOKEN_SIZE)

    def forward(self, values: Any) -> tuple[Tensor, Tensor]:
        """The features, and ``[B, N, TOKEN_SIZE]`` tokens, which are 0 for padding."""
        present = values["present"].float()
        return self._attended(self._embedded(values["items"], present), present)

    def sketch(self, values: Any) -> Sketch:
        present = values["present"].float()
        count = present.sum(1, keepdim=True)
        return Sketch([self.members(values["items"], present).sum(1) / count.clamp(min=1), count.log1p()], [])

    def observe(self, values: Any, present: Tensor) -> None:
        self.members.observe(values["items"], (values["present"] > 0) & present[..., None])

    def _embedded(self, items: Nest, present: Tensor) -> Tensor:
        place = present.cumsum(1).clamp(min=1).reciprocal()[..., None]
        return self.embedding(torch.cat([self.members(items, present), place], -1)).relu()

    def _attended(self, tokens: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = self.attention(tokens).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        scores = query @ key.mT / math.sqrt(query.shape[-1]) + (MASKED_LOGIT * (1 - present))[:, None, None]
        read = (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)
        tokens = activated(self.output(torch.cat([tokens, read], -1))) * present[..., None]
        count = present.sum(1, keepdim=True)
        return torch.cat([tokens.sum(1) / count.clamp(min=1), tokens.amax(1), count.log1p()], 1), tokens


class Table(Entities):
    """A matrix whose rows are the members."""

    def __init__(self, spec: Nest) -> None:
        super().__init__({"items": spec})

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return super().forward({"items": values, "present": torch.ones_like(values[..., 0])})

    def sketch(self, values: Tensor) -> Sketch:
        return Sketch([], [])

    def observe(self, values: Tensor, present: Tensor) -> None:
        super().observe({"items": values, "present": torch.ones_like(values[..., 0])}, present)


class Graph(Entities):
    """The nodes are the members. Before they attend, they pass messages both ways along the edges."""

    def __init__(self, spec: dict[str, Nest]) -> None:
        super().__init__(spec["nodes"])
        self.edges = _Members(spec["edges"]["items"].get("features", ()))
        size = 2 * TOKEN_SIZE
        self.messages = nn.ModuleList(nn.Linear(size + self.edges.size, size) for _ in range(_MESSAGE_ROUNDS))

    def forward(self, values: Any) -> tuple[Tensor, Tensor]:
        nodes, edges = values["nodes"], values["edges"]
        present, linked = nodes["present"].float(), edges["present"].float()
        tokens, features = self._embedded(nodes["items"], present), self.edges(_features_of(edges), linked)
        ends = edges["items"]["links"].flatten(1)[..., None] == torch.arange(present.shape[1], device=present.device)
        ends = ends * linked.repeat_interleave(2, 1)[..., None]  # ``[B, 2 * edges, nodes]``, a row for each end.
        for layer in self.messages:
            sent = layer(torch.cat([(ends @ tokens).unflatten(1, (-1, 2)).flatten(2), features], -1)).relu()
            tokens = tokens + ends.mT @ sent.unflatten(-1, (2, -1)).flatten(1, 2)
            tokens = functional.layer_norm(tokens, (TOKEN_SIZE,))
        return self._attended(tokens, present)

    def sketch(self, values: Any) -> Sketch:
        return super().sketch(values["nodes"])

    def observe(self, values: Any, present: Tensor) -> None:
        super().observe(values["nodes"], present)
        self.edges.observe(_features_of(values["edges"]), (values["edges"]["present"] > 0) & present[..., None])


def _features_of(edges: Any) -> Nest:
    return edges["items"].get("features", ())
