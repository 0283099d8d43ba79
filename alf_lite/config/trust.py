"""What is safe to read from a run, and to write into one: docs/trust.md's rules, signatures and secrets.

Somebody else's run may set our own configurables, plain values and registered environment ids. Anything else would let
a downloaded folder run code, write outside itself or reach a host.
"""

import contextlib
import hmac
import importlib
import re
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from alf_lite.config import gin_state, reading, values
from alf_lite.config.parameters import parameters_of
from alf_lite.config.reading import Binding, Import, Reference, Signature, Statement
from alf_lite.config.values import TAG
from alf_lite.errors import UserError
from alf_lite.system.files import replacing

REMEDY = "If you trust the run, pass trust=True or --trust"

# A string can name a module, a host or a file to write, so only these parameters take one, and a new one does not.
_TEXT_PARAMETERS = """
    achieved_goal_field activation actor_observation_keys agent_to_policy batch_source block combinations compile
    critic_observation_keys dataset demonstrations desired_goal_field device entropy_regularization experiment fields
    frozen game gamma info_keys init_from keep_best keys last_activation name normalize_advantages optimizer_class
    progress_type project render_mode replay_device reward_rule rnn_cell search_space share_samples strategy td_lambda
    td_error_loss teacher teacher_observation_key memory metric mode scheduler search space start
    mixed_precision num_parallel_environments successful_return
"""
TEXT_PARAMETERS = frozenset(_TEXT_PARAMETERS.split())
# The keys of these dicts are the names of arguments, policies or parts of an observation.
_KEYED = "cost_limits env_kwargs factors input_preprocessors options padded_lengths policies policy_configs std"
_KEYED_PARAMETERS = _KEYED.split()
_WITHOUT_TEXT = re.compile(r"(numpy|torch):\w+|builtins:(range|float)|alf_lite:\w*TensorSpec")
_ID = re.compile(r"([\w-]+/)?\w[\w.-]*|(mpe2|pettingzoo)(\.[a-z]\w*)+:(parallel_env|env|raw_env)")
_WORDS = re.compile(r"[\w -]*")
_PLACE = re.compile(r"record|conf|dir(ectory)?$|path|file|folder|host|address|url|module|entry_point|trust")

_SECRET_NAME = re.compile(
    r"(.*[_.-])?(password|passwd|pwd|passphrase|secret|credentials?|authorization|(api|access|secret|private)[_-]?key)"
    r"|((.*[_.-])?(access|api|auth|bearer|hf|refresh|security|session|tracking)[_-]?)?token",
    re.IGNORECASE,
)
_USER = re.compile(r"(?<=://)([^/:@\s]*:)?(?(1)\S{1,2048}|[^/@\s]+)(?=@)")
_OPTION = re.compile(r"([\w.-]{1,64})=[^&;\s]+")


def refuse_code(statements: Iterable[Binding | Import], folder: str) -> None:
    """Raise ``UserError`` if the foreign statements name code that is neither ours nor handed in by the others."""
    statements = list(statements)
    if not any(each.is_foreign for each in statements):
        return
    own = (name for each in statements if not each.is_foreign for name in _names(each))
    handed = {name.replace(":", ".") for name in own if not _is_ours(name)}
    known = handed | {name.rpartition(".")[0] for name in handed}
    named = ((name, isinstance(each, Import)) for each in statements if each.is_foreign for name in _names(each))
    names = [name for name, is_module in named if not (_is_ours(name, is_module) or _is_among(name, known, is_module))]
    if names:
        listed = ", ".join(repr(name[:100]) for name in list(dict.fromkeys(names))[:20])
        raise UserError(
            f"{folder} was not written with your key, and names code that opening it would import: {listed}. "
            f"{REMEDY}. Or hand in those objects yourself, with params= or env=."
        )


def reaches_outside(binding: Binding, macros: Mapping[str, Any]) -> bool:
    """Whether a foreign binding gives one of our configurables what may be a host, a file to write or a conf."""
    is_ours = bool(binding.parameter) and _is_ours(binding.selector)
    try:
        return _reaches(binding.parameter if is_ours else None, binding.value, macros)
    except ValueError as error:
        raise UserError(f"{binding.place}: {binding.key} cannot be read: {error}.") from None


