"""What the packaged confs are for, and what a conf sets."""

import inspect
import itertools
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from alf_lite.config import reading
from alf_lite.config.checking import entry_named
from alf_lite.config.conf import Conf, redacted_bindings
from alf_lite.config.parameters import meanings_of, parameters_of, written_default
from alf_lite.config.reading import written
from alf_lite.errors import UserError

# The trainer gives these.
_GIVEN = ("observation_spec", "action_spec", "reward_spec", "env", "config", "batch_size", "share")


def description_of(conf: Path) -> list[str]:
    """The lines of the comment that it opens with."""
    lines = conf.read_text(encoding="utf-8").splitlines()
    return [line.lstrip("# ") for line in itertools.takewhile(lambda line: line.startswith("#"), lines)]


def listing() -> str:
    """Each packaged conf with its first line: the algorithms, then the tasks, and the mixins last."""
    confs = reading.packaged_confs()
    order = {"algorithms": 0, "mixins": 2}
    names = sorted(confs, key=lambda name: (order.get(confs[name].parent.name, 1), name))
    width = max(map(len, names))
    return "\n".join(f"{name:{width}}  {description_of(confs[name])[0]}" for name in names)


def refuse_mixin(name: str, conf: Conf) -> None:
    """If the conf has no algorithm because it is a packaged mixin, say what it goes with."""
    mixin = reading.PACKAGED / "mixins" / f"{Path(name).stem}.gin"
    if mixin.is_file() and not conf.get("TrainerConfig.algorithm_ctor"):
        raise UserError(f"{mixin.stem} cannot run alone. {' '.join(description_of(mixin))}")


def settings_in(conf: Conf, chosen: Mapping[str, Any]) -> Iterator[str]:
    """A conf's bindings with their meanings, and as comments the values in force of all else that it names.

    Args:
        chosen: what the algorithm has made of ``'auto'`` and the like, by key.
    """
    with conf.applied():
        bindings = redacted_bindings(conf)
        references = (each for own in bindings.values() for each in reading.references_in(own.value))
        named = [each.target for each in references if not each.is_macro]
        targets = [*(each.target for each in bindings.values() if each.parameter), *named]
        kinds = {target: entry_named(target.rpartition("/")[2], target).wrapped for target in targets}
        bases = {base for target in named for base in getattr(kinds[target], "__mro__", ())[1:]}
        for target, kind in kinds.items():
            meanings = meanings_of(kind)
            for name, parameter in parameters_of(kind)[0].items():
                key, default = f"{target}.{name}", written_default(parameter.default)
                here = f"; on this task, {written(chosen[key])}" if key in chosen else ""
                if key in bindings:
                    yield from _entry(f"{bindings[key]}{here.replace('; on', '  # On', 1)}", meanings.get(name, ""))
                elif name not in _GIVEN and default != "required" and (target in named or kind not in bases):
                    owner = next((each for each in _stand_ins(target, name, kinds) if each in bindings), None)
                    value = f"{written(bindings[owner].value)} from {owner}" if owner else f"by default {default}"
                    yield from _entry(f"# {key}: {value}{here}", meanings.get(name, ""))
            yield ""
        yield from (str(each) for each in bindings.values() if not _is_listed(each, kinds))


def _stand_ins(target: str, name: str, kinds: Mapping[str, Any]) -> Iterator[str]:
    """The keys whose values reach that parameter, the strongest first: wider scopes, then base classes."""
    scope = target.rpartition("/")[0]
    for base in getattr(kinds[target], "__mro__", [kinds[target]]):
        for other in sorted((each for each in kinds if kinds[each] is base), key=len, reverse=True):
            if not (wider := other.rpartition("/")[0]) or f"{scope}/".startswith(f"{wider}/"):
                yield f"{other}.{name}"
        if "__init__" in vars(base) and name in inspect.signature(base.__init__).parameters:
            return  # This class passes its own value on.


def _is_listed(binding: reading.Binding, kinds: Mapping[str, Any]) -> bool:
    return bool(binding.parameter) and binding.parameter in parameters_of(kinds[binding.target])[0]


def _entry(line: str, meaning: str) -> list[str]:
    return [line, *textwrap.wrap(meaning.replace("``", ""), 100, initial_indent="#     ", subsequent_indent="#     ")]
