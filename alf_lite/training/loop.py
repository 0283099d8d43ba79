"""``TrainingLoop``: a rollout collects an unroll, a source cuts batches, and a learner trains on them."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch

from alf_lite import summary
from alf_lite.algorithm import Algorithm, run_of
from alf_lite.data_structures import Experience, TimeStep
from alf_lite.errors import UserError
from alf_lite.metrics import MetricSet
from alf_lite.networks.modes import without_regularizers
from alf_lite.sources.base import BatchSource, Origin, Unroll
from alf_lite.sources.choosing import source_for
from alf_lite.system.machine import torch_threads
from alf_lite.training.building import refuse_untrainable
from alf_lite.training.episodes import RolloutStats, TrajectoryRecorder
from alf_lite.training.learner import Learner
from alf_lite.training.lockstep import LockstepRollout
from alf_lite.training.own_unroll import OwnUnroll
from alf_lite.training.restarts import EarlyRestarts
from alf_lite.training.rollout import Rollout
from alf_lite.training.vitals import VitalSigns

if TYPE_CHECKING:
    from alf_lite.training.compiled import Compiler

_EPISODES_AVERAGED = 50


class RolloutSource(Protocol):
    """Collectors in other processes, in place of the loop's own rollout."""

    def collect(self) -> tuple[Unroll | None, list[RolloutStats]]:
        """What to train on next, or ``None`` if nothing more will come; and all the steps taken meanwhile."""

    def statistics(self) -> dict[str, float]: ...


