"""``Conf``: a whole configuration as a value, so that two can be used in one process."""

import contextlib
import copy
import dataclasses
import importlib
import importlib.machinery
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gin

from alf_lite.checks.errors import UserError
from alf_lite.settings import gin_state, reading, values
from alf_lite.settings.checking import checked, configurable
from alf_lite.settings.reading import Binding, Import, InScript, Statement

_CONFIGURABLE_MODULES = (
    "algorithms",
    "api.distillation",
    "callbacks",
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

    Args:
        files: gin files, or the names of packaged confs.
        params: further bindings, each as its text.
    """

    def __init__(self, files: str | Path | Sequence[str | Path] = (), params: Sequence[str] = ()) -> None:
        self._bindings: dict[str, Binding] = {}
        self._imports: dict[str, Import] = {}
        self._folders: list[Path] = []
        self._overridden: set[str] = set()
        self._in_script: set[str] = set()
        for file in [files] if isinstance(files, str | Path) else files:
            self._add(reading.read_file(reading.find_conf(str(file))))
        for param in params:
            self._add(reading.read_text(param.strip(), f"--conf_param {param!r}"))
        self._folders.append(Path.cwd())

    def bind(self, key: str, value: Any, place: str | None = None) -> None:
        """Set ``Name.arg`` to any Python value. Errors name ``place``."""
        named = list(reading.read_text(f"{key} = None", place or key))
        if len(named) != 1 or not isinstance(named[0], Binding) or named[0].key != key:
            raise UserError(f"{place or key}: {key!r} is not the name of a binding.")
        literal = values.encode(value)
        held = values.Held(value, literal) if values.names_in(literal) else None
        self._add([dataclasses.replace(named[0], value=literal, held=held)])

    def without(self, selector: str) -> "Conf":
        """A copy that binds nothing of that configurable, or that lacks the one binding of that name."""
        other = copy.copy(self)
        vars(other).update({name: copy.copy(part) for name, part in vars(self).items()})
        other._bindings = {key: each for key, each in self._bindings.items() if selector not in (each.selector, key)}
        return other

    def get(self, key: str, default: Any = None) -> Any:
        return self._bindings[key].value if key in self._bindings else default

    def text(self) -> str:
        """The whole configuration as one file."""
        named = (name for each in self._bindings.values() for name in values.names_in(each.value) if name)
        modules = [*self._imports, self._environment_module(), *(name.partition(":")[0] for name in named)]
        found = (self._folder_of(module.partition(".")[0]) for module in modules if module)
        lines = [
            *(f"{reading.IMPORT_PATH}{str(folder)!r}" for folder in dict.fromkeys(found) if folder),
            *(f"{reading.IN_SCRIPT}{name}" for name in sorted(self._in_script)),
            *(each.text for each in self._imports.values()),
            *self._bindings.values(),
        ]
        return "".join(f"{line}\n" for line in lines)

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
        sys.path += [
            str(folder)
            for folder in dict.fromkeys(self._folders)
            if str(folder) not in sys.path and folder != reading.PACKAGED.resolve()
        ]
        with gin_state.emptied():
            missing = self._apply()
            _applied.append(_Application(self, gin_state.entries(gin_state.BOUND), missing))
            try:
                yield
            except TypeError as error:
                gin_state.explain_unbound_arguments(error)
                raise
            finally:
                _applied.pop()

    def is_used(self, key: str) -> bool:
        """Within ``applied()``: whether anything built so far has read that binding."""
        binding = self._bindings[key]
        scope, selector, parameter = key, gin_state.MACRO, "value"
        if binding.parameter:
            scope, parameter = binding.scope, binding.parameter
            selector = configurable(binding.selector, binding.place).selector
        return any(
            called == selector and parameter in arguments and f"{within}/".startswith(f"{scope}/" if scope else "")
            for (within, called), arguments in gin_state.READ.items()
        )

    def unused(self) -> list[str]:
        """Within ``applied()``: the places and keys of bindings that nothing built so far has read."""
        # Overriding a reference, as a task conf does to the one it includes, leaves that one's settings idle.
        idle = [binding for binding in self._bindings.values() if not self.is_used(binding.key)]
        idle = [each for each in idle if (each.key, each.value) != ("create_environment.env_name", None)]
        idle = [each for each in idle if not self._is_bound_on_a_subclass(each)]
        dropped = set(self._overridden)
        for _ in idle:
            dropped |= {name for binding in idle if binding.target in dropped for name in _targets(binding)}
        return [f"{binding.place}: {binding.key}" for binding in idle if binding.target not in dropped]

    def _is_bound_on_a_subclass(self, binding: Binding) -> bool:
        """Whether a subclass has its own value of that parameter, which overrides this one on purpose."""

        def class_of(each: Binding) -> Any:
            return configurable(each.selector, each.place).wrapped

        others = [each for each in self._bindings.values() if each.parameter and each.parameter == binding.parameter]
        return any(
            self.is_used(each.key) and class_of(binding) in getattr(class_of(each), "__mro__", ())[1:]
            for each in others
        )

    def _add(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Binding):
                if statement.key in self._bindings:
                    self._overridden |= _targets(self._bindings.pop(statement.key))
                self._bindings[statement.key] = statement
            elif isinstance(statement, Import):
                self._imports[statement.module] = statement
            elif isinstance(statement, InScript):
                self._in_script.add(statement.name)
            else:
                self._folders.append(statement)

    def _environment_module(self) -> str:
        name = self.get("create_environment.env_name")
        return name.rpartition(":")[0] if isinstance(name, str) else ""

    def _folder_of(self, module: str) -> Path | None:
        """Where a module of the user's lies: beside a conf, or wherever else outside the installed packages."""
        if module in ("alf_lite", "__main__") or module in sys.stdlib_module_names:
            return None
        installed = {*site.getsitepackages(), site.getusersitepackages()}
        folders = [*self._folders, *(Path(each).resolve() for each in sys.path if each not in installed)]
        return next((each for each in folders if importlib.machinery.PathFinder.find_spec(module, [str(each)])), None)

    def _apply(self) -> list[values.Missing]:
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
        if self._in_script and self._environment_module():  # It may now define what the script once did.
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(self._environment_module())
        # Objects are built before anything is bound, so that they get their recorded arguments and no others.
        missing: list[values.Missing] = []
        resolved = [self._resolved(binding, missing) for binding in self._bindings.values()]
        macros = [key for key, binding in self._bindings.items() if not binding.parameter]
        for binding in filter(None, resolved):
            binding = checked(binding, macros, is_plain=not binding.held)
            if binding.held:
                gin.bind_parameter(binding.key if binding.parameter else f"%{binding.key}", binding.held)
            else:
                gin.parse_config(str(binding))
        return missing

    def _resolved(self, binding: Binding, missing: list[values.Missing]) -> Binding | None:
        """The binding with the Python objects that it records, or ``None`` if its configurable cannot be had."""
        absent = {name for name in self._in_script if not gin_state.REGISTRY.matching_selectors(name)}
        named = {binding.selector, *(target.rpartition("/")[2] for target in _targets(binding))}
        if lacking := sorted(named & absent):
            cause = f"set with {lacking[0]}, which has no importable name: the training script defined it"
            missing.append(values.Missing(binding.key, cause, was_callable=False))
            held = values.Held(missing[-1], binding.value)
            return None if binding.selector in absent else dataclasses.replace(binding, value=None, held=held)
        if binding.held or not values.names_in(binding.value):
            return binding
        before = len(missing)
        value = values.decode(binding.value, binding.key, missing)
        value = next((each for each in missing[before:] if not each.was_callable), value)
        return dataclasses.replace(binding, held=values.Held(value, binding.value))


class _Application(NamedTuple):
    conf: Conf
    bound: dict[tuple[str, str, str], Any]
    missing: list[values.Missing]


_applied: list[_Application] = []


def in_force() -> Conf:
    """All that gin now has bound, by an applied ``Conf`` or directly, as a conf that another process can read."""
    conf, bound, _ = _applied[-1] if _applied else (Conf(), {}, [])
    conf = conf.without("")
    conf._add(
        Import(each.module, each.format(), "gin") for each in gin_state.IMPORTS if each.module not in conf._imports
    )
    for target, value in gin_state.entries(gin_state.BOUND).items():
        if bound.get(target, conf) is not value:
            conf.bind(gin_state.key_of(*target), value)
    for binding in conf._bindings.values():
        for name in (binding.selector, *(target.rpartition("/")[2] for target in _targets(binding))):
            for selector in gin_state.REGISTRY.matching_selectors(name):
                module = gin_state.REGISTRY[selector].wrapped.__module__
                if module == "__main__":
                    conf._in_script.add(name)
                elif module.partition(".")[0] not in ("alf_lite", "gin") and module not in conf._imports:
                    conf._add([Import(module, f"import {module}", binding.place)])
    return conf


def refuse_missing() -> None:
    """Within ``applied()``: raise ``UserError`` if the conf records an object that cannot be had."""
    for each in _applied[-1].missing if _applied else ():
        each()


def _targets(binding: Binding) -> set[str]:
    return {reference.target for reference in reading.references_in(binding.value)}


def bindings_of(conf: Conf) -> list[Binding]:
    return list(conf._bindings.values())
