"""What earlier releases stored, in today's terms: names that have moved, settings that have gone, and versions.

A class or function is found by its name wherever it lies now, so moving one needs no change here.
"""

import collections
import contextlib
import dataclasses
import difflib
import functools
import pkgutil
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from alf_lite import nest
from alf_lite.config import reading, values
from alf_lite.config.arguments import public_module
from alf_lite.config.checking import modules_meant
from alf_lite.config.conf import Conf, conf_from_run, our_configurables
from alf_lite.config.reading import Binding, Import, Reference, Statement
from alf_lite.config.trainer_config import CONFIG_FILE, TASK_KEYS
from alf_lite.config.trust import is_signed
from alf_lite.errors import UserError

#: Of checkpoints. docs/run-folder.md says how the versions differ.
FORMAT_VERSION = 2

# A stored conf has no say in the first two, and the others have gone.
_IGNORED = ("TrainerConfig.root_dir", "TrainerConfig.trust", "TrainerConfig.num_envs")
# The first two releases had the name of a configurable's file in its full name, as in ``ppo.PPOAlgorithm``.
_FILES_IN_NAMES = """
    actor_critic actors agent ars atari collectors combiners config cql create critics crossq curiosity ddpg digits
    architecture_search distillation dqn encoding from_torch hindsight impala iql latent_model multi_agent muzero
    observations online policy_only ppo pqn projections random_policy retro rewards rules sac search self_play sweep
    symmetry td3_bc tdmpc2 temporal_difference tqc trac trackers trpo wire
"""
# The commands look for the bindings of these under their short names.
_SHORT_NAMES = ("TrainerConfig", "create_environment", "Collectors", "Sweep")
# The keys of these dicts are the names of bindings.
_KEYED_BY_BINDINGS = ("Sweep.space", "Sweep.start", "OnlineTuneEnv.controls")
_PACKAGE = Path(__file__).parent.parent


def stored_conf(file: str | Path, params: Sequence[str] = (), trust: bool = False) -> Conf:
    """A run folder's conf. Unless this user wrote it, ``applied()`` refuses any code that it names but ours.

    Args:
        file: such as ``runs/a/config.gin``.
        params: the user's own further bindings, each as its text.
        trust: let it import and call whatever it names, also from its own folder.
    """
    folder, *written = reading.read_file(Path(file))
    # The signature is of the names as they were written. Trust is judged by those that they have become.
    is_foreign = not (trust or is_signed(written))
    statements = [*[folder] * trust, *_translated(written)]
    keys = {each.key for each in statements if isinstance(each, Binding)} - {"TrainerConfig.dataset"}
    if keys.isdisjoint(TASK_KEYS):  # Runs that record no environment had this one by default.
        statements.append(Binding("", "create_environment", "env_name", "CartPole-v1", str(file)))
    return conf_from_run(statements, Path(file).parent, is_foreign, params)


def conf_in(root_dir: Path | None) -> Conf | None:
    """The stored conf of a folder that has one."""
    return stored_conf(root_dir / CONFIG_FILE) if root_dir and (root_dir / CONFIG_FILE).is_file() else None


def current_name(value: Any) -> Any:
    """``alf_lite.module:Name``, as a record or an environment id has it, after any move. Other values stay."""
    if not (isinstance(value, str) and (match := re.fullmatch(r"(alf_lite(?:\.\w+)+):([\w/-]+)((?:\.\w+)*)", value))):
        return value
    module, name, attributes = match.groups()
    if home := _new_home(module, name):
        moved = f"{home}:{name}"
        with contextlib.suppress(ImportError, UserError):  # Its module may need an extra.
            moved = values.importable_name(pkgutil.resolve_name(moved)) or moved
        return moved + attributes
    # Our own ids need no module.
    return name + attributes if _has_gone(module) and not name.isidentifier() else value


