"""Suppliers: where an engine's unrolls come from."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from alf_lite.capture import traceable
from alf_lite.data.steps import TimeStep
from alf_lite.engine.arrivals import Arrivals
from alf_lite.engine.captured_collector import CapturedCollector
from alf_lite.engine.collector import Collector
from alf_lite.engine.lockstep import LockstepCollector
from alf_lite.engine.program import Capture
from alf_lite.engine.protocol import Trainable
from alf_lite.engine.trajectories import TrajectoryRecorder
from alf_lite.networks.modes import steady
from alf_lite.ops import tensors
from alf_lite.replay.trajectories import Arrays
from alf_lite.runtime.metrics import Episode
from alf_lite.runtime.run import Run
from alf_lite.sources.base import Unroll


class StepCounts(NamedTuple):
    """The steps that an unroll took, and the episodes that ended in it, timed from its start."""

    steps: int
    episodes: list[Episode]
    #: The time that the environment took, where that is known.
    env_seconds: float | None = None
    #: With ``save_trajectories``, the steps of those episodes.
    trajectories: Sequence[Arrays] = ()
    #: What in these steps is to blame if training diverges.
    suspect: str = ""


class Supplier(Protocol):
    """Where unrolls come from: this process, collectors in others, or nowhere."""

    def take(self) -> tuple[Unroll | None, list[StepCounts]]:
        """What to train on next, or ``None`` if nothing more will come; and all the steps taken meanwhile."""

    def statistics(self) -> dict[str, float]:
        """Further entries for ``metrics.jsonl``."""


class LocalSupplier:
    """Unrolls of the run's own environment."""

    def __init__(self, algorithm: Trainable, run: Run) -> None:
        self._algorithm, self._run = algorithm, run
        #: Whether an on-policy update goes through the graph of its rollout.
        self.needs_graph: Callable[[], bool] = lambda: True
        #: Whether anything may hold on to an unroll after its iteration.
        self.is_kept = True
        self._reads_infos = not traceable.is_built_in(algorithm.modules())
        self._pauses, config = getattr(run.env, "pauses", False), run.config
        self._recorder = (
            TrajectoryRecorder(config.save_trajectory_infos, self._pauses) if config.save_trajectories else None
        )

    @functools.cached_property
    def capture(self) -> Capture | None:
        algorithm, config = self._algorithm, self._run.config

        def settings() -> list[Any]:
            return [config, *(each for rule in algorithm.update_rules() for each in rule.lineage())]

        return Capture(algorithm, config.compile, settings) if config.compile else None

    @functools.cached_property
    def collector(self) -> Collector:
        env, algorithm = self._run.env, self._algorithm
        if self._pauses:
            collector: Collector = LockstepCollector(env, algorithm, None, algorithm.uses_replay(), self.capture)
        else:
            collector = CapturedCollector(env, algorithm, self.capture) if self.capture else Collector(env, algorithm)
        collector.observers += [self._recorder] if self._recorder else []
        return collector

    def take(self) -> tuple[Unroll | None, list[StepCounts]]:
        algorithm, run, config = self._algorithm, self._run, self._run.config
        if self.capture:  # Whether the rollout records its graph depends on this.
            self.capture.check(run)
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
        collector = self.collector
        seconds, collector.env_seconds = collector.env_seconds, 0.0
        return unroll, self._counts(collector, unroll, seconds, collector.current)

    def _counts(
        self,
        counter: Collector | Arrivals,
        unroll: Unroll,
        env_seconds: float | None = None,
        current: TimeStep | None = None,
    ) -> list[StepCounts]:
        """Takes what has been counted since the last call."""
        episodes = []
        if counter.episodes:
            first_id = self._run.share.rank * self._run.env.batch_size
            episodes = [episode._replace(env_id=first_id + episode.env_id) for episode in counter.episodes]
            counter.episodes.clear()
        steps, counter.tracker.env_steps = counter.tracker.env_steps, 0
        trajectories = self._recorder.finished(current) if self._recorder else ()
        suspect = counter.suspect_in(unroll.experience, self._reads_infos)
        return [StepCounts(steps, episodes, env_seconds, trajectories, suspect)]


class NoSteps(LocalSupplier):
    """For training on a dataset: every iteration gets the same unroll, whose length is 0."""

    def take(self) -> tuple[Unroll, list[StepCounts]]:
        return self._empty, []

    @functools.cached_property
    def _empty(self) -> Unroll:
        return self.example()
