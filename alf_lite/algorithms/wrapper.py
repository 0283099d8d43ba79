"""``AlgorithmWrapper``: the base of an algorithm that changes one thing about another."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from alf_lite.algorithm import Algorithm
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.data_structures import AlgStep, Experience, LossInfo, Probe, TimeStep
from alf_lite.metrics import Episode
from alf_lite.nest import Nest
from alf_lite.sources import BatchSource
from alf_lite.training.building import refuse_overrides_inside


class AlgorithmWrapper(Algorithm):
    """Hands every hook to ``inner``, which gets ``optimizer=`` if it has none of its own.

    An algorithm with a loss for each network, such as SAC, needs an optimizer of its own.
    The ``after_*`` hooks are not handed on, because the learner finds a child's by itself.

    Args:
        observation_spec, action_spec: the specs of one observation and of one action.
        inner_ctor: makes ``inner``.
    """

    def __init__(
        self, observation_spec: Nest, action_spec: Nest, inner_ctor: Callable[..., Algorithm], **kwargs: Any
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self.inner = inner = self.adopt(inner_ctor)
        self.bootstrap_rows, self.train_state_spec = inner.bootstrap_rows, inner.train_state_spec
        self.rollout_state_spec, self.predict_state_spec = inner.rollout_state_spec, inner.predict_state_spec
        self.env_info_keys = [*self.env_info_keys, *inner.env_info_keys]

    def check_config(self, config: TrainerConfig) -> None:
        refuse_overrides_inside(self, self.inner, "train_iter", "unroll", "train_on", "transform_timestep")
        for child in self.child_algorithms().values():
            child.check_config(config)

    def inner_algorithm(self) -> Algorithm:
        return self.inner

    def adopt(self, child: Algorithm | Callable[..., Algorithm]) -> Algorithm:
        """A child for this algorithm's specs, built if it is a constructor."""
        if not isinstance(child, Algorithm):
            specs = {"observation_spec": self.observation_spec, "action_spec": self.action_spec}
            child = child(**specs, debug_summaries=self.debug_summaries)
        child.default_optimizer = child.default_optimizer or self.default_optimizer
        return child

    def is_on_policy(self) -> bool:
        return self.inner.is_on_policy()

    def batch_sources(self) -> Sequence[str | type[BatchSource]]:
        same_kind = self.is_on_policy() == self.inner.is_on_policy()
        return self.inner.batch_sources() if same_kind else super().batch_sources()

    def actor_keys(self) -> Sequence[str] | None:
        return self.inner.actor_keys()

    def describe_episode(self, episode: Episode) -> dict[str, float]:
        children = self.child_algorithms().values()
        return {name: value for child in children for name, value in child.describe_episode(episode).items()}

    def describe_training(self) -> dict[str, Any]:
        children = self.child_algorithms().values()
        return {name: value for child in children for name, value in child.describe_training().items()}

    def get_initial_train_state(self, batch_size: int) -> Nest:
        return self.inner.get_initial_train_state(batch_size)

    def get_initial_rollout_state(self, batch_size: int) -> Nest:
        return self.inner.get_initial_rollout_state(batch_size)

    def get_initial_predict_state(self, batch_size: int) -> Nest:
        return self.inner.get_initial_predict_state(batch_size)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self.inner.rollout_step(time_step, state)

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        return self.inner.predict_step(time_step, state, epsilon_greedy)

    def observe_recorded(self, episodes: Iterable[Experience]) -> None:
        self.inner.observe_recorded(episodes)

    def probe_step(self, experience: Experience) -> Probe:
        return self.inner.probe_step(experience)

    def train_sequence(self, experience: Experience, state: Nest) -> Nest:
        return self.inner.train_sequence(experience, state)

    def preprocess_experience(self, experience: Experience) -> Experience:
        return self.inner.preprocess_experience(experience)

    def calc_loss(self, experience: Experience, train_info: Nest) -> LossInfo:
        return self.inner.calc_loss(experience, train_info)

    def update(self, experience: Experience, train_info: Nest, loss_info: LossInfo) -> None:
        self.inner.update(experience, train_info, loss_info)
