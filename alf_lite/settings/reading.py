"""Read gin text into statements, without importing or binding anything."""

import ast
import contextlib
import dataclasses
import filecmp
import math
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gin import config_parser

from alf_lite.checks.errors import UserError, did_you_mean

PACKAGED = Path(__file__).parent.parent / "confs"

_RELEASED = PACKAGED / "released"
_release: list[int] = []
_MOST_BYTES = 1_000_000
#: A comment line that names a folder in which to look for the conf's modules.
IMPORT_PATH = "# import path: "
#: A comment line that names a configurable which the training script itself defined.
IN_SCRIPT = "# defined in the script: "


@dataclasses.dataclass(frozen=True)
class Reference:
    """``@name``, ``@name()`` or ``%name``, as it was written."""

    text: str

    @property
    def target(self) -> str:
        """The name alone, with its scope."""
        return self.text[1:].removesuffix("()")

    def __repr__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class Binding:
    """``scope/selector.parameter = value``; a macro has no parameter."""

    scope: str
    selector: str
    parameter: str
    value: Any
    place: str = dataclasses.field(compare=False)
    #: For a value that was given in Python and is no literal: what gin gets. ``value`` then only records it.
    held: Any = dataclasses.field(default=None, compare=False)

    @property
    def target(self) -> str:
        return f"{self.scope}/{self.selector}" if self.scope else self.selector

    @property
    def key(self) -> str:
        return f"{self.target}.{self.parameter}" if self.parameter else self.target

    def __str__(self) -> str:
        return f"{self.key} = {written(self.value)}"


@dataclasses.dataclass(frozen=True)
class Import:
    module: str
    text: str
    place: str


@dataclasses.dataclass(frozen=True)
class InScript:
    name: str


Statement = Binding | Import | InScript | Path


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(f"@{scoped_configurable_name}{'()' * evaluate}")

    def macro(self, macro_name: str) -> Reference:
        return Reference(f"%{macro_name}")


def find_conf(name: str, folder: Path = Path()) -> Path:
    """The file ``name`` in ``folder``, else the packaged conf of that name; ``.gin`` may be left out."""
    path = Path(name).expanduser()
    places = [folder / path, *([PACKAGED / path.name] if str(path.parent) in (".", "confs") else [])]
    for place in places:
        for candidate in (place, Path(f"{place}.gin")):
            if candidate.is_file():
                return candidate
    hint = did_you_mean(path.stem, (each.stem for each in PACKAGED.glob("*.gin")))
    raise UserError(f"no conf {name!r}: it is neither a file nor a packaged conf.{hint}")


def releases() -> list[int]:
    """Those in which a packaged conf was different, the newest first."""
    return sorted((int(each.name) for each in _RELEASED.iterdir() if each.name.isdecimal()), reverse=True)


@contextlib.contextmanager
def as_released(release: int) -> Iterator[None]:
    """Within the block, packaged confs read as they did in that release."""
    _release.append(release)
    try:
        yield
    finally:
        _release.pop()


def _as_it_was(path: Path) -> Path:
    """A release's folder holds the confs that were changed after it. A clone's ``confs`` counts as packaged."""
    packaged = PACKAGED / path.name
    if not (_release and packaged.is_file() and filecmp.cmp(path, packaged, shallow=False)):
        return path
    copies = (_RELEASED / str(each) / path.name for each in reversed(releases()) if each >= _release[-1])
    return next(filter(Path.is_file, copies), path)


def read_file(path: Path, including: tuple[Path, ...] = ()) -> Iterator[Statement]:
    """The statements of a file and its includes; a ``Path`` is a folder in which to look for modules."""
    if path.resolve() in including:
        raise UserError(f"{path} includes itself.")
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is not a conf: it is larger than {_MOST_BYTES:,} bytes.")
    # Bytes of another encoding do no harm in a comment; read_text refuses them in a value.
    text = _as_it_was(path).read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    yield path.parent.resolve()
    yield from read_text(text, str(path), path.parent, (*including, path.resolve()))


def read_text(
    text: str, source: str, folder: Path | None = None, including: tuple[Path, ...] = ()
) -> Iterator[Statement]:
    """With a ``folder`` the text is a file's, and places have line numbers."""

    def place(line: int | None) -> str:
        return f"{source} line {line}" if folder and line else source

    lines = text.splitlines()
    try:
        yield from (
            Path(ast.literal_eval(line.removeprefix(IMPORT_PATH))) for line in lines if line.startswith(IMPORT_PATH)
        )
        yield from (InScript(line.removeprefix(IN_SCRIPT)) for line in lines if line.startswith(IN_SCRIPT))
        statements = list(config_parser.ConfigParser(text + "\n", _Delegate()))
    except tokenize.TokenError as error:
        raise UserError(f"{source}: a bracket or quote is never closed ({error.args[0]}).") from None
    except (SyntaxError, ValueError, TypeError) as error:
        reason = str(getattr(error, "msg", error)).splitlines()[0].rstrip(".")
        if "Unable to parse value" in reason or "malformed node" in reason:
            reason = "cannot read the value. Text needs 'quotes', a class needs @, and a switch is True or False"
        raise UserError(f"{place(getattr(error, 'lineno', None))}: {reason}.") from None
    for statement in statements:
        where = place(statement.location.line_num)
        if isinstance(statement, config_parser.IncludeStatement):
            try:
                included = find_conf(statement.filename, folder or Path())
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            # A file named like the packaged conf that it builds on means that one, not itself.
            if including and included.resolve() == including[-1] and (PACKAGED / included.name).is_file():
                included = PACKAGED / included.name
            yield from read_file(included, including)
        elif isinstance(statement, config_parser.ImportStatement):
            yield Import(statement.module, statement.format(), where)
        elif isinstance(statement, config_parser.BindingStatement):
            if "\N{REPLACEMENT CHARACTER}" in repr(statement.value):
                raise UserError(f"{where}: this value is not UTF-8 text. Save the file as UTF-8.")
            yield Binding(statement.scope, statement.selector, statement.arg_name, statement.value, where)


def references_in(value: Any) -> Iterator[Reference]:
    if isinstance(value, Reference):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from references_in(item)


def written(value: Any) -> str:
    """``repr``, except that gin can read infinity only as an overflow."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{written(key)}: {written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(written, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return repr(value).replace("inf", "1e999") if isinstance(value, float) and math.isinf(value) else repr(value)
