"""Conservative Q-learning (Kumar et al., 2020), for a discrete action."""

from typing import Any

from torch import Tensor

from alf_lite.algorithms.off_policy.dqn import DqnAlgorithm, DqnInfo, entry_at
from alf_lite.config.arguments import NonNegativeSchedule, configurable
from alf_lite.data_structures import Experience, LossInfo
from alf_lite.nest import Nest
from alf_lite.schedules import value_of


@configurable
class CqlAlgorithm(DqnAlgorithm):
    """DQN plus ``conservatism * (logsumexp Q(s, .) - Q(s, a))``, which lowers the actions that the data lacks.

    Other arguments are ``DqnAlgorithm``'s.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        conservatism: the paper's alpha. 0 is DQN, and much is cloning.
    """

    general_conf = "cql"

    def __init__(
        self, observation_spec: Nest, action_spec: Nest, conservatism: NonNegativeSchedule = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self.conservatism = conservatism

    def train_sequence(self, experience: Experience, state: Nest) -> Any:
        now, action, n_step, later = self.split(experience, state)
        target, output, taken = self._target(n_step, later, state), now.run(self.q, state), action.long() - self._lowest
        values = self._values(output)
        gap = self._masks.masked(values, now.observation).logsumexp(-1) - entry_at(values, taken)
        return DqnInfo(entry_at(output, taken), target), gap

    def calc_loss(self, experience: Experience, train_info: tuple[DqnInfo, Tensor]) -> LossInfo:  # type: ignore[override]
        plain = super().calc_loss(experience, train_info[0])
        return plain._replace(loss=plain.loss + value_of(self.conservatism) * train_info[1])
