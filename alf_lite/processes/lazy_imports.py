"""Lazy package exports, which keep torch out of ``--help`` and out of environment workers."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def lazy_exports(package: str, sources: Mapping[str, str]) -> Callable[[str], Any]:
    """A module ``__getattr__`` over ``{name: submodule}``; a name equal to its source is that submodule."""

    def load(name: str) -> Any:
        if name not in sources:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{sources[name]}")
        return module if sources[name] == name else getattr(module, name)

    return load
