"""``Engine``: the training loop. A supplier brings unrolls, a source cuts batches, and a learner trains on them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from alf_lite.capture import traceable
from alf_lite.data.steps import Experience
from alf_lite.engine.captured_collector import CapturedCollector
from alf_lite.engine.collector import Collector
from alf_lite.engine.learner import Learner
from alf_lite.engine.program import Capture
from alf_lite.engine.protocol import Trainable
from alf_lite.networks.modes import steady
from alf_lite.ops import tensors
from alf_lite.processes.machine import torch_threads
from alf_lite.runtime.metrics import Episode, MetricSet
from alf_lite.runtime.run import Run
from alf_lite.sources.base import BatchSource, Unroll
from alf_lite.sources.choosing import source_for

_EPISODES_AVERAGED = 50


class StepCounts(NamedTuple):
    """The steps that an unroll took, and the episodes that ended in it, timed from its start."""

    steps: int
    episodes: list[Episode]


class Supplier(Protocol):
    """Where unrolls come from: this process, collectors in others, or nowhere."""

    def take(self) -> tuple[Unroll | None, list[StepCounts]]:
        """What to train on next, or ``None`` if nothing more will come; and all the steps taken meanwhile."""

    def statistics(self) -> dict[str, float]:
        """Further entries for ``metrics.jsonl``."""


class Engine:
    """Trains one algorithm in its run. Acting needs no source and no learner, so ``build`` makes those."""

    def __init__(self, algorithm: Trainable, run: Run, local: "LocalSupplier") -> None:
        self.algorithm, self.run, self.local = algorithm, run, local
        self.supplier: Supplier = local
        self.is_built = False
        #: While this is false, the weights are as a whole iteration left them.
        self.is_updating = False
        self.metrics = MetricSet(_EPISODES_AVERAGED, run.env.reward_spec().shape)
        #: Functions that see each finished episode.
        self.observers: list[Callable[[Episode], None]] = [self.metrics.record]

    def iterate(self) -> int:
        """One iteration; returns the environment steps that it took."""
        run, before = self.run, self.run.env_steps
        run.summary_due = (run.iteration + 1) % run.config.summary_interval == 0 or run.iteration == 0
        # While collecting, other threads would only take cores from the environment's workers.
        with run.active(), torch_threads(1), steady(self.algorithm):
            unroll = self._counted(*self.supplier.take())
            if unroll:
                self.is_updating = True
                with torch_threads(run.config.num_threads), torch.enable_grad():
                    self.algorithm.train_on(unroll)  # This is the method below, unless it is overridden.
        run.iteration, self.is_updating = run.iteration + 1, False
        run.stopped |= unroll is None
        return run.env_steps - before

    def train_on(self, unroll: Unroll) -> None:
        source, learner = self.source, self.learner
        if not source.keeps_steps:
            unroll = unroll._replace(experience=learner.preprocess(unroll.experience))
        source.add(unroll)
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
        parts = self.metrics.results(), self.supplier.statistics(), self.source.statistics(), self.learner.losses()
        return {name: value for part in parts for name, value in part.items()}

    def build(self) -> None:
        """Build the parts that train, which refuse what cannot be trained."""
        self.learner = Learner(self.algorithm, self.run.config, self.source, self.local.capture)
        self.local.needs_graph = lambda: not self.learner.recomputes
        self.local.is_kept = not traceable.is_built_in([self.source, *self.algorithm.modules()])
        self.is_built = True

    @functools.cached_property
    def source(self) -> BatchSource:
        return source_for(self.algorithm, self.run.config, self.run.env)

    def _counted(self, unroll: Unroll | None, counts: Sequence[StepCounts]) -> Unroll | None:
        """Count what all learners took; returns the unroll only if each of them has one."""
        reports = self.run.learners.gather((unroll is not None, counts))
        for steps, episodes in (each for _, theirs in reports for each in theirs):
            for episode in episodes:
                for observer in self.observers:
                    observer(episode._replace(env_steps=self.run.env_steps + episode.env_steps))
            self.run.env_steps += steps
        return unroll if all(has_one for has_one, _ in reports) else None


class LocalSupplier:
    """Unrolls of the run's own environment."""

    def __init__(self, algorithm: Trainable, run: Run) -> None:
        self._algorithm, self._run = algorithm, run
        #: Whether an on-policy update goes through the graph of its rollout.
        self.needs_graph: Callable[[], bool] = lambda: True
        #: Whether anything may hold on to an unroll after its iteration.
        self.is_kept = True

    @functools.cached_property
    def capture(self) -> Capture | None:
        algorithm, config = self._algorithm, self._run.config
        return Capture(algorithm, config.compile, [config, *algorithm.update_rules()]) if config.compile else None

    @functools.cached_property
    def collector(self) -> Collector:
        env, algorithm = self._run.env, self._algorithm
        return CapturedCollector(env, algorithm, self.capture) if self.capture else Collector(env, algorithm)

    def take(self) -> tuple[Unroll | None, list[StepCounts]]:
        algorithm, run, config = self._algorithm, self._run, self._run.config
        length, bootstrap = config.unroll_length, not algorithm.uses_replay()
        if bootstrap:  # Nothing keeps the steps of a warm-up, so they are one long unroll.
            missing = config.initial_collect_steps - run.env_steps
            length = max(length, math.ceil(missing / (run.env.batch_size * run.learners.size)))
        return self.for_training(
            length, algorithm.is_on_policy() and self.needs_graph(), bootstrap, config.complete_episodes
        )

    def statistics(self) -> dict[str, float]:
        return {}

    def unroll(self, length: int) -> tuple[Unroll, list[StepCounts]]:
        """What ``Algorithm.unroll`` collects."""
        return self.collect(length, self._algorithm.is_on_policy() and torch.is_grad_enabled())

    def example(self) -> Unroll:
        """One row whose action is not executed. Only a step of the policy shows which fields it stores."""
        return self.collect(0, with_graph=False, bootstrap=True)[0]

    def collect(
        self, length: int, with_graph: bool, bootstrap: bool = False, complete_episodes: bool = False
    ) -> tuple[Unroll, list[StepCounts]]:
        """An unroll that the run has not counted yet."""
        with self._run.active(), torch.set_grad_enabled(with_graph), steady(self._algorithm):
            return self._with_counts(self.collector.unroll(length, bootstrap, complete_episodes))

    def for_training(
        self, length: int, with_graph: bool, bootstrap: bool = False, complete_episodes: bool = False
    ) -> tuple[Unroll, list[StepCounts]]:
        """The same, within an iteration; a subclass may put the algorithm's own ``unroll`` here."""
        collector = self.collector
        if with_graph or complete_episodes or not isinstance(collector, CapturedCollector):
            return self.collect(length, with_graph, bootstrap, complete_episodes)
        with torch.no_grad():
            unroll = collector.unroll_in_place(length, bootstrap)
        if self.is_kept and collector.is_fixed:
            raw, experience = tensors.map_tensors(torch.clone, unroll[:2])
            unroll = unroll._replace(raw=raw, experience=experience)
        return self._with_counts(unroll)

    def _with_counts(self, unroll: Unroll) -> tuple[Unroll, list[StepCounts]]:
        collector, episodes = self.collector, []
        if collector.episodes:
            first_id = self._run.share.rank * self._run.env.batch_size
            episodes = [episode._replace(env_id=first_id + episode.env_id) for episode in collector.episodes]
            collector.episodes.clear()
        steps, collector.tracker.env_steps = collector.tracker.env_steps, 0
        return unroll, [StepCounts(steps, episodes)]
