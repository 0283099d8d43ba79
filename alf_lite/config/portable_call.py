"""``PortableCall``: a function with the gin bindings of the moment, for another process. Nothing here imports torch."""

import copy
import importlib
import io
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import gin
import gymnasium

from alf_lite import nest
from alf_lite.config import gin_state, values
from alf_lite.errors import UserError
from alf_lite.system import copying

_SCHEDULES = "alf_lite.schedules"
_FROZEN = (
    "an environment in a worker cannot follow a schedule, which would stay at its start there. Set "
    "create_environment.num_workers = 0, or move the value from a callback, with trainer.env.set_attr."
)


class PortableCall:
    """A function that another process can call as this one would now: with its import path and gin bindings.

    A ``light`` one, for environments, imports only what unpickling the function does, and skips the other bindings.
    """

    def __init__(self, function: Callable[..., Any], light: bool = False) -> None:
        known = {each.wrapped.__module__ for each in gin_state.registered()} - {"__main__"}
        self._modules = [] if light else sorted(name for name in known if getattr(sys.modules.get(name), "__spec__", 0))
        self._adopted = [name for name in gin_state.ADOPTED if name.rpartition(".")[2] in gin.config_str()]
        self._path, self._bindings = [os.path.abspath(folder) for folder in sys.path], gin.config_str()
        if light and _binds_a_schedule_to_an_environment():
            raise UserError(_FROZEN)
        # gin's text leaves out what it could not read back, such as infinity and objects bound from Python.
        unwritten = {
            key: value
            for key, value in gin_state.entries(gin_state.BOUND).items()
            if not gin_state.is_writable(value) and _travels(key[1], light)
        }
        try:
            self._content = _pickled((function, unwritten), everything=not light)
        except (TypeError, pickle.PicklingError) as error:
            raise UserError(
                f"the settings cannot be sent to another process ({error}). Bind no open files or locks, and give "
                "the environment as a class or a function."
            ) from None

    def __call__(self, *arguments: Any) -> Any:
        sys.path += [folder for folder in self._path if folder not in sys.path]
        for module in self._modules:
            importlib.import_module(module)
        for name in self._adopted:
            gin_state.adopt(name)
        (function, unwritten), configurables = copying.unpickled(self._content)
        for configurable, name, module in configurables:
            if isinstance(configurable, type):  # A function is registered as it is unpickled.
                _registered(configurable, name, module)
        gin.parse_config(self._bindings, skip_unknown=True)
        for key, value in unwritten.items():
            if gin_state.REGISTRY.matching_selectors(key[1]):
                gin.bind_parameter(key, value)
        return function(*arguments)

    def reads(self) -> dict[gin_state.Target, dict[str, Any]]:
        """In the other process: the settings that have been read there, as literals."""
        return {target: values.encode(arguments) for target, arguments in gin_state.READ.items()}


def count_as_read(reads: gin_state.Table) -> None:
    """Add what only a worker has read, so that it is recorded and is not reported as unused."""
    for target, arguments in reads.items():
        if gin_state.REGISTRY.matching_selectors(target[1]):
            gin_state.READ[target] = {**arguments, **gin_state.READ.get(target, {})}


def _binds_a_schedule_to_an_environment() -> bool:
    return any(
        isinstance(leaf, gin.config.ConfigurableReference) and leaf.configurable.wrapped.__module__ == _SCHEDULES
        for (_, selector, _), value in gin_state.entries(gin_state.BOUND).items()
        if isinstance(owner := gin_state.REGISTRY[selector].wrapped, type) and issubclass(owner, gymnasium.Env)
        for leaf in nest.flatten(value)
    )


def _travels(selector: str, light: bool) -> bool:
    """A collector is handed its ``TrainerConfig``, without the callbacks, which may hold anything."""
    if light and selector.startswith("alf_lite."):  # Of ours, an environment can build only these.
        is_nearby = selector.startswith(("alf_lite.environments.", "alf_lite.tuning."))
        return is_nearby and not selector.endswith(".create_environment")
    return selector != "alf_lite.TrainerConfig"


class _Pickler(cloudpickle.Pickler):
    """The configurables of a script or notebook travel by value, without gin's wrapper, and are registered anew."""

    def __init__(self, file: io.BytesIO, for_environments: bool = False) -> None:
        super().__init__(file)
        self._for_environments = for_environments
        self._adopted = {id(gin_state.REGISTRY[name].wrapper): name for name in gin_state.ADOPTED}
        self.local = [each for each in gin_state.registered() if each.wrapped.__module__ == "__main__"]
        self.met: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if self._for_environments and type(value).__module__ == _SCHEDULES:
            raise UserError(_FROZEN)
        if id(value) in self._adopted:
            return gin_state.adopt, (self._adopted[id(value)],)
        for entry in self.local:
            if value is entry.wrapper:
                self.met.append(entry)
                if not isinstance(value, type):
                    return _registered, (entry.wrapped, entry.name, entry.module)
        if gin_state.is_wrapper(value) and value.__module__ == "__main__":
            return copy.copy, (value.__wrapped__,)
        return copying.reduced(value) if copying.is_rebuilt(value) else super().reducer_override(value)


def _pickled(content: Any, everything: bool) -> bytes:
    """``content`` with the script's configurables: ``everything``, or those that it mentions."""
    trial = _Pickler(io.BytesIO(), for_environments=not everything)
    trial.dump(content)
    entries = trial.local if everything else trial.met
    _Pickler(file := io.BytesIO()).dump((content, [(each.wrapper, each.name, each.module) for each in entries]))
    return file.getvalue()


def _registered(function: Any, name: str, module: str) -> Any:
    return gin.configurable(name, module)(function)
