"""``TrainingLoop``: collect, count, learn."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from alf_lite.engine.collector import Collector, Unroll
from alf_lite.engine.protocol import Policy
from alf_lite.processes.machine import torch_threads
from alf_lite.runtime.metrics import Episode, MetricSet
from alf_lite.runtime.run import Run

_EPISODES_AVERAGED = 50


class Tally(NamedTuple):
    """The steps that an unroll took, and the episodes that ended in it, timed from its start."""

    steps: int
    episodes: list[Episode]


class Supplier(Protocol):
    """Collectors in other processes."""

    def take(self) -> tuple[Unroll | None, list[Tally]]:
        """What to train on next, or ``None`` once they have all stopped; and all that they did meanwhile."""

    def statistics(self) -> dict[str, float]: ...


class TrainingLoop:
    """The collector and metrics of the algorithm that owns a run's environment."""

    def __init__(self, policy: Policy, run: Run) -> None:
        self._policy, self.run = policy, run
        self.metrics = MetricSet(_EPISODES_AVERAGED, run.env.reward_spec().shape)
        #: Each is called with every finished episode.
        self.observers: list[Callable[[Episode], None]] = [self.metrics.record]
        self.supplier: Supplier | None = None

    @functools.cached_property
    def collector(self) -> Collector:
        return Collector(self.run.env, self._policy, compile=self.run.config.compile)

    def collect(
        self, length: int, with_graph: bool, bootstrap: bool = False, complete_episodes: bool = False
    ) -> tuple[Unroll, Tally]:
        """An unroll that the run has not counted yet."""
        collector, first_id = self.collector, self.run.share.rank * self.run.env.batch_size
        collector.tracker.env_steps = 0
        with self.run.active(), torch.set_grad_enabled(with_graph):
            unroll = collector.unroll(length, bootstrap, complete_episodes)
        episodes = [episode._replace(env_id=first_id + episode.env_id) for episode in collector.episodes]
        collector.episodes.clear()
        return unroll, Tally(collector.tracker.env_steps, episodes)

    def unroll(self, length: int, with_graph: bool, bootstrap: bool = False, complete_episodes: bool = False) -> Unroll:
        unroll, tally = self.collect(length, with_graph, bootstrap, complete_episodes)
        self._count(unroll, [tally])
        return unroll

    def iterate(self, algorithm: Any) -> int:
        """One iteration; returns the environment steps that it took."""
        run, before = self.run, self.run.env_steps
        run.summary_due = (run.iteration + 1) % run.config.summary_interval == 0 or run.iteration == 0
        # While collecting, other threads would only take cores from the environment's workers.
        with run.active(), torch_threads(1):
            unroll = self._count(*self.supplier.take()) if self.supplier else self._own_unroll(algorithm)
            if unroll:
                with torch_threads(run.config.num_threads), torch.enable_grad():
                    algorithm.train_on(unroll)
        run.iteration += 1
        run.exhausted = unroll is None
        return run.env_steps - before

    def _own_unroll(self, algorithm: Any) -> Unroll:
        run, config = self.run, self.run.config
        keeps_steps, length = algorithm.uses_replay(), config.unroll_length
        if not keeps_steps:
            missing = config.initial_collect_steps - run.env_steps
            length = max(length, math.ceil(missing / (run.env.batch_size * run.learners.size)))
        return self.unroll(length, algorithm.is_on_policy(), not keeps_steps, config.complete_episodes)

    def _count(self, unroll: Unroll | None, tallies: Sequence[Tally]) -> Unroll | None:
        """Count what all learners took; returns the unroll only if each of them has one."""
        reports = self.run.learners.gather((unroll is not None, tallies))
        for steps, episodes in (tally for _, theirs in reports for tally in theirs):
            for episode in episodes:
                for observer in self.observers:
                    observer(episode._replace(env_steps=self.run.env_steps + episode.env_steps))
            self.run.env_steps += steps
        return unroll if all(has_one for has_one, _ in reports) else None
