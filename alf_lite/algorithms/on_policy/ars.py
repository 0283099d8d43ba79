"""Augmented random search (Mania et al., 2018)."""

from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.algorithm import Algorithm
from alf_lite.config.arguments import PositiveSchedule, Share, configurable
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.data_structures import AlgStep, Experience, LossInfo, TimeStep
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.encoding import plain_encoder
from alf_lite.networks.heads import ActionMasks, ActionRange, choices_of
from alf_lite.ops.returns import total_reward
from alf_lite.schedules import value_of
from alf_lite.specs import TensorSpec


@configurable
class ArsAlgorithm(Algorithm):
    """A linear policy. Each pair of environments plays one episode with ``W + noise * d`` and ``W - noise * d``.

    The gradient is ``-mean((r+ - r-) d) / std(r)`` over the ``top_share`` of directions with the best
    returns; with ``SGD`` that is the paper's step. It needs ``TrainerConfig.complete_episodes``.

    Args:
        observation_spec, action_spec: the specs of one observation and of one action.
        noise: the standard deviation of the changes to the weights.
        top_share: the share of directions that an update uses.
    """

    general_conf = "ars"
    traceable = False  # It draws its directions at the first step of an iteration.

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        noise: PositiveSchedule = 0.03,
        top_share: Share = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        if not isinstance(action_spec, TensorSpec) or (action_spec.is_discrete and action_spec.shape):
            raise UserError(f"{self.name} needs one continuous action or one discrete choice, not {action_spec}.")
        self.encoder = plain_encoder(observation_spec, (), (), "relu")
        self.range = ActionRange(action_spec) if action_spec.is_continuous else None
        self._lowest, outputs = (0, action_spec.numel) if self.range else choices_of(action_spec)
        self.weights = nn.Parameter(torch.zeros(self.encoder.feature_size, outputs))
        self._masks = ActionMasks(observation_spec, action_spec)
        self.noise, self.top_share = noise, top_share
        self._directions: Tensor | None = None

    def check_config(self, config: TrainerConfig) -> None:
        if not config.complete_episodes:
            raise UserError(f"{self.name} compares whole episodes: set TrainerConfig.complete_episodes = True.")
        if config.collectors:
            raise UserError(f"{self.name} draws its own directions. Use num_workers in place of collectors.")

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        return AlgStep(self._action(self.encoder(time_step.observation)[0] @ self.weights, time_step), state)

    @torch.no_grad()
    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        features, _ = self.encoder(time_step.observation)
        if self._directions is None:
            if len(features) % 2:
                raise UserError(f"{self.name} needs an even number of environments, not {len(features)}.")
            self._directions = torch.randn(len(features) // 2, *self.weights.shape, device=self.device)
            self._perturbed = self.weights + value_of(self.noise) * torch.cat([self._directions, -self._directions])
        return AlgStep(self._action(torch.bmm(features[:, None], self._perturbed)[:, 0], time_step), state)

    def calc_loss(self, experience: Experience, train_info: Nest) -> LossInfo:
        assert self._directions is not None
        in_first_episode = experience.is_first().cumsum(0) == 1
        returns = (total_reward(experience.reward) * in_first_episode).sum(0).view(2, -1)
        best = returns.amax(0).topk(max(1, round(self.top_share * returns.shape[1]))).indices
        plus, minus = returns = returns[:, best]
        ascent = ((plus - minus)[:, None, None] * self._directions[best]).mean(0) / (returns.std(correction=0) + 1e-8)
        return LossInfo(scalar_loss=-(ascent * self.weights).sum())

    def after_train_iter(self, experience: Experience, train_info: Nest = None) -> None:
        self._directions = None

    def _action(self, outputs: Tensor, time_step: TimeStep) -> Tensor:
        if self.range:
            return self.range.from_unit(outputs.reshape(-1, *self.action_spec.shape))
        return self._masks.best(outputs, time_step.observation) + self._lowest
