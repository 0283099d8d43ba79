"""What TD-MPC2 and MuZero share: an encoder, small networks, and sequences that reach ``horizon`` steps ahead."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from alf_lite import nest
from alf_lite.algorithm import Algorithm
from alf_lite.config.arguments import Range, ShareSchedule, Size, configurable
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks import EncodingNetwork, state_spec_of
from alf_lite.networks.building import Keys, NetworkCtor, build_network, key_list
from alf_lite.networks.encoding import Widths, plain_encoder
from alf_lite.ops import tensors
from alf_lite.specs import TensorSpec

# Bins reach this far in symlog, which is about 22,000.
_SYMLOG_LIMIT = 10.0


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


def ahead(steps: Nest, count: int, length: int) -> Nest:
    """``[count, length, B]`` from ``[T, B]``: entry ``[k, t]`` is step ``t + k``."""
    return tensors.map_tensors(lambda leaf: torch.stack([leaf[k : k + length] for k in range(count)]), steps)


def within_episode(is_last: Tensor, count: int, length: int) -> Tensor:
    """``[count, length, B]``: whether the action of step ``t + k`` was taken in the episode of step ``t``."""
    return ahead(is_last, count, length).cumsum(0) == 0


@configurable
class LatentModelAlgorithm(Algorithm):
    """An off-policy algorithm that learns a model of latent states, and plans with it.

    Args:
        observation_spec, action_spec: the specs of one observation and of one action.
        gamma: the discount.
        horizon: how many steps the model is unrolled for in training.
        latent_size: the numbers in a latent state.
        hidden_layers: the widths of the layers in each of the model's networks.
        num_bins: rewards and values are predicted as distributions over this many bins, which reach to ±22,000.
        encoder_ctor: makes the network that reads the observation; ``networks.build_network`` has the contract.
        actor_observation_keys: what it reads of a dict observation: one key, or a list. By default it reads all.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        gamma: ShareSchedule = 0.99,
        horizon: Size = 3,
        latent_size: Size = 64,
        hidden_layers: Widths = (128, 128),
        num_bins: Annotated[int, Range(2)] = 51,
        encoder_ctor: NetworkCtor = EncodingNetwork,
        actor_observation_keys: Keys = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self.gamma, self.horizon, self.bootstrap_rows = gamma, horizon, horizon
        self.latent_size, self.hidden_layers, self.numbers = latent_size, hidden_layers, TwoHot(num_bins)
        self.encoder = build_network(encoder_ctor, "encoder", observation_spec, keys=actor_observation_keys, owner=self)
        if not nest.is_empty(state_spec_of(self.encoder)):
            raise UserError(f"{self.name} needs an encoder without recurrent state. Use FrameStacker.")
        self.embedding = nn.Linear(self.encoder.output_spec.numel, latent_size)
        self._actor_keys = key_list(actor_observation_keys)

    def actor_keys(self) -> Sequence[str] | None:
        return self._actor_keys

    def is_on_policy(self) -> bool:
        return False

    def batch_sources(self) -> Sequence[str]:
        return ("replay", "dataset")

    def features(self, observation: Nest, outer: Sequence[int]) -> Tensor:
        """``[*outer, latent_size]`` numbers, which a subclass normalises in its own way."""
        flat = nest.map_structure(lambda leaf: leaf.flatten(0, len(outer) - 1), observation)
        return self.embedding(self.encoder(flat, ())[0].reshape(*outer, -1))
