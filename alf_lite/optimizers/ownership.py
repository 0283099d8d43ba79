"""Which optimizer moves which parameter, in a tree of algorithms."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from alf_lite.checks.errors import UserError
from alf_lite.optimizers.from_torch import OptimizerLike, TorchGroup, TorchOptimizer, as_rule
from alf_lite.optimizers.groups import ParameterGroup


class Default(enum.Enum):
    """Stands for the algorithm's default optimizer, which a wrapper may still give it after it has been built."""

    OPTIMIZER = enum.auto()


class Claim(NamedTuple):
    optimizer: OptimizerLike | Default | None
    modules: list[nn.Module | nn.Parameter]
    loss: str | None


class Ownership:
    """A parameter goes to a child's optimizer, else to the first claim on it, else to the default."""

    def __init__(
        self, module: nn.Module, claims: Sequence[Claim], default: OptimizerLike | None, children: Sequence["Ownership"]
    ) -> None:
        self._module = module
        self.groups: list[ParameterGroup] = list(dict.fromkeys(group for child in children for group in child.groups))
        self._owned = {parameter for group in self.groups for parameter in group.parameters}
        known = set(module.parameters())
        for optimizer, modules, loss in [*claims, *([Claim(default, [module], None)] if default else [])]:
            if optimizer is Default.OPTIMIZER and not default:
                name = type(module).__name__
                raise UserError(f"{name} has no optimizer for its {loss}. Pass {loss}_optimizer= or optimizer=.")
            rule = as_rule(default if optimizer is Default.OPTIMIZER else optimizer)
            found = (
                each for part in modules for each in (part.parameters() if isinstance(part, nn.Module) else [part])
            )
            parameters = [each for each in dict.fromkeys(found) if each.requires_grad and each not in self._owned]
            if not known.issuperset(parameters):
                raise UserError(
                    f"{type(module).__name__}.add_optimizer got a module that is not one of its attributes."
                )
            if parameters:
                kind: Any = TorchGroup if isinstance(rule, TorchOptimizer) else ParameterGroup
                self.groups.append(kind(rule, parameters, loss))
                self._owned.update(parameters)

    def check_complete(self) -> None:
        for group in self.groups:
            group.prepare()
        orphans = [
            name for name, each in self._module.named_parameters() if each.requires_grad and each not in self._owned
        ]
        if orphans:
            raise UserError(
                f"{type(self._module).__name__} has no optimizer for {', '.join(orphans[:4])}"
                f"{', ...' * (len(orphans) > 4)}. "
                "Pass optimizer=, or call add_optimizer."
            )

    def state_dict(self) -> dict[str, Any]:
        names: dict[Any, str] = {parameter: name for name, parameter in self._module.named_parameters()}
        return {names[each]: state for group in self.groups for each, state in group.state_by_parameter().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved: dict[Any, Any] = {each: state[name] for name, each in self._module.named_parameters() if name in state}
        for group in self.groups:
            group.load(saved)


def nearest_children(module: nn.Module, kind: type) -> dict[str, Any]:
    """The submodules of that kind which lie inside no other, by path without leading underscores."""
    found: dict[str, Any] = {}
    for name, child in module.named_children():
        name = name.lstrip("_")
        inner = {"": child} if isinstance(child, kind) else nearest_children(child, kind)
        found.update({f"{name}.{path}".rstrip("."): each for path, each in inner.items()})
    return found
