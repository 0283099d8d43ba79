"""``Compiled``: the update of an algorithm that cannot be captured, under ``torch.compile`` and its guards."""

import contextlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from alf_lite.capture.traceable import is_users
from alf_lite.ops import torch_private
from alf_lite.runtime import run
from alf_lite.runtime.schedules import ScheduleTensors

# These create the optimizers' moments and find the schedules, also of an update that is taken only every other time.
_EAGER_CALLS = 2
# If the compiler fails, as it does on a GPU without Triton, the update runs eagerly.
_TRACING = {"trace_autograd_ops": True, "recompile_limit": 64, "allow_rnn": True, "suppress_errors": True}
# This takes Python out from between the kernels.
_ON_CPU: dict[str, Any] = {"cpp_wrapper": True, "size_asserts": False}
_CODE = (type, types.FunctionType, types.BuiltinFunctionType)


def _worth_checking(guards: Sequence[Any]) -> list[bool]:
    """Each call checks that its tensors and settings are as traced, but not that a library's code is the same."""
    return [not (guard.is_global and _is_a_librarys(guard.value)) for guard in guards]


def _is_a_librarys(value: Any) -> bool:
    return isinstance(value, types.ModuleType) or (isinstance(value, _CODE) and not is_users(value))


class Compiled:
    """Calls ``function``, whose result must need no gradient."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._function, self._calls, self._schedules = function, 0, ScheduleTensors(device)
        options = {**(_ON_CPU if device.type == "cpu" else {}), "guard_filter_fn": _worth_checking}
        self._compiled = torch.compile(function, dynamic=False, options=options)
        self._options = torch_private.tracing_options(**_TRACING)

    def __call__(self, *arguments: Any) -> Any:
        if (current := run.current()).warming_up:
            return self._function(*arguments)
        self._calls += 1
        current.schedule_tensors = self._schedules
        try:
            if self._calls <= _EAGER_CALLS:
                return self._function(*arguments)
            self._schedules.refresh()
            is_first = self._calls == _EAGER_CALLS + 1
            with self._options, current.compiling("the update") if is_first else contextlib.nullcontext():
                return self._compiled(*arguments)
        finally:
            current.schedule_tensors = None
