"""What a run records of how it was built: a conf that builds it again, and every setting that it used."""

import collections
import contextlib
import dataclasses
import importlib.metadata
import inspect
import math
import platform
import sys
from typing import Any

from alf_lite.settings import conf, gin_state, reading, redaction, values
from alf_lite.settings.parameters import parameters_of
from alf_lite.settings.trainer_config import ENV_NAME, SEED, TrainerConfig, given_in_python

# These say where and how a run was started, which may differ the next time.
_OF_THE_LAUNCH = ("root_dir", "data_parallel", "debug", "trust")
# The engine chooses these for each batch of environments that it makes.
_OF_THE_ENGINE = {f"create_environment.{name}" for name in ("seed", "share", "batch_size", "model_version")}
# Only a worker may have imported these.
_SIMULATORS = ("pybullet", "mujoco", "ale_py", "pettingzoo")


def conf_of(config: TrainerConfig, seed: int) -> conf.Conf:
    """The gin bindings in force, with what Python code has set in ``config``."""
    whole, given = conf.in_force(), given_in_python(config)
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


def settings_of(config: TrainerConfig, recorded: conf.Conf, read: gin_state.Table, algorithm: Any) -> dict[str, Any]:
    """The value in force of every parameter of every configurable that was called, by its name in a conf."""
    called = {gin_state.REGISTRY[selector].wrapper for _, selector in read}
    given = {name for _, _, name in gin_state.entries(read)}
    found: dict[str, Any] = {}
    for (scope, selector), arguments in read.items():
        # gin keeps no default that is a class, such as a network's. One that was built has been used.
        parameters = inspect.signature(gin_state.REGISTRY[selector].wrapped).parameters.values()
        classes = {
            each.name: reading.Reference(f"@{each.default.__name__}")
            for each in parameters
            if inspect.isclass(each.default) and each.default in called and each.name not in given
        }
        found |= {gin_state.key_of(scope, selector, name): value for name, value in (classes | arguments).items()}
    for field in dataclasses.fields(config):
        key = f"TrainerConfig.{field.name}"
        found[key] = getattr(config, field.name) if field.name in _OF_THE_LAUNCH else recorded.get(key, field.default)
    found |= chosen_by(algorithm)
    literals = redaction.redacted_settings({key: values.encode(value) for key, value in found.items()})
    return {key: _for_json(literals[key]) for key in sorted(found.keys() - _OF_THE_ENGINE)}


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
    found = {"python": platform.python_version()}
    for name in sorted({"gin-config", *_SIMULATORS, *imported}):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError):
            found[name] = importlib.metadata.version(name)
    return found


def _for_json(literal: Any) -> Any:
    """Numbers, text and lists of them stay as they are; anything else is written as in a conf."""
    if isinstance(literal, list | tuple):
        return [_for_json(item) for item in literal]
    if isinstance(literal, dict) and literal.get("secret") is True and values.TAG in literal:
        return literal["was"]
    is_plain = isinstance(literal, bool | int | str | None) or (isinstance(literal, float) and math.isfinite(literal))
    return literal if is_plain else reading.written(literal)
