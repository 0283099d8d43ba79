"""``Conf``: a whole configuration as a value, so that two can be used in one process."""

import contextlib
import copy
import importlib
import importlib.machinery
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
from gin import config as gin_config

from alf_lite.checks.errors import UserError
from alf_lite.settings import reading
from alf_lite.settings.checking import checked, configurable
from alf_lite.settings.reading import Binding, Import, Statement

_CONFIGURABLE_MODULES = (
    "algorithms",
    "distributed",
    "environments.create",
    "environments.wrappers",
    "replay",
    "runtime.schedules",
    "settings.trainer_config",
    "tuning",
)


class Conf:
    """Files or packaged names in order, then ``Name.arg=value`` bindings; a later binding wins.

    A conf can import modules, so it is code: load only those that you trust.
    """

    def __init__(self, files: str | Path | Sequence[str | Path] = (), params: Sequence[str] = ()) -> None:
        self._bindings: dict[str, Binding] = {}
        self._imports: dict[str, Import] = {}
        self._folders: list[Path] = []
        self._overridden: set[str] = set()
        for file in [files] if isinstance(files, str | Path) else files:
            self._add(reading.read_file(reading.find_conf(str(file))))
        for param in params:
            self._add(reading.read_text(param.strip(), f"--conf_param {param!r}"))
        self._folders.append(Path.cwd())

    def bind(self, key: str, value: Any, place: str | None = None) -> None:
        """Set ``Name.arg`` to a number, string or other literal. Errors name ``place``."""
        statements = list(reading.read_text(f"{key} = {reading.written(value)}", place or key))
        if [getattr(each, "key", None) for each in statements] != [key]:
            raise UserError(f"{place or key}: {key!r} is not the name of a binding.")
        self._add(statements)

    def without(self, selector: str) -> "Conf":
        """A copy that binds nothing of that configurable."""
        other = copy.deepcopy(self)
        other._bindings = {key: each for key, each in other._bindings.items() if each.selector != selector}
        return other

    def get(self, key: str, default: Any = None) -> Any:
        return self._bindings[key].value if key in self._bindings else default

    def text(self) -> str:
        """The whole configuration as one file."""
        modules = [*self._imports, str(self.get("create_environment.env_name", "")).rpartition(":")[0]]
        found = (self._folder_of(module.partition(".")[0]) for module in modules if module)
        paths = [f"{reading.IMPORT_PATH}{str(folder)!r}" for folder in dict.fromkeys(found) if folder]
        return "".join(
            f"{line}\n" for line in [*paths, *(each.text for each in self._imports.values()), *self._bindings.values()]
        )

    def changes_from(self, other: "Conf") -> list[str]:
        """A line for each binding that differs."""
        pairs = {
            key: (other._bindings.get(key), self._bindings.get(key)) for key in {**other._bindings, **self._bindings}
        }
        return [
            f"{key}: {repr(old.value) if old else 'unset'} -> {repr(new.value) if new else 'unset'}"
            for key, (old, new) in pairs.items()
            if old != new
        ]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Make these the only gin bindings within the block. Build the trainer in it."""
        tables = gin_config._CONFIG, gin_config._OPERATIVE_CONFIG, gin_config._IMPORTS
        saved = [table.copy() for table in tables]
        sys.path += [
            str(folder)
            for folder in dict.fromkeys(self._folders)
            if str(folder) not in sys.path and folder != reading.PACKAGED.resolve()
        ]
        try:
            for table in tables:
                table.clear()
            self._apply()
            yield
        finally:
            for table, before in zip(tables, saved, strict=True):
                table.clear()
                table.update(before)

    def is_used(self, key: str) -> bool:
        """Within ``applied()``: whether anything built so far has read that binding."""
        binding = self._bindings[key]
        scope, selector, parameter = key, "gin.macro", "value"
        if binding.parameter:
            scope, parameter = binding.scope, binding.parameter
            selector = configurable(binding.selector, binding.place).selector
        return any(
            called == selector and parameter in arguments and f"{within}/".startswith(f"{scope}/" if scope else "")
            for (within, called), arguments in gin_config._OPERATIVE_CONFIG.items()
        )

    def unused(self) -> list[str]:
        """Within ``applied()``: the places and keys of bindings that nothing built so far has read."""
        # Overriding a reference, as a task conf does to the one it includes, leaves that one's settings idle.
        idle = [binding for binding in self._bindings.values() if not self.is_used(binding.key)]
        dropped = set(self._overridden)
        for _ in idle:
            dropped |= {name for binding in idle if binding.target in dropped for name in _targets(binding)}
        return [f"{binding.place}: {binding.key}" for binding in idle if binding.target not in dropped]

    def _add(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Binding):
                if statement.key in self._bindings:
                    self._overridden |= _targets(self._bindings.pop(statement.key))
                self._bindings[statement.key] = statement
            elif isinstance(statement, Import):
                self._imports[statement.module] = statement
            else:
                self._folders.append(statement)

    def _folder_of(self, module: str) -> Path | None:
        return next(
            (
                folder
                for folder in self._folders
                if module != "alf_lite" and importlib.machinery.PathFinder.find_spec(module, [str(folder)])
            ),
            None,
        )

    def _apply(self) -> None:
        for module in _CONFIGURABLE_MODULES:
            importlib.import_module(f"alf_lite.{module}")
        for statement in self._imports.values():
            try:
                importlib.import_module(statement.module)
            except ModuleNotFoundError as error:
                if not f"{statement.module}.".startswith(f"{error.name}."):
                    raise
                raise UserError(
                    f"{statement.place}: no module {statement.module!r} beside the conf, here or installed."
                ) from None
            gin.parse_config(statement.text)
        macros = [key for key, binding in self._bindings.items() if not binding.parameter]
        for binding in self._bindings.values():
            gin.parse_config(str(checked(binding, macros)))


def _targets(binding: Binding) -> set[str]:
    return {reference.text[1:].removesuffix("()") for reference in reading.references_in(binding.value)}
