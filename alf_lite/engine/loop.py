"""``Engine``: the training loop. A supplier brings unrolls, a source cuts batches, and a learner trains on them."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from alf_lite.capture import traceable
from alf_lite.checks.errors import UserError
from alf_lite.data.steps import Experience
from alf_lite.engine.learner import Learner
from alf_lite.engine.model_changes import ModelChanges
from alf_lite.engine.protocol import Trainable
from alf_lite.engine.suppliers import LocalSupplier, StepCounts, Supplier
from alf_lite.networks.modes import steady
from alf_lite.processes.machine import torch_threads
from alf_lite.replay.trajectories import Arrays
from alf_lite.runtime import summary
from alf_lite.runtime.metrics import Episode, MetricSet
from alf_lite.runtime.run import Run
from alf_lite.sources.base import BatchSource, Unroll
from alf_lite.sources.choosing import source_for

_EPISODES_AVERAGED = 50


class Engine:
    """Trains one algorithm in its run. Acting needs no source and no learner, so ``build`` makes those."""

    def __init__(self, algorithm: Trainable, run: Run, local: LocalSupplier) -> None:
        self.algorithm, self.run, self.local = algorithm, run, local
        self.supplier: Supplier = local
        self.is_built = False
        #: While this is false, the weights are as a whole iteration left them.
        self.is_updating = False
        self.metrics = MetricSet(_EPISODES_AVERAGED, run.env.reward_spec().shape)
        #: Functions that see each finished episode.
        self.observers: list[Callable[[Episode], None]] = [self.metrics.record]
        self.trajectory_observers: list[Callable[[Arrays], None]] = []
        self._store_seconds: float | None = None
        self._suspect = ""
        self._followed: object = None

    def iterate(self) -> int:
        """One iteration; returns the environment steps that it took."""
        run, before = self.run, self.run.env_steps
        run.summary_due = (run.iteration + 1) % run.config.summary_interval == 0 or run.iteration == 0
        # While collecting, other threads would only take cores from the environment's workers.
        with run.active(), torch_threads(1), self._steady_after_changes():
            start = time.perf_counter()
            with run.waiting():
                unroll, counts = self.supplier.take()
            if unroll := self._counted(unroll, counts):
                self.is_updating, collected = True, time.perf_counter()
                with torch_threads(run.config.num_threads), torch.enable_grad(), self._blaming():
                    self.algorithm.train_on(unroll)  # This is the method below, unless it is overridden.
                if summary.should_record_summaries():
                    self._summarize_times(collected - start, time.perf_counter() - collected, counts)
        run.iteration, self.is_updating = run.iteration + 1, False
        run.stopped |= unroll is None and not run.is_signalled()
        return run.env_steps - before

    def train_on(self, unroll: Unroll) -> None:
        source, learner = self.source, self.learner
        if not source.keeps_steps:
            unroll = unroll._replace(experience=learner.preprocess(unroll.experience))
        start = time.perf_counter()
        source.add(unroll)
        self._store_seconds = time.perf_counter() - start
        if learner.takes_plans:
            for plan in source.plans():
                learner.update_from(plan)
        else:
            for batch in source.batches():
                # Only the unroll itself can be trained through the graph that collecting it recorded.
                source.feedback(batch, learner.update(batch, unroll.train_info if batch is unroll.experience else None))
        learner.finish(unroll)

    def unroll(self, length: int) -> Experience:
        """Collect and count that many rows; on-policy, ``rollout_info`` keeps its graph."""
        unroll, counts = self.local.unroll(length)
        self._counted(unroll, counts)
        return unroll.experience._replace(**{} if unroll.train_info is None else {"rollout_info": unroll.train_info})

    def statistics(self) -> dict[str, Any]:
        others = {**self.supplier.statistics(), **self.source.statistics(), **self.learner.losses()}
        return {**self.metrics.results(beside=others), **others}

    def build(self) -> None:
        """Build the parts that train, which refuse what cannot be trained."""
        self.learner = Learner(self.algorithm, self.run, self.source, self.local.capture)
        self.local.needs_graph = lambda: not self.learner.recomputes
        self.local.is_kept = not traceable.is_built_in([self.source, *self.algorithm.modules()])
        self.changes, self.is_built = ModelChanges(self.algorithm), True

    @functools.cached_property
    def source(self) -> BatchSource:
        return source_for(self.algorithm, self.run.config, self.run.env)

    def _counted(self, unroll: Unroll | None, counts: Sequence[StepCounts]) -> Unroll | None:
        """Count what all learners took; returns the unroll only if each of them has one."""
        with self.run.waiting():
            reports = self.run.learners.gather((unroll is not None, counts))
        for steps, episodes, _, trajectories, suspect in (each for _, theirs in reports for each in theirs):
            self._suspect = self._suspect or suspect
            for trajectory, keep in itertools.product(trajectories, self.trajectory_observers):
                keep(trajectory)
            for episode in episodes:
                for observer in self.observers:
                    observer(episode._replace(env_steps=self.run.env_steps + episode.env_steps))
            self.run.env_steps += steps
        return unroll if all(has_one for has_one, _ in reports) else None

    def _steady_after_changes(self) -> contextlib.AbstractContextManager[None]:
        """Follow what has been changed since the last iteration. A capture's snapshot, if there is one, shows that."""
        capture = self.local.capture
        snapshot = capture.snapshot if capture and capture.is_unchanged(self.run) else None
        if (snapshot is None or snapshot is not self._followed) and self.changes.follow():
            self.learner.refuse_idle_settings()
        self._followed = snapshot
        return steady(self.algorithm)

    def _blaming(self) -> contextlib.AbstractContextManager[None]:
        """Once the steps hold something that can ruin the weights, a divergence is reported with that as its cause."""
        return self._blaming_the_suspect() if self._suspect else contextlib.nullcontext()

    @contextlib.contextmanager
    def _blaming_the_suspect(self) -> Iterator[None]:
        try:
            yield
        finally:
            losses = [value for name, value in self.learner.losses().items() if name.startswith("loss/")]
            if not (all(map(math.isfinite, losses)) and all(p.isfinite().all() for p in self.algorithm.parameters())):
                raise UserError(f"training diverged: {self._suspect}")

    def _summarize_times(self, unroll: float, train: float, counts: Sequence[StepCounts]) -> None:
        known = [each.env_seconds for each in counts if each.env_seconds is not None]
        stepping = sum(known) / len(known) if known else None
        times = {"unroll": unroll, "unroll_env_step": stepping, "unroll_store_exp": self._store_seconds, "train": train}
        for name, seconds in times.items():
            if seconds is not None:
                summary.scalar(f"time/{name}", seconds)
