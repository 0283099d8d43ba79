"""Check a binding against the configurable that it names, before gin takes it."""

import collections
import contextlib
import dataclasses
import inspect
import pkgutil
import re
from collections.abc import Collection
from typing import Any

from alf_lite.checks import arguments
from alf_lite.checks.errors import UserError, did_you_mean
from alf_lite.data import nest
from alf_lite.settings import gin_state
from alf_lite.settings.parameters import parameters_of
from alf_lite.settings.reading import PACKAGED, Binding, Reference, references_in

_MOST_DEPTH, _MOST_USES = 30, 1000


def checked(binding: Binding, macros: Collection[str], is_plain: bool = True) -> Binding:
    """The binding, with ``1e6`` made an integer where one is wanted. Only a plain value's type is checked."""
    for reference in references_in(binding.value):
        name = reference.target
        if reference.text.startswith("@"):
            configurable(name.rpartition("/")[2], binding.place)
        elif name not in macros and not gin_state.is_constant(name):
            raise UserError(f"{binding.place}: no macro is named {name!r}.{did_you_mean(name, macros)}")
    if any(_unambiguous(each, binding.place) != each for each in references_in(binding.value)):
        value = nest.map_structure(lambda each: _unambiguous(each, binding.place), binding.value)
        binding = dataclasses.replace(binding, value=value)
    if not binding.parameter:
        _refuse_ambiguous(binding, binding.value != 1)
        return binding
    entry = configurable(binding.selector, binding.place)
    if len(gin_state.REGISTRY.matching_selectors(binding.selector)) > 1:
        binding = dataclasses.replace(binding, selector=entry.selector)
    target = entry.wrapped
    parameters, open_ended = parameters_of(target)
    if binding.parameter not in parameters:
        if open_ended:
            return binding
        hint = did_you_mean(binding.parameter, parameters)
        raise UserError(f"{binding.place}: {binding.selector} has no parameter {binding.parameter!r}.{hint}")
    is_ours = target.__module__.startswith("alf_lite.") and is_plain
    value = _typed(binding, parameters[binding.parameter].annotation, is_ours)
    _refuse_ambiguous(binding, isinstance(value, int) or not (isinstance(value, float) or binding.ambiguous == "1.000"))
    return dataclasses.replace(binding, value=value)


def refuse_loops(bindings: Collection[Binding]) -> None:
    """gin builds a macro or ``@Name()`` anew at each use, so a loop of them never ends, and a chain can explode."""
    uses = collections.defaultdict[str, list[str]](list)
    for binding in bindings:
        built = (each.target for each in references_in(binding.value) if each.text[0] == "%" or each.text[-1] == ")")
        uses[binding.target] += built
    counts, last = dict.fromkeys(uses, 0), dict[str, int]()
    for _ in range(_MOST_DEPTH):
        if counts != last:
            counts, last = {name: sum(1 + counts.get(each, 0) for each in uses[name]) for name in uses}, counts
    for binding in sorted(reversed(list(bindings)), key=lambda each: bool(each.parameter)):
        if counts[binding.target] != last[binding.target] or counts[binding.target] > _MOST_USES:
            raise UserError(f"{binding.place}: {binding.target} refers to itself, or to too many other values.")


def _refuse_ambiguous(binding: Binding, may_be_a_count: bool) -> None:
    if binding.ambiguous and may_be_a_count:
        few, many = binding.ambiguous.removesuffix(".000"), binding.ambiguous.replace(".", "")
        raise UserError(f"{binding.place}: {binding.ambiguous} could mean {few} or {many}. Write one of those.")


def configurable(selector: str, place: str) -> Any:
    """A user's own configurable wins over one of ours, so that a name which a release adds breaks no conf."""
    matches = gin_state.REGISTRY.matching_selectors(selector)
    matches = [each for each in matches if each not in gin_state.ADOPTED] or _imported(selector) or matches
    if not place.startswith(str(PACKAGED)):
        matches = [each for each in matches if not each.startswith("alf_lite.")] or matches
    if len(matches) > 1:
        raise UserError(f"{place}: {selector!r} could be any of {sorted(matches)}. Write more of its name.")
    if not matches:
        known = {entry.name for entry in gin_state.registered()}
        hint = did_you_mean(selector, known) or " Does the conf import its module?"
        raise UserError(f"{place}: nothing configurable is named {selector!r}.{hint}")
    return gin_state.REGISTRY[matches[0]]


def _imported(selector: str) -> list[str]:
    """The full name of a class or function that lies in a module which the conf imports. It becomes configurable."""
    prefix, _, short = selector.rpartition(".")
    modules = sorted(each.module for each in gin_state.IMPORTS)
    names = [selector] * any(each.partition(".")[0] == prefix.partition(".")[0] for each in modules)
    names += [f"{each}.{short}" for each in modules if not prefix or each.endswith(f".{prefix}")]
    for name in names:
        with contextlib.suppress(ImportError, AttributeError):
            if callable(pkgutil.resolve_name(name)):
                gin_state.adopt(name)
                return [name]
    return []


def _unambiguous(value: Any, place: str) -> Any:
    """A reference with its configurable's full name, where gin could not choose between two."""
    if isinstance(value, Reference) and value.text.startswith("@"):
        name = value.target.rpartition("/")[2]
        if len(gin_state.REGISTRY.matching_selectors(name)) > 1:
            return Reference(configurable(name, place).selector.join(value.text.rsplit(name, 1)))
    return value


def takes_schedule(key: str) -> bool:
    """Whether the parameter that ``scope/Name.arg`` names may be a function. One with no annotation may."""
    selector, _, parameter = key.rpartition("/")[2].rpartition(".")
    annotation = getattr(parameters_of(configurable(selector, key).wrapped)[0].get(parameter), "annotation", Any)
    return annotation in (Any, inspect.Parameter.empty) or bool(re.search("Callable|Schedule", str(annotation)))


def _typed(binding: Binding, annotation: Any, is_ours: bool) -> Any:
    """The value to bind. A literal for one of our parameters is checked here already, where its line is known."""
    value, names = binding.value, re.split(r"\s*\|\s*", getattr(annotation, "__name__", None) or str(annotation))
    if is_ours and not list(references_in(value)):
        return arguments.checked(f"{binding.place}: {binding.key}", annotation, value)
    is_whole = "int" in names and "float" not in names and isinstance(value, float) and value.is_integer()
    return int(value) if is_whole else value
