"""``RLTrainer``: build a run, resume it, and train it until a limit is reached."""

import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from alf_lite.algorithm import Algorithm
from alf_lite.callbacks.callback import Callback, checked
from alf_lite.config import choices, gin_state, record
from alf_lite.config.conf import Conf, refuse_missing
from alf_lite.config.trainer_config import TrainerConfig, anchor_paths, num_collectors
from alf_lite.environments.access import TrainingEnvironments
from alf_lite.environments.create import create_environment, has_no_environment, make_environment
from alf_lite.errors import UserError, message_of
from alf_lite.storage import run_folder
from alf_lite.storage.checkpointer import Checkpointer
from alf_lite.storage.rewinding import rewind
from alf_lite.storage.starting import start_from
from alf_lite.storage.stored_specs import SpacesAlone, check_actions
from alf_lite.system.learners import LearnerGroup, Share
from alf_lite.system.machine import torch_threads
from alf_lite.system.seeds import ForkedGenerators, derive_seeds, seed_generators
from alf_lite.trainer.checkpointing import Saver, join_learners, metric_to_maximise, resume
from alf_lite.trainer.findings import warn_of_exceeded_limits
from alf_lite.trainer.logging import Reporter, RunLogger, reporting_a_full_disk
from alf_lite.trainer.progress import ProgressDisplay, ProgressMethod
from alf_lite.trainer.signals import stop_requests
from alf_lite.training.building import build_algorithm
from alf_lite.training.debug import watching_for_nan
from alf_lite.training.evaluation import check_same_task, run_episodes
from alf_lite.training.loop import loop_of

_log = logging.getLogger(__name__)


