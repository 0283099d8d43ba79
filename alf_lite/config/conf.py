"""``Conf``: a whole configuration as a value, so that two can be used in one process."""

import contextlib
import copy
import dataclasses
import importlib
import importlib.machinery
import site
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin

from alf_lite.config import checking, gin_state, reading, values
from alf_lite.config.checking import checked, refuse_loops
from alf_lite.config.reading import Binding, Import, InScript, Replaced, Statement, targets_in
from alf_lite.config.trainer_config import ENV_NAME
from alf_lite.config.trust import REMEDY, reaches_outside, redacted_settings, refuse_code
from alf_lite.errors import UserError

_CONFIGURABLE_PACKAGES = ("algorithms", "callbacks", "distributed", "replay", "schedules", "tuning")
_CONFIGURABLE_MODULES = ("api.distillation", "environments.create", "environments.wrappers")
_INSTALLED = {"alf_lite", "gymnasium", "mpe2", "numpy", "pettingzoo", "torch", *sys.stdlib_module_names}
# For each open ``applied()`` block: its conf, what that has bound, and the objects that it records but cannot have.
_applied: list[tuple["Conf", dict[tuple[str, str, str], Any], list[values.Missing]]] = []


class Conf:
    """Files or packaged names in order, then ``Name.arg=value`` bindings; a later binding wins.

    A conf can import modules, so it is your own program. ``load`` opens a run's, which anyone may have written.

    Args:
        files: gin files, or the names of packaged confs.
        params: further bindings, each as its text.
    """

    def __init__(self, files: str | Path | Sequence[str | Path] = (), params: Sequence[str] = ()) -> None:
        self._bindings: dict[str, Binding] = {}
        self._imports: dict[str, Import] = {}
        self._folders: list[Path] = []
        self._replaced: set[str] = set()
        self._in_script: set[str] = set()
        self._source = ""
        for file in [files] if isinstance(files, str | Path) else files:
            self._add(reading.read_file(reading.find_conf(str(file))))
        self._add_params(params)

    def bind(self, key: str, value: Any, place: str | None = None) -> None:
        """Set ``Name.arg`` to any Python value. Errors name ``place``."""
        named = reading.read_text(f"{key} = None", place or key)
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

    def with_choices(self, literals: Mapping[str, Any], source: str) -> "Conf":
        """A copy with those bindings, which the binding ``source`` offers, and which are trusted as far as it is."""
        other, is_foreign = self.without(""), self._bindings[source].is_foreign
        for key, literal in literals.items():
            other.bind(key, None, f"{source}[{key!r}]")
            other._bindings[key] = dataclasses.replace(other._bindings[key], value=literal, is_foreign=is_foreign)
        return other

    def get(self, key: str, default: Any = None) -> Any:
        return self._bindings[key].value if key in self._bindings else default

    def text(self) -> str:
        """The whole configuration as one file, without its passwords and tokens."""
        found = (self._folder_of(module.partition(".")[0]) for module in self._modules())
        referred = {name for each in self._bindings.values() for name in targets_in(each.value)}
        idle = (key for key, each in self._bindings.items() if key in self._replaced and each.target not in referred)
        lines = [
            *(f"{reading.IMPORT_PATH}{str(folder)!r}" for folder in dict.fromkeys(found) if folder),
            *(f"{reading.IN_SCRIPT}{name}" for name in sorted(self._in_script)),
            *(each.text for each in self._imports.values()),
            *redacted_bindings(self).values(),
            *(f"{reading.REPLACED}{key}" for key in idle),
        ]
        return "".join(f"{line}\n" for line in lines)

    def changes_from(self, other: "Conf") -> list[str]:
        """A line for each binding that differs. Secrets are not compared, since a run stores none."""
        before, now = redacted_bindings(other), redacted_bindings(self)
        pairs = {key: (before.get(key), now.get(key)) for key in {**before, **now}}
        return [
            f"{key}: {repr(old.value) if old else 'unset'} -> {repr(new.value) if new else 'unset'}"
            for key, (old, new) in pairs.items()
            if old != new
        ]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Make these the only gin bindings within the block. Build the trainer in it."""
        our_configurables()
        refuse_loops(self._bindings.values())
        refuse_code([*self._imports.values(), *self._bindings.values()], self._source)
        # Libraries look for optional modules on the path, so a downloaded folder goes on it only where it must.
        if not self._source or self._modules():
            own = (str(each) for each in self._folders if not each.is_relative_to(reading.PACKAGED.resolve()))
            sys.path += [each for each in dict.fromkeys(own) if each not in sys.path]
        with gin_state.emptied():
            missing = self._apply()
            _applied.append((self, gin_state.entries(gin_state.BOUND), missing))
            try:
                yield
            except TypeError as error:
                gin_state.explain_unbound_arguments(error)
                raise
            finally:
                _applied.pop()

    def is_used(self, key: str) -> bool:
        """Within ``applied()``: whether anything built so far has read that binding."""
        return checking.is_used(self._bindings[key])

    def unused(self) -> list[str]:
        """Within ``applied()``: the places and keys of bindings that nothing built so far has read."""
        return [f"{each.place}: {each.key}" for each in checking.unused(bindings_of(self), self._replaced)]

    def _add(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Binding):
                if old := self._bindings.pop(statement.key, None):
                    self._replaced |= checking.reached_from(old, self._bindings.values())
                self._replaced.discard(statement.key)
                self._bindings[statement.key] = statement
            elif isinstance(statement, Import):
                self._imports[statement.module] = statement
            elif isinstance(statement, InScript):
                self._in_script.add(statement.name)
            elif isinstance(statement, Replaced):
                self._replaced.add(statement.key)
            elif isinstance(statement, Path):
                self._folders.append(statement)

    def _add_params(self, params: Sequence[str]) -> None:
        for param in params:
            self._add(reading.read_text(param.strip(), f"--conf_param {param!r}"))
        self._folders.append(Path.cwd())

    def _modules(self) -> list[str]:
        """Those that it names, apart from the ones that are installed with us, or that a foreign run may name."""
        named = (name for each in self._bindings.values() for name in values.names_in(each.value) if name)
        modules = [*self._imports, self._environment_module(), *(name.partition(":")[0] for name in named)]
        return [each for each in modules if each and each.partition(".")[0] not in _INSTALLED]

    def _environment_module(self) -> str:
        name = self.get(ENV_NAME)
        return name.rpartition(":")[0] if isinstance(name, str) else ""

    def _folder_of(self, module: str) -> Path | None:
        """Where a module of the user's lies: beside a conf, or wherever else outside the installed packages."""
        if module == "__main__":
            return None
        installed = {*site.getsitepackages(), site.getusersitepackages()}
        folders = [*self._folders, *(Path(each).resolve() for each in sys.path if each not in installed)]
        return next((each for each in folders if importlib.machinery.PathFinder.find_spec(module, [str(each)])), None)

    def _apply(self) -> list[values.Missing]:
        for statement in self._imports.values():
            try:
                importlib.import_module(statement.module)
            except ModuleNotFoundError as error:
                if not f"{statement.module}.".startswith(f"{error.name}."):
                    raise
                message = f"{statement.place}: no module {statement.module!r} beside the conf, here or installed."
                raise UserError(message) from None
            gin.parse_config(statement.text)
        if self._in_script and self._environment_module():  # It may now define what the script once did.
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(self._environment_module())
        # Objects are built before anything is bound, so that they get their recorded arguments and no others.
        missing: list[values.Missing] = []
        macros = {key: binding.value for key, binding in self._bindings.items() if not binding.parameter}
        resolved = [self._resolved(binding, macros, missing) for binding in self._bindings.values()]
        for binding in filter(None, resolved):
            binding = checked(binding, macros, is_plain=not binding.held)
            if binding.held:
                gin.bind_parameter(binding.key if binding.parameter else f"%{binding.key}", binding.held)
            else:
                gin.parse_config(str(binding))
        return missing

    def _resolved(self, binding: Binding, macros: dict[str, Any], missing: list[values.Missing]) -> Binding | None:
        """The binding with the Python objects that it records, or ``None`` if its configurable cannot be had."""
        if binding.is_foreign and reaches_outside(binding, macros):
            value = textwrap.shorten(repr(binding.value), 100)
            cause = f"{value} in {self._source}, which was not written with your key, and may name no file or host"
            missing.append(values.Missing(binding.key, cause, was_callable=False, remedy=f" {REMEDY}."))
            return dataclasses.replace(binding, value=None, held=values.Held(missing[-1], None))
        absent = {name for name in self._in_script if not gin_state.REGISTRY.matching_selectors(name)}
        if lacking := sorted(absent.intersection(binding.selectors)):
            cause = f"set with {lacking[0]}, which has no importable name: the training script defined it"
            missing.append(values.Missing(binding.key, cause, was_callable=False))
            held = values.Held(missing[-1], binding.value)
            return None if binding.selector in absent else dataclasses.replace(binding, value=None, held=held)
        if binding.held or not values.names_in(binding.value):
            return binding
        before = len(missing)
        found = values.decode(binding.value, binding.key, missing)
        found = next((each for each in missing[before:] if not each.was_callable), found)
        return dataclasses.replace(binding, held=values.Held(found, binding.value))


