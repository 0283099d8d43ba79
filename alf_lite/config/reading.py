"""Read gin text into statements, without importing or binding anything."""

import ast
import dataclasses
import io
import math
import re
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gin import config_parser

from alf_lite.errors import UserError, did_you_mean

PACKAGED = Path(__file__).parent.parent / "confs"
#: The conf of a run that is given none.
DEFAULT_CONF = PACKAGED / "algorithms" / "auto.gin"
GROUPS = ("algorithms", "tasks", "mixins")

_MOST_BYTES, _MOST_FILES, _MOST_DEPTH = 1_000_000, 200, 50
#: How the comment lines start that say something. The first names a folder in which to look for the conf's modules.
IMPORT_PATH, IN_SCRIPT = "# import path: ", "# defined in the script: "
REPLACED, SIGNATURE = "# replaced: ", "# signature: "


@dataclasses.dataclass(frozen=True)
class Reference:
    """``@name``, ``@name()`` or ``%name``, as it was written."""

    text: str

    @property
    def target(self) -> str:
        """The name alone, with its scope."""
        return self.text[1:].removesuffix("()")

    @property
    def is_macro(self) -> bool:
        return self.text.startswith("%")

    @property
    def selector(self) -> str:
        """The name without its scope."""
        return self.target.rpartition("/")[2]

    def renamed(self, selector: str) -> "Reference":
        return Reference(selector.join(self.text.rsplit(self.selector, 1)))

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
    #: It comes from a run folder; and from one that this user has neither written nor said that they trust.
    is_stored: bool = dataclasses.field(default=False, compare=False)
    is_foreign: bool = dataclasses.field(default=False, compare=False)
    #: A number in it such as ``20.000``, which many people write for twenty thousand.
    ambiguous: str = dataclasses.field(default="", compare=False)

    @property
    def target(self) -> str:
        return f"{self.scope}/{self.selector}" if self.scope else self.selector

    @property
    def key(self) -> str:
        return f"{self.target}.{self.parameter}" if self.parameter else self.target

    @property
    def selectors(self) -> list[str]:
        """The configurables that it names: the one that it sets, and those in its value."""
        referred = [each.selector for each in references_in(self.value) if not each.is_macro]
        return [self.selector, *referred] if self.parameter else referred

    @property
    def is_from_a_file(self) -> bool:
        return self.place.rpartition(" line ")[2].isdecimal()

    def __str__(self) -> str:
        return f"{self.key} = {written(self.value)}"


@dataclasses.dataclass(frozen=True)
class Import:
    module: str
    text: str
    place: str
    is_foreign: bool = False


class InScript(NamedTuple):
    """Names a configurable which the training script itself defined."""

    name: str


class Replaced(NamedTuple):
    """Names a binding which only an overridden value needed, so that it is idle by no mistake."""

    key: str


class Signature(NamedTuple):
    """Shows who wrote a run's conf."""

    digest: str


Statement = Binding | Import | InScript | Replaced | Signature | Path
_COMMENTS: dict[str, Callable[[str], Statement]] = {
    IMPORT_PATH: lambda text: Path(ast.literal_eval(text)),
    IN_SCRIPT: InScript,
    REPLACED: Replaced,
    SIGNATURE: Signature,
}
_COMMENT = re.compile(f"^({'|'.join(_COMMENTS)})(.*)", re.MULTILINE)


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(f"@{scoped_configurable_name}{'()' * evaluate}")

    def macro(self, macro_name: str) -> Reference:
        return Reference(f"%{macro_name}")


def packaged_confs() -> dict[str, Path]:
    """Each by its name, whichever folder it lies in."""
    return {path.stem: path for path in sorted(PACKAGED.rglob("*.gin"))}


def find_conf(name: str, folder: Path = Path()) -> Path:
    """The file ``name`` in ``folder``, else the packaged conf of that name; ``.gin`` may be left out."""
    path = Path(name).expanduser()
    places = [folder / path]
    if path.parent.name == "confs":
        places += [folder / path.parent / group / path.name for group in GROUPS]
    if str(path.parent) in (".", "confs", *(f"confs/{group}" for group in GROUPS)):
        places += [PACKAGED / group / path.name for group in ("", *GROUPS)]
    for place in places:
        for candidate in (place, Path(f"{place}.gin")):
            if candidate.is_file():
                return candidate
    hint = did_you_mean(path.stem, packaged_confs())
    raise UserError(f"no conf {name!r}: it is neither a file nor a packaged conf.{hint}")


def read_file(path: Path) -> list[Statement]:
    """The statements of a file and its includes; a ``Path`` is a folder in which to look for modules."""
    return list(_Reader().file(path, ()))


def read_text(text: str, source: str) -> list[Statement]:
    return list(_Reader().text(text, source, None, ()))


