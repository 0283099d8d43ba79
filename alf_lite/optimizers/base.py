"""The built-in optimizers, which hold no state, and the parameter groups that hold it for them."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor, nn

from alf_lite.config.arguments import NonNegativeSchedule, PositiveSchedule, Range, Schedule, configurable
from alf_lite.config.parameters import is_users, parameters_of
from alf_lite.errors import UserError
from alf_lite.ops import devices
from alf_lite.schedules import value_of
from alf_lite.system import learners

Moments = dict[str, list[Tensor]]
_Decay = Annotated[Schedule, Range(0, 1, below=True)]


@configurable
class Optimizer:
    """The base of the built-in optimizers. A subclass sets ``moment_names`` and defines ``apply``.

    Args:
        lr: the learning rate.
        weight_decay: the weight of an L2 penalty.
        gradient_clipping: the largest norm of the gradient of all its parameters together.
        clip_by_global_norm: false clips each tensor's gradient by itself.
    """

    #: The tensors, shaped like a parameter, that the optimizer keeps besides its count of steps.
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
        """This optimizer, with its learning rate multiplied by ``factor()`` at each step. It follows later changes."""
        scaled = object.__new__(type(self))
        vars(scaled).update(_source=self, _factor=factor, **self._scaled_settings(factor))
        return scaled

    def lineage(self) -> list["Optimizer"]:
        """This optimizer, and those that it was ``scaled`` from."""
        return [self, *self._source.lineage()] if "_source" in vars(self) else [self]

    def _scaled_settings(self, factor: Callable[[], Any]) -> dict[str, Any]:
        return {"lr": lambda: value_of(self.lr) * value_of(factor)}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name) if "_source" in vars(self) else object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A name that the optimizer never reads would change nothing."""
        kind: type = type(self)
        if not is_users(kind) and name not in (known := _settings_of(kind)):
            raise UserError(f"{type(self).__name__} has no setting {name!r}. It has {', '.join(known)}.")
        super().__setattr__(name, value)

    def apply(self, parameters: list[Tensor], gradients: list[Tensor], moments: Moments) -> None:
        """Move ``parameters`` and ``moments`` in place."""
        raise NotImplementedError

    def clip(self, gradients: list[Tensor]) -> Tensor | float | None:
        """Returns the norm that they had together, if it has a limit."""
        if self.gradient_clipping is None:
            return None
        parts = [gradients] if self.clip_by_global_norm else [[each] for each in gradients]
        norms = [_clip_together(part, value_of(self.gradient_clipping)) for part in parts]
        return norms[0] if len(norms) == 1 else sum(each * each for each in norms) ** 0.5


@functools.cache
def _settings_of(kind: type) -> list[str]:
    return list(parameters_of(kind)[0])


def _clip_together(gradients: list[Tensor], limit: Any) -> Any:
    norms = devices.norm_of_each(gradients)
    if not devices.is_free_to_read(norms[0]):
        devices.multiply_each(gradients, (limit / ((norm := torch.stack(norms).norm()) + 1e-6)).clamp(max=1))
    elif (norm := math.hypot(*map(Tensor.item, norms))) > limit:
        devices.multiply_each(gradients, torch.scalar_tensor(limit / norm))
    return norm


@configurable
class Adam(Optimizer):
    """Adam, in torch's fused kernel.

    Args:
        lr: the learning rate.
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
        steps, settings = moments["step"], {"lr": lr, "beta1": beta1, "beta2": beta2, "weight_decay": decay, "eps": eps}
        devices.add_to_each(steps, [steps[0].new_ones(())] * len(steps))
        tensors = parameters, gradients, moments["exp_avg"], moments["exp_avg_sq"], steps
        devices.adam_step(self._decouples_weight_decay, *tensors, **settings)


@configurable
class AdamW(Adam):
    """Adam with decoupled weight decay.

    Args:
        lr, weight_decay: the learning rate, and the share of each weight that a step at a rate of 1 takes off.
    """

    _decouples_weight_decay = True

    def __init__(self, lr: NonNegativeSchedule = 1e-3, weight_decay: NonNegativeSchedule = 0.01, **kwargs: Any) -> None:
        super().__init__(lr, weight_decay=weight_decay, **kwargs)


@configurable
class RMSprop(Optimizer):
    """RMSprop, which divides the gradient by the root of its running mean square.

    Args:
        lr: the learning rate.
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
        devices.add_to_each(moments["step"], 1)
        for parameter, gradient, square in zip(parameters, gradients, moments["square_avg"], strict=True):
            gradient = gradient + decay * parameter if self.weight_decay else gradient
            square.lerp_(gradient.square(), 1 - alpha)
            parameter.addcdiv_(-lr * gradient, square.sqrt().add_(eps))


