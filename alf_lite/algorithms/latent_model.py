"""What TD-MPC2 and MuZero share: an encoder, and windows that reach ``horizon`` steps past each trained row."""

from collections.abc import Sequence
from typing import Annotated, Any

from torch import Tensor, nn

from alf_lite.algorithms.algorithm import Algorithm
from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import Range, ShareSchedule, Size
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.networks import EncodingNetwork, state_spec_of
from alf_lite.networks.building import Keys, NetworkCtor, build_network, key_list
from alf_lite.networks.encoding import Widths
from alf_lite.planning.latent import TwoHot
from alf_lite.settings.declaring import configurable


@configurable
class LatentModelAlgorithm(Algorithm):
    """An off-policy algorithm that learns a model of latent states, and plans with it.

    Args:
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
            raise UserError(f"{self.name} needs an encoder without memory. Use FrameStacker.")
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
