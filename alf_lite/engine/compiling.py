"""``Compiled``: a hook, or a whole update with its gradients and optimizer steps, under ``torch.compile``."""

import os
import shutil
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from alf_lite.checks.errors import UserError
from alf_lite.ops import tensors, torch_private
from alf_lite.runtime import run
from alf_lite.runtime.schedules import ScheduleTensors

# These create the optimizers' moments and find the schedules, also of an update that is taken only every other time.
_EAGER_CALLS = 2
_TRACING = {"trace_autograd_ops": True, "recompile_limit": 64}
# Each takes Python out from between the kernels.
_ON_CUDA: dict[str, Any] = {"triton.cudagraphs": True}
_ON_CPU: dict[str, Any] = {"cpp_wrapper": True, "size_asserts": False}
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


def _worth_checking(guards: Sequence[Any]) -> list[bool]:
    """Each call checks that its tensors and settings are as traced, but not that global names mean the same code."""
    return [not (guard.is_global and isinstance(guard.value, _CODE)) for guard in guards]


class Compiled:
    """Calls ``function``, whose result must need no gradient. On CUDA it is also captured as a graph."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._function, self._calls, self._captures = function, 0, device.type == "cuda"
        if not shutil.which(os.environ.get("CXX", "c++")):
            raise UserError("TrainerConfig.compile needs a C++ compiler. Install one, or set CXX.")
        self._schedules = ScheduleTensors(device)
        options = {**(_ON_CUDA if self._captures else _ON_CPU), "guard_filter_fn": _worth_checking}
        self._compiled = torch.compile(function, dynamic=False, options=options)
        self._options = torch_private.tracing_options(**_TRACING)

    def __call__(self, *arguments: Any) -> Any:
        if run.is_warming_up():
            return self._function(*arguments)
        current, self._calls = run.current(), self._calls + 1
        current.schedule_tensors = self._schedules
        try:
            if self._calls <= _EAGER_CALLS:
                return self._function(*arguments)
            self._schedules.refresh()
            if self._captures:
                torch.compiler.cudagraph_mark_step_begin()
            with self._options:
                result = self._compiled(*arguments)
        finally:
            current.schedule_tensors = None
        # A captured graph writes its next result over this one.
        return tensors.map_tensors(torch.clone, result) if self._captures else result
