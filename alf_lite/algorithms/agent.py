"""``Agent``: a reinforcement learner with an intrinsic reward."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from alf_lite.algorithms.actor_critic import ActorCriticAlgorithm
from alf_lite.algorithms.algorithm import Algorithm
from alf_lite.algorithms.wrapper import AlgorithmWrapper
from alf_lite.checks.ranges import Kind, Schedule
from alf_lite.data.nest import Nest
from alf_lite.data.steps import Experience, LossInfo
from alf_lite.ops.returns import total_reward
from alf_lite.runtime import summary
from alf_lite.runtime.schedules import value_of
from alf_lite.settings.declaring import configurable

_LOSS = "intrinsic_reward_module"
_MODULE = Kind("an algorithm or its constructor, such as @RNDAlgorithm", callable)


class AgentInfo(NamedTuple):
    """Each child's preprocessed ``rollout_info``, under the child's name."""

    inner: Nest
    intrinsic_reward_module: Nest


@configurable
class Agent(AlgorithmWrapper):
    """Trains ``rl_algorithm_cls`` on a weighted sum of the environment's reward and a module's.

    The module is an ``Algorithm``, or its constructor, whose ``preprocess_experience`` replaces the
    reward with its own. It trains on the same batches, through ``train_sequence`` and ``calc_loss``.

    Args:
        rl_algorithm_cls: makes the algorithm that acts.
        intrinsic_reward_module: such as ``RNDAlgorithm``.
        intrinsic_reward_coef, extrinsic_reward_coef: the weights of the module's reward, and of the environment's.
    """

    general_conf = "curiosity"

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        rl_algorithm_cls: Callable[..., Algorithm] = ActorCriticAlgorithm,
        intrinsic_reward_module: Annotated[Algorithm | Callable[..., Algorithm], _MODULE] | None = None,
        intrinsic_reward_coef: Schedule = 1.0,
        extrinsic_reward_coef: Schedule = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, rl_algorithm_cls, **kwargs)
        self.intrinsic_reward_module = self.adopt(intrinsic_reward_module) if intrinsic_reward_module else None
        self.intrinsic_reward_coef, self.extrinsic_reward_coef = intrinsic_reward_coef, extrinsic_reward_coef

    def preprocess_experience(self, experience: Experience) -> Experience:
        reward, own_info = value_of(self.extrinsic_reward_coef) * total_reward(experience.reward), ()
        if self.intrinsic_reward_module:
            intrinsic = self.intrinsic_reward_module.preprocess_experience(experience._replace(rollout_info=()))
            reward, own_info = reward + value_of(self.intrinsic_reward_coef) * intrinsic.reward, intrinsic.rollout_info
            summary.histogram("agent/intrinsic_reward", intrinsic.reward)
        experience = super().preprocess_experience(experience._replace(reward=reward))
        return experience._replace(rollout_info=AgentInfo(experience.rollout_info, own_info))

    def train_sequence(self, experience: Experience, state: Nest) -> Nest:
        return super().train_sequence(_views(experience)[0], state)

    def calc_loss(self, experience: Experience, train_info: Nest) -> LossInfo:
        for_inner, for_module = _views(experience)
        result = super().calc_loss(for_inner, train_info)
        losses = dict(result.loss) if isinstance(result.loss, dict) else {"loss": result.loss}
        if module := self.intrinsic_reward_module:
            info = module.train_sequence(for_module, module.get_initial_train_state(experience.valid.shape[1]))
            losses[_LOSS] = module.calc_loss(for_module, info).loss
        return result._replace(loss=losses)

    def update(self, experience: Experience, train_info: Nest, loss_info: LossInfo) -> None:
        (for_inner, for_module), losses = _views(experience), dict(loss_info.loss)
        if self.intrinsic_reward_module:
            self.intrinsic_reward_module.update(for_module, (), LossInfo(losses.pop(_LOSS)))
        super().update(for_inner, train_info, loss_info._replace(loss=losses))


def _views(experience: Experience) -> list[Experience]:
    return [experience._replace(rollout_info=info) for info in experience.rollout_info]
