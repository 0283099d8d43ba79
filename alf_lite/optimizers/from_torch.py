"""``TorchOptimizer``: any class of ``torch.optim``, or one written like them, as one of our optimizers."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.config.arguments import NonNegativeSchedule, PositiveSchedule, configurable
from alf_lite.errors import UserError, did_you_mean
from alf_lite.optimizers.base import Optimizer, ParameterGroup
from alf_lite.schedules import value_of

#: One of our optimizers, or a class or function that makes a ``torch.optim.Optimizer`` from a list of parameters.
OptimizerLike = Optimizer | Callable[..., torch.optim.Optimizer]

_SHARED_WITH_MUON = ("lr", "weight_decay")


@configurable
class TorchOptimizer(Optimizer):
    """Adds a schedule and clipping to a ``torch.optim`` class, which can also be the ``optimizer`` by itself.

    Each update gives it one gradient, so ``LBFGS`` takes one step with no line search. ``Muon`` moves matrices
    only, and ``torch.optim.AdamW`` moves the other parameters at the same learning rate and any weight decay given.

    Args:
        optimizer_class: a class, its name in ``torch.optim``, or a function of the list of parameters.
        lr: the learning rate; by default the class's own.
        options: further arguments of the class, such as ``{'weight_decay': 0.01}``.
        gradient_clipping, clip_by_global_norm: as for ``Optimizer``.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., torch.optim.Optimizer] | str,
        lr: NonNegativeSchedule | None = None,
        options: Mapping[str, Any] | None = None,
        gradient_clipping: PositiveSchedule | None = None,
        clip_by_global_norm: bool = True,
    ) -> None:
        if isinstance(optimizer_class, str):
            known = [name for name in torch.optim.__all__ if name[0].isupper()]
            if optimizer_class not in known:
                hint = did_you_mean(optimizer_class, known, nearest=True)
                raise UserError(f"torch.optim has no {optimizer_class!r}.{hint}")
            optimizer_class = getattr(torch.optim, optimizer_class)
        self.optimizer_class: Any = optimizer_class
        self.lr: Any = lr
        self.options = dict(options or {})
        self.gradient_clipping, self.clip_by_global_norm = gradient_clipping, clip_by_global_norm
        if lr is not None and "lr" in self.options:
            raise UserError("TorchOptimizer got both lr and options['lr']. Give only lr.")

    def _scaled_settings(self, factor: Callable[[], Any]) -> dict[str, Any]:
        return {}  # Its rate may be the class's own, so its group applies the factor.


