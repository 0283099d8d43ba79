"""``KeptBindings``: gin's bindings of one moment, for code that runs after its conf has stopped being applied."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self

import gin

from alf_lite.settings import gin_state


def _is_users_function(configurable: Any) -> bool:
    return not (inspect.isclass(configurable.wrapped) or configurable.selector.startswith(("alf_lite.", "gin.")))


class KeptBindings:
    """A class gets its bindings once, as it is built, but a function such as an activation gets them at each call.

    Args:
        keeps: whether to keep the bindings of that entry of gin's registry. What those refer to is kept too.
    """

    def __init__(self, keeps: Callable[[Any], bool] = _is_users_function) -> None:
        self._table: gin_state.Table = {}
        waiting = [target for target in gin_state.BOUND if keeps(gin_state.REGISTRY[target[1]])]
        for target in waiting:
            if target in gin_state.BOUND and target not in self._table:
                self._table[target] = values = dict(gin_state.BOUND[target])
                waiting += [each.config_key for each in gin.config.iterate_references(values)]

    def __deepcopy__(self, memo: Any) -> Self:
        """To gin, a deep copy of a reference is a call of it."""
        return self

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Make these the only gin bindings within the block."""
        with gin_state.emptied():
            gin_state.BOUND.update(self._table)
            yield
