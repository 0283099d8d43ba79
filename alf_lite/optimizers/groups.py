"""Parameter groups: a rule, the parameters that it moves, and the loss that it follows."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.capture import host
from alf_lite.checks.errors import UserError
from alf_lite.optimizers.rules import Optimizer
from alf_lite.processes import learners

Moments = dict[str, Tensor]


class ParameterGroup:
    """``loss`` names the one loss that moves these parameters. With no ``rule``, nothing does."""

    def __init__(self, rule: Optimizer | None, parameters: Sequence[nn.Parameter], loss: str | None) -> None:
        self.rule, self.parameters, self.loss = rule, list(parameters), loss
        self.moments: dict[Tensor, Moments] = {}
        self._kept_gradients: dict[Tensor, Tensor] = {}

    def moments_of(self, parameter: Tensor) -> Moments:
        moments = self.moments.get(parameter)
        if moments is None:
            zeros = {name: torch.zeros_like(parameter) for name in (self.rule.moment_names if self.rule else ())}
            moments = self.moments[parameter] = {"step": torch.zeros((), device=parameter.device), **zeros}
        return moments

    def prepare(self) -> None:
        """Raise ``UserError`` now if the group could not step."""

    def state_by_parameter(self) -> dict[Tensor, Any]:
        """The state for a checkpoint. Hyperparameters are not in it: they come from the conf."""
        return self.moments

    def load(self, saved: Mapping[Tensor, Any]) -> None:
        """Restore that state. A parameter that it lacks, or had under another rule, starts afresh."""
        for moments in self.moments.values():  # In place, since a captured update holds these very tensors.
            for moment in moments.values():
                moment.zero_()
        for parameter in self.parameters:
            if parameter in saved and saved[parameter].keys() == self.moments_of(parameter).keys():
                for name, moment in self.moments_of(parameter).items():
                    moment.copy_(saved[parameter][name])

    def keep_gradients(self) -> None:
        """In a recording: move them into tensors that outlive the call, so that a replay leaves them in ``grad``."""
        kept = {}
        for each in self.parameters:
            if each.grad is not None:
                if each not in self._kept_gradients:
                    self._kept_gradients[each] = torch.empty_like(each)
                kept[each] = self._kept_gradients[each].copy_(each.grad)

        def show() -> None:
            for each, gradient in shown:
                each.grad = gradient

        shown = [(each, kept.get(each)) for each in self.parameters]
        host.on_host(show)

    def step(self) -> None:
        moved: list[Any] = [parameter for parameter in self.parameters if parameter.grad is not None]
        if moved and self.rule:
            with torch.no_grad():
                self.rule.clip([parameter.grad for parameter in moved])
                for dtype in dict.fromkeys([parameter.dtype for parameter in moved]):  # A fused kernel takes one.
                    alike = [parameter for parameter in moved if parameter.dtype == dtype]
                    own = [self.moments_of(parameter) for parameter in alike]
                    moments = {name: [each[name] for each in own] for name in own[0]}
                    self.rule.apply(alike, [parameter.grad for parameter in alike], moments)


def minimize(groups: Sequence[ParameterGroup], losses: Mapping[str, Tensor | None]) -> None:
    """One step of every group. A tied group follows its own loss; the others follow all that are left.

    Every gradient is taken before any parameter moves. A loss of ``None`` sits this step out.
    """
    followers: dict[str | None, list[Tensor]] = {}
    for group in groups:
        if group.rule:
            followers.setdefault(group.loss, []).extend(each for each in group.parameters if each.requires_grad)
            for parameter in group.parameters:
                parameter.grad = None
    if None not in followers and all(group.rule for group in groups):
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
            _backward(functools.reduce(operator.add, terms), parameters, retain_graph=number < len(followers))
    learners.in_force.average_gradients([each for parameters in followers.values() for each in parameters])
    for group in groups:
        group.step()
        if host.recorder is not None and group.rule:
            group.keep_gradients()


def _backward(loss: Tensor, parameters: list[Tensor], retain_graph: bool) -> None:
    if not host.is_recording():
        return loss.backward(inputs=parameters, retain_graph=retain_graph)
    # A traced backward() allows no unused parameter. Clone, because autograd may return one tensor for two parameters.
    gradients = torch.autograd.grad(loss, parameters, retain_graph=retain_graph, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = None if gradient is None else _laid_out_like(parameter, gradient)


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """A copy, as ``backward`` makes it. CUDA's fused kernels refuse the strides of a convolution's gradient."""
    fits = gradient.is_sparse or gradient.stride() == parameter.stride()
    return gradient.clone() if fits else torch.empty_like(parameter).copy_(gradient)