def _names(statement: Binding | Import) -> list[str]:
    if isinstance(statement, Import):
        return [statement.module]
    names = [*statement.selectors, *(name for name in values.names_in(statement.value) if name is not None)]
    if statement.parameter == "env_name" and isinstance(statement.value, str) and not _ID.fullmatch(statement.value):
        names.append(statement.value)
    return names


def _is_among(name: str, known: set[str], is_module: bool) -> bool:
    """A selector is the end of a full name."""
    is_selector = not is_module and ":" not in name
    return any(each == name.replace(":", ".") or (is_selector and each.endswith(f".{name}")) for each in known)


def _is_ours(name: str, is_module: bool = False) -> bool:
    if is_module:
        return name.partition(".")[0] == "alf_lite"
    if ":" in name:
        return name == "functools:partial" or values.is_data(name) or _configurable(name) is not None
    return any(gin_state.is_ours(gin_state.REGISTRY[each]) for each in gin_state.REGISTRY.matching_selectors(name))


def _configurable(name: Any) -> Any:
    """What ``alf_lite.module:Name`` names, if that is one of our configurables, and not just an import of ours."""
    if isinstance(name, str) and (match := re.fullmatch(r"(alf_lite(?:\.[a-z]\w*)*):(\w+)", name)):
        with contextlib.suppress(ImportError, AttributeError):
            found = getattr(importlib.import_module(match[1]), match[2])
            if any(entry.wrapper is found and gin_state.is_ours(entry) for entry in gin_state.registered()):
                return found
    return None


def _reaches(parameter: str | None, value: Any, macros: Mapping[str, Any]) -> bool:
    """``parameter`` is ``None`` for a macro, which is judged where it is used, and for code that was handed in."""
    if isinstance(value, Reference):
        return value.is_macro and _reaches(parameter, macros.get(value.target), macros)
    if parameter == "trust":
        return True
    if isinstance(value, list | tuple):
        return any(_reaches(parameter, item, macros) for item in value)
    if isinstance(value, dict) and TAG in value:
        return any(_reaches(name, item, macros) for name, item in _arguments(value, parameter))
    if isinstance(value, dict):
        if parameter not in _KEYED_PARAMETERS:
            return _reaches(parameter, list(value.items()), macros)
        if parameter in ("env_kwargs", "options") and any(_PLACE.search(str(key).lower()) for key in value):
            return True
        has_keywords = parameter == "policy_configs"
        return any(
            _reaches(str(key) if has_keywords and not isinstance(item, dict) else parameter, item, macros)
            for key, item in value.items()
        )
    if parameter is None or not isinstance(value, str | bytes):
        return False
    if parameter == "env_name":
        return not (_ID.fullmatch(str(value)) or _configurable(value))
    return not (_WORDS.fullmatch(str(value)) if parameter == "env_kwargs" else parameter in TEXT_PARAMETERS)


def _arguments(call: dict[str, Any], parameter: str | None) -> list[tuple[str | None, Any]]:
    """Each argument of a recorded call, with the parameter that gets it; ``""`` where that is unknown."""
    name, given, named = call[TAG], list(call.get("args", ())), list(call.get("kwargs", {}).items())
    if name is None:
        return []
    if values.is_data(name):
        values.decode_data(call)
        return [] if _WITHOUT_TEXT.fullmatch(name) else [(parameter, [given, [item for _, item in named]])]
    if name == "functools:partial":
        is_named = given and isinstance(given[0], dict) and TAG in given[0] and not values.is_call(given[0])
        if is_named and given[0][TAG] is None:
            return []
        if not is_named or given[0][TAG] == name or values.is_data(given[0][TAG]):
            return [("", [given, named])]
        name = given.pop(0)[TAG]
    if (target := _configurable(name)) is None:
        return [(None, item) for item in [*given, *(item for _, item in named)]]
    parameters = [*parameters_of(target)[0], *[""] * len(given)]
    return [*zip(parameters, given, strict=False), *named]


