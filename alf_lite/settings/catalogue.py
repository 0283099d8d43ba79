"""What the packaged confs are for, and what a conf sets."""

import contextlib
import itertools
import textwrap
from collections.abc import Iterator
from pathlib import Path

from alf_lite.checks.errors import UserError
from alf_lite.settings import reading
from alf_lite.settings.checking import configurable
from alf_lite.settings.conf import Conf, bindings_of
from alf_lite.settings.parameters import parameters_of, written_default

# The comment that opens a conf starts with these words if the conf is only a part of others.
_FRAGMENT = "A fragment"
# The trainer gives these.
_GIVEN = ("observation_spec", "action_spec", "reward_spec", "env", "config", "batch_size", "share")


def description_of(conf: Path) -> list[str]:
    """The lines of the comment that it opens with."""
    lines = conf.read_text(encoding="utf-8").splitlines()
    return [line.lstrip("# ") for line in itertools.takewhile(lambda line: line.startswith("#"), lines)]


def listing() -> str:
    """Each packaged conf with its first line, and the fragments last."""
    firsts = {path.stem: description_of(path)[0] for path in reading.PACKAGED.glob("*.gin")}
    width, names = max(map(len, firsts)), sorted(firsts, key=lambda name: (firsts[name].startswith(_FRAGMENT), name))
    return "\n".join(f"{name:{width}}  {firsts[name]}" for name in names)


def refuse_fragment(name: str, conf: Conf) -> None:
    """If the conf has no algorithm because it is a packaged fragment, say what it goes with."""
    with contextlib.suppress(OSError):
        lines = description_of(reading.PACKAGED / f"{Path(name).stem}.gin")
        if lines[0].startswith(_FRAGMENT) and not conf.get("TrainerConfig.algorithm_ctor"):
            raise UserError(f"{Path(name).stem} cannot run alone. {' '.join(lines)}")


def settings_in(conf: Conf) -> Iterator[str]:
    """A conf's bindings with their meanings, and as comments the defaults of all else that it names."""
    with conf.applied():
        bindings = {each.key: each for each in bindings_of(conf)}
        named = (
            each.target for own in bindings.values() for each in reading.references_in(own.value) if each.text[0] == "@"
        )
        for target in dict.fromkeys([*(each.target for each in bindings.values() if each.parameter), *named]):
            selector = target.rpartition("/")[2]
            for name, parameter in parameters_of(configurable(selector, target).wrapped)[0].items():
                binding = bindings.pop(f"{target}.{name}", None)
                if binding or (name not in _GIVEN and written_default(parameter.default) != "required"):
                    yield from _entry(
                        str(binding or f"# {target}.{name}: by default {written_default(parameter.default)}"),
                        parameter.meaning,
                    )
            yield ""
        yield from map(str, bindings.values())


def _entry(line: str, meaning: str) -> list[str]:
    return [line, *textwrap.wrap(meaning.replace("``", ""), 100, initial_indent="#     ", subsequent_indent="#     ")]
