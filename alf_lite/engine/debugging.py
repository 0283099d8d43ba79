"""Stop at the first NaN, and name where it arose."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.ops import tensors

_HOOKS = ("transform_timestep", "rollout_step", "preprocess_experience", "train_step", "train_sequence", "calc_loss")


@contextlib.contextmanager
def watching_for_nan(algorithm: nn.Module) -> Iterator[None]:
    """Check each module's output, each hook's result, each gradient, and the weights after each update."""
    with contextlib.ExitStack() as stack:
        for name, module in algorithm.named_modules(prefix=type(algorithm).__name__):
            check = functools.partial(_check, f"the output of {name} ({type(module).__name__})")
            stack.enter_context(
                module.register_forward_hook(lambda _module, _inputs, output, check=check: check(output))
            )
            if hasattr(module, "rollout_step"):
                for hook in _HOOKS:
                    stack.enter_context(
                        after_each_call(module, hook, functools.partial(_check, f"what {name}.{hook} returned"))
                    )
        weights = dict(algorithm.named_parameters())
        stack.enter_context(
            after_each_call(algorithm, "update", lambda _: _check("the weights after an update", weights))
        )
        stack.enter_context(torch.autograd.set_detect_anomaly(True))
        try:
            yield
        except RuntimeError as error:
            if "returned nan values" not in str(error):
                raise
            raise UserError(
                f"NaN first appeared in a gradient. {error} The warning above shows the forward call."
            ) from None


@contextlib.contextmanager
def after_each_call(owner: Any, method: str, check: Callable[[Any], None]) -> Iterator[None]:
    """Within the block, ``check`` sees each result of the method."""
    original, is_own = getattr(owner, method), method in vars(owner)

    def checked(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        check(result)
        return result

    setattr(owner, method, checked)
    try:
        yield
    finally:
        setattr(owner, method, original) if is_own else delattr(owner, method)


def _check(source: str, values: Nest) -> None:
    for path, leaf in nest.flatten_with_paths(values):
        # A missing info value is NaN by design.
        checked = isinstance(leaf, torch.Tensor | torch.distributions.Distribution) and "env_info" not in path
        if checked and any(part.isnan().any() for part in tensors.take_apart(leaf)[0]):
            raise UserError(f"NaN first appeared in {source}{f', at {path}' if path else ''}.")
