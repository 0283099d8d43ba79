"""What latent models are built from: small networks, numbers as distributions, and rows that lie ahead."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.networks.encoding import Widths, plain_encoder
from alf_lite.ops import tensors

# Bins reach this far in symlog, which is about 22,000.
_SYMLOG_LIMIT = 10.0
SIMPLEX_SIZE = 8


class Heads(nn.Module):
    """Layer-normalised hidden layers over the joined inputs, and an output of each size.

    The outputs start at zero, apart from the first ``random`` ones.
    """

    def __init__(self, input_size: int, hidden: Widths, sizes: Sequence[int], random: int = 0) -> None:
        super().__init__()
        self.hidden = plain_encoder(TensorSpec((input_size,)), None, hidden, "silu", "layer_norm")
        self.output, self._sizes = nn.Linear(self.hidden.feature_size, sum(sizes)), list(sizes)
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter[sum(sizes[:random]) :])

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.output(self.hidden(torch.cat(inputs, -1))[0]).split(self._sizes, -1)


class TwoHot(nn.Module):
    """A number as a distribution over bins that are even in ``symlog(x) = sign(x) * log(1 + |x|)``."""

    bins: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self._spacing = count, 2 * _SYMLOG_LIMIT / (count - 1)
        self.register_buffer("bins", torch.linspace(-_SYMLOG_LIMIT, _SYMLOG_LIMIT, count), persistent=False)

    def number(self, logits: Tensor) -> Tensor:
        mean = logits.softmax(-1) @ self.bins
        return mean.sign() * mean.abs().expm1()

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """The cross-entropy with the target, which is shared between its two nearest bins."""
        place = (target.sign() * target.abs().log1p()).clamp(-_SYMLOG_LIMIT, _SYMLOG_LIMIT)
        shares = (1 - (place[..., None] - self.bins).abs() / self._spacing).clamp(min=0)
        return cross_entropy(logits, shares)


def cross_entropy(logits: Tensor, probabilities: Tensor) -> Tensor:
    return -(probabilities * logits.log_softmax(-1)).sum(-1)


def simplices(features: Tensor) -> Tensor:
    """SimNorm: a softmax over each group of 8 features."""
    groups = features.unflatten(-1, (-1, SIMPLEX_SIZE))
    weights = (groups - groups.detach().amax(-1, keepdim=True)).exp()  # torch's softmax is slow on so few numbers.
    return (weights / weights.sum(-1, keepdim=True)).flatten(-2)


def ahead(rows: Nest, count: int, length: int) -> Nest:
    """``[count, length, B]`` from ``[T, B]``: entry ``[k, t]`` is row ``t + k``."""
    return tensors.map_tensors(lambda leaf: torch.stack([leaf[k : k + length] for k in range(count)]), rows)


def within_episode(is_last: Tensor, count: int, length: int) -> Tensor:
    """``[count, length, B]``: whether the action of row ``t + k`` was taken in the episode of row ``t``."""
    return ahead(is_last, count, length).cumsum(0) == 0