class TrainingLoop:
    """Trains one algorithm in its run. Acting needs no source and no learner, so ``build`` makes those."""

    learner: Learner

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm, self.run, self.is_built = algorithm, run_of(algorithm), False
        self.metrics = MetricSet(_EPISODES_AVERAGED, self.run.env.reward_spec().shape)
        self.collectors: RolloutSource | None = None
        #: If this is a list, the stats of each unroll that has ended an episode are appended, for their reader to take.
        self.finished: list[RolloutStats] | None = None
        self._store_seconds: float | None = None
        self._suspect, self._restarts = "", EarlyRestarts(self.run)
        #: What runs an iteration, and what trains on an unroll: the algorithm's overrides, or else the methods below.
        self.train_iter = self._override("train_iter") or self.iterate
        self._train_on = self._override("train_on") or self.train_on

    def iterate(self) -> int:
        """One iteration; returns the environment steps that it took."""
        run, config = self.build().run, self.run.config
        summaries = config.summary_interval, config.summary_interval_steps
        # Until its steps are counted, this iteration is taken to be as long as the last.
        run.summary_due = (
            run.is_due(*summaries, run.iteration + 1, run.env_steps - run.steps_before) or not run.iteration
        )
        run.steps_before = run.env_steps
        # While collecting, other threads would only take cores from the environment's workers.
        with run.active(), torch_threads(1):
            self.learner.follow_changes()
            with without_regularizers(self.algorithm):
                start = time.perf_counter()
                with run.waiting():
                    unroll, stats = self._collect()
                if unroll := self._counted(unroll, stats):
                    run.is_updating, collected = True, time.perf_counter()
                    run.summary_due |= run.is_due(*summaries, run.iteration + 1)
                    blaming = self._blaming() if self._suspect else contextlib.nullcontext()
                    with torch_threads(run.config.num_threads), torch.enable_grad(), blaming:
                        self._train_on(unroll)
                    if summary.should_record_summaries():
                        self._summarize_times(collected - start, time.perf_counter() - collected, stats)
        run.iteration, run.is_updating = run.iteration + 1, False
        run.stopped |= unroll is None and not run.signalled
        return run.env_steps - run.steps_before

    def train_on(self, unroll: Unroll) -> None:
        source, learner, collected = self.build().source, self.learner, unroll
        if not source.keeps_steps:
            unroll = unroll._replace(experience=learner.preprocess(unroll.experience))
        start = time.perf_counter()
        source.add(unroll)
        self._store_seconds = time.perf_counter() - start
        is_measured = (vitals := self._vitals).before_updates(collected, unroll.experience)
        for plan in source.plans() if learner.cuts_batches else source.batches():
            # Only the unroll itself can be trained through the graph that collecting it recorded.
            learner.last = learner.update(plan, unroll.train_info if plan is unroll.experience else None)
            vitals.updates, vitals.samples = vitals.updates + 1, vitals.samples + learner.last[0].valid.numel()
        if is_measured:
            vitals.after_updates()
        learner.finish(unroll)

    def collect_for_training(self, length: int, with_graph: bool, bootstrap: bool) -> tuple[Unroll, RolloutStats]:
        """Within an iteration, here or in a collector."""
        if self._own_unroll:
            return self._own_unroll.collect(length, with_graph, bootstrap)
        with torch.set_grad_enabled(with_graph):
            if restarts := self._restarts.is_due(self.rollout.tracker.episodes_seen):
                self.rollout.restart()
            unroll = self.rollout.unroll_for_training(length, bootstrap, self.run.config.complete_episodes)
        stats = self.rollout.stats(unroll)
        if restarts:
            return unroll._replace(origins=(Origin(continues=False),)), stats._replace(restarted=True)
        return unroll, stats

    def collect(self, length: int, with_graph: bool, **options: bool) -> tuple[Unroll, RolloutStats]:
        """Outside an iteration: an unroll that the run has not counted. ``options`` are those of ``Rollout.unroll``."""
        with self.run.active(), torch.set_grad_enabled(with_graph), without_regularizers(self.algorithm):
            return (unroll := self.rollout.unroll(length, **options)), self.rollout.stats(unroll)

    @functools.cached_property
    def example(self) -> Unroll:
        """One step whose action is not executed. Only a step of the policy shows which fields it stores."""
        return self.collect(0, with_graph=False, bootstrap=True)[0]

    def statistics(self) -> dict[str, Any]:
        collectors = self.collectors.statistics() if self.collectors else {}
        others = collectors | self.source.statistics() | self.losses_and_vitals() | self.algorithm.describe_training()
        others |= self.algorithm.data_transformer.describe_training()
        return {**self.metrics.results(beside=others), **others}

    def losses_and_vitals(self) -> dict[str, Any]:
        return self.learner.losses() | self._vitals.latest()

    def build(self, outer: Algorithm | None = None) -> "TrainingLoop":
        """Make the parts that train, unless that is done. They refuse what cannot be trained as it is configured."""
        if not self.is_built:
            refuse_untrainable(self.algorithm)
            source, compiler = self.source, self._compiler
            self.learner = compiler.learner(source, outer) if compiler else Learner(self.algorithm, source, outer)
            self._vitals, self.is_built = VitalSigns(self.algorithm, source), True
        return self

    @functools.cached_property
    def source(self) -> BatchSource:
        return source_for(self.algorithm, self.run.config, self.run.env)

    @functools.cached_property
    def rollout(self) -> Rollout:
        env, config = self.run.env, self.run.config
        pauses = getattr(env, "pauses", False)
        kind = LockstepRollout if pauses else Rollout
        rollout = self._compiler.rollout() if self._compiler else kind(env, self.algorithm)
        if config.save_trajectories:
            rollout.recorder = TrajectoryRecorder(config.save_trajectory_infos, pauses)
        return rollout

    # The rest of what an algorithm's own methods call.

    def unroll(self, length: int) -> Experience:
        if not (unroll := self._own_unroll and self._own_unroll.of_the_base_class(length)):
            unroll, stats = self.collect(length, self.algorithm.is_on_policy() and torch.is_grad_enabled())
            self._counted(unroll, [stats])
        return unroll.experience._replace(**{} if unroll.train_info is None else {"rollout_info": unroll.train_info})

    def observe(self, step: TimeStep | Experience) -> None:
        if not self._own_unroll:
            raise UserError(f"{self.algorithm.name}.observe_* is for an override of unroll. The usual one does that.")
        self._own_unroll.observe(step)

    def checkpoint_parts(self, part: str) -> dict[str, Any]:
        if part == "optimizer":
            return {"run": self.run, "metrics": self.metrics}
        return {"buffer": self.source} if self.algorithm.config and self.source.keeps_steps else {}

    def _collect(self) -> tuple[Unroll | None, list[RolloutStats]]:
        algorithm, run, config = self.algorithm, self.run, self.run.config
        if config.dataset or self.source.takes_no_steps:  # Each such iteration gets the same unroll, of length 0.
            return self.example, []
        if self.collectors:
            return self.collectors.collect()
        length, bootstrap = config.unroll_length, not algorithm.uses_replay()
        if bootstrap:  # Nothing keeps the steps of a warm-up, so they are one long unroll.
            missing = config.initial_collect_steps - run.env_steps
            length = max(length, math.ceil(missing / (run.env.batch_size * run.learners.size)))
        with_graph = algorithm.is_on_policy() and not self.learner.recomputes
        unroll, stats = self.collect_for_training(length, with_graph, bootstrap)
        return unroll, [stats]

    def _counted(self, unroll: Unroll | None, stats: Sequence[RolloutStats]) -> Unroll | None:
        """Count what all learners took; returns the unroll only if each of them has one."""
        with (run := self.run).waiting():
            reports = run.learners.gather((unroll is not None, stats))
        for each in (each for _, theirs in reports for each in theirs):
            episodes = [episode._replace(env_steps=run.env_steps + episode.env_steps) for episode in each.episodes]
            for episode in episodes:
                self.metrics.record(episode)
                self.algorithm.data_transformer.observe_episode(episode)
            if self.finished is not None and (episodes or each.trajectories):
                self.finished.append(each._replace(episodes=episodes))
            run.env_steps, self._suspect = run.env_steps + each.steps, self._suspect or each.suspect
        return unroll if all(has_one for has_one, _ in reports) else None

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        """Once the steps hold something that can ruin the weights, a divergence is reported with that as its cause."""
        try:
            yield
        finally:
            losses = [value for name, value in self.learner.losses().items() if name.startswith("loss/")]
            if not (all(map(math.isfinite, losses)) and all(p.isfinite().all() for p in self.algorithm.parameters())):
                raise UserError(f"training diverged: {self._suspect}")

    def _summarize_times(self, unroll: float, train: float, stats: Sequence[RolloutStats]) -> None:
        known = [each.env_seconds for each in stats if each.env_seconds is not None]
        stepping = sum(known) / len(known) if known else None
        times = {"unroll": unroll, "unroll_env_step": stepping, "unroll_store_exp": self._store_seconds, "train": train}
        for name, seconds in times.items():
            if seconds is not None:
                summary.scalar(f"time/{name}", seconds)

    def _override(self, name: str) -> Callable[..., Any] | None:
        method = getattr(self.algorithm, name)
        return None if getattr(method, "__func__", None) is getattr(Algorithm, name) else method

    @functools.cached_property
    def _own_unroll(self) -> OwnUnroll | None:
        return OwnUnroll(self.algorithm, self.rollout) if self._override("unroll") else None

    @functools.cached_property
    def _compiler(self) -> "Compiler | None":
        if not self.run.config.compile:
            return None
        from alf_lite.training.compiled import Compiler  # Only now are the private names of torch looked up.

        return Compiler(self.algorithm)


def loop_of(algorithm: Algorithm) -> TrainingLoop:
    """The algorithm's loop, which this hands to it if it has none yet."""
    if "_loop" not in vars(algorithm):
        vars(algorithm)["_loop"] = TrainingLoop(algorithm)
    return cast(TrainingLoop, algorithm._loop)
