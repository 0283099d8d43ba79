"""``ModelChanges``: training follows the layers, parameters and optimizers that a callback replaces or unfreezes."""

import itertools
import operator
from typing import Any

import numpy as np

from alf_lite.algorithm import Algorithm
from alf_lite.config.parameters import is_users, parameters_of
from alf_lite.errors import UserError, did_you_mean

_PLAIN = (int, float, str, type(None))
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_OPTIMIZER = operator.attrgetter("default_optimizer")


class ModelChanges:
    """Optimizers and target networks hold on to parts of the model. Their ``relink`` hands them the successors."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm, self._as_built = algorithm, _plain_attributes(algorithm)
        self._changed: dict[str, Any] = {}
        self._note()

    def follow(self) -> bool:
        """Returns whether anything was replaced. It runs in each iteration, so finding nothing must be quick."""
        if sum(map(len, self._attributes)) != self._attribute_count:
            self._refuse_settings_that_nothing_reads()
        if not any(map(_REQUIRES_GRAD, self._frozen)) and self._present() == self._ids:
            return False
        before = self._parts
        self._note()
        kept = set(self._parts.values())
        replaced = {
            old: new
            for path, old in before.items()
            if (new := self._parts.get(path)) is not old and (new is not None or old not in kept)
        }
        modules: list[Any] = list(self._algorithm.modules())
        for module in modules:
            vars(module).pop("_regularizers", None)
        for module in reversed(modules):  # An algorithm's optimizers take what its children's leave.
            if hasattr(module, "relink"):
                module.relink(replaced)
        self._note()
        return True

    def changed_attributes(self) -> dict[str, Any]:
        """The numbers, flags and strings that have ever been changed, for ``set_attributes`` in a collector."""
        for path, value in _plain_attributes(self._algorithm).items():
            if value is not ... and (path in self._changed or value != self._as_built.get(path, value)):
                self._changed[path] = value
        return dict(self._changed)

    def _present(self) -> list[int]:
        return [*map(id, itertools.chain(*self._tables, map(_OPTIMIZER, self._owners)))]

    def _note(self) -> None:
        modules = dict(self._algorithm.named_modules(remove_duplicate=False))
        parameters = dict(self._algorithm.named_parameters(remove_duplicate=False))
        owners = {path: each for path, each in modules.items() if isinstance(each, Algorithm)}
        optimizers = {(path,): each.default_optimizer for path, each in owners.items() if each.default_optimizer}
        self._parts: dict[Any, Any] = {**modules, **parameters, **optimizers}
        self._owners, self._frozen = list(owners.values()), [p for p in parameters.values() if not p.requires_grad]
        self._tables = [table.values() for each in modules.values() for table in (each._modules, each._parameters)]
        self._ids = self._present()
        self._names = {each: set(vars(each)) for each in modules.values() if not is_users(type(each))}
        self._attributes = [vars(each) for each in self._names]
        self._attribute_count = sum(map(len, self._attributes))

    def _refuse_settings_that_nothing_reads(self) -> None:
        for module, names in self._names.items():
            for name in vars(module).keys() - names:
                if name in parameters_of(type(module))[0]:
                    hint = did_you_mean(name, [each for each in names if not each.startswith("_")])
                    raise UserError(
                        f"{type(module).__name__}.{name} is read only when it is built, so setting it later has no "
                        f"effect. Pass it to the constructor, or set it in the conf.{hint}"
                    )
                names.add(name)
        self._attribute_count = sum(map(len, self._attributes))


def set_attributes(algorithm: Algorithm, values: dict[str, Any]) -> None:
    """Of its modules, by path. Only attributes that it has are set."""
    known = _plain_attributes(algorithm) if values else {}
    for path in values.keys() & known.keys():
        owner, _, name = path.rpartition(".")
        setattr(algorithm.get_submodule(owner), name, values[path])


def _plain_attributes(algorithm: Algorithm) -> dict[str, Any]:
    """The public ones. Anything but a number, a flag or a string, such as a schedule, is given as ``...``."""
    return {
        f"{path}.{name}": value.item() if isinstance(value, np.generic) else value if isinstance(value, _PLAIN) else ...
        for path, module in algorithm.named_modules()
        for name, value in vars(module).items()
        if not name.startswith("_")
    }
