"""The tensors of a nest that may hold ``torch.distributions`` objects, and like nests built from other tensors.

A distribution is taken apart into the tensors among its constructor's arguments, each read from the attribute of the
same name, and is built again from new ones.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import optree
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from alf_lite.errors import UserError

Build = Callable[[Sequence[Tensor]], Any]

_ATTRIBUTES = {"base_distribution": "base_dist"}
# Of arguments that say the same thing, the one that is kept and those that it replaces.
_ALTERNATIVES = {"logits": ("probs",), "scale_tril": ("covariance_matrix", "precision_matrix")}


def take_apart(nest: Any, constants: list[Any] | None = None) -> tuple[list[Tensor], Build]:
    """Every batched tensor in ``nest``, and a function that builds such a nest from others.

    Args:
        nest: of tensors and distributions.
        constants: if given, the result also has a distribution's unbatched tensors, such as its bounds, and all that
            is no tensor is appended here.
    """
    leaves, layout = optree.tree_flatten(nest)
    if constants is not None:
        constants.append(layout)
    if all(type(leaf) is Tensor for leaf in leaves):
        return leaves, layout.unflatten
    tensors: list[Tensor] = []
    builders = [_split(leaf, tensors, constants, None if constants is None else 0) for leaf in leaves]

    def build(new_tensors: Sequence[Tensor]) -> Any:
        supply = iter(new_tensors)
        return layout.unflatten([builder(supply) for builder in builders])

    return tensors, build


def stack(nests: Sequence[Any]) -> Any:
    """Stack like nests along a new first dimension.

    Args:
        nests: they must have the same layout.
    """
    return join(torch.stack, nests)


def join(join: Callable[[Any], Tensor], nests: Sequence[Any]) -> Any:
    leaves, layout = optree.tree_flatten(nests[0])
    columns = zip(leaves, *map(optree.tree_leaves, nests[1:]), strict=True)
    return layout.unflatten([join(each) if type(each[0]) is Tensor else _join_parts(join, each) for each in columns])


def _join_parts(join: Callable[[Any], Tensor], leaves: Sequence[Any]) -> Any:
    tensors, build = take_apart(leaves[0])
    # Most distributions hold their tensors as attributes, which spares taking each one apart.
    own = vars(leaves[0])
    names = [next((name for name in own if own[name] is each), None) for each in tensors]
    if None in names or len(set(names)) < len(names) or any(vars(each).keys() != own.keys() for each in leaves):
        parts = [take_apart(each)[0] for each in leaves]
    else:
        parts = [[vars(each)[name] for name in names] for each in leaves]
    return build([join(column) for column in zip(*parts, strict=True)])


def _split(
    value: Any, tensors: list[Tensor], constants: list[Any] | None, batched_ndim: int | None
) -> Callable[[Iterator[Tensor]], Any]:
    """Append ``value``'s tensors: inside a distribution, those of ``batched_ndim`` or more dimensions."""
    if isinstance(value, Tensor) and value.ndim >= (batched_ndim or 0):
        tensors.append(value)
        return next
    if isinstance(value, Distribution):
        batched_ndim = 0 if batched_ndim == 0 else max(1, len(value.batch_shape) + len(value.event_shape))
    elif batched_ndim is None:
        raise UserError(f"a step's output, state and info may hold tensors and distributions, not {value!r}.")
    elif isinstance(value, list):
        items = [_split(item, tensors, constants, batched_ndim) for item in value]
        return lambda supply: [item(supply) for item in items]
    elif not isinstance(value, Transform) or not any(
        isinstance(part, Tensor) and part.ndim >= batched_ndim for part in vars(value).values()
    ):
        if constants is not None:
            constants.append(repr(value))
        return lambda supply: value
    kind: Any = type(value)
    (arguments, fixed), parameters, builders = _constructor_arguments(kind), getattr(value, "arg_constraints", ()), {}
    if constants is not None:
        constants.append(kind)
    for name, required in arguments:
        if (part := getattr(value, _ATTRIBUTES.get(name, name), None)) is not None:
            least = min(1, batched_ndim) if name in parameters else batched_ndim
            builders[name] = _split(part, tensors, constants, least)
        elif required:
            raise UserError(f"{kind.__name__} must keep its argument {name!r} as an attribute, to be batched.")
    return lambda supply: kind(**{name: builder(supply) for name, builder in builders.items()}, **fixed)


@functools.cache
def _constructor_arguments(kind: type) -> tuple[list[tuple[str, bool]], dict[str, bool]]:
    found = dict(inspect.signature(kind).parameters)
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in found.values()):
        named = {name: each for name, each in found.items() if each.kind is each.POSITIONAL_OR_KEYWORD}
        if not named:
            return _constructor_arguments(kind.__mro__[1])
        found = named
    fixed = {"validate_args": False} if found.pop("validate_args", None) else {}
    replaced = {name for kept, names in _ALTERNATIVES.items() if kept in found for name in names}
    return [(name, each.default is each.empty) for name, each in found.items() if name not in replaced], fixed