def as_optimizer(given: Any) -> Optimizer | None:
    if isinstance(given, Optimizer | None):
        return given
    if isinstance(given, torch.optim.Optimizer):
        kind = type(given).__name__
        raise UserError(f"an optimizer is given without parameters: write {kind} or functools.partial({kind}, lr=...).")
    kind = getattr(given, "func", given)
    if not callable(given) or (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise UserError(f"{given!r} is not an optimizer such as optimizers.Adam(); in a conf, write @Adam().")
    return TorchOptimizer(given, None, None, None, True)


class TorchGroup(ParameterGroup):
    """A group that objects of ``torch.optim`` move. Those hold the moments."""

    optimizer: TorchOptimizer

    def __init__(self, optimizer: TorchOptimizer, parameters: Sequence[nn.Parameter], loss: str | None) -> None:
        super().__init__(optimizer, parameters, loss)
        self._options, self._kind = dict(optimizer.options), optimizer.optimizer_class
        self._made: list[Any] = []

    def prepare(self) -> None:
        if not self._made:
            self._made = _made(self.optimizer, self.parameters)
            self._initial = [copy.deepcopy({**own, "params": ()}) for each in self._made for own in each.param_groups]

    def learning_rate(self) -> float | None:
        rate = self._torch_groups()[0][1].get("lr")
        return None if rate is None else float(rate)

    def state_by_parameter(self) -> dict[Tensor, Any]:
        """Settings come from the conf, so only those that the optimizer has changed by itself are kept."""
        found = {}
        for made, group, initial in self._torch_groups():
            keys = [key for key in group if key not in ("params", "lr") and repr(group[key]) != repr(initial.get(key))]
            for parameter in group["params"]:
                state, changed = dict(made.state.get(parameter, {})), {key: group[key] for key in keys}
                found[parameter] = {"rule": type(made).__name__, "state": state, "group": changed}
        return found

    def load(self, saved: Mapping[Tensor, Any]) -> None:
        self.prepare()
        for made in self._made:
            whole = {"state": {}, "param_groups": made.state_dict()["param_groups"]}
            for group, packed in zip(made.param_groups, whole["param_groups"], strict=True):
                for parameter, index in zip(group["params"], packed["params"], strict=True):
                    if (own := saved.get(parameter, {})).get("rule") == type(made).__name__:
                        whole["state"] |= {index: own["state"]} if own["state"] else {}
                        packed.update(own["group"])
            made.load_state_dict(whole)

    def step(self) -> None:
        if not (gradients := [each.grad for each in self.parameters if each.grad is not None]):
            return
        self._follow_settings()
        self._clip(gradients)
        for made in self._made:
            if isinstance(made, torch.optim.SparseAdam):
                for each in self.parameters:
                    each.grad = None if each.grad is None else each.grad.to_sparse()
            # In a single iteration, LBFGS reads the gradient that is already there, and makes no use of the loss.
            made.step(*[lambda: 0.0] * isinstance(made, torch.optim.LBFGS))

    def _follow_settings(self) -> None:
        """Hand on the options that have been changed since the last step, and the present learning rate."""
        groups, optimizer = self._torch_groups(), self.optimizer
        if optimizer.optimizer_class is not self._kind:
            raise UserError("TorchOptimizer.optimizer_class cannot change. Set the algorithm's default_optimizer.")
        for key, value in optimizer.options.items():
            if value is not self._options.get(key):
                if key not in (known := self._made[0].defaults):
                    raise UserError(f"{self._kind!r} has no option {key!r}.{did_you_mean(key, known)}")
                self._options[key] = value
                for made, group, initial in groups:
                    if made is self._made[0] or key in _SHARED_WITH_MUON:
                        group[key] = initial[key] = value
        factors = [float(each._factor()) for each in optimizer.lineage()[:-1]]
        if optimizer.lr is not None or factors:
            for _, group, initial in groups:
                rate = initial["lr"] if optimizer.lr is None else value_of(optimizer.lr)
                group["lr"] = math.prod(factors, start=float(rate))

    def _torch_groups(self) -> list[tuple[Any, dict[str, Any], dict[str, Any]]]:
        """Each of torch's own parameter groups, with the object that has it and the settings that it began with."""
        self.prepare()
        groups = ((made, group) for made in self._made for group in made.param_groups)
        return [(made, group, initial) for (made, group), initial in zip(groups, self._initial, strict=True)]


def _made(optimizer: TorchOptimizer, parameters: Sequence[nn.Parameter]) -> list[torch.optim.Optimizer]:
    make = optimizer.optimizer_class
    # A schedule is read at each step. Until then any rate will do, and some classes refuse 0.
    options = optimizer.options | ({} if optimizer.lr is None else {"lr": 1e-3})
    is_muon, given = getattr(make, "func", make) is torch.optim.Muon, {**getattr(make, "keywords", {}), **options}
    made = []
    if own := [each for each in parameters if not is_muon or each.ndim == 2]:
        try:
            made.append(make(own, **options))
        except (TypeError, ValueError) as error:
            raise UserError(f"the optimizer {make!r} could not be made: {error}") from error
        _check(made[0], make, given)
    if others := [each for each in parameters if is_muon and each.ndim != 2]:
        made.append(torch.optim.AdamW(others, **{key: given[key] for key in _SHARED_WITH_MUON if key in given}))
    return made


def _check(optimizer: Any, make: Any, given: Mapping[str, Any]) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"{make!r} made a {type(optimizer).__name__}, not a torch.optim.Optimizer.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if isinstance(optimizer, torch.optim.LBFGS) and not optimizer.defaults["line_search_fn"]:
        if given.get("max_iter", 1) != 1:
            raise UserError("an update gives LBFGS one gradient, so it takes one iteration. Leave max_iter out.")
        optimizer.param_groups[0]["max_iter"] = 1
    elif closure and closure.default is closure.empty:
        raise UserError(f"{type(optimizer).__name__} would compute the loss again, but an update gives one gradient.")
