"""``Actor``: what runs in a collector's process. It wraps the same unroll loop as a local run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alf_lite.algorithms.building import build_algorithm
from alf_lite.data.steps import BatchInfo, Experience
from alf_lite.distributed.packing import pack, unpack
from alf_lite.engine.epochs import sliding_windows
from alf_lite.ops import tensors
from alf_lite.ops.sequences import select_rows
from alf_lite.processes.learners import Share
from alf_lite.processes.seeds import derive_seeds, seed_generators
from alf_lite.settings.trainer_config import TrainerConfig


class Actor:
    """A batch of environments, and a copy of the algorithm with its transformers."""

    def __init__(
        self, config: TrainerConfig, make_environment: Callable[..., Any], share: Share, seed: int, for_replay: bool
    ) -> None:
        torch.set_num_threads(1)
        env_seed, own_seed = derive_seeds(seed, 2)
        self._config, self._for_replay, self._env = config, for_replay, make_environment(env_seed, share)
        seed_generators(own_seed)
        self._algorithm = build_algorithm(config, self._env)
        self._loop = self._algorithm._loop
        self._loop.run.share = share
        self._recent: list[Experience] = []

    def collect(self, weights: bytes | None, counters: dict[str, Any]) -> bytes:
        """One unroll, its tally and any initial priorities. ``counters`` are the learner's, for schedules."""
        if weights:
            self._algorithm.load_state_dict(unpack(weights))
        self._loop.run.load_state_dict(counters)
        unroll, tally = self._loop.collect(self._config.unroll_length, False, bootstrap=not self._for_replay)
        with self._loop.run.active(), torch.no_grad():
            wanted = self._for_replay and self._config.priority_replay
            return pack((unroll, tally, self._priorities(unroll.experience) if wanted else None))

    def close(self) -> None:
        self._env.close()

    def _priorities(self, experience: Experience) -> Tensor | None:
        """For each replay window that ends in these rows, the priority that ``calc_loss`` gives it now."""
        algorithm, config = self._algorithm, self._config
        window = config.burn_in_length + (config.mini_batch_length or config.unroll_length) + algorithm.bootstrap_rows
        rows = tensors.concat([*self._recent, experience], 0)
        self._recent = [select_rows(rows, slice(max(0, len(rows.valid) + 1 - window), None))]
        if len(rows.valid) < window:
            return None
        batch = sliding_windows(rows, window, config.burn_in_length, algorithm.bootstrap_rows)
        batch = batch._replace(batch_info=BatchInfo(importance_weights=torch.ones(batch.valid.shape[1])))
        batch = algorithm.preprocess_experience(batch if config.use_rollout_state else batch._replace(state=()))
        train_info = algorithm.train_sequence(batch, algorithm.get_stored_train_state(batch))
        priority = algorithm.calc_loss(batch, train_info).priority
        return priority.view(-1, self._env.batch_size) if isinstance(priority, Tensor) else None
