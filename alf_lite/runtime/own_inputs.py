"""A user's module gets integer fields, such as pictures and tokens, as the environment gave them, under every conf.

Built-in networks learn better from standardised ones. Which kind reads them shows only while an algorithm is built,
so an algorithm that turns out to have such a module is built again.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec

Built = TypeVar("Built")

# For each build under way: whether integers stay as they are, or ``None`` while that is open.
_keeps: list[bool | None] = [False]


class Standardized(TensorSpec):
    """Of floats that a normaliser has made from integers, while a user's module may still ask for those."""

    def with_shape(self, shape: Sequence[int]) -> "Standardized":
        return Standardized(shape)

    def __eq__(self, other: object) -> bool:
        return other == TensorSpec(self.shape) if type(other) is not Standardized else super().__eq__(other)

    __hash__ = TensorSpec.__hash__


class _WantsIntegersError(Exception):
    pass


def keeps_integers() -> bool:
    return bool(_keeps[-1])


def standardized(spec: TensorSpec) -> TensorSpec:
    """The spec of what a normaliser makes of a field that it has chosen by itself."""
    return (Standardized if spec.is_discrete and _keeps[-1] is None else TensorSpec)(spec.shape)


def note_own_module(spec: Nest) -> None:
    """A module of the user's is to read inputs of this spec."""
    if _keeps[-1] is None and any(isinstance(leaf, Standardized) for leaf in nest.flatten(spec)):
        raise _WantsIntegersError


def with_inputs_that_suit(build: Callable[[], Built]) -> Built:
    """What ``build`` returns. Only modules that cannot take integers get standardised floats in their place."""

    def attempt(keeps: bool | None) -> Built:
        _keeps.append(keeps)
        try:
            return build()
        finally:
            _keeps.pop()

    with contextlib.suppress(_WantsIntegersError):
        return attempt(None)
    try:
        return attempt(True)
    except UserError:
        with contextlib.suppress(UserError):
            return attempt(False)
        raise
