"""``train`` and ``load``: from a conf and an environment, or from a run folder, to a ``Policy``."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from alf_lite import context
from alf_lite.algorithm import Algorithm
from alf_lite.api.policy import Policy, policy_for
from alf_lite.config import catalogue, checking, gin_state, reading, record
from alf_lite.config.choices import bind_choices
from alf_lite.config.conf import Conf, our_configurables, refuse_unused
from alf_lite.config.parameters import parameters_of
from alf_lite.config.trainer_config import CONFIG_FILE, RUNS, SEED, TrainerConfig, refuse_training_in, saved_run_at
from alf_lite.errors import UserError, did_you_mean, message_of
from alf_lite.playback.play import algorithm_for, opened_run
from alf_lite.storage.checkpointer import Checkpointer
from alf_lite.storage.migrations import conf_in, stored_conf
from alf_lite.storage.run_folder import checkpoint_dir, refuse_others_files
from alf_lite.storage.stored_specs import StoredSpecs
from alf_lite.storage.weights import conf_file, load_weights
from alf_lite.system.learners import LearnerGroup, started_by_torchrun
from alf_lite.system.seeds import ForkedGenerators
from alf_lite.trainer.growth import Growth, lengthen, stated_lengths
from alf_lite.trainer.rl_trainer import RLTrainer

Name = str | os.PathLike[str]

_log = logging.getLogger("alf_lite.train")


def train(
    conf: Name | Sequence[Name] | Callable[..., Algorithm] | None = None,
    env: Any = None,
    *,
    root_dir: Name | None = None,
    seed: int | None = None,
    params: Mapping[str, Any] | None = None,
    show_progress: bool = True,
    **trainer_config: Any,
) -> Policy:
    """Train, or resume the run in ``root_dir``, and return the policy that it ends with.

    Args:
        conf: a conf's name or file, a list of them, or an ``Algorithm`` class. A class starts from the conf that
            its ``general_conf`` names, if any. By default it is the conf that ``root_dir`` holds, and
            otherwise ``"auto"``, the default agent.
        env: an id, a class, a function that makes an environment, an instance, a vector environment, or a batch
            of our own protocol. By default it is the conf's.
        root_dir: the run folder; by default a new one under ``runs/``.
        seed: by default the conf's, or the folder's, or else a new one.
        params: Python values by their names in a conf, such as ``{"PPOAlgorithm.gamma": 0.98}``.
        show_progress: print a progress bar, or lines where there is no terminal.
        trainer_config: fields of ``TrainerConfig``, such as ``num_env_steps``, ``callbacks`` or ``trust``.
    """
    fields = [field.name for field in dataclasses.fields(TrainerConfig)]
    for keyword in trainer_config.keys() - set(fields):
        known = [*fields, *inspect.signature(train).parameters]
        hint = _name_in_a_conf(keyword) or did_you_mean(keyword, known, nearest=True)
        raise UserError(f"train has no keyword {keyword!r}.{hint}")
    with plain_errors():
        own = dict(params or {})
        if conf is None and root_dir and saved_conf(root_dir):
            whole = stored_conf(Path(root_dir, CONFIG_FILE).expanduser(), trust=trainer_config.get("trust", False))
        elif conf is None and env is None and not trainer_config.get("dataset"):
            raise UserError(
                "give an env, a dataset, a conf such as 'ppo_cartpole', or the root_dir of a run to resume."
            )
        else:
            whole = _conf_for(reading.DEFAULT_CONF if conf is None else conf, own)
        bind_params(whole, own)
        for keyword, value in trainer_config.items():
            whole.bind(f"TrainerConfig.{keyword}", value, f"{keyword}=")
        if env is not None:
            record.bind_environment(whole, env)
        growth, name = Growth(whole), _name_for(conf or reading.DEFAULT_CONF)
        while not growth.is_done:
            with growth, prepared(whole, root_dir, seed, name, show_progress=show_progress) as (trainer, on_start):
                root_dir = trainer.config.root_dir
                if growth.resumes_in(trainer):
                    trainer.train(show_progress, on_start)
    return policy_for(trainer.algorithm.eval(), trainer.config.root_dir)


@contextlib.contextmanager
def prepared(
    conf: Conf, root_dir: Name | None, seed: int | None, name: str, debug: bool = False, show_progress: bool = True
) -> Iterator[tuple[RLTrainer, Callable[[], None]]]:
    """A conf's trainer, and the ``on_start`` to train it with. ``name`` is for a new folder."""
    catalogue.refuse_mixin(name, conf)
    folder = Path(root_dir or conf.get("TrainerConfig.root_dir") or record.new_folder(RUNS, name)).expanduser()
    before = saved_conf(folder)
    record.refuse_no_task(conf, before)
    record.bind_seed(conf, seed, before)
    if before and Checkpointer(checkpoint_dir(folder)).has_checkpoint():  # Its replay has the lengths that it grew to.
        lengthen(conf, stated_lengths(before))
    learners = LearnerGroup(started_by_torchrun())
    folder, seed = learners.gather((folder, conf.get(SEED)))[0]
    conf.bind(SEED, seed)
    if learners.rank:
        logging.getLogger("alf_lite").setLevel(logging.ERROR)
    with conf.applied():
        config = TrainerConfig(root_dir=str(folder), data_parallel=started_by_torchrun())
        config.debug |= debug
        trainer = RLTrainer(config)
        with contextlib.closing(trainer):
            undecided = refuse_unused(conf)
            bind_choices(conf, trainer.choices)

            def on_start() -> None:
                if before and Checkpointer(checkpoint_dir(str(config.root_dir))).has_checkpoint():
                    record.refuse_changes(conf, before, folder, is_finished=trainer.progress() >= 1)
                for change in conf.changes_from(before) if before else ():
                    _log.info("changed since this run's last start: %s", change)
                if show_progress:
                    print(f"Run folder: {folder}", flush=True)

            yield trainer, on_start
        for binding in itertools.filterfalse(checking.is_used, undecided):
            _log.warning("%s: nothing in this process has read %s.", binding.place, binding.key)