def our_configurables() -> dict[str, Any]:
    """gin's entries by their short names. This imports them all."""
    for module in (*_CONFIGURABLE_PACKAGES, *_CONFIGURABLE_MODULES):
        importlib.import_module(f"alf_lite.{module}")
    return {entry.name: entry for entry in gin_state.registered() if gin_state.is_ours(entry)}


def conf_from_run(statements: Iterable[Statement], folder: Path, is_foreign: bool, params: Sequence[str]) -> Conf:
    """Those of a run folder, then the user's ``params``. ``applied()`` refuses any code that a foreign one names."""
    conf = Conf()
    conf._folders, conf._source = [], str(folder)
    for each in statements:
        if isinstance(each, Binding):
            each = dataclasses.replace(each, is_stored=True, is_foreign=is_foreign, ambiguous="")
        elif isinstance(each, Import):
            each = dataclasses.replace(each, is_foreign=is_foreign)
        if not (is_foreign and isinstance(each, Path)):
            conf._add([each])
    conf._add_params(params)
    return conf


def in_force() -> Conf:
    """All that gin now has bound, by an applied ``Conf`` or directly, as a conf that another process can read."""
    conf, bound, _ = _applied[-1] if _applied else (Conf(), {}, [])
    conf = conf.without("")
    for each in gin_state.IMPORTS:
        conf._imports.setdefault(each.module, Import(each.module, each.format(), "gin"))
    for target, value in gin_state.entries(gin_state.BOUND).items():
        if bound.get(target, conf) is not value:
            conf.bind(gin_state.key_of(*target), value)
    for binding in conf._bindings.values():
        for name in binding.selectors:
            for selector in gin_state.REGISTRY.matching_selectors(name):
                module = gin_state.REGISTRY[selector].wrapped.__module__
                if module == "__main__":
                    conf._in_script.add(name)
                elif module.partition(".")[0] not in ("alf_lite", "gin"):
                    conf._imports.setdefault(module, Import(module, f"import {module}", binding.place))
    return conf


def refuse_missing() -> None:
    """Within ``applied()``: raise ``UserError`` if the conf records an object that cannot be had."""
    _, _, missing = _applied[-1] if _applied else (None, None, [])
    for each in missing:
        each()


def bindings_of(conf: Conf) -> list[Binding]:
    return list(conf._bindings.values())


def redacted_bindings(conf: Conf) -> dict[str, Binding]:
    """By key, as they may be written down or sent."""
    literals = redacted_settings({key: each.value for key, each in conf._bindings.items()})
    return {key: dataclasses.replace(each, value=literals[key]) for key, each in conf._bindings.items()}


def refuse_unused(conf: Conf) -> list[Binding]:
    """Within ``applied()``, once the trainer is built: see ``checking.refuse_unused``."""
    return checking.refuse_unused(checking.unused(bindings_of(conf), conf._replaced), bindings_of(conf))
