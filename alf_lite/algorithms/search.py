"""``SearchController``: PPO for a search, in which an episode makes some choices and is paid their score."""

from typing import Annotated, Any

from alf_lite.algorithms.ppo import PPOAlgorithm
from alf_lite.checks.ranges import one_of
from alf_lite.data.nest import Nest
from alf_lite.data.steps import Experience
from alf_lite.ops import returns
from alf_lite.ops.sequences import episode_ends_within
from alf_lite.settings.declaring import configurable


@configurable
class SearchController(PPOAlgorithm):
    """PPO that learns from whole episodes by a reward rule. Other arguments are ``PPOAlgorithm``'s.

    An episode's score is the sum of its rewards. An episode that the unroll does not hold whole is not trained on.

    Args:
        reward_rule: ``"last"`` pays the score on the last step alone, and ``"every_step"`` on each step.
    """

    general_conf = "search"

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        reward_rule: Annotated[str, one_of("last", "every_step")] = "last",
        **kwargs: Any,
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
