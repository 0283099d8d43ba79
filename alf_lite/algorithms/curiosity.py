"""Intrinsic rewards for ``Agent``: ICM (Pathak et al., 2017) and RND (Burda et al., 2019).

Each pays the error of a prediction, divided by the running mean of that error.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite.algorithms.algorithm import Algorithm
from alf_lite.checks.ranges import Share, Size
from alf_lite.data import nest, specs
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.data.steps import Experience, LossInfo
from alf_lite.networks import ActorDistributionNetwork, EncodingNetwork, run_sequence, state_spec_of
from alf_lite.networks.action_range import ActionRange
from alf_lite.networks.building import NetworkCtor, build_network, refuse_copies
from alf_lite.ops import distributions, tensors
from alf_lite.processes.learners import batch_mean
from alf_lite.settings.declaring import configurable


@configurable
class _Curiosity(Algorithm):
    """``train_sequence`` gives a ``surprise`` about the observation that follows each row.

    Args:
        averaging_rate: how far the mean surprise, which scales the reward, moves towards each batch's.
        encoder_ctor, feature_size: make the network whose features are predicted, and give the number of those.
    """

    mean_surprise: Tensor

    def __init__(self, observation_spec: Nest, action_spec: Nest, averaging_rate: Share = 0.05, **kwargs: Any) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self.averaging_rate = averaging_rate
        self.register_buffer("mean_surprise", torch.zeros(()))

    @torch.no_grad()
    def preprocess_experience(self, experience: Experience) -> Experience:
        # Kept with each row, because a minibatch need not hold the row after it.
        following = tensors.map_tensors(lambda leaf: torch.cat([leaf[1:], leaf[-1:]]), experience.observation)
        experience = experience._replace(rollout_info=following)
        surprise = self.train_sequence(experience, ()).surprise[:-1]
        mean = batch_mean(surprise, experience.valid)
        self.mean_surprise.lerp_(mean, torch.where(self.mean_surprise > 0, self.averaging_rate, 1.0))
        earned = surprise * ~experience.is_last()[:-1] / (self.mean_surprise + 1e-12)
        return experience._replace(reward=torch.cat([torch.zeros_like(earned[:1]), earned]))


class CuriosityInfo(NamedTuple):
    surprise: Tensor
    inverse_loss: Any = ()


class _Features(nn.Module):
    """An encoder with a linear output. Any memory starts afresh on each row, so features depend on that row alone."""

    def __init__(self, encoder: Any, size: int) -> None:
        super().__init__()
        self.encoder, self.output = encoder, nn.Linear(encoder.output_spec.numel, size)

    def forward(self, inputs: Nest, is_first: Tensor) -> Tensor:
        state = specs.zeros(state_spec_of(self.encoder), is_first.shape[1:], is_first.device)
        features = run_sequence(self.encoder, inputs, state, torch.ones_like(is_first))
        return self.output(features.reshape(*is_first.shape, -1))


@configurable
class RNDAlgorithm(_Curiosity):
    """Random network distillation: a predictor learns a fixed random network's features."""

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        encoder_ctor: NetworkCtor = EncodingNetwork,
        feature_size: Size = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        refuse_copies(encoder_ctor, "RNDAlgorithm.encoder_ctor", "the predictor must not start as its target")
        self.predictor = _Features(build_network(encoder_ctor, "encoder", observation_spec), feature_size)
        self.target = _Features(build_network(encoder_ctor, "encoder", observation_spec), feature_size).requires_grad_(
            False
        )

    def train_sequence(self, experience: Experience, state: Nest) -> CuriosityInfo:
        inputs = experience.rollout_info, experience.is_first()
        return CuriosityInfo((self.predictor(*inputs) - self.target(*inputs)).square().mean(-1))

    def calc_loss(self, experience: Experience, train_info: CuriosityInfo) -> LossInfo:
        return LossInfo(train_info.surprise)


@configurable
class ICMAlgorithm(_Curiosity):
    """Intrinsic curiosity: a forward model predicts features, which an inverse model shapes to reveal the action.

    Args:
        hidden_size: the width of both models.
        forward_weight: the forward model's share of the loss.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        encoder_ctor: NetworkCtor = EncodingNetwork,
        feature_size: Size = 32,
        hidden_size: Size = 64,
        forward_weight: Share = 0.2,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        features, sizes = TensorSpec((feature_size,)), {"fc_layer_params": (hidden_size,), "lstm_hidden_size": None}
        self.features = _Features(build_network(encoder_ctor, "encoder", observation_spec), feature_size)
        joined: dict[str, Any] = {**sizes, "input_preprocessors": None, "preprocessing_combiner": None}
        self.forward_model = _Features(EncodingNetwork((features, action_spec), **joined), feature_size)
        self.inverse_model = ActorDistributionNetwork((features, features), action_spec, **sizes)  # type: ignore[arg-type]
        self.forward_weight = forward_weight
        self.ranges: Any = nn.ModuleList(ActionRange(spec) for spec in nest.flatten(action_spec))

    def train_sequence(self, experience: Experience, state: Nest) -> CuriosityInfo:
        first = experience.is_first()
        now, following = self.features(experience.observation, first), self.features(experience.rollout_info, first)
        pairs = zip(self.ranges, nest.flatten(experience.action), strict=True)
        unit_action = [bounds.to_unit(leaf) if leaf.is_floating_point() else leaf for bounds, leaf in pairs]
        change = self.forward_model((now.detach(), unit_action), first)
        guess = run_sequence(self.inverse_model, (now, following - now), (), first)
        return CuriosityInfo(
            (change - (following - now).detach()).square().mean(-1), -distributions.log_prob(guess, experience.action)
        )

    def calc_loss(self, experience: Experience, train_info: CuriosityInfo) -> LossInfo:
        return LossInfo(self.forward_weight * train_info.surprise + (1 - self.forward_weight) * train_info.inverse_loss)
