"""gin's registry and tables.

gin offers no public view of these, so this is the one module that reads its private names. It is pinned to 0.5.
"""

import contextlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from typing import Any, Self

import gin
from gin import config as gin_config

from alf_lite.errors import UserError

#: A scope and the full name of a configurable.
Target = tuple[str, str]
Table = dict[Target, dict[str, Any]]

REGISTRY: Any = gin_config._REGISTRY
#: What is bound, and what the calls so far have read, defaults included.
BOUND: Table = gin_config._CONFIG
READ: Table = gin_config._OPERATIVE_CONFIG
IMPORTS: set[Any] = gin_config._IMPORTS
MACRO = "gin.macro"
#: The configurables that a conf has named in a module which did not register them.
ADOPTED: set[str] = set()

is_writable: Callable[[Any], bool] = gin_config._is_literally_representable


def adopt(name: str) -> Any:
    """Register the class or function ``package.module.Name``, and return what gin makes of it."""
    if name not in ADOPTED:
        module, _, short = name.rpartition(".")
        gin.external_configurable(pkgutil.resolve_name(name), short, module)
        ADOPTED.add(name)
    return REGISTRY[name].wrapper


def is_constant(name: str) -> bool:
    return bool(gin_config._CONSTANTS.matching_selectors(name))


def registered() -> list[Any]:
    """gin's entry for each configurable, with its ``name``, ``module``, ``selector``, ``wrapped`` and ``wrapper``."""
    return [entry for _, entry in REGISTRY.items()]


def is_ours(entry: Any) -> bool:
    """Whether this package has made that entry configurable."""
    return entry.wrapped.__module__.startswith("alf_lite.") and entry.selector not in ADOPTED


def is_wrapper(value: Any) -> bool:
    """Whether this is the function that gin puts around a configurable one, or around a class's ``__init__``."""
    return getattr(getattr(value, "__code__", None), "co_name", None) == "gin_wrapper"


def explain_unbound_arguments(error: TypeError) -> None:
    """Raise ``UserError`` if gin has called a configurable whose required arguments nothing gave."""
    pattern = r"No values supplied by Gin or caller for arguments: (\[.*?\]).*?In call to configurable '(\w+)'"
    if match := re.search(pattern, str(error), re.DOTALL):
        raise UserError(
            f"{match[2]} was called without {match[1]}. Bind those or, where a conf should name a constructor, write "
            f"@{match[2]} without parentheses."
        ) from error


def entries(table: Table) -> dict[tuple[str, str, str], Any]:
    """Each value by its scope, configurable and parameter."""
    return {(*target, name): value for target, values in table.items() for name, value in values.items()}


def key_of(scope: str, selector: str, parameter: str) -> str:
    """The shortest way to write that binding's name."""
    return scope if selector == MACRO else f"{scope}/{REGISTRY.minimal_selector(selector)}.{parameter}".lstrip("/")


@contextlib.contextmanager
def emptied() -> Iterator[None]:
    """Start the block with no bindings, and put the earlier ones back after it."""
    tables: tuple[Any, ...] = BOUND, READ, IMPORTS
    saved = [table.copy() for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Undo, after the block, what has been bound within it."""
    before = {target: dict(values) for target, values in BOUND.items()}
    try:
        yield
    finally:
        BOUND.clear()
        BOUND.update(before)


@contextlib.contextmanager
def reads() -> Iterator[Table]:
    """A table that, after the block, holds what was read within it."""
    before, within = READ.copy(), Table()
    READ.clear()
    try:
        yield within
    finally:
        within.update({target: dict(values) for target, values in READ.items()})
        READ.update({target: {**values, **within.get(target, {})} for target, values in before.items()})


def _is_users_function(configurable: Any) -> bool:
    return not (inspect.isclass(configurable.wrapped) or configurable.selector.startswith(("alf_lite.", "gin.")))


class KeptBindings:
    """A class gets its bindings once, as it is built, but a function such as an activation gets them at each call.

    Args:
        keeps: whether to keep the bindings of that entry of gin's registry. What those refer to is kept too.
    """

    def __init__(self, keeps: Callable[[Any], bool] = _is_users_function) -> None:
        self._table: Table = {}
        waiting = [target for target in BOUND if keeps(REGISTRY[target[1]])]
        for target in waiting:
            if target in BOUND and target not in self._table:
                self._table[target] = values = dict(BOUND[target])
                waiting += [each.config_key for each in gin.config.iterate_references(values)]

    def __deepcopy__(self, memo: Any) -> Self:
        """To gin, a deep copy of a reference is a call of it."""
        return self

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Make these the only gin bindings within the block."""
        with emptied():
            BOUND.update(self._table)
            yield
