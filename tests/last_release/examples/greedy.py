"""The smallest algorithm, and its off-policy twin. Train with: --conf examples/greedy.gin"""

from typing import Any

import gin

from alf_lite import Algorithm, AlgStep, Experience, LossInfo, TimeStep, networks, optimizers


@gin.configurable
class Greedy(Algorithm):
    """Policy gradient on the immediate reward."""

    def __init__(self, observation_spec: Any, action_spec: Any, **kwargs: Any) -> None:
        super().__init__(observation_spec, action_spec, optimizer=optimizers.Adam(lr=1e-2), **kwargs)
        self.actor = networks.ActorDistributionNetwork(observation_spec, action_spec)

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        policy, state = self.actor(time_step.observation, state)
        return AlgStep(output=policy.sample(), state=state, info=policy)

    def calc_loss(self, experience: Experience, policy: Any) -> LossInfo:
        return LossInfo(loss=-policy.log_prob(experience.action)[:-1] * experience.reward[1:])


@gin.configurable
class ReplayedGreedy(Greedy):
    """The same loss on stored steps."""

    def is_on_policy(self) -> bool:
        return False

    def train_step(self, experience: Experience, state: Any) -> AlgStep:
        policy, state = self.actor(experience.observation, state)
        return AlgStep(state=state, info=policy)
