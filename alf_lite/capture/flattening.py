"""A call's arguments or result as a list of tensors, from which a like one is built with no further operation."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import optree
from torch import Size, Tensor
from torch.distributions import Distribution, Transform

from alf_lite.data.nest import Nest

Build = Callable[[Sequence[Tensor]], Nest]

_PLAIN = (int, float, Size, type(None))


def flatten(values: Nest) -> tuple[list[Tensor], Build, Any]:
    """The tensors, those inside distributions too; a function from others like them to a nest; and all the rest."""
    leaves, layout = optree.tree_flatten(values)
    if [*map(type, leaves)].count(Tensor) == len(leaves):
        return leaves, layout.unflatten, layout
    found: list[Tensor] = []
    rest: list[Any] = []
    build = _plan(values, found, rest)
    return found, lambda tensors: build(iter(tensors)), tuple(rest)


def _plan(value: Any, found: list[Tensor], rest: list[Any]) -> Callable[[Iterator[Tensor]], Any]:
    if isinstance(value, Tensor):
        found.append(value)
        return next
    if isinstance(value, Distribution | Transform):
        # A transform's link to its inverse is only a cache.
        own = {**vars(value), **({"_inv": None} if isinstance(vars(value).get("_inv"), weakref.ref) else {})}
        fixed = {name: part for name, part in own.items() if isinstance(part, _PLAIN)}
        parts = [(name, _plan(part, found, rest)) for name, part in own.items() if name not in fixed]
        rest += [kind := type(value), *own, *fixed.values()]

        def build(supply: Iterator[Tensor]) -> Any:
            made = object.__new__(kind)
            vars(made).update(fixed, **{name: part(supply) for name, part in parts})
            return made

        return build
    leaves, layout = optree.tree_flatten(value)
    if layout.is_leaf():
        rest.append(value)
        return lambda supply: value
    rest.append(layout)
    builders = [_plan(leaf, found, rest) for leaf in leaves]
    return lambda supply: layout.unflatten([builder(supply) for builder in builders])
