"""``FirstPriorities``: Ape-X's priorities for new steps, worked out by the collector that took them."""

from typing import Any

import torch
from torch import Tensor

from alf_lite.data.steps import BatchInfo, Experience
from alf_lite.ops import tensors
from alf_lite.ops.sequences import select_rows
from alf_lite.settings.trainer_config import TrainerConfig
from alf_lite.sources.base import Window


class FirstPriorities:
    """Takes one collector's unrolls in order, since a window can begin in the unroll before."""

    def __init__(self, algorithm: Any, config: TrainerConfig) -> None:
        self._algorithm, self._keeps_state = algorithm, config.use_rollout_state
        self._window = Window.of(config, algorithm)
        self._recent: list[Experience] = []

    @torch.no_grad()
    def __call__(self, experience: Experience) -> Tensor | None:
        """For each replay window that ends in these rows, the priority that ``calc_loss`` gives it now."""
        algorithm, size = self._algorithm, self._window.rows
        rows = tensors.concat([*self._recent, experience], 0)
        self._recent = [select_rows(rows, slice(max(0, len(rows.valid) + 1 - size), None))]
        if len(rows.valid) < size:
            return None
        # Each window becomes a column, ordered by its first row and then by environment.
        batch = tensors.map_tensors(lambda leaf: leaf.unfold(0, size, 1).movedim(-1, 0).flatten(1, 2), rows)
        batch = batch._replace(
            valid=self._window.trained(batch.valid.device) & ~batch.is_last(),
            state=batch.state if self._keeps_state else (),
            batch_info=BatchInfo(importance_weights=torch.ones(batch.valid.shape[1])),
        )
        batch = algorithm.preprocess_experience(batch)
        train_info = algorithm.train_sequence(batch, algorithm.get_stored_train_state(batch))
        priority = algorithm.calc_loss(batch, train_info).priority
        return priority.view(-1, experience.valid.shape[1]) if isinstance(priority, Tensor) else None
