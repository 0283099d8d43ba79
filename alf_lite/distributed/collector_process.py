"""``CollectorProcess``: what runs in a collector's process. It has the same supplier as a local run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from alf_lite.algorithms.algorithm import engine_of
from alf_lite.algorithms.building import build_algorithm
from alf_lite.distributed.packing import pack, unpack
from alf_lite.environments.access import Request, reach
from alf_lite.networks.modes import steady
from alf_lite.processes.learners import Share
from alf_lite.processes.seeds import derive_seeds, seed_generators
from alf_lite.processes.worker import Portable
from alf_lite.settings.trainer_config import TrainerConfig
from alf_lite.sources.first_priorities import FirstPriorities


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

    def collect(self, weights: bytes | None, counters: dict[str, Any]) -> bytes:
        """One unroll, its counts and any first priorities. ``counters`` are the learner's, for schedules."""
        if weights:
            self._algorithm.load_state_dict(unpack(weights))
        self.engine.run.load_state_dict(counters)
        with self.engine.run.active(), steady(self._algorithm):
            unroll, (counts,) = self.engine.local.for_training(self._config.unroll_length, False, not self._for_replay)
            return pack((unroll, counts, self._priorities and self._priorities(unroll.experience)))

    def reach(self, request: Request) -> Portable:
        return Portable(reach(self._env, request))

    def close(self) -> None:
        self._env.close()
