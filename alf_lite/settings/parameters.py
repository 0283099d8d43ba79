"""The parameters of a class or function, with their defaults, and their meanings from its docstring's ``Args``."""

import inspect
import re
from typing import Any, NamedTuple

from alf_lite.settings.vocabulary import COMMON_MEANINGS

_ARGS = re.compile(r"^Args:\n((?:    .*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^    (\w+(?:, \w+)*): (.*(?:\n     .*)*)", re.MULTILINE)


class Parameter(NamedTuple):
    annotation: Any
    #: ``inspect.Parameter.empty`` if it must be given.
    default: Any
    meaning: str


def parameters_of(target: Any) -> tuple[dict[str, Parameter], bool]:
    """Those that it takes, following ``**kwargs`` up the base classes; and whether any name may do."""
    is_class = inspect.isclass(target)
    owners = target.__mro__[:-1] if is_class else [target]
    functions = [vars(base)["__init__"] for base in owners if "__init__" in vars(base)] if is_class else [target]
    meanings = COMMON_MEANINGS | {
        name: text for owner in reversed(owners) for name, text in _meanings_in(owner).items()
    }
    found: dict[str, Parameter] = {}
    for function in functions:
        own = list(inspect.signature(function).parameters.values())[is_class:]  # Without self.
        for each in own:
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                found.setdefault(each.name, Parameter(each.annotation, each.default, meanings.get(each.name, "")))
        if not any(each.kind is each.VAR_KEYWORD for each in own):
            return found, False
    return found, bool(functions)


def description_of(target: Any) -> str:
    """Its docstring without the ``Args``."""
    return _ARGS.sub("", inspect.cleandoc(target.__doc__ or "")).strip()


def written_default(default: Any) -> str:
    return "required" if default is inspect.Parameter.empty else getattr(default, "__name__", None) or repr(default)


def _meanings_in(owner: Any) -> dict[str, str]:
    section = "".join(_ARGS.findall(inspect.cleandoc(owner.__doc__ or "")))
    return {name: " ".join(text.split()) for names, text in _ENTRY.findall(section) for name in names.split(", ")}
