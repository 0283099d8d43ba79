"""PPO for a search, in which an episode is paid the score of its choices, and the random baseline."""

from typing import Annotated, Any

import torch

from alf_lite import nest
from alf_lite.algorithm import Algorithm
from alf_lite.algorithms.on_policy.ppo import PPOAlgorithm
from alf_lite.config.arguments import configurable, one_of
from alf_lite.data_structures import AlgStep, Experience, LossInfo, TimeStep
from alf_lite.nest import Nest
from alf_lite.networks.heads import ActionMasks, CategoricalProjectionNetwork
from alf_lite.ops import returns
from alf_lite.ops.sequences import episode_ends_within

_Payment = Annotated[str, one_of("last", "every_step")]


@configurable
class SearchController(PPOAlgorithm):
    """PPO that learns from whole episodes by their scores. Other arguments are ``PPOAlgorithm``'s.

    An episode's score is the sum of its rewards. An episode that the unroll does not hold whole is not trained on.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        reward_rule: ``"last"`` pays the score on the last step alone, and ``"every_step"`` on each step.
    """

    general_conf = "search"

    def __init__(
        self, observation_spec: Nest, action_spec: Nest, reward_rule: _Payment = "last", **kwargs: Any
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self._pays_every_step = reward_rule == "every_step"

    def preprocess_experience(self, experience: Experience) -> Experience:
        first, last = experience.is_first(), experience.is_last()
        reward = returns.total_reward(experience.reward)
        so_far = returns.discounted_sums(reward.flip(0), (~first).flip(0).float()).flip(0)
        score = returns.discounted_sums(so_far * last, (~last).float())
        is_whole = (first.cumsum(0) > 0) & episode_ends_within(last)
        paid = score * (~first if self._pays_every_step else last)
        return super().preprocess_experience(experience._replace(reward=paid, valid=experience.valid & is_whole))


@configurable
class RandomAlgorithm(Algorithm):
    """Chooses uniformly among the actions that are allowed, and learns nothing. It is the baseline for any other.

    Args:
        observation_spec, action_spec: the specs of one observation and of one action.
    """

    general_conf = "random"

    def __init__(self, observation_spec: Nest, action_spec: Nest, **kwargs: Any) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self._masks = ActionMasks(observation_spec, action_spec)
        # With no weights, each of these gives all of its choices the same logit.
        self.choosers = torch.nn.ModuleDict()
        for index, spec in enumerate(nest.flatten(action_spec)):
            if spec.is_discrete:
                self.choosers[str(index)] = CategoricalProjectionNetwork(1, spec, 0.0).requires_grad_(False)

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
