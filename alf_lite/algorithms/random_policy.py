"""``RandomAlgorithm``: the baseline that learns nothing."""

from typing import Any

import torch

from alf_lite.algorithms.algorithm import Algorithm
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.steps import AlgStep, Experience, LossInfo, TimeStep
from alf_lite.networks.masks import ActionMasks
from alf_lite.networks.projections import CategoricalProjectionNetwork
from alf_lite.settings.declaring import configurable


@configurable
class RandomAlgorithm(Algorithm):
    """Chooses uniformly among the actions that are allowed, and learns nothing. It is the baseline for any other."""

    general_conf = "random"

    def __init__(self, observation_spec: Nest, action_spec: Nest, **kwargs: Any) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self._masks = ActionMasks(observation_spec, action_spec)
        # With no weights, each of these gives all of its choices the same logit.
        self.choosers = torch.nn.ModuleDict(
            {
                str(index): CategoricalProjectionNetwork(1, spec, 0.0).requires_grad_(False)
                for index, spec in enumerate(nest.flatten(action_spec))
                if spec.is_discrete
            }
        )

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        nothing = torch.zeros_like(time_step.discount)[:, None]
        pairs = zip(nest.flatten(self.action_spec), self._masks.as_options(time_step.observation), strict=True)
        actions = [
            self.choosers[str(index)](nothing, **mask)[0].sample()
            if spec.is_discrete
            else spec.sample(nothing.shape[:1]).to(self.device)
            for index, (spec, mask) in enumerate(pairs)
        ]
        return AlgStep(nest.pack_sequence_as(self.action_spec, actions), state)

    def train_sequence(self, experience: Experience, state: Nest) -> Nest:
        return ()

    def calc_loss(self, experience: Experience, train_info: Nest) -> LossInfo:
        return LossInfo(torch.zeros_like(experience.discount))
