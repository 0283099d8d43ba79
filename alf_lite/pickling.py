"""How an algorithm is copied and pickled. The copy acts alike, and has no environment, replay or optimizer state."""

import contextlib
import copy
import io
import pickle
import types
from typing import Any, Self

import cloudpickle
import gin
import torch
from torch import nn

from alf_lite import context
from alf_lite.config import gin_state
from alf_lite.config.trainer_config import TrainerConfig, changed
from alf_lite.environments.base import SpecsOnly

# These built the algorithm or trained it, and may hold anything: a simulator, an open file, a tracker's password.
_FOR_TRAINING = ("algorithm_ctor", "data_transformer_ctor", "environment_ctor", "batch_source", "collectors")


class CopiedForActing(nn.Module):
    """The base of ``Algorithm``. A copy or a pickle cannot train: its ``env`` has only the specs."""

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in super().__getstate__().items() if name not in ("_ownership", "_loop")}
        if state["config"] is not None:
            state["config"] = _config_for_acting(state["config"])
        if (own := state["_run"]) is not None:
            with context.kept():
                config = changed(_config_for_acting(own.config), model_version=own.model_version)
                state["_run"] = detached = context.Run(config, SpecsOnly.of(own.env))
            state["env"] = detached.env
            detached.load_state_dict(own.state_dict())
            detached.stopped, detached.share, detached.bindings = own.stopped, own.share, own.bindings
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """What ``copy.deepcopy`` would do if there were no ``__reduce__``: functions and classes are shared."""
        memo[id(self)] = twin = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """By itself, ``pickle`` refuses a lambda, and a function or class as a conf hands it out."""
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump(self)
        return restore, (file.getvalue(), pickler.outside)


def _config_for_acting(config: TrainerConfig) -> TrainerConfig:
    return changed(config, **dict.fromkeys(_FOR_TRAINING), callbacks=(), data_parallel=False)


def restore(content: bytes, outside: list[Any]) -> Any:
    """Stored pickles name this function, and ``registered``."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return outside[index]

    return Unpickler(io.BytesIO(content)).load()


def registered(target: Any, name: str, module: str) -> Any:
    """What a conf hands out for that function or class."""
    selector = f"{module}.{name}"
    if selector in gin_state.REGISTRY:
        return gin_state.REGISTRY[selector].wrapper
    return gin.external_configurable(target, name, module)


class _Pickler(cloudpickle.Pickler):
    """Tensors and whatever has a name are left to the caller's pickler, so that ``map_location`` still works."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.outside: list[Any] = []
        self._wrappers = {id(each.wrapper): each for each in gin_state.registered() if each.wrapper is not each.wrapped}

    def persistent_id(self, value: Any) -> int | None:
        if not (isinstance(value, torch.Tensor) or _has_name(value)):
            return None
        self.outside.append(value)
        return len(self.outside) - 1

    def reducer_override(self, value: Any) -> Any:
        if entry := self._wrappers.get(id(value)):
            return registered, (entry.wrapped, entry.name, entry.module)
        if gin_state.is_wrapper(value):  # Around a local class's ``__init__``. Its closure holds all of gin.
            return copy.copy, (value.__wrapped__,)
        if isinstance(value, CopiedForActing):
            return object.__new__, (type(value),), value.__getstate__()
        return super().reducer_override(value)


def _has_name(value: Any) -> bool:
    if isinstance(value, type | types.FunctionType):
        with contextlib.suppress(pickle.PicklingError, AttributeError):
            return bool(pickle.dumps(value))
    return False
