"""Every private name of torch that the package uses. ``tests/test_private_names.py`` fails when one changes.

The public ``torch.optim`` and ``clip_grad_norm_`` call the same kernels, but their Python takes twice as long as
the kernels do on a small network.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution

add_to_each: Any = torch._foreach_add_
lerp_each: Any = torch._foreach_lerp_
multiply_each: Any = torch._foreach_mul_
norm_of_each: Any = torch._foreach_norm
fused_adam: Any = torch._fused_adam_
fused_adamw: Any = torch._fused_adamw_


def was_written_to(tensor: Tensor) -> bool:
    """Whether an operation has changed it in place since it was made."""
    return tensor._version > 0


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
