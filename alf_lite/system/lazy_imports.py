"""Lazy package exports, which keep torch out of ``--help`` and out of environment workers."""

import ast
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any


def lazy_exports(package: str, file: str) -> Callable[[str], Any]:
    """A module ``__getattr__`` that runs, on first use, the imports which ``file`` shows to type checkers."""
    blocks = (node.body for node in ast.parse(Path(file).read_bytes()).body if isinstance(node, ast.If))
    sources = {
        name.name: str(node.module)
        for block in blocks
        for node in block
        if isinstance(node, ast.ImportFrom)
        for name in node.names
    }

    def load(name: str) -> Any:
        if name not in sources:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if sources[name] == package:
            return importlib.import_module(f"{package}.{name}")
        return getattr(importlib.import_module(sources[name]), name)

    return load
