"""``train``: from a conf and an environment to a trained ``Policy``."""

import contextlib
import dataclasses
import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from alf_lite.algorithms.algorithm import Algorithm
from alf_lite.api.policy import Policy, policy_for
from alf_lite.checks.errors import UserError, did_you_mean, message_of
from alf_lite.processes.learners import Learners, started_by_torchrun
from alf_lite.settings import catalogue, gin_state, pretrained, reading, starting
from alf_lite.settings.conf import Conf
from alf_lite.settings.parameters import parameters_of
from alf_lite.settings.trainer_config import CONFIG_FILE, RUNS, SEED, TrainerConfig
from alf_lite.trainers.rl_trainer import RLTrainer

Name = str | os.PathLike[str]

_log = logging.getLogger("alf_lite.train")


def train(
    conf: Name | Sequence[Name] | Callable[..., Algorithm] | None,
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
        conf: a conf's name or file, a list of them, or an ``Algorithm`` class. A class starts from the general conf
            of the built-in algorithm that it derives from, if any. ``None`` is the conf that ``root_dir`` holds.
        env: an id, a class, a function that makes an environment, an instance, a vector environment, or a batch
            of our own protocol. By default it is the conf's.
        root_dir: the run folder; by default a new one under ``runs/``.
        seed: by default the conf's, or the folder's, or else a new one.
        params: Python values by their names in a conf, such as ``{"PPOAlgorithm.gamma": 0.98}``.
        show_progress: print a progress bar, or lines where there is no terminal.
        trainer_config: fields of ``TrainerConfig``, such as ``num_env_steps`` or ``callbacks``.
    """
    fields = [field.name for field in dataclasses.fields(TrainerConfig)]
    for keyword in trainer_config.keys() - set(fields):
        known = [*fields, *inspect.signature(train).parameters]
        hint = _name_in_a_conf(keyword) or did_you_mean(keyword, known, nearest=True)
        raise UserError(f"train has no keyword {keyword!r}.{hint}")
    folder = None if root_dir is None else Path(root_dir).expanduser()
    with plain_errors():
        pretrained.refuse_training_in(folder)
        before = starting.saved_conf(folder)
        if conf is None and not (folder and before):
            raise UserError("give a conf, such as 'ppo', or the root_dir of a run to resume.")
        given = Path(str(folder), CONFIG_FILE) if conf is None else conf

        def read() -> Conf:
            whole = _conf_for(given, own := dict(params or {}))
            bind_params(whole, own)
            for keyword, value in trainer_config.items():
                whole.bind(f"TrainerConfig.{keyword}", value, f"{keyword}=")
            return whole

        whole = starting.conf_to_resume(read, before)
        if env is not None:
            starting.bind_environment(whole, env)
        starting.bind_seed(whole, seed, before)
        trainer = train_conf(whole, folder, before, _name_for(given), show_progress=show_progress)
    return policy_for(trainer.algorithm.eval(), trainer.config.root_dir)


def train_conf(
    conf: Conf, root_dir: Path | None, before: Conf | None, name: str, debug: bool = False, show_progress: bool = True
) -> RLTrainer:
    """Run a conf to its end. ``before`` is the one that its folder held, and ``name`` is for a new folder."""
    catalogue.refuse_fragment(name, conf)
    folder = Path(root_dir or conf.get("TrainerConfig.root_dir") or starting.new_folder(RUNS, name)).expanduser()
    learners = Learners(started_by_torchrun())
    folder, seed = learners.gather((folder, conf.get(SEED)))[0]
    conf.bind(SEED, seed)
    if learners.rank:
        logging.getLogger("alf_lite").setLevel(logging.ERROR)
    for change in conf.changes_from(before) if before else ():
        _log.info("changed since this run's last start: %s", change)
    with conf.applied():
        config = TrainerConfig(root_dir=str(folder), data_parallel=started_by_torchrun())
        config.debug |= debug
        trainer = RLTrainer(config)
        for binding in conf.unused():
            if not (binding.endswith("TrainerConfig.root_dir") or binding.startswith(f"{folder / CONFIG_FILE} line")):
                _log.warning("%s has not been used. Check its scope, and that what it names is built.", binding)
        trainer.train(
            show_progress, on_start=lambda: print(f"Run folder: {folder}", flush=True) if show_progress else None
        )
    return trainer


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
            raise UserError(
                f"conf must be a conf's name or file, a list of them, or an Algorithm class, not {given!r}."
            )
        return Conf([os.fspath(each) for each in files])
    kind = getattr(given, "func", given)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UserError(f"conf must be a conf or an Algorithm class, not {given!r}. An environment goes in env=.")
    # A general conf has no task in its name, and so no underscore.
    general = {
        repr(each.value): path.stem
        for path in reading.PACKAGED.glob("*.gin")
        if "_" not in path.stem
        for each in reading.read_file(path)
        if isinstance(each, reading.Binding) and each.key == "TrainerConfig.algorithm_ctor"
        if each.place.startswith(str(path))
    }
    bases = (f"@{base.__name__}" for base in kind.__mro__ if base.__module__.startswith("alf_lite."))
    conf = Conf([reading.PACKAGED / general[base] for base in bases if base in general][:1])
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
    with Conf().applied():
        owners = [
            each.name
            for each in gin_state.registered()
            if each.module.startswith("alf_lite") and keyword in parameters_of(each.wrapped)[0]
        ]
    return f" Give it by its name in a conf, as in params={{'{owners[0]}.{keyword}': ...}}." if owners else ""
