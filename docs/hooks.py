"""MkDocs hooks: the README as the home page, the API reference, and a page for each file that the manual links to."""

import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

import alf_lite
from alf_lite.config.parameters import description_of, parameters_of, written_default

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
    parts, module = ["# API reference"], ""
    for path, member in public():
        if (home := path.rpartition(".")[0]) != module:
            parts.append(f"## {(module := home)}")
        parts += [f"### {path.rpartition('.')[2]}", description_of(member)]
        parameters = parameters_of(member)[0]
        if any(each.meaning for each in parameters.values()):
            rows = [
                f"| `{name}` | `{written_default(each.default)}` | {each.meaning} |"
                for name, each in parameters.items()
            ]
            parts.append("\n".join(["| parameter | default | meaning |", "| --- | --- | --- |", *rows]))
        elif parameters or hasattr(member, "_fields"):
            parts.append(f"It takes {', '.join(f'`{name}`' for name in parameters or member._fields)}.")
        for name, method in vars(member).items() if inspect.isclass(member) else ():
            if inspect.isfunction(method) and method.__doc__ and not name.startswith("_"):
                arguments = ", ".join(list(inspect.signature(method).parameters)[1:])
                parts.append(f"**`{name}({arguments})`**: {description_of(method)}")
    return "\n\n".join(parts) + "\n"


def on_files(files: Files, config: Any) -> Files:
    pages = {"index.md": ROOT / "README.md", **{each.name: each for each in sorted(ROOT.glob("docs/*.md"))}}
    made = {"reference.md": reference()}

    def relinked(match: re.Match[str], page: Path) -> str:
        target = Path(os.path.normpath(page.parent / match[0]))
        if target.is_relative_to(ROOT / "docs") or not target.exists():  # MkDocs reports one that is missing.
            return os.path.relpath(target, ROOT / "docs")
        if target == pages["index.md"]:
            return "index.md"
        name = target.relative_to(ROOT).as_posix()
        text = "\n".join(sorted(os.listdir(target))) if target.is_dir() else target.read_text(encoding="utf-8")
        made[f"source/{name}.md"] = f"# {name}\n\n````text\n{text}\n````\n"
        return f"source/{name}.md"

    for name, page in pages.items():
        made[name] = _LINK.sub(lambda match, page=page: relinked(match, page), page.read_text(encoding="utf-8"))
    kept = [each for each in files if each.src_uri not in made]
    return Files([*kept, *(File.generated(config, name, content=text) for name, text in made.items())])
