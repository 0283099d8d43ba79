"""Which optimizer moves which parameter, in a tree of algorithms."""

import enum
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from alf_lite.config.parameters import is_users
from alf_lite.errors import UserError
from alf_lite.optimizers.base import Optimizer, ParameterGroup
from alf_lite.optimizers.from_torch import OptimizerLike, TorchGroup, TorchOptimizer, as_optimizer


class Default(enum.Enum):
    """Stands for the algorithm's default optimizer, which a wrapper may still give it after it has been built."""

    OPTIMIZER = enum.auto()


class Assignment(NamedTuple):
    """What ``add_optimizer`` was given. The parameters that it gets become one ``ParameterGroup``."""

    optimizer: OptimizerLike | Default | None
    modules: list[nn.Module | nn.Parameter]
    loss: str | None

    def parameters(self) -> list[nn.Parameter]:
        parts = (part.parameters() if isinstance(part, nn.Module) else [part] for part in self.modules)
        return [each for each in dict.fromkeys(itertools.chain(*parts)) if each.requires_grad]

    def after(self, replaced: Mapping[Any, Any]) -> "Assignment":
        """The same for the successors of what has been ``replaced``."""
        modules = [new for part in self.modules if (new := replaced.get(part, part)) is not None]
        return Assignment(_successor(self.optimizer, replaced), modules, self.loss)


_Children = Sequence["Ownership"]


class Ownership:
    """A parameter goes to a child's optimizer, else to the first assignment that has it, else to the default."""

    def __init__(
        self, module: nn.Module, assignments: Sequence[Assignment], default: OptimizerLike | None, children: _Children
    ) -> None:
        self._module, self._assignments = module, list(assignments)
        self._is_root, self._first_names = False, set(dir(module))
        # The same one each time, since a callback may have changed the one that was made of a torch class.
        self._optimizers: dict[Any, Optimizer | None] = {}
        self._assign(default, children)

    def refresh(self, replaced: Mapping[Any, Any], default: OptimizerLike | None, children: _Children) -> None:
        """Assign the parameters as they are now. Each keeps its moments, and a new one starts without."""
        saved = self._state_by_parameter()
        self._assignments = [each.after(replaced) for each in self._assignments]
        for group in self._assign(default, children):
            group.load(saved)
        if self._is_root:
            self.check_complete()

    def _assign(self, default: OptimizerLike | None, children: _Children) -> list[ParameterGroup]:
        """Returns the groups that are not a child's."""
        module, own = self._module, list[ParameterGroup]()
        inherited = list(dict.fromkeys(group for child in children for group in child.groups))
        self._owned = {parameter for group in inherited for parameter in group.parameters}
        known, name = set(module.parameters()), type(module).__name__
        if not is_users(type(module)):  # Its loss cannot use what a callback has attached, such as a copy of the actor.
            named = module.named_parameters(remove_duplicate=False)
            self._owned |= known - {each for path, each in named if path.partition(".")[0] in self._first_names}
        for assignment in self._assignments + ([Assignment(Default.OPTIMIZER, [module], None)] if default else []):
            (chosen, modules, loss), trained = assignment, assignment.parameters()
            if chosen is Default.OPTIMIZER and not default:
                raise UserError(f"{name} has no optimizer for its {loss}. Pass {loss}_optimizer= or optimizer=.")
            like = default if chosen is Default.OPTIMIZER else chosen
            optimizer = self._optimizers.setdefault(like, as_optimizer(like))
            parameters = [each for each in trained if each not in self._owned]
            if not known.issuperset(parameters):
                raise UserError(f"{name}.add_optimizer got a module that is not one of its attributes.")
            if trained and not parameters and chosen not in (Default.OPTIMIZER, None):
                raise UserError(
                    f"{name}.add_optimizer got a {type(modules[0]).__name__} whose parameters all have an optimizer "
                    "already, so the new one would move nothing. Pass it to the algorithm that trains them."
                )
            if parameters:
                kind: Any = TorchGroup if isinstance(optimizer, TorchOptimizer) else ParameterGroup
                own.append(kind(optimizer, parameters, loss))
                self._owned.update(parameters)
        self.groups: list[ParameterGroup] = inherited + own
        return own

    def check_complete(self) -> None:
        """For the outermost algorithm, whose optimizer may take what the others leave."""
        self._is_root, kind = True, type(self._module).__name__
        for group in self.groups:
            group.prepare()
        named = self._module.named_parameters()
        if orphans := [name for name, each in named if each.requires_grad and each not in self._owned]:
            listed = ", ".join(orphans[:4]) + ", ..." * (len(orphans) > 4)
            raise UserError(f"{kind} has no optimizer for {listed}. Pass optimizer=, or call add_optimizer.")

    def _state_by_parameter(self) -> dict[Tensor, Any]:
        return {each: state for group in self.groups for each, state in group.state_by_parameter().items()}

    def state_dict(self) -> dict[str, Any]:
        names: dict[Any, str] = {parameter: name for name, parameter in self._module.named_parameters()}
        # A callback may just have replaced one.
        return {names[each]: state for each, state in self._state_by_parameter().items() if each in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved: dict[Any, Any] = {each: state[name] for name, each in self._module.named_parameters() if name in state}
        for group in self.groups:
            group.load(saved)


def _successor(optimizer: Any, replaced: Mapping[Any, Any]) -> Any:
    if isinstance(optimizer, Optimizer) and "_source" in vars(optimizer):
        source = as_optimizer(_successor(optimizer._source, replaced))
        return optimizer if source is optimizer._source or not source else source.scaled(optimizer._factor)
    return replaced.get(optimizer, optimizer)


def nearest_children(module: nn.Module, kind: type) -> dict[str, Any]:
    """The submodules of that kind which lie inside no other, by path without leading underscores."""
    found: dict[str, Any] = {}
    for name, child in module.named_children():
        name = name.lstrip("_")
        inner = {"": child} if isinstance(child, kind) else nearest_children(child, kind)
        found.update({f"{name}.{path}".rstrip("."): each for path, each in inner.items()})
    return found
