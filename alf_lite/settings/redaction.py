"""Keep passwords and tokens out of what a run writes and sends."""

import re
from collections.abc import Mapping
from typing import Any

from alf_lite.settings.reading import Reference
from alf_lite.settings.values import TAG

_SECRET = (
    r"(?:.*[_.-])?(?:password|passwd|pwd|passphrase|secret|credentials?|authorization|(?:api|access|secret|private)[_-]?key)"
    r"|(?:(?:.*[_.-])?(?:access|api|auth|bearer|hf|refresh|security|session|tracking)[_-]?)?token"
)
_NAME = re.compile(_SECRET, re.IGNORECASE)
_USER = re.compile(r"(?<=://)([^/:@\s]*:)?(?(1)\S{1,2048}|[^/@\s]+)(?=@)")
_OPTION = re.compile(r"([\w.-]{1,64})=[^&;\s]+")


def redacted_settings(literals: Mapping[str, Any]) -> dict[str, Any]:
    """``redacted`` of each, by its name in a conf."""
    macros = _secret_macros(dict(literals), False)
    return {key: redacted(value, _is_secret(key) or key in macros) for key, value in literals.items()}


def _is_secret(name: Any) -> bool:
    """Whether a parameter, macro or dict key of this name holds a secret."""
    return isinstance(name, str) and bool(_NAME.fullmatch(name[-64:]))


def redacted(literal: Any, is_hidden: bool = False) -> Any:
    """Each string that is or holds a secret becomes the record of a value which must be passed again."""
    if isinstance(literal, list | tuple):
        return type(literal)(redacted(item, is_hidden) for item in literal)
    if isinstance(literal, dict) and literal.get(TAG, "") is not None:
        return {
            key: item if key == TAG else redacted(item, is_hidden or _is_secret(key)) for key, item in literal.items()
        }
    if not isinstance(literal, str | bytes) or not literal:
        return literal
    shown = "***" if is_hidden else masked(literal) if isinstance(literal, str) else literal
    return literal if shown == literal else {TAG: None, "was": shown, "callable": False, "secret": True}


def _secret_macros(literal: Any, is_hidden: bool) -> set[str]:
    """The macros that stand where a secret does."""
    if isinstance(literal, Reference):
        return {literal.target} if is_hidden and literal.text[0] == "%" else set()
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