def _translated(statements: Sequence[Statement]) -> Iterator[Statement]:
    imports = {each.module for each in statements if isinstance(each, Import)}

    def leaf(value: Any) -> Any:
        if isinstance(value, Reference) and not value.is_macro:
            return value.renamed(_current_selector(value.selector, imports))
        return current_name(value)

    def key(name: Any) -> Any:
        """``scope/selector.parameter``."""
        match = re.fullmatch(r"(.*/)?([\w.]+)(\.\w+)", str(name))
        return f"{match[1] or ''}{_current_selector(match[2], imports)}{match[3]}" if match else name

    for each in statements:
        if isinstance(each, Import) and _has_gone(each.module):
            yield Import("alf_lite", "import alf_lite", each.place)  # What it gave is now named in full.
        elif not isinstance(each, Binding):
            yield each
        else:
            selector = _current_selector(each.selector, imports) if each.parameter else each.selector
            setting = f"{selector.rpartition('.')[2]}.{each.parameter}"
            value = nest.map_structure(leaf, each.value)
            if setting in _KEYED_BY_BINDINGS and isinstance(value, dict):
                value = {key(name): item for name, item in value.items()}
            if setting not in _IGNORED:
                yield dataclasses.replace(each, selector=selector, value=value)


def _current_selector(selector: str, imports: set[str]) -> str:
    """One that can mean a module of the user's is left alone."""
    prefix, _, name = selector.rpartition(".")
    modules = modules_meant(prefix, imports)
    homes = [home for module in modules if (home := _new_home(module, name))]
    has_file = prefix.rpartition(".")[2] in _FILES_IN_NAMES.split() and all(map(_is_ours, modules))
    if (has_file or homes) and (entry := our_configurables().get(name)):
        # A name in full keeps ours apart from one of the user's.
        return entry.selector if prefix and name not in _SHORT_NAMES else name
    return f"{homes[0]}.{name}" if homes else selector


def _new_home(module: str, name: str) -> str | None:
    """The module that defines what an earlier one of ours did; of several, the nearest. Public names stay."""
    if not _is_ours(module) or (module == public_module(module) and not _has_gone(module)):
        return None
    homes = _definitions().get(name, [])
    return difflib.get_close_matches(module, homes, n=1, cutoff=0)[0] if homes and module not in homes else None


def _is_ours(module: str) -> bool:
    return module.startswith("alf_lite.")


def _has_gone(module: str) -> bool:
    return _is_ours(module) and module not in _modules()


@functools.cache
def _modules() -> dict[str, Path]:
    paths = {path: path.relative_to(_PACKAGE.parent).with_suffix("") for path in sorted(_PACKAGE.rglob("*.py"))}
    return {".".join(relative.parts).removesuffix(".__init__"): path for path, relative in paths.items()}


@functools.cache
def _definitions() -> dict[str, list[str]]:
    """The modules that define each class and function. They are read as text, since some need extras to import."""
    found = collections.defaultdict(list)
    for module, path in _modules().items():
        for name in re.findall(r"^(?:class|def) (\w+)", path.read_text(encoding="utf-8"), re.MULTILINE):
            found[name].append(module)
    return found


def marked_model_version(modules: Iterable[Any]) -> int | None:
    """The one that built these modules, or ``None`` if version 1 would have built them as the later ones do."""
    inner = (each for module in modules for each in getattr(module, "modules", list)())
    marks = (getattr(each, "model_version", None) for each in inner)
    return min((mark for mark in marks if isinstance(mark, int)), default=None)


def check_versions(path: Path, format_version: int, model_version: int, modules: Iterable[Any]) -> None:
    """Refuse a checkpoint's file of those versions, if it cannot be read or means something else to ``modules``."""
    if format_version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {format_version}; this alf_lite reads up to {FORMAT_VERSION}. Upgrade it."
        )
    if (own := marked_model_version(modules)) and (own == 1) != (model_version == 1):
        raise UserError(
            f"{path} was trained under model version {model_version}, which builds these networks differently. To "
            f"build them as it did, set TrainerConfig.model_version = {model_version}."
        )
