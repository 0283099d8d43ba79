"""Check each binding against the configurable that it names, and refuse one that has no effect."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import pkgutil
import re
from collections.abc import Collection, Sequence
from typing import Any

from alf_lite import nest
from alf_lite.config import arguments, gin_state, reading
from alf_lite.config.parameters import parameters_of
from alf_lite.config.reading import PACKAGED, Binding, Reference, references_in
from alf_lite.config.trainer_config import ENV_NAME
from alf_lite.errors import UserError, did_you_mean

_MOST_DEPTH, _MOST_USES = 30, 1000
# One conf may serve several commands, and only ``tune``, a server or its client reads these.
_OF_OTHER_COMMANDS = ("Sweep", "RemoteOptions")

_parameters_of = functools.cache(parameters_of)


def checked(binding: Binding, macros: Collection[str], is_plain: bool = True) -> Binding:
    """The binding, with ``1e6`` made an integer where one is wanted. Only a plain value's type is checked."""
    references = references_in(binding.value)
    for name in (each.target for each in references if each.is_macro):
        if name not in macros and not gin_state.is_constant(name):
            raise UserError(f"{binding.place}: no macro is named {name!r}.{did_you_mean(name, macros)}")
    if references:
        value = nest.map_structure(lambda each: _in_full(each, binding.place), binding.value)
        binding = dataclasses.replace(binding, value=value)
    if not binding.parameter:
        _refuse_ambiguous(binding, binding.value != 1)
        return binding
    entry = entry_named(binding.selector, binding.place)
    parameters, open_ended = _parameters_of(entry.wrapped)
    in_full = dataclasses.replace(binding, selector=entry.selector)
    if binding.parameter not in parameters:
        if open_ended:
            return in_full
        hint = did_you_mean(binding.parameter, parameters)
        raise UserError(f"{binding.place}: {binding.selector} has no parameter {binding.parameter!r}.{hint}")
    value = _typed(binding, parameters[binding.parameter].annotation, is_plain and gin_state.is_ours(entry))
    _refuse_ambiguous(binding, isinstance(value, int) or not (isinstance(value, float) or binding.ambiguous == "1.000"))
    return dataclasses.replace(in_full, value=value)


def refuse_loops(bindings: Collection[Binding]) -> None:
    """gin builds a macro or ``@Name()`` anew at each use, so a loop of them never ends, and a chain can explode."""
    uses = collections.defaultdict[str, list[str]](list)
    for binding in bindings:
        built = (each.target for each in references_in(binding.value) if each.is_macro or each.text.endswith(")"))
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


def entry_named(selector: str, place: str) -> Any:
    """gin's entry. A user's own wins over one of ours, so that a name which a release adds breaks no conf."""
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


def modules_meant(prefix: str, imports: Collection[str]) -> list[str]:
    """The modules that the part of a selector before its last dot can mean, in a conf that has those imports."""
    is_whole = any(each.partition(".")[0] == prefix.partition(".")[0] for each in imports)
    return [prefix] * is_whole + [each for each in sorted(imports) if not prefix or each.endswith(f".{prefix}")]


def _imported(selector: str) -> list[str]:
    """The full name of a class or function that lies in a module which the conf imports. It becomes configurable."""
    prefix, _, short = selector.rpartition(".")
    for module in modules_meant(prefix, [each.module for each in gin_state.IMPORTS]):
        with contextlib.suppress(ImportError, AttributeError):
            if callable(pkgutil.resolve_name(name := f"{module}.{short}")):
                gin_state.adopt(name)
                return [name]
    return []


def _in_full(value: Any, place: str) -> Any:
    """A reference with its configurable's full name, where gin could not choose between two."""
    if isinstance(value, Reference) and not value.is_macro:
        selector = entry_named(value.selector, place).selector
        if len(gin_state.REGISTRY.matching_selectors(value.selector)) > 1:
            return value.renamed(selector)
    return value


def takes_schedule(key: str) -> bool:
    """Whether the parameter that ``scope/Name.arg`` names may be a function. One with no annotation may."""
    selector, _, parameter = key.rpartition("/")[2].rpartition(".")
    annotation = getattr(_parameters_of(entry_named(selector, key).wrapped)[0].get(parameter), "annotation", Any)
    return annotation in (Any, inspect.Parameter.empty) or bool(re.search("Callable|Schedule", str(annotation)))


def _typed(binding: Binding, annotation: Any, is_ours: bool) -> Any:
    """The value to bind. A literal for one of our parameters is checked here already, where its line is known."""
    value, names = binding.value, re.split(r"\s*\|\s*", getattr(annotation, "__name__", None) or str(annotation))
    if is_ours and not references_in(value):
        return arguments.checked(f"{binding.place}: {binding.key}", annotation, value)
    is_whole = "int" in names and "float" not in names and isinstance(value, float) and value.is_integer()
    return int(value) if is_whole else value


