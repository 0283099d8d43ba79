"""``RLTrainer``: build a run, resume it, and train it until a limit is reached."""

import contextlib
import errno
import functools
import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from alf_lite.algorithms.algorithm import Algorithm, training_engine_of
from alf_lite.algorithms.building import build_algorithm
from alf_lite.callbacks.best import metric_to_maximise
from alf_lite.callbacks.callback import checked
from alf_lite.callbacks.progress import ProgressDisplay
from alf_lite.callbacks.record import RecordKeeper
from alf_lite.callbacks.saving import ReplaySaver
from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.engine.debugging import watching_for_nan
from alf_lite.engine.evaluation import Tempered, check_same_task, run_episodes
from alf_lite.environments.access import TrainingEnvironments
from alf_lite.environments.create import create_environment, has_no_environment, make_environment
from alf_lite.processes.generators import Generators
from alf_lite.processes.learners import Learners, Share
from alf_lite.processes.seeds import derive_seeds, seed_generators
from alf_lite.runtime import run
from alf_lite.settings import gin_state, record, values
from alf_lite.settings.conf import refuse_missing
from alf_lite.settings.trainer_config import TrainerConfig, anchor_paths, changed, num_collectors
from alf_lite.storage import run_folder
from alf_lite.storage.checkpointer import Checkpointer
from alf_lite.storage.dataset_spaces import SpacesAlone, check_actions
from alf_lite.storage.rewinding import rewind
from alf_lite.storage.run_record import refuse_lost_checkpoints
from alf_lite.storage.weights import start_from
from alf_lite.trainers.session import Session
from alf_lite.trainers.signals import stop_requests

_log = logging.getLogger(__name__)


class _OfTheTrainer(staticmethod):
    """Through a trainer, the method speaks of that trainer's run; through the class, of the current one."""

    def __get__(self, trainer: Any, kind: Any = None) -> Callable[[], float]:
        return self.__func__ if trainer is None else lambda: trainer._run.progress


