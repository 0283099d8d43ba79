"""Update rules, whose settings may be tensors. A rule holds no state, so one can serve many algorithms."""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from alf_lite.capture import host
from alf_lite.capture.traceable import is_users
from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import NonNegativeSchedule, PositiveSchedule, Range, Schedule
from alf_lite.ops import torch_private
from alf_lite.runtime.schedules import value_of
from alf_lite.settings.declaring import configurable
from alf_lite.settings.parameters import parameters_of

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

    def scaled(self, factor: Callable[[], Any]) -> "Optimizer":
        """This rule, with its learning rate multiplied by ``factor()`` at each step. It follows later changes."""
        scaled = object.__new__(type(self))
        vars(scaled).update(_source=self, _factor=factor, **self._scaled_settings(factor))
        return scaled

    def lineage(self) -> list["Optimizer"]:
        """This rule, and those that it was ``scaled`` from."""
        return [self, *self._source.lineage()] if "_source" in vars(self) else [self]

    def _scaled_settings(self, factor: Callable[[], Any]) -> dict[str, Any]:
        return {"lr": functools.partial(_scaled_rate, self, factor)}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name) if "_source" in vars(self) else object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A name that the rule never reads would change nothing."""
        kind: type = type(self)
        if not is_users(kind) and name not in (known := _settings_of(kind)):
            raise UserError(f"{type(self).__name__} has no setting {name!r}. It has {', '.join(known)}.")
        super().__setattr__(name, value)

    def apply(self, parameters: list[Tensor], gradients: list[Tensor], moments: Moments) -> None:
        """Move ``parameters`` and ``moments`` in place."""
        raise NotImplementedError

    def clip(self, gradients: list[Tensor]) -> None:
        if self.gradient_clipping is not None:
            for part in [gradients] if self.clip_by_global_norm else [[each] for each in gradients]:
                _clip_together(part, value_of(self.gradient_clipping))


def _scaled_rate(rule: Optimizer, factor: Callable[[], Any]) -> Any:
    return value_of(rule.lr) * value_of(factor)


@functools.cache
def _settings_of(kind: type) -> list[str]:
    return list(parameters_of(kind)[0])


def _clip_together(gradients: list[Tensor], limit: Any) -> None:
    # The compiler fuses plain norms, but has no kernel for the batched call.
    norms = [each.norm() for each in gradients] if _is_fused(gradients) else torch_private.norm_of_each(gradients)
    if not host.is_free_to_read(norms[0]):
        torch_private.multiply_each(gradients, (limit / (torch.stack(norms).norm() + 1e-6)).clamp(max=1))
    elif (norm := math.hypot(*map(Tensor.item, norms))) > limit:
        torch_private.multiply_each(gradients, torch.scalar_tensor(limit / norm))


def _is_fused(tensors: list[Tensor]) -> bool:
    """Whether a compiler will join the operations on these. A CUDA graph replays them one by one."""
    return torch.compiler.is_compiling() or (host.is_recording() and tensors[0].is_cpu)


@configurable
class Adam(Optimizer):
    """Adam, in torch's fused kernel.

    Args:
        betas: the decay, at each step, of the mean gradient and of its mean square.
        eps: added to the root of that mean square.
    """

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
        if not (_is_fused(parameters) or Tensor in map(type, (beta1, beta2, decay, eps))):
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
    """RMSprop, which divides the gradient by the root of its running mean square.

    Args:
        alpha: the decay of that mean square, at each step.
        eps: added to its root.
    """

    moment_names = ("square_avg",)

    def __init__(
        self, lr: NonNegativeSchedule = 1e-3, alpha: _Decay = 0.99, eps: NonNegativeSchedule = 1e-8, **kwargs: Any
    ) -> None:
        super().__init__(lr, **kwargs)
        self.alpha, self.eps = alpha, eps

    def apply(self, parameters: list[Tensor], gradients: list[Tensor], moments: Moments) -> None:
        lr, alpha, decay, eps = map(value_of, (self.lr, self.alpha, self.weight_decay, self.eps))
        torch_private.add_to_each(moments["step"], 1)
        for parameter, gradient, square in zip(parameters, gradients, moments["square_avg"], strict=True):
            gradient = gradient + decay * parameter if self.weight_decay else gradient
            square.lerp_(gradient.square(), 1 - alpha)
            parameter.addcdiv_(-lr * gradient, square.sqrt().add_(eps))


@configurable
class SGD(Optimizer):
    """Stochastic gradient descent.

    Args:
        momentum: the share of the last step's velocity that is kept.
    """

    moment_names = ("momentum",)

    def __init__(self, lr: NonNegativeSchedule = 1e-3, momentum: _Decay = 0.0, **kwargs: Any) -> None:
        super().__init__(lr, **kwargs)
        self.momentum = momentum

    def apply(self, parameters: list[Tensor], gradients: list[Tensor], moments: Moments) -> None:
        lr, momentum, decay = map(value_of, (self.lr, self.momentum, self.weight_decay))
        for parameter, gradient, velocity in zip(parameters, gradients, moments["momentum"], strict=True):
            gradient = gradient + decay * parameter if self.weight_decay else gradient
            parameter.sub_(lr * (velocity.mul_(momentum).add_(gradient) if self.momentum else gradient))