class _Reader:
    def __init__(self) -> None:
        self._files = self._bytes = 0

    def file(self, path: Path, including: tuple[Path, ...]) -> Iterator[Statement]:
        if path.resolve() in including:
            raise UserError(f"{path} includes itself.")
        self._files, self._bytes = self._files + 1, self._bytes + path.stat().st_size
        if self._bytes > _MOST_BYTES or self._files > _MOST_FILES:
            limits = f"{_MOST_BYTES:,} bytes in {_MOST_FILES} files"
            raise UserError(f"{path} is not a conf: with all includes, it is larger than {limits}.")
        # Bytes of another encoding do no harm in a comment, and are refused in a value.
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        if "\0" in text:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
        yield path.parent.resolve()
        yield from self.text(text, str(path), path.parent, (*including, path.resolve()))

    def text(self, text: str, source: str, folder: Path | None, including: tuple[Path, ...]) -> Iterator[Statement]:
        """With a ``folder`` the text is a file's, and places have line numbers."""

        def place(line: int | None) -> str:
            return f"{source} line {line}" if folder and line else source

        try:
            comments = [_COMMENTS[start](rest.strip()) for start, rest in _COMMENT.findall(text)]
            ambiguous = _check_tokens(text + "\n")
            statements = list(config_parser.ConfigParser(text + "\n", _Delegate()))
        except tokenize.TokenError as error:
            raise UserError(f"{source}: a bracket or quote is never closed ({error.args[0]}).") from None
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
            reason = str(getattr(error, "msg", error) or "it cannot be read").splitlines()[0].rstrip(".")[:300]
            if "Unable to parse value" in reason or "malformed node" in reason:
                reason = "cannot read the value. Text needs 'quotes', a class needs @, and a switch is True or False"
            raise UserError(f"{place(getattr(error, 'lineno', None))}: {reason}.") from None
        for statement in statements:
            where = place(line := statement.location.line_num)
            if isinstance(statement, config_parser.IncludeStatement):
                try:
                    included = find_conf(statement.filename, folder or Path())
                except (UserError, OSError, RuntimeError) as error:
                    raise UserError(f"{where}: {error}") from None
                # A file named like the packaged conf that it builds on means that one, not itself.
                if including and included.resolve() == including[-1]:
                    included = packaged_confs().get(included.stem, included)
                yield from self.file(included, including)
            elif isinstance(statement, config_parser.ImportStatement):
                yield Import(statement.module, statement.format(), where)
            elif isinstance(statement, config_parser.BindingStatement):
                _check_value(statement.value, where)
                name = statement.scope, statement.selector, statement.arg_name
                yield Binding(*name, statement.value, where, ambiguous=ambiguous.get(line, ""))
        yield from comments


def _check_tokens(text: str) -> dict[int, str]:
    """Refuse what gin would misread, or refuse without saying why. Returns each statement's ambiguous number."""
    tokens = [each for each in tokenize.generate_tokens(io.StringIO(text).readline) if each.type != tokenize.NL]
    ambiguous, depth, strings, first = dict[int, str](), 0, 0, 0
    for token, after, last in zip(tokens, tokens[1:], [*tokens[2:], tokens[-1]], strict=False):
        first = 0 if token.type == tokenize.NEWLINE else first or token.start[0] * (token.type != tokenize.COMMENT)
        depth += (token.string in ("(", "[", "{")) - (token.string in (")", "]", "}"))
        if token.type != tokenize.COMMENT:
            strings = strings + 1 if token.type == tokenize.STRING else 0
        problem = ""
        if token.type == tokenize.NUMBER:
            if re.fullmatch(r"[1-9]\d{0,2}\.000", token.string):
                ambiguous[first] = token.string
            is_joined = last.type == tokenize.NUMBER and last.start == after.end
            if after.string == "," and is_joined and (not depth or re.match(r"0\d", last.string)):
                problem = "a number takes no comma. Write 0.0003 with a point, and 20000, 20_000 or 2e4"
            elif after.type == tokenize.NUMBER:
                problem = "a number takes no spaces or second point. Write 1000000, 1_000_000 or 1e6"
            elif after.string in ("/", "//", "*", "**", "+", "-", "^", "%"):
                problem = "a conf does no arithmetic. Write the result, such as 0.001 or 1e-3 for 1/1000"
            elif after.type == tokenize.NAME and after.start == token.end:
                problem = "a number takes no unit. Write 1e6 for a million, and 2e4 for 20,000"
        elif token.string == "-" and after.string in ("%", "@", "(", "[", "{"):
            problem = "a conf does no arithmetic, so only a number can follow a minus"
        if depth > _MOST_DEPTH or strings > 1000:
            problem = "this value is nested too deeply, or is in too many pieces"
        if problem:
            raise SyntaxError(problem, (None, token.start[0], token.start[1], token.line))
    return ambiguous


def _check_value(value: Any, place: str) -> None:
    kinds = {"@": str | None, "args": list | tuple, "kwargs": dict}
    for part in parts_of(value):
        if isinstance(part, str) and "\N{REPLACEMENT CHARACTER}" in part:
            raise UserError(f"{place}: this value is not UTF-8 text. Save the file as UTF-8.")
        is_record = isinstance(part, dict) and "@" in part
        if is_record and not all(isinstance(part[key], kind) for key, kind in kinds.items() if key in part):
            raise UserError(f"{place}: a dict with the key '@' records a Python object: its name, args and kwargs.")


def parts_of(value: Any) -> Iterator[Any]:
    """The value itself, and all that lies within it."""
    yield value
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from parts_of(item)


def references_in(value: Any) -> list[Reference]:
    return [each for each in parts_of(value) if isinstance(each, Reference)]


def targets_in(value: Any) -> set[str]:
    return {reference.target for reference in references_in(value)}


def written(value: Any) -> str:
    """``repr``, except that gin can read infinity only as an overflow."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{written(key)}: {written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(written, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return repr(value).replace("inf", "1e999") if isinstance(value, float) and math.isinf(value) else repr(value)