@configurable
class SGD(Optimizer):
    """Stochastic gradient descent.

    Args:
        lr: the learning rate.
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


class ParameterGroup:
    """``loss`` names the one loss that moves these parameters. With no ``optimizer``, nothing does."""

    def __init__(self, optimizer: Optimizer | None, parameters: Sequence[nn.Parameter], loss: str | None) -> None:
        self.optimizer, self.parameters, self.loss = optimizer, list(parameters), loss
        self.moments: dict[Tensor, dict[str, Tensor]] = {}
        self._norm_before_clipping = torch.zeros((), device=self.parameters[0].device)

    def learning_rate(self) -> float | None:
        rate = getattr(self.optimizer, "lr", None)
        return None if rate is None else float(value_of(rate))

    def gradient_norm(self) -> float | None:
        """That of the latest step, before any clipping."""
        if not (gradients := [each.grad for each in self.parameters if each.grad is not None]):
            return None
        if getattr(self.optimizer, "gradient_clipping", None) is not None:
            return float(self._norm_before_clipping)
        return float(torch.stack(devices.norm_of_each([each.to_dense() for each in gradients])).norm())

    def _clip(self, gradients: list[Tensor]) -> None:
        if self.optimizer and (norm := self.optimizer.clip(gradients)) is not None:
            kept = self._norm_before_clipping
            kept.copy_(norm) if isinstance(norm, Tensor) else kept.fill_(norm)

    def moments_of(self, parameter: Tensor) -> dict[str, Tensor]:
        moments = self.moments.get(parameter)
        if moments is None:
            zeros = {
                name: torch.zeros_like(parameter) for name in (self.optimizer.moment_names if self.optimizer else ())
            }
            moments = self.moments[parameter] = {"step": torch.zeros((), device=parameter.device), **zeros}
        return moments

    def prepare(self) -> None:
        """Raise ``UserError`` now if the group could not step."""

    def state_by_parameter(self) -> dict[Tensor, Any]:
        """The state for a checkpoint. Hyperparameters are not in it: they come from the conf."""
        return self.moments

    def load(self, saved: Mapping[Tensor, Any]) -> None:
        """Restore that state. A parameter that it lacks, or had under another optimizer, starts afresh."""
        for moments in self.moments.values():  # In place, since others may hold these very tensors.
            for moment in moments.values():
                moment.zero_()
        for parameter in self.parameters:
            if parameter in saved and saved[parameter].keys() == self.moments_of(parameter).keys():
                for name, moment in self.moments_of(parameter).items():
                    moment.copy_(saved[parameter][name])

    def step(self) -> None:
        moved: list[Any] = [parameter for parameter in self.parameters if parameter.grad is not None]
        if moved and self.optimizer:
            with torch.no_grad():
                self._clip([parameter.grad for parameter in moved])
                for dtype in dict.fromkeys([parameter.dtype for parameter in moved]):  # A fused kernel takes one.
                    alike = [parameter for parameter in moved if parameter.dtype == dtype]
                    own = [self.moments_of(parameter) for parameter in alike]
                    moments = {name: [each[name] for each in own] for name in own[0]}
                    self.optimizer.apply(alike, [parameter.grad for parameter in alike], moments)


def minimize(groups: Sequence[ParameterGroup], losses: Mapping[str, Tensor | None]) -> None:
    """One step of every group. A tied group follows its own loss; the others follow all that are left.

    Every gradient is taken before any parameter moves. A loss of ``None`` sits this step out.
    """
    followers: dict[str | None, list[Tensor]] = {}
    for group in groups:
        if group.optimizer:
            followers.setdefault(group.loss, []).extend(each for each in group.parameters if each.requires_grad)
            for parameter in group.parameters:
                parameter.grad = None
    if None not in followers and all(group.optimizer for group in groups):
        for own, loss in losses.items():
            if own not in followers and loss is not None and loss.requires_grad:
                raise UserError(
                    f"calc_loss returned {own!r}, which would train nothing: each parameter has a loss of its own. "
                    f"Add it to one of {sorted(map(str, followers))}."
                )
    for number, (name, parameters) in enumerate(followers.items(), 1):
        followed = [loss for own, loss in losses.items() if (own == name if name else own not in followers)]
        if parameters and not followed:
            wanted = f"the loss {name!r}" if name else "a loss that is not tied to other modules"
            raise UserError(f"an optimizer follows {wanted}, but calc_loss returned only {list(losses)}.")
        if parameters and (terms := [loss for loss in followed if loss is not None and loss.requires_grad]):
            functools.reduce(operator.add, terms).backward(inputs=parameters, retain_graph=number < len(followers))
    learners.in_force.average_gradients([each for parameters in followers.values() for each in parameters])
    for group in groups:
        group.step()