class RLTrainer:
    """Builds everything when it is made, so that later gin bindings do not reach it.

    Nothing is written before training starts, which resumes from the folder's newest checkpoint. With
    a ``root_dir`` of ``None``, nothing is written at all.
    """

    def __init__(self, config: TrainerConfig) -> None:
        refuse_missing()
        learners = Learners(config.data_parallel, config.device)
        seed = learners.gather(secrets.randbelow(2**31) if config.random_seed is None else config.random_seed)[0]
        self._conf = record.conf_of(config, seed)
        if type(self)._create_environment is not RLTrainer._create_environment:
            self._conf.bind("TrainerConfig.environment_ctor", values.unnamed(type(self)._create_environment))
        anchor_paths(config)
        if config.debug:
            config.collectors, config.compile = None, False
        if config.keep_best:
            metric_to_maximise(config)
        if config.eval_temperatures and not config.evaluate:
            raise UserError("TrainerConfig.eval_temperatures needs TrainerConfig.evaluate = True.")
        self._config, self._envs, self._restored = config, contextlib.ExitStack(), False
        self._own_callbacks = checked(config.callbacks)
        self._folder = run_folder.checkpoint_dir(config.root_dir) if config.root_dir else None
        self._session: Session | None = None
        count = num_collectors(config)
        self._share = Share(learners.rank * count, learners.size * count)
        with contextlib.ExitStack() as on_failure, gin_state.reads() as read:
            on_failure.callback(self._envs.close)
            self._build(seed, learners)
            on_failure.pop_all()
        self._settings = record.settings_of(config, self._conf, read, self._algorithm)

    # These are cached, and not read-only, so that a subclass may have attributes of the same names.

    @functools.cached_property
    def algorithm(self) -> Algorithm:
        return self._algorithm

    @functools.cached_property
    def config(self) -> TrainerConfig:
        return self._config

    @functools.cached_property
    def env(self) -> TrainingEnvironments:
        """The training environments, whose ``call``, ``get_attr`` and ``set_attr`` reach workers and collectors."""
        return self._training_envs

    @functools.cached_property
    def eval_env(self) -> TrainingEnvironments | None:
        """The same for evaluation's environments, which are separate; ``None`` if this trainer does not evaluate."""
        return None if self._eval_env is None else TrainingEnvironments(self._eval_env, has_collectors=False)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """Every setting that building the run used, defaults included, by its name in a conf."""
        return self._settings

    @functools.cached_property
    def is_main(self) -> bool:
        """Whether this is the one learner that evaluates and writes."""
        return self._run.learners.rank == 0

    @_OfTheTrainer
    def progress() -> float:
        """From 0 to 1: of this trainer's run or, called on the class, of the current run."""
        return run.current().progress

    def train(self, show_progress: bool = True, on_start: Callable[[], None] | None = None) -> None:
        """Train until a limit is reached or ``stop`` is called, then close the environments.

        Ctrl-C, SIGTERM and SIGHUP finish the iteration, save, and raise ``KeyboardInterrupt``. ``on_start`` is
        called once the folder is locked and its checkpoint is known to fit.
        """
        current = self._run
        with self.started(on_start), current.active():
            if current.progress >= 1:
                _log.warning(
                    "this run has reached its limit. To go on, raise num_env_steps, num_iterations or max_seconds."
                )
                return
            if show_progress and current.learners.rank == 0:
                self._started().start(ProgressDisplay(current, self._algorithm.get_step_metrics()[0]))
            with stop_requests(self._started().save_if_waiting) as signalled:
                while current.progress < 1:
                    if self._started().iterate(self._stopping.is_set, signalled.is_set) and current.progress < 1:
                        again = f"train on {self._config.root_dir} again to resume"
                        raise KeyboardInterrupt(f"saved at iteration {current.iteration}; {again}")

    @contextlib.contextmanager
    def started(self, on_start: Callable[[], None] | None = None) -> Iterator[None]:
        """Hold the folder, resume, and start collectors and callbacks, for a loop of your own over ``train_iter``."""
        config, current = self._config, self._run
        folder = config.root_dir if current.learners.rank == 0 else None
        with _reporting_a_full_disk(), self._envs, contextlib.ExitStack() as stack:
            if folder:
                stack.enter_context(run_folder.locked(folder))
                run_folder.refuse_others_files(folder)
            self._restore()
            if on_start and current.learners.rank == 0:  # It may refuse the run, so nothing has been written yet.
                on_start()
            if folder:
                rewind(Path(folder), current)
            if current.learners.size > 1:
                self._join_learners()
            keeper = RecordKeeper(folder, current, self._conf.text(), self._settings) if folder else None
            self._session = session = Session(self, self._engine, self._eval_env, stack)
            if current.progress < 1:
                if config.debug:
                    stack.enter_context(watching_for_nan(self._algorithm))
                if config.collectors:
                    if hasattr(current.env, "let_go"):  # Release remote servers, so that the collectors can use them.
                        current.env.let_go()
                    self._engine.supplier = self._training_envs.fleet = fleet = self._start_collectors(self._algorithm)
                    stack.callback(setattr, self._training_envs, "fleet", None)
                    stack.callback(fleet.close)
                with current.active():
                    session.start_callbacks(self._own_callbacks, folder, keeper)
            session.restart_clock()
            yield

    def train_iter(self) -> None:
        """Within ``started()``: one iteration, and the logs, evaluation and checkpoint that are due after it.

        The time between calls does not count in ``seconds``: other trainers may have had it.
        """
        self._started().restart_clock()
        self._started().iterate(self._stopping.is_set, lambda: False)

    def stop(self) -> None:
        """End the run after this iteration, with its last metrics and a checkpoint. It can be resumed."""
        self._stopping.set()

    def save(self) -> None:
        """Within ``started()``: write a checkpoint now, unless this iteration has one."""
        if self._session:
            self._session.save()

    def metrics(self) -> dict[str, Any]:
        """Within ``started()``: a line of ``metrics.jsonl`` as of now. It has an evaluation where one is due."""
        return self._started().reporter.line()

    def evaluate(self) -> dict[str, Any]:
        """Within ``started()``: the ``eval_`` metrics of the present weights, or none without ``evaluate = True``."""
        return self._started().reporter.evaluation()

    def close(self) -> None:
        """Close the environments of a trainer that will not be started."""
        self._envs.close()

    def _started(self) -> Session:
        if self._session is None:
            raise UserError("the trainer has not been started. Call this within `with trainer.started():`.")
        return self._session

    def _build(self, seed: int, learners: Learners) -> None:
        config = self._config
        # A resumed run draws new episodes, not the first ones again.
        saved = Checkpointer(self._folder).steps() if self._folder else []
        seeds = derive_seeds(seed, 3 * learners.size, max([0, *saved]))
        train_seed, eval_seed, own_seed = seeds[3 * learners.rank : 3 * learners.rank + 3]
        if config.collectors:
            self._start_collectors = config.collectors.prepare(config, self._environment_for_collector)
        evaluates = config.evaluate and learners.rank == 0
        if config.dataset and has_no_environment(config):
            _log.info("no environment is named, so nothing is evaluated.")
            env, evaluates = create_environment(SpacesAlone(config.dataset), 1, 0, gym_env_wrappers=()), False
            self._register_env(env)
        else:
            env = self._create_environment(random_seed=train_seed)
        self._eval_env = self._create_environment(nonparallel=True, random_seed=eval_seed) if evaluates else None
        if self._eval_env is not None:
            check_same_task(env, self._eval_env)
        seed_generators(own_seed)
        self._algorithm = build_algorithm(config, env)
        self._engine = training_engine_of(self._algorithm)
        if config.dataset:
            check_actions(config.dataset, env)
        if config.demonstrations and not saved:
            check_actions(config.demonstrations, env)
        if config.eval_temperatures and self._eval_env is not None:  # One step shows whether a temperature applies.
            with self._engine.run.active(), Generators():
                run_episodes(self._eval_env, Tempered(self._algorithm, 1.0), 0.0, 1, max_episode_length=1)
        self._run, self._training_envs = self._engine.run, TrainingEnvironments(env, bool(config.collectors))
        self._run.seed, self._run.conf_text, self._stopping = seed, self._conf.text(), threading.Event()
        if config.init_from and not saved:
            start_from(config.init_from, self._algorithm)

    def _restore(self) -> None:
        current, learners, root_dir = self._run, self._run.learners, self._config.root_dir
        if root_dir:
            refuse_lost_checkpoints(root_dir)
        if not self._restored:
            self._restore_checkpoint()
        self._check_replay()
        if len(set(learners.gather(current.iteration))) > 1:
            raise UserError(f"the learners see different checkpoints. Put {root_dir} on a shared disk.")

    def _join_learners(self) -> None:
        """Every learner starts from the first one's weights, and from its own replay."""
        learners = self._run.learners
        # They travel on the host, because a pickled tensor would land on the sender's GPU.
        weights = None if learners.rank else nest.map_structure(_on_host, self._algorithm.state_dict())
        self._algorithm.load_state_dict(learners.gather(weights)[0])
        if self._config.root_dir and learners.rank:
            ReplaySaver(self._config.root_dir, self._algorithm, self._run).load()
            self._check_replay()

    def _check_replay(self) -> None:
        if self._run.iteration and self._engine.source.keeps_steps:
            self._engine.source.prepare(self._engine.local.example().raw)

    def _restore_checkpoint(self) -> None:
        self._restored = True
        if self._folder and (checkpointer := Checkpointer(self._folder, algorithm=self._algorithm)).has_checkpoint():
            with self._run.active():
                self._run.iteration = checkpointer.load()  # One that was saved by hand may hold no counters.
            _log.info("resuming from iteration %d", self._run.iteration)

    def _create_environment(
        self, nonparallel: bool = False, random_seed: int | None = None, register: bool = True
    ) -> Any:
        """The training environment or, if ``nonparallel``, the one for evaluation.

        ``TrainerConfig.environment_ctor`` does the same with no subclass, and lets ``play`` make one too.
        """
        options: dict[str, Any] = {"batch_size": self._config.num_eval_envs} if nonparallel else {"share": self._share}
        options |= {"num_workers": 0} if self._config.debug else {}
        env = make_environment(self._config, seed=random_seed, **options)
        if register:
            self._register_env(env)
        return env

    def _register_env(self, env: Any) -> None:
        """Have ``env`` closed when training ends."""
        self._envs.callback(env.close)

    def _environment_for_collector(self, seed: int, share: Share) -> Any:
        self._share, self._envs = share, contextlib.ExitStack()
        return self._create_environment(random_seed=seed, register=False)

    def __getstate__(self) -> dict[str, Any]:
        """A trainer travels to its collectors only to make their environments, which takes no more than this."""
        return {"_config": changed(self._config, collectors=None, callbacks=())}


@contextlib.contextmanager
def _reporting_a_full_disk() -> Iterator[None]:
    """Whichever library was writing, the user needs one line."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(f"{error}. Free some space, then train again to resume from the last checkpoint.") from error


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value
