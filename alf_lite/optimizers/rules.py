"""Update rules over torch's own kernels. A rule holds no state, so one can serve many algorithms."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import gin
import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from alf_lite.errors import UserError
from alf_lite.schedules import Schedule, value_of

Moments = dict[str, list[Tensor]]


class Optimizer:
    """The base of the rules.

    Args:
        lr: the learning rate.
        weight_decay: the weight of an L2 penalty.
        gradient_clipping: the largest norm of the gradient of all its parameters together.
        clip_by_global_norm: false clips each tensor's gradient by itself.
    """

    #: The tensors, shaped like a parameter, that the rule keeps besides its count of steps.
    moment_names: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        lr: Schedule = 1e-3,
        weight_decay: Schedule = 0.0,
        gradient_clipping: Schedule | None = None,
        clip_by_global_norm: bool = True,
    ) -> None:
        if not callable(lr) and (isinstance(lr, str) or not lr >= 0):
            raise UserError(f"lr must be a number of at least 0, or a schedule, not {lr!r}.")
        self.lr, self.weight_decay = lr, weight_decay
        self.gradient_clipping, self.clip_by_global_norm = gradient_clipping, clip_by_global_norm

    def scaled(self, factor: Callable[[], float]) -> "Optimizer":
        """This rule, with its learning rate multiplied by ``factor()`` at each step."""
        scaled = copy.copy(self)
        scaled.lr = lambda: value_of(self.lr) * factor()
        return scaled

    def apply(self, parameters: list[Tensor], gradients: list[Tensor], moments: Moments) -> None:
        """Move ``parameters`` and ``moments`` in place."""
        raise NotImplementedError

    def clip(self, gradients: list[Tensor]) -> None:
        if self.gradient_clipping is not None:
            for part in [gradients] if self.clip_by_global_norm else [[each] for each in gradients]:
                # The compiler fuses plain norms, but has no kernel for the batched call.
                norms = [each.norm() for each in part] if torch.compiler.is_compiling() else torch._foreach_norm(part)
                norm = torch.linalg.vector_norm(torch.stack(norms))
                torch._foreach_mul_(part, (value_of(self.gradient_clipping) / (norm + 1e-6)).clamp(max=1))


@gin.configurable
class Adam(Optimizer):
    """Adam, in torch's fused kernel."""

    moment_names = ("exp_avg", "exp_avg_sq")
    _decouples_weight_decay = False

    def __init__(
        self, lr: Schedule = 1e-3, betas: tuple[Schedule, Schedule] = (0.9, 0.999), eps: Schedule = 1e-8, **kwargs: Any
    ) -> None:
        super().__init__(lr, **kwargs)
        self.betas, self.eps = betas, eps

    def apply(self, parameters: list[Tensor], gradients: list[Tensor], moments: Moments) -> None:
        adam(
            parameters,
            gradients,
            moments["exp_avg"],
            moments["exp_avg_sq"],
            [],
            moments["step"],
            fused=not torch.compiler.is_compiling(),  # The compiler fuses the plain form with its gradients.
            foreach=False,
            decoupled_weight_decay=self._decouples_weight_decay,
            amsgrad=False,
            beta1=value_of(self.betas[0]),
            beta2=value_of(self.betas[1]),
            lr=value_of(self.lr),
            weight_decay=value_of(self.weight_decay),
            eps=value_of(self.eps),
            maximize=False,
        )


@gin.configurable
class AdamW(Adam):
    """Adam with decoupled weight decay."""

    _decouples_weight_decay = True

    def __init__(self, lr: Schedule = 1e-3, weight_decay: Schedule = 0.01, **kwargs: Any) -> None:
        super().__init__(lr, weight_decay=weight_decay, **kwargs)


@gin.configurable
class RMSprop(Optimizer):
    moment_names = ("square_avg",)

    def __init__(self, lr: Schedule = 1e-3, alpha: Schedule = 0.99, eps: Schedule = 1e-8, **kwargs: Any) -> None:
        super().__init__(lr, **kwargs)
        self.alpha, self.eps = alpha, eps

    def apply(self, parameters: list[Tensor], gradients: list[Tensor], moments: Moments) -> None:
        rmsprop(
            parameters,
            gradients,
            moments["square_avg"],
            [],
            [],
            moments["step"],
            foreach=True,
            lr=value_of(self.lr),
            alpha=value_of(self.alpha),
            eps=value_of(self.eps),
            weight_decay=value_of(self.weight_decay),
            momentum=0,
            centered=False,
        )


@gin.configurable
class SGD(Optimizer):
    moment_names = ("momentum",)

    def __init__(self, lr: Schedule = 1e-3, momentum: Schedule = 0.0, **kwargs: Any) -> None:
        super().__init__(lr, **kwargs)
        self.momentum = momentum

    def apply(self, parameters: list[Tensor], gradients: list[Tensor], moments: Moments) -> None:
        sgd(
            parameters,
            gradients,
            list(moments["momentum"]),
            foreach=True,
            lr=value_of(self.lr),
            weight_decay=value_of(self.weight_decay),
            momentum=value_of(self.momentum),
            dampening=0,
            nesterov=False,
            maximize=False,
        )
