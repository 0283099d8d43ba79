"""What a run's start adds to its conf, and what the run records of how it was built."""

import collections
import contextlib
import dataclasses
import datetime
import functools
import importlib.metadata
import inspect
import logging
import math
import platform
import secrets
import sys
from pathlib import Path
from typing import Any

from alf_lite.config import gin_state, reading, trust, values
from alf_lite.config.conf import Conf, in_force
from alf_lite.config.parameters import parameters_of
from alf_lite.config.trainer_config import ENV_NAME, SEED, TASK_KEYS, TrainerConfig, given_in_python
from alf_lite.errors import UserError
from alf_lite.padding import PADDED_LENGTHS

# Only a new run reads these.
_OF_THE_START = (SEED, "TrainerConfig.init_from")
# A finished run gives the same policy whatever these are.
_NOT_OF_THE_WEIGHTS = (
    *(f"TrainerConfig.{name}" for name in ("callbacks", "compile", "debug", "device", "num_threads", "replay_device")),
    *("TrainerConfig.root_dir", "TrainerConfig.trust", "create_environment.num_workers", "MlflowLogger", "WandbLogger"),
    PADDED_LENGTHS,
)
# These say where and how a run was started, which may differ the next time.
_OF_THE_LAUNCH = ("root_dir", "data_parallel", "debug", "trust")
# The trainer chooses these for each batch of environments that it makes.
_OF_EACH_BATCH = {f"create_environment.{name}" for name in ("seed", "share", "batch_size", "model_version")}
# Only a worker may have imported these.
_SIMULATORS = ("pybullet", "mujoco", "ale_py", "pettingzoo")

_log = logging.getLogger(__name__)


def refuse_no_task(conf: Conf, before: Conf | None) -> None:
    if conf.get("TrainerConfig.algorithm_ctor") and not any(map(conf.get, TASK_KEYS)):
        resume = " To resume this folder's run on its own task, give no conf." * bool(before)
        raise UserError(f"the conf names no task. Give env= or --env, or else dataset= or --dataset.{resume}")


def refuse_changes(conf: Conf, before: Conf, root_dir: Path, is_finished: bool) -> None:
    """Refuse what cannot take effect in a run that has saved, which would give weights that were not asked for."""
    changes = {each.partition(":")[0]: each for each in conf.changes_from(before) if not each.endswith("None -> unset")}
    given = {key: changes[key] for key in _OF_THE_START if key in changes and conf.get(key) is not None}
    named = [each for key, each in changes.items() if not key.startswith(_NOT_OF_THE_WEIGHTS)] if is_finished else []
    if named or given:
        remedy = f"leave {' and '.join(given)} as before" if given else "raise its limit to train on with them"
        raise UserError(
            f"{root_dir} holds a run that {'has finished' if is_finished else 'began'} with other settings "
            f"({'; '.join(named or given.values())}). Choose another root_dir, or {remedy}."
        )


def bind_seed(conf: Conf, seed: int | None, before: Conf | None) -> None:
    """The seed that was given, else the conf's, else that of the run that resumes, else a new one."""
    seeds = seed, conf.get(SEED), before and before.get(SEED), secrets.randbelow(2**31)
    conf.bind(SEED, next(each for each in seeds if each is not None))


def bind_environment(conf: Conf, env: Any) -> None:
    """Have the conf make ``env``, in place of whatever it made or reached before."""
    conf.bind(ENV_NAME, env)
    if conf.get("TrainerConfig.environment_ctor"):
        conf.bind("TrainerConfig.environment_ctor", None)
    for servers in ("create_environment.addresses", "create_environment.eval_addresses"):
        if conf.get(servers):
            _log.info("%s is made here, in place of %s.", env, servers)
            conf.bind(servers, [])


def new_folder(parent: Path, conf_name: str) -> Path:
    """The random part keeps runs apart that start in the same second."""
    return parent / f"{Path(conf_name).stem}-{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def conf_of(config: TrainerConfig, seed: int) -> Conf:
    """The gin bindings in force, with what Python code has set in ``config``."""
    whole, given = in_force(), given_in_python(config)
    for field in dataclasses.fields(config):
        key, value = f"TrainerConfig.{field.name}", getattr(config, field.name)
        literal, bound = values.encode(value), whole.get(key, field)
        differs = literal != field.default if bound is field else field.name in given and literal != bound
        if differs and field.name not in _OF_THE_LAUNCH:
            whole.bind(key, value)
    if config.dataset and not whole.get(ENV_NAME):
        whole.bind(ENV_NAME, None)
    whole.bind(SEED, seed)
    return whole.without("TrainerConfig.trust")


def settings_of(config: TrainerConfig, recorded: Conf, read: gin_state.Table, algorithm: Any) -> dict[str, Any]:
    """The value in force of every parameter of every configurable that was called, by its name in a conf."""
    called = {gin_state.REGISTRY[selector].wrapper for _, selector in read}
    given = {name for _, _, name in gin_state.entries(read)}
    found: dict[str, Any] = {}
    for (scope, selector), arguments in read.items():
        # gin keeps no default that is a class, such as a network's. One that was built has been used.
        for name, each in inspect.signature(gin_state.REGISTRY[selector].wrapped).parameters.items():
            if inspect.isclass(each.default) and each.default in called and name not in given:
                found[gin_state.key_of(scope, selector, name)] = reading.Reference(f"@{each.default.__name__}")
        found |= {gin_state.key_of(scope, selector, name): value for name, value in arguments.items()}
    for field in dataclasses.fields(config):
        key = f"TrainerConfig.{field.name}"
        found[key] = getattr(config, field.name) if field.name in _OF_THE_LAUNCH else recorded.get(key, field.default)
    found |= chosen_by(algorithm)
    literals = trust.redacted_settings({key: values.encode(value) for key, value in found.items()})
    return {key: _for_json(literals[key]) for key in sorted(found.keys() - _OF_EACH_BATCH)}


def chosen_by(algorithm: Any) -> dict[str, Any]:
    """What ``"auto"`` and the like have come to, by each name that sets it. Policies that differ give a list."""
    entries, found = gin_state.registered(), collections.defaultdict[str, list[Any]](list)
    for module in algorithm.modules():
        for name, value in getattr(module, "chosen_settings", {}).items():
            for entry in entries:
                if entry.wrapped in type(module).__mro__ and name in parameters_of(entry.wrapped)[0]:
                    own = found[gin_state.key_of("", entry.selector, name)]
                    own += [values.encode(value)] * (values.encode(value) not in own)
    return {key: own[0] if len(own) == 1 else own for key, own in found.items()}


def versions() -> dict[str, str]:
    """Python's version, and those of the simulators and of the packages that this process has imported."""
    imported = {name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names
    found = {name: _version_of(name) for name in sorted({"gin-config", *_SIMULATORS, *imported})}
    return {"python": platform.python_version()} | {name: version for name, version in found.items() if version}


@functools.cache
def _version_of(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError):
        return importlib.metadata.version(package)
    return None


def _for_json(literal: Any) -> Any:
    """Numbers, text and lists of them stay as they are; anything else is written as in a conf."""
    if isinstance(literal, list | tuple):
        return [_for_json(item) for item in literal]
    if isinstance(literal, dict) and literal.get("secret") is True and values.TAG in literal:
        return literal["was"]
    is_plain = isinstance(literal, bool | int | str | None) or (isinstance(literal, float) and math.isfinite(literal))
    return literal if is_plain else reading.written(literal)
