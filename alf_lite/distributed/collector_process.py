"""``CollectorProcess``: what runs in a collector's process. It has the same supplier as a local run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from alf_lite.algorithms.algorithm import engine_of
from alf_lite.algorithms.building import build_algorithm
from alf_lite.distributed.packing import pack, unpack
from alf_lite.engine.model_changes import set_attributes
from alf_lite.engine.suppliers import StepCounts
from alf_lite.environments.access import Request, reach
from alf_lite.networks.modes import steady
from alf_lite.processes.learners import Share
from alf_lite.processes.seeds import derive_seeds, seed_generators
from alf_lite.processes.worker import Portable
from alf_lite.settings.trainer_config import TrainerConfig, changed
from alf_lite.sources.base import Unroll
from alf_lite.sources.first_priorities import FirstPriorities


def config_for_a_collector(config: TrainerConfig, device: str, model_version: int) -> TrainerConfig:
    """A collector is told the model version, because it may not see the run's folder."""
    alone = {"collectors": None, "data_parallel": False, "replay_device": None, "callbacks": ()}
    return changed(config, device=device, model_version=model_version, **alone)


class CollectorProcess:
    """A batch of environments, and a copy of the algorithm with its transformers.

    ``requests`` are those that the environments of a collector which died had been given.
    """

    def __init__(
        self,
        config: TrainerConfig,
        make_environment: Callable[..., Any],
        share: Share,
        seed: int,
        for_replay: bool,
        requests: Sequence[Request] = (),
    ) -> None:
        torch.set_num_threads(1)
        env_seed, own_seed = derive_seeds(seed, 2)
        self._config, self._for_replay, self._env = config, for_replay, make_environment(env_seed, share)
        for request in requests:
            reach(self._env, request)
        seed_generators(own_seed)
        self._algorithm = build_algorithm(config, self._env)
        self.engine = engine_of(self._algorithm)
        self.engine.run.share = share
        self._priorities = FirstPriorities(self._algorithm, config) if for_replay and config.priority_replay else None

    def take(self, weights: Any, counters: dict[str, Any]) -> tuple[Unroll, StepCounts, torch.Tensor | None]:
        """One unroll, its counts and any first priorities. ``counters`` are the learner's, for schedules."""
        if weights is not None:
            self._algorithm.load_state_dict(weights)
        self.engine.run.load_state_dict(counters)
        set_attributes(self._algorithm, counters.get("attributes", {}))
        config, supplier = self._config, self.engine.local
        with self.engine.run.active(), steady(self._algorithm):
            options = False, not self._for_replay, config.complete_episodes
            unroll, (counts,) = supplier.for_training(config.unroll_length, *options)
            return unroll, counts, self._priorities(unroll.experience) if self._priorities else None

    def answers(self, request: Request) -> list[Any]:
        return reach(self._env, request)

    def collect(self, weights: bytes | None, counters: dict[str, Any]) -> bytes:
        """``take``, for a worker."""
        return pack(self.take(weights and unpack(weights), counters))

    def reach(self, request: Request) -> Portable:
        """``answers``, for a worker."""
        return Portable(self.answers(request))

    def close(self) -> None:
        self._env.close()
