"""Which of a conf's bindings have been read, so that one which has no effect can be refused."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from alf_lite.checks.errors import UserError, did_you_mean
from alf_lite.settings import gin_state, reading
from alf_lite.settings.checking import configurable
from alf_lite.settings.reading import Binding
from alf_lite.settings.trainer_config import ENV_NAME

# One conf may serve several commands, and only ``tune``, a server or its client reads these.
_OF_OTHER_COMMANDS = ("Sweep", "RemoteOptions")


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
    while new := [each for each in bindings if each.target in targets and each.key not in found] if targets else []:
        found |= {each.key for each in new}
        targets = reading.targets_in([each.value for each in new])
    return {each.key for each in bindings if each.key in found and each.is_from_a_file} if found else found


def refuse_unused(idle: Sequence[Binding], bindings: Sequence[Binding]) -> list[Binding]:
    """Raise ``UserError`` for one of the user's own that can have no effect. Returns those that may be read later."""
    own = [each for each in idle if not (each.is_stored or each.selector in _OF_OTHER_COMMANDS or _is_packaged(each))]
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
    is_ours = selector.startswith("alf_lite.") and selector not in gin_state.ADOPTED
    if binding.target in referred or not (is_ours or scopes):
        return ""
    if scopes:
        known = [gin_state.key_of(within, selector, parameter) for within in scopes]
        return f"Nothing is built under the scope {scope!r}.{did_you_mean(binding.key, known, nearest=True)}"
    return f"This run builds no {binding.selector}. Correct the line, or remove it."


def _parts(binding: Binding) -> tuple[str, str, str]:
    if not binding.parameter:
        return binding.key, gin_state.MACRO, "value"
    return binding.scope, configurable(binding.selector, binding.place).selector, binding.parameter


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


def _is_packaged(binding: Binding) -> bool:
    """Also where a file has a copy of the line, as a run's ``config.gin`` does."""
    return binding.place.startswith(str(reading.PACKAGED)) or (
        binding.is_from_a_file and str(binding) in _packaged_lines()
    )


@functools.cache
def _packaged_lines() -> set[Any]:
    return {str(each) for path in reading.PACKAGED.glob("*.gin") for each in reading.read_file(path)}