class RLTrainer:
    """Builds everything when it is made, so that later gin bindings do not reach it.

    Nothing is written before training starts, which resumes from the folder's newest checkpoint. With
    a ``root_dir`` of ``None``, nothing is written at all.

    Args:
        config: what to train, for how long, and where to write.
    """

    algorithm: Algorithm
    #: The training environments, whose ``call``, ``get_attr`` and ``set_attr`` reach workers and collectors.
    env: TrainingEnvironments
    #: The same for evaluation's environments, which are separate; ``None`` if this trainer does not evaluate.
    eval_env: TrainingEnvironments | None
    #: ``progress()`` runs from 0 to 1: of this trainer's run or, called on the class, of the current run.
    progress = ProgressMethod()
    #: Whether the latest iteration's metrics and evaluation were begun and not finished. ``train`` starts with those.
    owes_report = False
    #: The environment steps of that iteration.
    owed_steps = 0

    def __init__(self, config: TrainerConfig) -> None:
        refuse_missing()
        if hasattr(self, "_create_environment"):
            raise UserError("RLTrainer has no _create_environment to override. Set TrainerConfig.environment_ctor.")
        learners = LearnerGroup(config.data_parallel, config.device)
        seed = learners.gather(secrets.randbelow(2**31) if config.random_seed is None else config.random_seed)[0]
        conf = record.conf_of(config, seed)
        anchor_paths(config)
        if config.debug:
            config.collectors, config.compile = None, False
        if config.keep_best:
            metric_to_maximise(config)
        for name in ("eval_temperatures", "eval_interval_steps"):
            if getattr(config, name) and not config.evaluate:
                raise UserError(f"TrainerConfig.{name} needs TrainerConfig.evaluate = True.")
        for name in ("summary_interval", "eval_interval", "checkpoint_interval"):
            if getattr(config, f"{name}_steps") and config.dataset:
                raise UserError(f"a run on a dataset takes no steps. Set TrainerConfig.{name}, not {name}_steps.")
        #: ``is_main`` says whether this is the one learner that evaluates and writes.
        self.config, self.is_main = config, learners.rank == 0
        self._own_callbacks, self._callbacks = checked(config.callbacks), list[Callback]()
        self._logger: RunLogger | None = None
        self._reporter: Reporter | None = None
        with contextlib.ExitStack() as environments, gin_state.reads() as read:
            self._build(conf, seed, learners, environments)
            self._environments = environments.pop_all()
        self._saver = Saver(self.algorithm, None, None, self._on_saved)
        self._run.seed, self._run.conf_text = seed, conf.text()
        #: Every setting that building the run used, defaults included, by its name in a conf.
        self.settings = record.settings_of(config, conf, read, self.algorithm)

    def train(self, show_progress: bool = True, on_start: Callable[[], None] | None = None) -> None:
        """Train until a limit is reached or ``stop`` is called, then close the environments.

        Ctrl-C, SIGTERM and SIGHUP finish the iteration, save, and raise ``KeyboardInterrupt``. ``on_start`` is
        called once the folder is locked and its checkpoint is known to fit.
        """
        run = self._run
        with self.started(on_start), run.active(), contextlib.ExitStack() as stack:
            if self.owes_report:
                with self._iterating():
                    self._after_iteration()
            elif run.progress >= 1:
                limits = "num_env_steps, num_iterations or max_seconds"
                return _log.warning("this run has reached its limit. To go on, raise %s.", limits)
            if display := show_progress and self.is_main and ProgressDisplay(run, self.algorithm.get_step_metrics()[0]):
                stack.callback(display.close)
            stack.enter_context(stop_requests(run, self._saver.save_if_waiting))
            while run.progress < 1:
                with self._iterating():
                    self._loop.train_iter()
                    is_interrupted = self._after_iteration()
                if display:
                    display.update()
                if is_interrupted and run.progress < 1:
                    again = f"train on {self.config.root_dir} again to resume"
                    raise KeyboardInterrupt(f"saved at iteration {run.iteration}; {again}")

    def _after_iteration(self) -> bool:
        """Log, evaluate, call the callbacks, and save. Returns whether a signal has interrupted the run."""
        run = self._run
        # Learners must reach their limit at the same iteration, and stop at the same one.
        run.seconds = run.learners.gather(time.monotonic() - self._started_at)[0]
        finished, self._loop.finished = self._loop.finished or [], []
        if self._logger:
            for stats in finished:
                self._logger.log_episodes(stats)
        for episode in (episode for stats in finished for episode in stats.episodes) if self._callbacks else ():
            self._notify("on_episode", episode)
        self._report()
        if self._logger and not run.warming_up:
            self._logger.write_record()
        self._notify("on_iteration")  # It comes before saving, so a checkpoint holds what a callback changes.
        if self.is_main:
            self._saver.save_if_due()
        has_saved = self._saver.tried_iteration == run.iteration
        views = run.learners.gather((run.stop_requested, run.signalled, has_saved))
        stopping, signalled, _ = map(any, zip(*views, strict=True))
        if stopping or signalled:
            run.stopped |= stopping
            self._report(interrupted=signalled)
            self.save()
            run.learners.gather(None)  # torchrun ends all learners as soon as one has left.
        elif not self.is_main and views[0][2]:
            self.save()
        return signalled

    @contextlib.contextmanager
    def started(self, on_start: Callable[[], None] | None = None) -> Iterator[None]:
        """Hold the folder, resume, and start collectors and callbacks, for a loop of your own over ``train_iter``."""
        config, run = self.config, self._run
        folder = config.root_dir if self.is_main else None
        with reporting_a_full_disk(), self._environments, contextlib.ExitStack() as stack:
            if folder:
                stack.enter_context(run_folder.locked(folder))
                run_folder.refuse_others_files(folder)
            resume(self._loop)
            run.steps_before -= self.owed_steps * self.owes_report
            if on_start and self.is_main:  # It may refuse the run, so nothing has been written yet.
                on_start()
            if folder:
                rewind(Path(folder), run)
            if run.learners.size > 1:
                join_learners(self._loop)
            logger = RunLogger(folder, self.algorithm, self.settings, self.choices) if folder else None
            self._loop.finished = []
            stack.callback(setattr, self._loop, "finished", None)
            stack.callback(vars(run).update, deadline=math.inf, stop_requested=False)  # Playing it is in no hurry.
            self._reporter = Reporter(self._loop, self._eval_env, lambda: self._saver.save_early())
            if run.progress < 1 or self.owes_report:
                self._start(logger, stack)
            self._restart_clock()
            yield

    def train_iter(self) -> None:
        """Within ``started()``: one iteration, and the logs, evaluation and checkpoint that are due after it.

        The time between calls does not count in ``seconds``: other trainers may have had it.
        """
        self._started()
        self._restart_clock()
        with self._iterating():
            self._loop.train_iter()
            self._after_iteration()

    def stop(self) -> None:
        """End the run after this iteration, with its last metrics and a checkpoint. It can be resumed."""
        self._run.stop_requested = True

    def save(self) -> None:
        """Within ``started()``: write a checkpoint now, unless this iteration has one."""
        self._saver.save()

    def metrics(self) -> dict[str, Any]:
        """Within ``started()``: a line of ``metrics.jsonl`` as of now. It has an evaluation where one is due."""
        return self._started().line()

    def evaluate(self) -> dict[str, Any]:
        """Within ``started()``: the ``eval_`` metrics of the present weights, or none without ``evaluate = True``."""
        return self._started().evaluation()

    def close(self) -> None:
        """Close the environments of a trainer that will not be started."""
        self._environments.close()

    def _build(self, conf: Conf, seed: int, learners: LearnerGroup, environments: contextlib.ExitStack) -> None:
        config, count = self.config, num_collectors(self.config)

        def made(**options: Any) -> Any:
            env = make_environment(config, **options, **{"num_workers": 0} if config.debug else {})
            return environments.enter_context(contextlib.closing(env))

        # A resumed run draws new episodes, not the first ones again.
        saved = Checkpointer(run_folder.checkpoint_dir(config.root_dir)).steps() if config.root_dir else []
        seeds = derive_seeds(seed, 3 * learners.size, max([0, *saved]))
        train_seed, eval_seed, own_seed = seeds[3 * learners.rank : 3 * learners.rank + 3]
        if config.dataset and has_no_environment(config):
            _log.info("no environment is named, so nothing is evaluated.")
            env, self._eval_env = create_environment(SpacesAlone(config.dataset), 1, 0, gym_env_wrappers=()), None
        else:
            env = made(seed=train_seed, share=Share(learners.rank * count, learners.size * count))
            evaluates = config.evaluate and self.is_main
            self._eval_env = made(seed=eval_seed, batch_size=config.num_eval_envs) if evaluates else None
            if config.cost_limits and self.is_main and not evaluates:
                try:
                    self._eval_env = made(seed=eval_seed, batch_size=min(config.num_eval_episodes, env.batch_size))
                except UserError as error:
                    _log.warning("cost_limits holds for training's episodes alone, since %s", message_of(error))
        if self._eval_env is not None:
            check_same_task(env, self._eval_env)
        self.env = TrainingEnvironments(env, bool(config.collectors))
        self.eval_env = None if self._eval_env is None else TrainingEnvironments(self._eval_env, has_collectors=False)
        #: The bindings that the config's ``chooser`` has made, with their reasons.
        self.choices = choices.choices_for(config, conf, env)
        choices.bind_choices(conf, self.choices)
        with choices.in_force(self.choices, config):
            self._start_collectors = config.collectors and config.collectors.prepare(config)
            seed_generators(own_seed)
            self.algorithm = build_algorithm(config, env)
            self._loop = loop_of(self.algorithm).build()
        self._run = self._loop.run
        for episodes in filter(None, (config.dataset, None if saved else config.demonstrations)):
            check_actions(episodes, env)
        if config.eval_temperatures and self._eval_env is not None:  # One step shows whether a temperature applies.
            with self._run.active(), ForkedGenerators():
                run_episodes(self._eval_env, self.algorithm, 0.0, 1, max_episode_length=1, temperature=1.0)
        if config.init_from and not saved:
            start_from(config.init_from, self.algorithm, conf)

    def _start(self, logger: RunLogger | None, stack: contextlib.ExitStack) -> None:
        config = self.config
        if config.debug:
            stack.enter_context(watching_for_nan(self.algorithm))
        if config.collectors:
            if hasattr(self._run.env, "let_go"):  # Release remote servers, so that the collectors can use them.
                self._run.env.let_go()
            pool = stack.enter_context(contextlib.closing(self._start_collectors(self.algorithm)))
            self._loop.collectors = self.env.collectors = pool
            stack.callback(setattr, self.env, "collectors", None)
        if logger:
            logger.open()
            self._logger = stack.enter_context(contextlib.closing(logger))
        self._saver = Saver(self.algorithm, config.root_dir, logger, self._on_saved)
        stack.callback(self._callbacks.clear)
        self._run.watches_vitals = self.is_main and bool(logger or self._own_callbacks)
        with self._run.active():
            for callback in self._own_callbacks:
                callback.on_start(self)
                self._callbacks.append(callback)
                stack.callback(callback.on_end, self)

    def _started(self) -> Reporter:
        if self._reporter is None:
            raise UserError("the trainer has not been started. Call this within `with trainer.started():`.")
        return self._reporter

    def _restart_clock(self) -> None:
        """The time until now does not count in the run's ``seconds``."""
        self._started_at = time.monotonic() - self._run.seconds
        self._run.deadline = self._started_at + (self.config.max_seconds or math.inf)

    @contextlib.contextmanager
    def _iterating(self) -> Iterator[None]:
        """If a simulator goes away, or a callback raises, what has been learned so far is saved."""
        with self._run.active(), torch_threads(1):
            try:
                yield
            except BaseException:
                if not self._run.is_updating:
                    self._saver.try_to_save()
                raise

    def _report(self, interrupted: bool = False) -> None:
        self.owes_report = True
        line = (self._logger or self._callbacks) and self._started().next_line(interrupted)
        self.owes_report = False
        if line:
            if self._logger:
                self._logger.log_metrics(line)
            if self._saver.best:
                self._saver.best.keep_if_best(line)
            self._notify("on_metrics", line)
            if self._run.progress >= 1:
                warn_of_exceeded_limits(line, self.config.cost_limits)

    def _notify(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self, *arguments)

    def _on_saved(self, path: Path) -> None:
        self._notify("on_checkpoint", path)
