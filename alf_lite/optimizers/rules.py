"""Update rules over torch's own kernels. A rule holds no state, so one can serve many algorithms."""

import copy
import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from alf_lite.checks.ranges import NonNegativeSchedule, PositiveSchedule, Range, Schedule
from alf_lite.ops import torch_private
from alf_lite.runtime.schedules import value_of
from alf_lite.settings.declaring import configurable

Moments = dict[str, list[Tensor]]
_Decay = Annotated[Schedule, Range(0, 1, below=True)]


@configurable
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
        lr: NonNegativeSchedule = 1e-3,
        weight_decay: NonNegativeSchedule = 0.0,
        gradient_clipping: PositiveSchedule | None = None,
        clip_by_global_norm: bool = True,
    ) -> None:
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
                _clip_together(part, value_of(self.gradient_clipping))


def _clip_together(gradients: list[Tensor], limit: Any) -> None:
    compiling = torch.compiler.is_compiling()
    # The compiler fuses plain norms, but has no kernel for the batched call.
    norms = [each.norm() for each in gradients] if compiling else torch_private.norm_of_each(gradients)
    if compiling or not norms[0].is_cpu:
        torch_private.multiply_each(gradients, (limit / (torch.stack(norms).norm() + 1e-6)).clamp(max=1))
    elif (norm := math.hypot(*map(Tensor.item, norms))) > limit:  # On the host, reading them is free.
        torch_private.multiply_each(gradients, torch.scalar_tensor(limit / norm))


@configurable
class Adam(Optimizer):
    """Adam, in torch's fused kernel."""

    moment_names = ("exp_avg", "exp_avg_sq")
    _decouples_weight_decay = False

    def __init__(
        self,
        lr: NonNegativeSchedule = 1e-3,
        betas: tuple[_Decay, _Decay] = (0.9, 0.999),
        eps: NonNegativeSchedule = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr, **kwargs)
        self.betas, self.eps = betas, eps

    def apply(self, parameters: list[Tensor], gradients: list[Tensor], moments: Moments) -> None:
        lr, beta1, beta2, decay, eps = map(value_of, (self.lr, *self.betas, self.weight_decay, self.eps))
        means, squares, steps = moments["exp_avg"], moments["exp_avg_sq"], moments["step"]
        torch_private.add_to_each(steps, [steps[0].new_ones(())] * len(steps))
        if not torch.compiler.is_compiling():
            kernel = torch_private.fused_adamw if self._decouples_weight_decay else torch_private.fused_adam
            settings = {"lr": lr, "beta1": beta1, "beta2": beta2, "weight_decay": decay, "eps": eps}
            return kernel(parameters, gradients, means, squares, [], steps, amsgrad=False, maximize=False, **settings)
        # Written out, it is fused with the gradients. Powers as exp are computed once, not for every weight.
        log_betas = [(beta + steps[0].new_zeros(())).log() for beta in (beta1, beta2)]
        for parameter, gradient, mean, square, step in zip(parameters, gradients, means, squares, steps, strict=True):
            if self._decouples_weight_decay:
                parameter.mul_(1 - lr * decay)
            else:
                gradient = gradient + decay * parameter
            mean.add_((1 - beta1) * (gradient - mean))
            square.add_((1 - beta2) * (gradient.square() - square))
            first, second = (1 / (1 - (step * log_beta).exp()) for log_beta in log_betas)
            parameter.sub_(lr * first * mean / ((second * square).sqrt() + eps))


@configurable
class AdamW(Adam):
    """Adam with decoupled weight decay."""

    _decouples_weight_decay = True

    def __init__(self, lr: NonNegativeSchedule = 1e-3, weight_decay: NonNegativeSchedule = 0.01, **kwargs: Any) -> None:
        super().__init__(lr, weight_decay=weight_decay, **kwargs)


@configurable
class RMSprop(Optimizer):
    moment_names = ("square_avg",)

    def __init__(
        self, lr: NonNegativeSchedule = 1e-3, alpha: _Decay = 0.99, eps: NonNegativeSchedule = 1e-8, **kwargs: Any
    ) -> None:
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


@configurable
class SGD(Optimizer):
    moment_names = ("momentum",)

    def __init__(self, lr: NonNegativeSchedule = 1e-3, momentum: _Decay = 0.0, **kwargs: Any) -> None:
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