def is_used(binding: Binding) -> bool:
    """Whether anything built so far has got its value, and not that of a binding under a narrower scope."""
    scope, selector, parameter = _parts(binding)
    return any(
        parameter in arguments and _scope_in_force(within, selector, parameter) == scope
        for (within, called), arguments in gin_state.READ.items()
        if called == selector
    )


def unused(bindings: Sequence[Binding], replaced: Collection[str]) -> list[Binding]:
    """Those that nothing has read, and that no later binding overrides on purpose.

    Args:
        bindings: in the order in which they were last set.
        replaced: the keys of those that only an overridden value needed.
    """
    return [
        each
        for index, each in enumerate(bindings)
        if not (each.key in replaced or (each.key, each.value) == (ENV_NAME, None) or is_used(each))
        if not any(_overrides(later, each) for later in bindings[index + 1 :])
    ]


def reached_from(old: Binding, bindings: Collection[Binding]) -> set[str]:
    """The keys of the lines of files that configure what ``old`` refers to, directly or not."""
    targets, found = reading.targets_in(old.value), set[str]()
    while new := [each for each in bindings if each.target in targets and each.key not in found]:
        found |= {each.key for each in new}
        targets = reading.targets_in([each.value for each in new])
    return {each.key for each in bindings if each.key in found and each.is_from_a_file}


def refuse_unused(idle: Sequence[Binding], bindings: Sequence[Binding]) -> list[Binding]:
    """Raise ``UserError`` for one of the user's own that can have no effect. Returns those that may be read later."""
    own = [each for each in idle if not (each.is_stored or each.selector in _OF_OTHER_COMMANDS or is_packaged(each))]
    own = [each for each in own if each.key != "TrainerConfig.root_dir"]
    referred = {name for each in bindings for name in reading.targets_in(each.value)}
    for binding in own:
        if reason := _why_idle(binding, referred):
            raise UserError(f"{binding.place}: {binding.key} would have no effect. {reason}")
    return own


def _why_idle(binding: Binding, referred: Collection[str]) -> str:
    """Empty where it is too early to tell, as for the user's own function that is first called in an episode."""
    if not binding.parameter:
        return "" if binding.key in referred else f"Nothing uses %{binding.key}. A setting is written Name.argument."
    scope, selector, parameter = _parts(binding)
    scopes = {within for within, called in gin_state.READ if called == selector}
    if any(f"{within}/".startswith(f"{scope}/") or not scope for within in scopes):
        winners = [
            gin_state.key_of(*target)
            for target in gin_state.entries(gin_state.BOUND)
            if target[2] == parameter and target[:2] != (scope, selector) and _derives(target[1], selector)
        ]
        return f"Set {winners[-1]}, which wins over it." if winners else "What builds it passes that argument itself."
    if binding.target in referred or not (scopes or gin_state.is_ours(gin_state.REGISTRY[selector])):
        return ""
    if scopes:
        known = [gin_state.key_of(within, selector, parameter) for within in scopes]
        return f"Nothing is built under the scope {scope!r}.{did_you_mean(binding.key, known, nearest=True)}"
    return f"This run builds no {binding.selector}. Correct the line, or remove it."


def _parts(binding: Binding) -> tuple[str, str, str]:
    if not binding.parameter:
        return binding.key, gin_state.MACRO, "value"
    return binding.scope, entry_named(binding.selector, binding.place).selector, binding.parameter


def _scope_in_force(within: str, selector: str, parameter: str) -> str | None:
    parts = within.split("/")
    scopes = ("/".join(parts[:length]) for length in range(len(parts), -1, -1))
    return next((each for each in scopes if parameter in gin_state.BOUND.get((each, selector), ())), None)


def _overrides(later: Binding, earlier: Binding) -> bool:
    """Whether a subclass, or a narrower scope, has a value of its own for that parameter."""
    is_same = bool(later.parameter) and later.parameter == earlier.parameter
    return is_same and is_used(later) and _derives(_parts(later)[1], _parts(earlier)[1])


def _derives(selector: str, base: str) -> bool:
    own, other = (gin_state.REGISTRY[each].wrapped for each in (selector, base))
    return other in getattr(own, "__mro__", [own])


def is_packaged(binding: Binding) -> bool:
    """Also where a file has a copy of the line, as a run's ``config.gin`` does."""
    return binding.place.startswith(str(PACKAGED)) or (binding.is_from_a_file and str(binding) in _packaged_lines())


@functools.cache
def _packaged_lines() -> set[str]:
    return {str(each) for path in reading.packaged_confs().values() for each in reading.read_file(path)}