def key_file() -> Path:
    return platformdirs.user_data_path("alf_lite") / "signing_key"


def signed(text: str) -> str:
    """A conf's text with its signature. Where no key can be kept, as in a read-only home, it has none."""
    with contextlib.suppress(OSError):  # Also if there is a key. Of runs that start together, the first one's counts.
        key_file().parent.mkdir(parents=True, exist_ok=True)
        with replacing(key_file(), exist_ok=False) as partial:
            partial.touch(0o600)
            partial.write_text(secrets.token_hex(32))
    digest = _digest(reading.read_text(text, "the run's conf"))
    return f"{text}{reading.SIGNATURE}{digest}\n" if digest else text


def unsigned(text: str) -> str:
    return "".join(line for line in text.splitlines(keepends=True) if not line.startswith(reading.SIGNATURE))


def is_signed(statements: list[Statement]) -> bool:
    digest = _digest(statements)
    given = (each.digest for each in statements if isinstance(each, Signature))
    return bool(digest) and any(hmac.compare_digest(each.encode(), digest.encode()) for each in given)


def _digest(statements: Iterable[Statement]) -> str:
    """Of all that could choose code. A user may edit numbers and switches, and the run is still theirs."""
    chosen = (each for each in statements if not (isinstance(each, Binding) and _is_numbers(each.value)))
    lines = [each.text if isinstance(each, Import) else str(each) for each in chosen if not isinstance(each, Signature)]
    try:
        key = key_file().read_bytes()
    except OSError:
        return ""
    return hmac.new(key, repr(lines).encode(), "sha256").hexdigest() if key else ""


def _is_numbers(value: object) -> bool:
    return all(map(_is_numbers, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | None)


def redacted_settings(literals: Mapping[str, Any]) -> dict[str, Any]:
    """``redacted`` of each, by its name in a conf."""
    macros = _secret_macros(dict(literals), False)
    return {key: redacted(value, _is_secret(key) or key in macros) for key, value in literals.items()}


def _is_secret(name: Any) -> bool:
    """Whether a parameter, macro or dict key of this name holds a secret."""
    return isinstance(name, str) and bool(_SECRET_NAME.fullmatch(name[-64:]))


def redacted(literal: Any, is_hidden: bool = False) -> Any:
    """Each string that is or holds a secret becomes the record of a value which must be passed again."""
    if isinstance(literal, list | tuple):
        return type(literal)(redacted(item, is_hidden) for item in literal)
    if isinstance(literal, dict) and literal.get(TAG, "") is not None:
        own = {key: redacted(item, is_hidden or _is_secret(key)) for key, item in literal.items()}
        return own | {TAG: literal[TAG]} if TAG in literal else own
    if not isinstance(literal, str | bytes) or not literal:
        return literal
    shown = "***" if is_hidden else masked(literal) if isinstance(literal, str) else literal
    return literal if shown == literal else {TAG: None, "was": shown, "callable": False, "secret": True}


def _secret_macros(literal: Any, is_hidden: bool) -> set[str]:
    """The macros that stand where a secret does."""
    if isinstance(literal, Reference):
        return {literal.target} if is_hidden and literal.is_macro else set()
    if isinstance(literal, dict):
        return {name for key, item in literal.items() for name in _secret_macros(item, is_hidden or _is_secret(key))}
    items = literal if isinstance(literal, list | tuple) else ()
    return {name for item in items for name in _secret_macros(item, is_hidden)}


def masked(text: str) -> str:
    """Without an address's password, or its user where that stands alone, as a token does; nor ``password=...``."""

    def option(match: re.Match[str]) -> str:
        is_hidden = _is_secret(match[1]) or ("://" in text and match[1].lower().endswith(("key", "sig", "signature")))
        return f"{match[1]}=***" if is_hidden else match[0]

    def user(match: re.Match[str]) -> str:
        return f"{match[1] or ''}***" if match[1] or text.startswith("http") else match[0]

    return _OPTION.sub(option, _USER.sub(user, text)) if "=" in text or "@" in text else text
