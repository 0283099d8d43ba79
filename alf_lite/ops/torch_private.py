"""Every private name of torch that the package uses. ``tests/test_private_names.py`` fails when one changes.

The public ``torch.optim`` and ``clip_grad_norm_`` call the same kernels, but their Python takes twice as long as
the kernels do on a small network.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

add_to_each: Any = torch._foreach_add_
copy_each: Any = torch._foreach_copy_
lerp_each: Any = torch._foreach_lerp_
multiply_each: Any = torch._foreach_mul_
norm_of_each: Any = torch._foreach_norm
fused_adam: Any = torch._fused_adam_
fused_adamw: Any = torch._fused_adamw_

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class OperationWatcher(TorchDispatchMode):
    """Within ``with``, a subclass's ``__torch_dispatch__`` sees every operation, those of autograd too."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports the compiler, which takes seconds.


def written_by(operation: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that a call of an operation changes in place."""
    declared = operation._schema.arguments
    given = {**{each.name: value for each, value in zip(declared, arguments, strict=False)}, **keywords}
    written = [given.get(each.name) for each in declared if each.is_write]
    return [tensor for each in written if each is not None for tensor in (each if isinstance(each, list) else [each])]


def validates_arguments() -> bool:
    """What ``Distribution.set_default_validate_args`` last set."""
    return Distribution._validate_args


def set_logits(distribution: Categorical, normalized: Tensor) -> None:
    """Do what ``Categorical.__init__`` does, without normalising and checking the logits again."""
    distribution.logits = distribution._param = normalized
    distribution._num_events = normalized.shape[-1]
    Distribution.__init__(distribution, normalized.shape[:-1], validate_args=False)


def tracing_options(**options: Any) -> Any:
    """A reusable context within which ``torch.compile`` traces with these settings."""
    return torch._dynamo.config.patch(options)


def compile_to_library(module: torch.fx.GraphModule, inputs: list[Tensor], options: dict[str, Any]) -> str:
    """The path of a shared library that AOTInductor makes of a graph."""
    from torch._inductor import aot_compile

    return str(aot_compile(module, tuple(inputs), options=options))


def load_library(path: str) -> Any:
    """Such a library, as a function from a list of inputs to a list of outputs."""
    return torch._C._aoti.AOTIModelContainerRunnerCpu(path, 1).run


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it or a module inside it, or taking a gradient, runs functions that were registered for that."""
    tables = torch.nn.modules.module
    return (
        any(getattr(tables, f"_global{kind}") for kind in _MODULE_HOOKS)
        or any(getattr(each, kind) for each in module.modules() for kind in _MODULE_HOOKS)
        or any(each._backward_hooks or each._post_accumulate_grad_hooks for each in module.parameters())
    )


def hooks_registered() -> int:
    """A count that rises whenever a hook is registered anywhere in the process."""
    return RemovableHandle.next_id


def members_of(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The very dicts that hold its children and its parameters."""
    return module._modules, module._parameters
