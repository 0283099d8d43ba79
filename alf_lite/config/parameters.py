"""The parameters of a class or function, with their defaults and their meanings."""

import contextlib
import inspect
from collections.abc import Iterable
from typing import Any

import docstring_parser

_LIBRARIES = {"alf_lite", "torch", "gin", "abc", "builtins", "dataclasses", "typing"}


def parameters_of(target: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """Those that it takes, following ``**kwargs`` up the base classes; and whether any name may do."""
    is_class = inspect.isclass(target)
    owners = _owners(target)
    functions = [vars(base)["__init__"] for base in owners if "__init__" in vars(base)] if is_class else owners
    found: dict[str, inspect.Parameter] = {}
    for function in functions:
        own = list(inspect.signature(function).parameters.values())[is_class:]  # Without self.
        for each in own:
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                found.setdefault(each.name, each)
        if not any(each.kind is each.VAR_KEYWORD for each in own):
            return found, False
    return found, bool(functions)


def meanings_of(target: Any) -> dict[str, str]:
    """What its docstring, or else that of its nearest base class, says of each parameter.

    An entry of ``Args`` may explain several, as in ``a, b: meaning``.
    """
    meanings = {}
    for owner in reversed(_owners(target)):
        with contextlib.suppress(docstring_parser.ParseError):  # A user's docstring may be in any form.
            for entry in docstring_parser.parse(owner.__doc__ or "", docstring_parser.Style.GOOGLE).params:
                for name in entry.arg_name.split(","):
                    meanings[name.strip()] = " ".join((entry.description or "").split())
    return meanings


def written_default(default: Any) -> str:
    return "required" if default is inspect.Parameter.empty else getattr(default, "__name__", None) or repr(default)


def _owners(target: Any) -> tuple[Any, ...]:
    return target.__mro__[:-1] if inspect.isclass(target) else (target,)


def is_users(code: Any) -> bool:
    """Whether a class or function is neither ours nor that of a library that we build on."""
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


def is_built_in(parts: Iterable[Any]) -> bool:
    """Whether none of them is of a class of the user's."""
    return not any(is_users(type(part)) for part in parts)
