"""``TorchOptimizer``: any class of ``torch.optim``, or one written like them, as an update rule."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.config.arguments import NonNegativeSchedule, PositiveSchedule, configurable
from alf_lite.errors import UserError, did_you_mean
from alf_lite.optimizers.base import Optimizer, ParameterGroup
from alf_lite.schedules import value_of

#: One of our rules, or a class or function that makes a ``torch.optim.Optimizer`` from a list of parameters.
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

    @property
    def factors(self) -> list[Callable[[], Any]]:
        return [each._factor for each in self.lineage()[:-1]]

    def _scaled_settings(self, factor: Callable[[], Any]) -> dict[str, Any]:
        return {}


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
    """A group that a ``torch.optim`` object moves. That object holds the moments."""

    rule: TorchOptimizer

    def __init__(self, rule: TorchOptimizer, parameters: Sequence[nn.Parameter], loss: str | None) -> None:
        super().__init__(rule, parameters, loss)
        self._options, self._kind = dict(rule.options), rule.optimizer_class

    def prepare(self) -> None:
        _ = self._initial

    def state_by_parameter(self) -> dict[Tensor, Any]:
        """Settings come from the conf, so only those that the optimizer has changed by itself are kept."""
        found = {}
        for (optimizer, group), initial in zip(self._groups, self._initial, strict=True):
            changed = {
                key: value
                for key, value in group.items()
                if key not in ("params", "lr") and repr(value) != repr(initial.get(key))
            }
            for parameter in group["params"]:
                state = dict(optimizer.state.get(parameter, {}))
                found[parameter] = {"rule": type(optimizer).__name__, "state": state, "group": changed}
        return found

    def load(self, saved: Mapping[Tensor, Any]) -> None:
        self.prepare()
        for optimizer in self._optimizers:
            whole = {"state": {}, "param_groups": optimizer.state_dict()["param_groups"]}
            for group, packed in zip(optimizer.param_groups, whole["param_groups"], strict=True):
                for parameter, index in zip(group["params"], packed["params"], strict=True):
                    if (own := saved.get(parameter, {})).get("rule") == type(optimizer).__name__:
                        whole["state"] |= {index: own["state"]} if own["state"] else {}
                        packed.update(own["group"])
            optimizer.load_state_dict(whole)

    def step(self) -> None:
        gradients = [each.grad for each in self.parameters if each.grad is not None]
        if not gradients:
            return
        rule = self.rule
        self.prepare()
        self._follow_options()
        rule.clip(gradients)
        for (_, group), initial in (
            zip(self._groups, self._initial, strict=True) if rule.lr is not None or rule.factors else ()
        ):
            group["lr"] = float(initial["lr"] if rule.lr is None else value_of(rule.lr))
            for factor in rule.factors:
                group["lr"] *= float(factor())
        for optimizer in self._optimizers:
            if isinstance(optimizer, torch.optim.SparseAdam):
                for each in self.parameters:
                    each.grad = None if each.grad is None else each.grad.to_sparse()
            # In a single iteration, LBFGS reads the gradient that is already there, and makes no use of the loss.
            optimizer.step(*[lambda: 0.0] * isinstance(optimizer, torch.optim.LBFGS))

    def _follow_options(self) -> None:
        """Hand on the options that have been changed since the last step."""
        if self.rule.optimizer_class is not self._kind:
            raise UserError("TorchOptimizer.optimizer_class cannot change. Set the algorithm's default_optimizer.")
        for key, value in self.rule.options.items():
            if value is not self._options.get(key):
                if key not in (known := self._optimizers[0].defaults):
                    raise UserError(f"{self._kind!r} has no option {key!r}.{did_you_mean(key, known)}")
                self._options[key] = value
                for (optimizer, group), initial in zip(self._groups, self._initial, strict=True):
                    if optimizer is self._optimizers[0] or key in _SHARED_WITH_MUON:
                        group[key] = initial[key] = value

    @property
    def _groups(self) -> list[tuple[Any, dict[str, Any]]]:
        return [(optimizer, group) for optimizer in self._optimizers for group in optimizer.param_groups]

    @functools.cached_property
    def _initial(self) -> list[dict[str, Any]]:
        return [copy.deepcopy({**group, "params": ()}) for _, group in self._groups]

    @functools.cached_property
    def _optimizers(self) -> list[Any]:
        rule, make = self.rule, self.rule.optimizer_class
        # A schedule is read at each step. Until then any rate will do, and some classes refuse 0.
        options = rule.options | ({} if rule.lr is None else {"lr": 1e-3})
        is_muon = getattr(make, "func", make) is torch.optim.Muon
        others = [each for each in self.parameters if is_muon and each.ndim != 2]
        own = [each for each in self.parameters if not is_muon or each.ndim == 2]
        try:
            made = [make(own, **options)] if own else []
        except (TypeError, ValueError) as error:
            raise UserError(f"the optimizer {make!r} could not be made: {error}") from error
        given = {**getattr(make, "keywords", {}), **options}
        for optimizer in made:
            _check(optimizer, make, given)
        if others:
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
        raise UserError(
            f"{type(optimizer).__name__} would compute the loss again, but an update gives it one gradient."
        )
