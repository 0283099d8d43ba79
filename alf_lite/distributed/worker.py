"""``CollectorProcess``: what a collector runs, whether the learner started it or it has joined."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from alf_lite.algorithm import Algorithm
from alf_lite.config.trainer_config import TrainerConfig, changed
from alf_lite.data_structures import BatchInfo, Experience
from alf_lite.environments.access import Request, reach
from alf_lite.environments.create import make_environment
from alf_lite.networks.modes import without_regularizers
from alf_lite.ops import tensors
from alf_lite.ops.sequences import select_rows
from alf_lite.sources.base import Unroll, Window
from alf_lite.system.learners import Share
from alf_lite.system.seeds import derive_seeds, seed_generators
from alf_lite.training.building import build_algorithm
from alf_lite.training.episodes import RolloutStats
from alf_lite.training.loop import loop_of
from alf_lite.training.model_changes import set_attributes


class FirstPriorities:
    """Takes one collector's unrolls in order, since a sequence can begin in the unroll before."""

    def __init__(self, algorithm: Algorithm, config: TrainerConfig) -> None:
        self._algorithm, self._keeps_state = algorithm, config.use_rollout_state
        self._window = Window.of(config, algorithm)
        self._recent: list[Experience] = []

    @torch.no_grad()
    def __call__(self, experience: Experience) -> Tensor | None:
        """For each replay sequence that ends in these time steps, the priority that ``calc_loss`` gives it now."""
        algorithm, size = self._algorithm, self._window.rows
        steps = tensors.concat([*self._recent, experience], 0)
        self._recent = [select_rows(steps, slice(max(0, len(steps.valid) + 1 - size), None))]
        if len(steps.valid) < size:
            return None
        # Each sequence becomes a column, ordered by its first time step and then by environment.
        batch = tensors.map_tensors(lambda leaf: leaf.unfold(0, size, 1).movedim(-1, 0).flatten(1, 2), steps)
        batch = batch._replace(
            valid=self._window.trained(batch.valid.device) & ~batch.is_last(),
            state=batch.state if self._keeps_state else (),
            batch_info=BatchInfo(importance_weights=torch.ones(batch.valid.shape[1])),
        )
        batch = algorithm.preprocess_experience(batch)
        train_info = algorithm.train_sequence(batch, algorithm.get_stored_train_state(batch))
        priority = algorithm.calc_loss(batch, train_info).priority
        return priority.view(-1, experience.valid.shape[1]) if isinstance(priority, Tensor) else None


def config_for_a_collector(config: TrainerConfig, device: str, model_version: int) -> TrainerConfig:
    """A collector is told the model version, because it may not see the run's folder."""
    alone = {"collectors": None, "data_parallel": False, "replay_device": None, "callbacks": ()}
    return changed(config, device=device, model_version=model_version, **alone)


class CollectorProcess:
    """A batch of environments, and a copy of the algorithm with its transformers.

    ``requests`` are those that the run's other environments were given before this collector started.
    """

    def __init__(
        self, config: TrainerConfig, share: Share, seed: int, for_replay: bool, requests: Sequence[Request] = ()
    ) -> None:
        torch.set_num_threads(1)
        env_seed, own_seed = derive_seeds(seed, 2)
        self._config, self._for_replay = config, for_replay
        self._env = make_environment(config, seed=env_seed, share=share)
        for request in requests:
            reach(self._env, request)
        seed_generators(own_seed)
        self._algorithm = build_algorithm(config, self._env)
        self.loop = loop_of(self._algorithm)
        self.loop.run.share = share
        self._priorities = FirstPriorities(self._algorithm, config) if for_replay and config.priority_replay else None

    def collect(self, weights: Any, counters: dict[str, Any]) -> tuple[Unroll, RolloutStats, Tensor | None]:
        """One unroll, its stats and any first priorities. ``counters`` are the learner's, for schedules."""
        if weights is not None:
            self._algorithm.load_state_dict(weights)
        self.loop.run.load_state_dict(counters)
        set_attributes(self._algorithm, counters.get("attributes", {}))
        with self.loop.run.active(), without_regularizers(self._algorithm):
            unroll, stats = self.loop.collect_for_training(self._config.unroll_length, False, not self._for_replay)
            return unroll, stats, self._priorities(unroll.experience) if self._priorities else None

    def reach(self, request: Request) -> list[Any]:
        return reach(self._env, request)

    def close(self) -> None:
        self._env.close()
