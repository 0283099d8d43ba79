"""``OwnUnroll``: the supplier for an algorithm that overrides ``unroll``."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data import nest, specs
from alf_lite.data.steps import STORED_FIELDS, AlgStep, Experience, TimeStep
from alf_lite.engine.arrivals import Arrivals
from alf_lite.engine.bootstrap_row import BootstrapRow, are_equal
from alf_lite.engine.collector import Row
from alf_lite.engine.protocol import Trainable
from alf_lite.engine.suppliers import LocalSupplier, StepCounts
from alf_lite.ops import tensors
from alf_lite.ops.sequences import select_rows
from alf_lite.runtime.run import Run
from alf_lite.sources.base import Unroll


class OwnUnroll(LocalSupplier):
    """Trains on what the algorithm's ``unroll`` returns: the base class's steps with changes, or steps of its own."""

    def __init__(self, algorithm: Trainable, run: Run) -> None:
        super().__init__(algorithm, run)
        self._name = f"{type(algorithm).__name__}.unroll"
        self._arrivals = Arrivals(algorithm.describe_episode, getattr(run.env, "unreported", ()))
        # While the override runs: how the iteration wants its steps, and what the base class has collected.
        self._options: tuple[bool, bool, bool] | None = None
        self._collected: list[tuple[Unroll, list[StepCounts]]] = []
        # What the override has given to ``observe_for_metrics`` and ``observe_for_replay``.
        self._steps: list[TimeStep] = []
        self._rows: list[Experience] = []

    def for_training(
        self, length: int, with_graph: bool, bootstrap: bool = False, complete_episodes: bool = False
    ) -> tuple[Unroll, list[StepCounts]]:
        self._options, self._collected = (with_graph, bootstrap, complete_episodes), []
        self._steps, self._rows = [], []
        watching = self._bootstrap_row.watching() if bootstrap else contextlib.nullcontext()
        try:
            with self._run.active(), torch.set_grad_enabled(with_graph), watching:
                returned = self._algorithm.unroll(length)
        finally:
            self._options = None
        if not isinstance(returned, Experience) or len(self._collected) > 1:
            raise UserError(f"{self._name} must return an Experience, and call super().unroll at most once.")
        if self._collected and (self._steps or self._rows):
            raise UserError(f"{self._name} calls super().unroll, which already observes its steps.")
        if complete_episodes and not self._collected:
            raise UserError(f"{self._name} must call super().unroll for TrainerConfig.complete_episodes to apply.")
        if not self._collected:
            with torch.set_grad_enabled(with_graph):
                return self._written(returned, bootstrap)
        graph = returned.rollout_info if with_graph else None
        if with_graph:
            returned = returned._replace(rollout_info=tensors.detach(graph))
        unroll, counts = self._changed(returned, bootstrap)
        return unroll._replace(train_info=graph), counts

    def unroll(self, length: int) -> tuple[Unroll, list[StepCounts]]:
        if self._options is None:
            return super().unroll(length)
        self._collected.append(self.collect(length, *self._options))
        return self._collected[-1][0], []

    def observe_for_metrics(self, time_step: TimeStep) -> None:
        if self._options:
            self._steps.append(self._kept(time_step.untransformed or time_step))

    def observe_for_replay(self, experience: Experience) -> None:
        if self._options:
            self._rows.append(self._kept(experience))

    @functools.cached_property
    def _bootstrap_row(self) -> BootstrapRow:
        return BootstrapRow(self._algorithm, self._run.env, self._kept)

    def _kept(self, values: Any) -> Any:
        """A copy, because an environment may write its next step into the same tensors."""

        def copied(leaf: Any) -> Any:
            is_ours = isinstance(leaf, Tensor | torch.distributions.Distribution)
            return tensors.map_tensors(lambda each: each.detach().to(device, copy=True), leaf) if is_ours else leaf

        device = self._algorithm.device
        return nest.map_structure(copied, values)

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
        """Whatever the override did not observe is taken from the rows that it returned."""
        if getattr(self._run.env, "pauses", False):
            raise UserError(
                f"{self._name} steps a simulator that pauses between episodes. Call super().unroll, which leaves the "
                "pauses out, or use the autoreset mode NEXT_STEP."
            )
        seen = _with_valid(returned)
        raw = _with_valid(tensors.stack(self._rows)) if self._rows else tensors.detach(seen)
        if len(getattr(self._algorithm.data_transformer, "stages", ())):
            self._refuse_transformed(raw, seen)
        first = int(bootstrap and not self._rows and self._bootstrap_row.opens_with_a_repeat())
        self._count(select_rows(raw, slice(first, None)))
        length = len(raw.valid)
        if bootstrap:
            raw, seen = self._bootstrap_row.added(raw, seen)
            if len(seen.valid) < 2:
                raise UserError(
                    f"{self._name} returned one row, which only bootstraps. Raise TrainerConfig.unroll_length."
                )
            raw, seen, length = _closed(raw), _closed(seen), min(length, len(seen.valid) - 1)
        graph = seen.rollout_info if torch.is_grad_enabled() else None
        unroll = Unroll(raw, tensors.detach(seen), length, graph)
        return unroll, self._counts(self._arrivals, unroll)

    def _count(self, raw: Experience) -> None:
        rows = [select_rows(raw, row) for row in range(len(raw.valid))] if self._recorder or not self._steps else []
        steps = self._steps or [row.time_step() for row in rows]
        for step in steps:
            self._arrivals.add(step)
        self._arrivals.settle()
        if self._recorder:
            infos = [step.env_info for step in steps] if len(steps) == len(rows) else [()] * len(rows)
            for row, info in zip(rows, infos, strict=True):
                step = row.time_step()._replace(env_info=info)
                self._recorder(Row(step, step, row.state, AlgStep(row.action, (), row.rollout_info)))

    @torch.no_grad()
    def _refuse_transformed(self, raw: Experience, seen: Experience) -> None:
        """Replay would transform such rows a second time, and a normaliser would learn from its own output."""
        algorithm, env = self._algorithm, self._run.env
        given, returned = (select_rows(each.time_step(), -1) for each in (raw, seen))
        if self._rows and not specs.mismatches(given.observation, env.observation_spec(), (env.batch_size,), ""):
            expected, _ = algorithm.transform_timestep(given, algorithm.get_initial_transform_state(env.batch_size))
            fields = zip(given[STORED_FIELDS], returned[STORED_FIELDS], expected[STORED_FIELDS], strict=True)
            if all(are_equal(own, wanted) or not are_equal(own, theirs) for own, theirs, wanted in fields):
                return
        raise UserError(
            f"with data transformers, {self._name} must return the steps that transform_timestep gives, and pass the "
            "untransformed ones to observe_for_replay."
        )


def _with_valid(rows: Experience) -> Experience:
    return rows if isinstance(rows.valid, Tensor) else rows._replace(valid=~rows.is_last())


def _closed(rows: Experience) -> Experience:
    return rows._replace(valid=torch.cat([rows.valid[:-1], torch.zeros_like(rows.valid[-1:])]))
