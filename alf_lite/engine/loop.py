"""``TrainingLoop``: collect, count, learn."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from alf_lite.engine.collector import Collector, Unroll
from alf_lite.engine.protocol import Policy
from alf_lite.machine import torch_threads
from alf_lite.metrics import Episode, MetricSet
from alf_lite.run import Run

_EPISODES_AVERAGED = 50


class TrainingLoop:
    """The collector and metrics of the algorithm that owns a run's environment."""

    def __init__(self, policy: Policy, run: Run) -> None:
        self._policy, self.run = policy, run
        self.metrics = MetricSet(_EPISODES_AVERAGED, run.env.reward_spec().shape)
        #: Each is called with every finished episode.
        self.observers: list[Callable[[Episode], None]] = [self.metrics.record]

    @functools.cached_property
    def collector(self) -> Collector:
        return Collector(self.run.env, self._policy)

    def unroll(self, length: int, with_graph: bool, bootstrap: bool = False, complete_episodes: bool = False) -> Unroll:
        run, collector = self.run, self.collector
        collector.tracker.env_steps = run.env_steps
        with run.active(), torch.set_grad_enabled(with_graph):
            unroll = collector.unroll(length, bootstrap, complete_episodes)
        run.env_steps = collector.tracker.env_steps
        for episode in collector.episodes:
            for observer in self.observers:
                observer(episode)
        collector.episodes.clear()
        return unroll

    def iterate(self, algorithm: Any) -> int:
        """One iteration; returns the environment steps that it took."""
        run, config, before = self.run, self.run.config, self.run.env_steps
        run.summary_due = (run.iteration + 1) % config.summary_interval == 0 or run.iteration == 0
        keeps_steps, length = algorithm.uses_replay(), config.unroll_length
        if not keeps_steps:
            length = max(length, math.ceil((config.initial_collect_steps - before) / run.env.batch_size))
        # While collecting, other threads would only take cores from the environment's workers.
        with run.active(), torch_threads(1):
            unroll = self.unroll(length, algorithm.is_on_policy(), not keeps_steps, config.complete_episodes)
            with torch_threads(config.num_threads):
                algorithm.train_on(unroll)
        run.iteration += 1
        return run.env_steps - before