def saved_conf(root_dir: Name) -> Conf | None:
    """The conf of the run in a folder that may be trained in, if it holds one."""
    refuse_training_in(root_dir)
    refuse_others_files(folder := Path(root_dir).expanduser())
    return conf_in(folder)


def bind_params(conf: Conf, params: Mapping[str, Any]) -> None:
    """A name with no dot would define a macro, which has an effect only if the conf uses it."""
    for key, value in params.items():
        if "." not in key and f"%{key}" not in conf.text():
            hint = _name_in_a_conf(key) or " Write it as Name.argument."
            raise UserError(f"params[{key!r}]: the conf uses no macro of that name.{hint}")
        conf.bind(key, value, f"params[{key!r}]")


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Raise a user's mistake without the calls that gin appends to its message."""
    try:
        yield
    except UserError as error:
        if message_of(error) == str(error):
            raise
        raise UserError(message_of(error)).with_traceback(error.__traceback__) from None


def _conf_for(given: Any, params: dict[str, Any]) -> Conf:
    """The ``params`` of a class that gin does not know become its arguments."""
    if not callable(given):
        files = [given] if isinstance(given, str | os.PathLike) else given
        if not (isinstance(files, Sequence) and files and all(isinstance(each, str | os.PathLike) for each in files)):
            raise UserError(f"conf must be a conf's name or file, a list of them or an Algorithm class, not {given!r}.")
        return Conf([os.fspath(each) for each in files])
    kind = getattr(given, "func", given)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UserError(f"conf must be a conf or an Algorithm class, not {given!r}. An environment goes in env=.")
    conf = Conf([reading.find_conf(kind.general_conf, reading.PACKAGED)] if kind.general_conf else [])
    if not any(entry.wrapper is kind for entry in gin_state.registered()):
        known, open_ended = parameters_of(kind)
        own = {key.partition(".")[2]: params.pop(key) for key in list(params) if key.startswith(f"{kind.__name__}.")}
        for name in () if open_ended else own.keys() - known.keys():
            raise UserError(f"{kind.__name__} has no parameter {name!r}.{did_you_mean(name, known)}")
        given = functools.partial(given, **own) if own else given
    conf.bind("TrainerConfig.algorithm_ctor", given)
    return conf


def _name_for(given: Any) -> str:
    if callable(given):
        return getattr(given, "func", given).__name__
    return os.fspath(given if isinstance(given, str | os.PathLike) else given[0])


def _name_in_a_conf(keyword: str) -> str:
    owners = [name for name, entry in our_configurables().items() if keyword in parameters_of(entry.wrapped)[0]]
    return f" Give it by its name in a conf, as in params={{'{owners[0]}.{keyword}': ...}}." if owners else ""


def load(
    root_dir: Name,
    checkpoint: int | str = "latest",
    device: str = "cpu",
    *,
    params: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> Policy:
    """The policy of a saved run. It makes no environment, unless the run stored no specs.

    Args:
        root_dir: the run folder, or a name such as ``"pretrained:ppo_humanoid"``.
        checkpoint: ``"latest"``, ``"best"`` or an iteration.
        device: where the policy runs, such as ``"cuda"``.
        params: as for ``train``. Pass here again what the run recorded as having no importable name.
        trust: let a run that somebody else wrote import the code that it names. Your own runs need none.
    """
    folder = saved_run_at(root_dir)
    # Loading leaves the caller's current run and random streams as they were.
    with plain_errors(), context.kept(), ForkedGenerators():
        conf = stored_conf(conf_file(folder, checkpoint), trust=trust)
        bind_params(conf, params or {})
        if specs := StoredSpecs.read(folder, checkpoint):
            algorithm = algorithm_for(folder, conf, specs.padded_to(stated_lengths(conf)), device)
        else:
            with opened_run(folder, conf, device=device) as (_, algorithm):
                pass
        load_weights(folder, algorithm, checkpoint)
    return policy_for(algorithm.eval(), folder)
