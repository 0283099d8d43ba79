"""MkDocs hooks: the README and the changelog as pages, the API reference, and a page for each file that is linked."""

import inspect
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

import alf_lite
from alf_lite.config.parameters import meanings_of, parameters_of, written_default

ROOT = Path(__file__).parent.parent
_LINK = re.compile(r"(?<=\]\()(?!https?:|#)([^)#]+)")


def public(name: str = "alf_lite", value: Any = alf_lite, seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Each exported class and function once, under its shortest name."""
    seen = set() if seen is None else seen
    members = [(f"{name}.{member}", getattr(value, member)) for member in value.__all__]
    for path, member in sorted(members, key=lambda pair: inspect.ismodule(pair[1])):
        if inspect.ismodule(member):
            yield from public(path, member, seen)
        elif getattr(member, "__module__", "").startswith("alf_lite") and callable(member) and id(member) not in seen:
            seen.add(id(member))
            yield path, member


def reference() -> str:
    """A heading for each package, and under it a line for each name, which mkdocstrings fills in."""
    parts = ["# API reference"]
    for package, paths in itertools.groupby((path for path, _ in public()), lambda path: path.rpartition(".")[0]):
        parts += [f"## {package}", *(f"::: {path}" for path in paths)]
    return "\n\n".join(parts) + "\n"


class AllParameters(griffe.Extension):
    """Lists the parameters that a class passes on through ``**kwargs`` too, and reads ``a, b: meaning`` as two."""

    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        for path, member in public():
            documented = pkg.modules_collection[path]
            self._explain(documented, member)
            for name, method in documented.functions.items() if documented.is_class else ():
                if not name.startswith("_") and meanings_of(getattr(member, name)):
                    self._explain(method, getattr(member, name))

    def _explain(self, documented: Any, target: Any) -> None:
        owners = [documented, *documented.mro()] if documented.is_class else [documented]
        annotations = {each.name: each.annotation for owner in reversed(owners) for each in owner.parameters}
        meanings, parameters = meanings_of(target), parameters_of(target)[0]
        if hasattr(target, "_fields"):
            parameters = inspect.signature(target).parameters
        entries = [
            griffe.DocstringParameter(
                name,
                description=meanings.get(name, ""),
                annotation=annotations.get(name) or "Any",
                value=None if each.default is each.empty else written_default(each.default),
            )
            for name, each in parameters.items()
            if name != "self"
        ]
        docstring = documented.docstring = documented.docstring or griffe.Docstring("")
        sections = docstring.parse("google", warnings=False)
        docstring.parsed = [each for each in sections if not isinstance(each, griffe.DocstringSectionParameters)]
        if entries:
            docstring.parsed.append(griffe.DocstringSectionParameters(entries))


def on_files(files: Files, config: Any) -> Files:
    pages = {"index.md": ROOT / "README.md", "changelog.md": ROOT / "CHANGELOG.md"}
    pages |= {each.name: each for each in sorted(ROOT.glob("docs/*.md"))}
    names = {page: name for name, page in pages.items()}
    made = {"reference.md": reference()}

    def relinked(match: re.Match[str], page: Path) -> str:
        target = Path(os.path.normpath(page.parent / match[0]))
        if target.is_relative_to(ROOT / "docs") or not target.exists():  # MkDocs reports one that is missing.
            return os.path.relpath(target, ROOT / "docs")
        if target in names:
            return names[target]
        name = target.relative_to(ROOT).as_posix()
        text = "\n".join(sorted(os.listdir(target))) if target.is_dir() else target.read_text(encoding="utf-8")
        made[f"source/{name}.md"] = f"# {name}\n\n````text\n{text}\n````\n"
        return f"source/{name}.md"

    for name, page in pages.items():
        made[name] = _LINK.sub(lambda match, page=page: relinked(match, page), page.read_text(encoding="utf-8"))
    kept = [each for each in files if each.src_uri not in made]
    return Files([*kept, *(File.generated(config, name, content=text) for name, text in made.items())])
