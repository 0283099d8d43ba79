"""The suppliers for a run that takes no steps, and for an algorithm that overrides ``unroll``."""

import functools

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data.steps import Experience
from alf_lite.engine.loop import LocalSupplier, StepCounts
from alf_lite.engine.protocol import Trainable
from alf_lite.ops import tensors
from alf_lite.ops.sequences import select_rows
from alf_lite.runtime.metrics import EpisodeTracker
from alf_lite.runtime.run import Run
from alf_lite.sources.base import Unroll


class NoSteps(LocalSupplier):
    """For training on a dataset: every iteration gets the same unroll, whose length is 0."""

    def take(self) -> tuple[Unroll, list[StepCounts]]:
        return self._empty, []

    @functools.cached_property
    def _empty(self) -> Unroll:
        return self.example()


class OwnUnroll(LocalSupplier):
    """Trains on what the algorithm's ``unroll`` returns: the base class's steps with changes, or steps of its own."""

    def __init__(self, algorithm: Trainable, run: Run) -> None:
        super().__init__(algorithm, run)
        self._name, self._tracker = f"{type(algorithm).__name__}.unroll", EpisodeTracker()
        # While the override runs: how the iteration wants its steps, and what the base class has collected.
        self._options: tuple[bool, bool, bool] | None = None
        self._collected: list[tuple[Unroll, list[StepCounts]]] = []

    def for_training(
        self, length: int, with_graph: bool, bootstrap: bool = False, complete_episodes: bool = False
    ) -> tuple[Unroll, list[StepCounts]]:
        self._options, self._collected = (with_graph, bootstrap, complete_episodes), []
        try:
            with self._run.active(), torch.set_grad_enabled(with_graph):
                returned = self._algorithm.unroll(length)
        finally:
            self._options = None
        if not isinstance(returned, Experience) or len(self._collected) > 1:
            raise UserError(f"{self._name} must return an Experience, and call super().unroll at most once.")
        graph = returned.rollout_info if with_graph else None
        if with_graph:
            returned = returned._replace(rollout_info=tensors.detach(graph))
        unroll, counts = self._changed(returned, bootstrap) if self._collected else self._written(returned, bootstrap)
        return unroll._replace(train_info=graph), counts

    def unroll(self, length: int) -> tuple[Unroll, list[StepCounts]]:
        if self._options is None:
            return super().unroll(length)
        self._collected.append(self.collect(length, *self._options))
        return self._collected[-1][0], []

    def _changed(self, returned: Experience, bootstrap: bool) -> tuple[Unroll, list[StepCounts]]:
        """A change also reaches the raw steps, which replay stores, where no transformer lies between the two."""
        unroll, counts = self._collected.pop()
        changes = {}
        for field, raw, seen, new in zip(Experience._fields, unroll.raw, unroll.experience, returned, strict=True):
            if raw is seen:
                changes[field] = new
            elif new is not seen and not bootstrap:
                raise UserError(
                    f"{self._name} changed the transformed {field}, but replay stores the raw one. Make that change "
                    "in preprocess_experience."
                )
        return unroll._replace(raw=unroll.raw._replace(**changes), experience=returned), counts

    def _written(self, returned: Experience, bootstrap: bool) -> tuple[Unroll, list[StepCounts]]:
        if len(getattr(self._algorithm.data_transformer, "stages", ())):
            raise UserError(f"{self._name} must call super().unroll, because the data transformers need raw steps.")
        valid = returned.valid.clone() if isinstance(returned.valid, Tensor) else ~returned.is_last()
        valid[-1] &= not bootstrap
        returned = tensors.detach(returned._replace(valid=valid))
        self._tracker.env_steps, steps = 0, returned.time_step()
        episodes = [each for row in range(len(valid)) for each in self._tracker.add(select_rows(steps, row))]
        return Unroll(returned, returned, len(valid)), [StepCounts(self._tracker.env_steps, episodes)]
