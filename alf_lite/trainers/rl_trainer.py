"""``RLTrainer``: train an algorithm to its budget, with logs, evaluation and checkpoints."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from alf_lite import run
from alf_lite.algorithms.building import build_algorithm
from alf_lite.config import TrainerConfig
from alf_lite.engine.debugging import watching_for_nan
from alf_lite.engine.evaluation import run_episodes
from alf_lite.environments.create import create_environment
from alf_lite.errors import UserError
from alf_lite.machine import generators_kept, torch_threads
from alf_lite.metrics import MetricSet
from alf_lite.replay import TrajectoryWriter
from alf_lite.trainers import run_folder
from alf_lite.trainers.checkpointer import Checkpointer
from alf_lite.trainers.progress import ProgressDisplay
from alf_lite.trainers.seeds import derive_seeds, seed_generators

_CHECKPOINTS_WITH_REPLAY = 2

_log = logging.getLogger(__name__)


class RLTrainer:
    """Builds everything when it is made, so that later gin bindings do not reach it.

    Nothing is written before ``train()``, which resumes from the folder's newest checkpoint.
    """

    def __init__(self, config: TrainerConfig) -> None:
        self._config, self._envs, self._restored = config, contextlib.ExitStack(), False
        folder = run_folder.checkpoint_dir(config.root_dir)
        # A resumed run draws new episodes, not the first ones again.
        train_seed, eval_seed, own_seed = derive_seeds(config.random_seed, 3, max([0, *Checkpointer(folder).steps()]))
        try:
            env = self._create_environment(random_seed=train_seed)
            self._eval_env = (
                self._create_environment(nonparallel=True, random_seed=eval_seed) if config.evaluate else None
            )
            seed_generators(own_seed)
            self._algorithm = build_algorithm(config, env)
            self._run = self._algorithm._loop.run
            self._algorithm.uses_replay()  # Builds the learner, which refuses what cannot be trained.
        except BaseException:
            self._envs.close()
            raise
        self._checkpointer = Checkpointer(folder, algorithm=self._algorithm)

    @staticmethod
    def progress() -> float:
        """The current run's progress, from 0 to 1."""
        return run.current().progress

    def train(self, show_progress: bool = True, on_start: Callable[[], None] | None = None) -> None:
        """Train until a limit is reached, then close the environments.

        Ctrl-C and SIGTERM finish the iteration, save, and raise ``KeyboardInterrupt``. ``on_start`` is
        called once the folder is locked and its checkpoint is known to fit.
        """
        with self._envs, run_folder.locked(self._config.root_dir), self._run.active(), contextlib.ExitStack() as stack:
            if not self._restored:
                self._restore_checkpoint()
            if on_start:
                on_start()
            if self._run.progress >= 1:
                _log.warning(
                    "this run has reached its limit. To go on, raise num_env_steps, num_iterations or max_seconds."
                )
                return
            stack.enter_context(torch_threads(1))
            if self._config.debug:
                stack.enter_context(watching_for_nan(self._algorithm))
            logs = stack.enter_context(contextlib.closing(run_folder.RunLogs(self._run)))
            self._observe_collection(logs, stack)
            returns = self._algorithm.get_step_metrics()[0]
            display = (
                stack.enter_context(contextlib.closing(ProgressDisplay(self._run, returns))) if show_progress else None
            )
            self._iterate(logs, display, stack.enter_context(_stop_requests()))

    def _iterate(self, logs: run_folder.RunLogs, display: ProgressDisplay | None, stop: threading.Event) -> None:
        config, current = self._config, self._run
        current.summaries_enabled = True
        started = time.monotonic() - current.seconds
        saved_share = int(current.progress * config.num_checkpoints + 1e-9)
        while current.progress < 1:
            self._algorithm.train_iter()
            current.seconds = time.monotonic() - started
            finished, stopping = current.progress >= 1, stop.is_set()
            evaluates = self._eval_env is not None and (finished or current.iteration % config.eval_interval == 0)
            if finished or stopping or evaluates or current.iteration % config.summary_interval == 0:
                logs.add_metrics(self._algorithm._loop.metrics.results(), self._evaluate() if evaluates else {})
            share = int(current.progress * config.num_checkpoints + 1e-9)
            if finished or stopping or saved_share < share < config.num_checkpoints:
                saved_share = share
                logs.flush()
                self._save_checkpoint()
            if stopping and not finished:
                raise KeyboardInterrupt(
                    f"saved at iteration {current.iteration}; train on {config.root_dir} again to resume"
                )
            if display:
                display.update()

    def _observe_collection(self, logs: run_folder.RunLogs, stack: contextlib.ExitStack) -> None:
        loop, config = self._algorithm._loop, self._config
        loop.observers.append(logs.add_episode)
        stack.callback(loop.observers.pop)
        if config.save_trajectories:
            writer = TrajectoryWriter(Path(config.root_dir, "trajectories"), config.save_trajectory_infos)
            loop.collector.observers.append(lambda row: writer.add(row.raw, row.policy_step))
            stack.callback(loop.collector.observers.pop)

    def _evaluate(self) -> dict[str, Any]:
        config = self._config
        metrics = MetricSet(config.num_eval_episodes, self._algorithm.reward_spec.shape)
        with generators_kept():
            for episode in run_episodes(
                self._eval_env, self._algorithm, config.epsilon_greedy, config.num_eval_episodes
            ):
                metrics.record(episode)
        return metrics.results()

    def _save_checkpoint(self) -> None:
        for name, parameter in self._algorithm.named_parameters():
            if not parameter.isfinite().all():
                raise UserError(f"training diverged: {name} is not finite. Try a lower learning rate, or --debug.")
        self._checkpointer.save(self._run.iteration)
        earlier = [step for step in self._checkpointer.steps() if step <= self._run.iteration]
        for step in earlier[:-_CHECKPOINTS_WITH_REPLAY]:
            self._checkpointer.remove_replay(step)

    def _restore_checkpoint(self) -> None:
        self._restored = True
        if self._checkpointer.has_checkpoint():
            with self._run.active():
                _log.info("resuming from iteration %d", self._checkpointer.load())

    def _create_environment(
        self, nonparallel: bool = False, random_seed: int | None = None, register: bool = True
    ) -> Any:
        """The training environment or, if ``nonparallel``, the one for evaluation."""
        options: dict[str, Any] = {"batch_size": self._config.num_eval_envs} if nonparallel else {}
        env = create_environment(seed=random_seed, **options, **({"num_workers": 0} if self._config.debug else {}))
        if register:
            self._register_env(env)
        return env

    def _register_env(self, env: Any) -> None:
        """Have ``env`` closed when training ends."""
        self._envs.callback(env.close)


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """An event that the first Ctrl-C or SIGTERM sets; a second one interrupts at once."""
    stop = threading.Event()

    def request(number: int, frame: Any) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, request) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
