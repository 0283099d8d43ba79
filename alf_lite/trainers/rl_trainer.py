"""``RLTrainer``: train an algorithm to its budget, with logs, evaluation and checkpoints."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from alf_lite.algorithms.building import build_algorithm
from alf_lite.checks.errors import UserError
from alf_lite.engine.debugging import watching_for_nan
from alf_lite.engine.evaluation import check_same_task, run_episodes
from alf_lite.environments.create import create_environment
from alf_lite.processes.learners import Learners, Share
from alf_lite.processes.machine import Generators, torch_threads
from alf_lite.processes.seeds import derive_seeds, seed_generators
from alf_lite.replay import TrajectoryWriter
from alf_lite.runtime import run
from alf_lite.runtime.metrics import MetricSet
from alf_lite.settings.trainer_config import TrainerConfig
from alf_lite.trainers import run_folder
from alf_lite.trainers.checkpointer import Checkpointer
from alf_lite.trainers.progress import ProgressDisplay
from alf_lite.trainers.saving import Saver
from alf_lite.trainers.signals import stop_requests

_log = logging.getLogger(__name__)


class RLTrainer:
    """Builds everything when it is made, so that later gin bindings do not reach it.

    Nothing is written before training starts, which resumes from the folder's newest checkpoint. With
    a ``root_dir`` of ``None``, nothing is written at all.
    """

    def __init__(self, config: TrainerConfig) -> None:
        if config.debug:
            config.collectors, config.compile = None, False
        self._config, self._envs, self._restored = config, contextlib.ExitStack(), False
        self._folder = run_folder.checkpoint_dir(config.root_dir) if config.root_dir else None
        self._logs: run_folder.RunLogs | None = None
        learners, count = Learners(config.data_parallel), config.collectors.count if config.collectors else 1
        self._share = Share(learners.rank * count, learners.size * count)
        # A resumed run draws new episodes, not the first ones again.
        resumed_at = max([0, *(Checkpointer(self._folder).steps() if self._folder else ())])
        seeds = derive_seeds(config.random_seed, 3 * learners.size, resumed_at)
        train_seed, eval_seed, own_seed = seeds[3 * learners.rank :][:3]
        if config.collectors:
            alone = dataclasses.replace(config, collectors=None)
            make_environment = functools.partial(_environment_of, type(self), alone)
            self._start_collectors = config.collectors.prepare(config, make_environment)
        try:
            env = self._create_environment(random_seed=train_seed)
            evaluates = config.evaluate and learners.rank == 0
            self._eval_env = self._create_environment(nonparallel=True, random_seed=eval_seed) if evaluates else None
            if self._eval_env is not None:
                check_same_task(env, self._eval_env)
            seed_generators(own_seed)
            self._algorithm = build_algorithm(config, env)
            self._run = self._algorithm._loop.run
            self._algorithm.uses_replay()  # Builds the learner, which refuses what cannot be trained.
        except BaseException:
            self._envs.close()
            raise

    @staticmethod
    def progress() -> float:
        """The current run's progress, from 0 to 1."""
        return run.current().progress

    def train(self, show_progress: bool = True, on_start: Callable[[], None] | None = None) -> None:
        """Train until a limit is reached, then close the environments.

        Ctrl-C and SIGTERM finish the iteration, save, and raise ``KeyboardInterrupt``. ``on_start`` is
        called once the folder is locked and its checkpoint is known to fit.
        """
        current = self._run
        with self.started(on_start), current.active(), contextlib.ExitStack() as stack:
            if current.progress >= 1:
                _log.warning(
                    "this run has reached its limit. To go on, raise num_env_steps, num_iterations or max_seconds."
                )
                return
            display = None
            if show_progress and current.learners.rank == 0:
                display = ProgressDisplay(current, self._algorithm.get_step_metrics()[0])
                stack.callback(display.close)
            stop = stack.enter_context(stop_requests())
            while current.progress < 1:
                if self._iterate(stop.is_set) and current.progress < 1:
                    raise KeyboardInterrupt(
                        f"saved at iteration {current.iteration}; train on {self._config.root_dir} again to resume"
                    )
                if display:
                    display.update()

    @contextlib.contextmanager
    def started(self, on_start: Callable[[], None] | None = None) -> Iterator[None]:
        """Hold the folder, resume, and start any collectors, for a loop of your own over ``train_iter``."""
        config, current = self._config, self._run
        folder = config.root_dir if current.learners.rank == 0 else None
        with self._envs, contextlib.ExitStack() as stack:
            if folder:
                stack.enter_context(run_folder.locked(folder))
            if not self._restored:
                self._restore_checkpoint()
            self._check_replay()
            self._agree_on_start()
            if on_start and current.learners.rank == 0:
                on_start()
            if current.progress < 1:
                if folder:
                    self._open_folder(folder, stack)
                if config.debug:
                    stack.enter_context(watching_for_nan(self._algorithm))
                if config.collectors:
                    self._algorithm._loop.supplier = fleet = self._start_collectors(self._algorithm)
                    stack.callback(fleet.close)
            self._started_at = time.monotonic() - current.seconds
            yield

    def train_iter(self) -> None:
        """Within ``started()``: one iteration, and the logs, evaluation and checkpoint that are due after it.

        The time between calls does not count in ``seconds``: other trainers may have had it.
        """
        self._started_at = time.monotonic() - self._run.seconds
        self._iterate(lambda: False)

    def save(self) -> None:
        """Within ``started()``: write a checkpoint now, unless this iteration has one."""
        if self._logs:
            self._saver.save()

    def metrics(self) -> dict[str, Any]:
        """Within ``started()``: a line of ``metrics.jsonl`` as of now, evaluated if the config evaluates."""
        return run_folder.metrics_line(self._run, self._training_results(), self._evaluate())

    def close(self) -> None:
        """Close the environments of a trainer that will not be started."""
        self._envs.close()

    def _iterate(self, is_stopping: Callable[[], bool]) -> bool:
        config, current = self._config, self._run
        with current.active(), torch_threads(1):
            self._algorithm.train_iter()
            # Learners must reach their limit, and stop, at the same iteration.
            views = current.learners.gather((time.monotonic() - self._started_at, is_stopping()))
            current.seconds, stopping = views[0][0], any(stops for _, stops in views)
            ending = current.progress >= 1
            evaluates = self._eval_env is not None and (ending or current.iteration % config.eval_interval == 0)
            if self._logs:
                if ending or stopping or evaluates or current.iteration % config.summary_interval == 0:
                    self._logs.add_metrics(self._training_results(), self._evaluate() if evaluates else {})
                self._saver.save() if stopping else self._saver.save_if_due()
        return stopping

    def _check_replay(self) -> None:
        """Only a step of the policy shows which fields it stores, so try one, without executing its action."""
        if self._run.iteration and (replay := self._algorithm._replay_source):
            replay.prepare(self._algorithm._loop.collect(0, with_graph=False, bootstrap=True)[0].raw)

    def _agree_on_start(self) -> None:
        """Every learner starts from the first one's weights."""
        learners = self._run.learners
        if learners.size > 1:
            if len(set(learners.gather(self._run.iteration))) > 1:
                raise UserError(
                    f"the learners see different checkpoints. Put {self._config.root_dir} on a shared disk."
                )
            weights = None if learners.rank else self._algorithm.state_dict()
            self._algorithm.load_state_dict(learners.gather(weights)[0])

    def _open_folder(self, folder: str, stack: contextlib.ExitStack) -> None:
        loop, config = self._algorithm._loop, self._config
        self._logs = logs = stack.enter_context(contextlib.closing(run_folder.RunLogs(folder, self._run)))
        self._saver = Saver(run_folder.checkpoint_dir(folder), self._algorithm, self._run, logs.flush)
        loop.observers.append(logs.add_episode)
        stack.callback(loop.observers.pop)
        if config.save_trajectories:
            writer = TrajectoryWriter(Path(folder, "trajectories"), config.save_trajectory_infos)
            loop.collector.observers.append(lambda row: writer.add(row.raw, row.policy_step))
            stack.callback(loop.collector.observers.pop)

    def _training_results(self) -> dict[str, Any]:
        loop, replay = self._algorithm._loop, self._algorithm._replay_source
        return {
            **loop.metrics.results(),
            **(loop.supplier.statistics() if loop.supplier else {}),
            **({"replay_ratio": replay.ratio} if replay and not self._config.whole_replay_buffer_training else {}),
        }

    def _evaluate(self) -> dict[str, Any]:
        config = self._config
        if self._eval_env is None:
            return {}
        metrics = MetricSet(config.num_eval_episodes, self._algorithm.reward_spec.shape)
        with self._run.active(), Generators():
            for episode in run_episodes(
                self._eval_env, self._algorithm, config.epsilon_greedy, config.num_eval_episodes
            ):
                metrics.record(episode)
        return metrics.results()

    def _restore_checkpoint(self) -> None:
        self._restored = True
        if self._folder and (checkpointer := Checkpointer(self._folder, algorithm=self._algorithm)).has_checkpoint():
            with self._run.active():
                _log.info("resuming from iteration %d", checkpointer.load())

    def _create_environment(
        self, nonparallel: bool = False, random_seed: int | None = None, register: bool = True
    ) -> Any:
        """The training environment or, if ``nonparallel``, the one for evaluation.

        A collector calls this too, on a trainer that has only its ``_config`` and its ``_share``.
        """
        options: dict[str, Any] = {"batch_size": self._config.num_eval_envs} if nonparallel else {"share": self._share}
        env = create_environment(seed=random_seed, **options, **({"num_workers": 0} if self._config.debug else {}))
        if register:
            self._register_env(env)
        return env

    def _register_env(self, env: Any) -> None:
        """Have ``env`` closed when training ends."""
        self._envs.callback(env.close)


def _environment_of(kind: type[RLTrainer], config: TrainerConfig, seed: int, share: Share) -> Any:
    trainer = kind.__new__(kind)
    trainer._config, trainer._share, trainer._envs = config, share, contextlib.ExitStack()
    return trainer._create_environment(random_seed=seed, register=False)
