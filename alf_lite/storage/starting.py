"""``start_from``: a new run takes what fits of another run's weights."""

import collections
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from alf_lite.config.conf import Conf, bindings_of
from alf_lite.config.trainer_config import CONFIG_FILE, run_at
from alf_lite.errors import UserError, did_you_mean
from alf_lite.networks import TargetNetwork
from alf_lite.storage.checkpointer import Checkpointer
from alf_lite.storage.migrations import stored_conf
from alf_lite.storage.run_folder import checkpoint_dir
from alf_lite.storage.weights import conf_file

# An algorithm keeps its parts' names inside a wrapper.
_PART = re.compile(r"(?:inner\.)*(data_transformer\.stages\.\d+|[^.]+)(.*)")
_TRANSFORMERS, _OF_REWARDS = "data_transformer.", {".moments.count", ".moments.mean", ".moments.variance"}
_OF_COSTS = ".integrals"
# These change what a network computes, and leave no sign in its weights.
_UNSEEN_SETTINGS = {"activation": "relu", "last_activation": None, "squash": False, "clipping": 5.0}

#: For the rest of each name after its part's: the whole name, and the value.
_Part = dict[str, tuple[str, Any]]
_log = logging.getLogger(__name__)


class _Saved:
    """Takes a checkpoint's weights, whatever their names."""

    def __init__(self, algorithm: nn.Module) -> None:
        self._algorithm, self.state = algorithm, dict[str, Any]()

    def modules(self) -> Iterable[nn.Module]:
        return self._algorithm.modules()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state


def start_from(path: str, algorithm: nn.Module, conf: Conf) -> None:
    """``path`` is a run, or its one checkpoint or ``best`` folder. ``conf`` is that of the new run."""
    if not (source := run_at(path)).is_dir():
        hint = did_you_mean(str(source), map(str, source.parent.glob("*/")))
        raise UserError(f"TrainerConfig.init_from names {source}, which is no folder.{hint}")
    if match := re.fullmatch(r"ckpt-(\d+)", source.name):
        folder, wanted = source.parent, match[1]
    else:
        folder, wanted = source if Checkpointer(source).has_checkpoint() else checkpoint_dir(source), "latest"
    step = Checkpointer(folder, algorithm=(saved := _Saved(algorithm))).load(wanted, (), False, False)
    if not _misfit(
        *({name: (name, each) for name, each in state.items()} for state in (saved.state, algorithm.state_dict()))
    ):
        algorithm.load_state_dict(saved.state)
        return _log.info("init_from: took all weights and statistics of %s.", source)
    _refuse_other_functions(folder, step, conf)
    _take_parts(source, saved.state, algorithm)


def _take_parts(source: Path, saved: dict[str, Any], algorithm: nn.Module) -> None:
    theirs, ours = _parts_of(saved), _parts_of(state := algorithm.state_dict())
    misfits = {name: _misfit(theirs.get(name, {}), part) for name, part in ours.items()}
    for name in (name for name in {**ours, **theirs} if name.startswith("observation")):
        if misfit := _misfit(theirs.get(name, {}), ours.get(name, {})):
            remedy = "Give this run the same TrainerConfig.data_transformer_ctor."
            raise UserError(f"the networks of {source} read other inputs: {misfit}. {remedy}")
    trained = {name for name, each in algorithm.named_parameters() if each.requires_grad and each.numel() > 1}
    networks = [name for name, part in ours.items() if any(whole in trained for whole, _ in part.values())]
    # The others read the encoder's features, so they mean nothing without it.
    if problem := _misfit(theirs.get("encoder", {}), ours.get("encoder", {})) or (
        all(map(misfits.get, networks)) and next(filter(None, misfits.values()))
    ):
        remedy = "Give this run the same networks, or learn from its actions with the conf 'distill'."
        raise UserError(f"no network of {source} fits this conf and environment: {problem}. {remedy}")
    taken = [
        name
        for name in ours
        if not misfits[name] and (name in networks or name.startswith(("observation", "reward", "encoder")))
    ]
    algorithm.load_state_dict(
        state | {whole: theirs[name][rest][1] for name in taken for rest, (whole, _) in ours[name].items()}
    )
    for target in [each for each in algorithm.modules() if isinstance(each, TargetNetwork)]:
        target.catch_up()
    left = [f"{name} ({misfits[name]})" if name in theirs else name for name in networks if name not in taken]
    _log.warning(
        "init_from: took %s from %s.%s",
        ", ".join(taken),
        source,
        f" These start afresh: {'; '.join(left)}." * bool(left),
    )


def _parts_of(state: dict[str, Any]) -> dict[str, _Part]:
    """By the name of the algorithm's attribute. A transformer's is by what it works on, since its place may differ."""
    parts: dict[str, _Part] = collections.defaultdict(dict)
    for name, value in state.items():
        part, rest = _PART.fullmatch(name).groups()  # type: ignore[union-attr]
        parts[part][rest] = name, value
    stages = [parts.pop(name) for name in [*parts] if name.startswith(_TRANSFORMERS)]
    stages = [each for each in stages if _OF_COSTS not in each]
    named = (
        {"reward statistics": rewards[0]}
        if (rewards := [each for each in stages if each.keys() == _OF_REWARDS])
        else {}
    )
    others = [each for each in stages if each.keys() != _OF_REWARDS]
    return (
        named
        | {f"observation statistics{f' {place + 1}' * bool(place)}": each for place, each in enumerate(others)}
        | parts
    )


def _misfit(theirs: _Part, ours: _Part) -> str:
    """The first tensor whose shape differs, if one does."""
    for rest, (name, _) in (ours | theirs).items():
        there, here = (
            tuple(getattr(each[rest][1], "shape", ())) if rest in each else "absent" for each in (theirs, ours)
        )
        if there != here:
            return f"{name} is {there} there and {here} here"
    return ""


def _refuse_other_functions(folder: Path, step: int, conf: Conf) -> None:
    """The other run's conf is read as text, and is not applied."""

    def unseen(each: Conf) -> dict[str, Any]:
        values = {binding.key: each.get(binding.key) for binding in bindings_of(each)}
        return {
            key: value for key, value in values.items() if _UNSEEN_SETTINGS.get(key.rpartition(".")[2], value) != value
        }

    if (root := next((each for each in folder.absolute().parents[:2] if (each / CONFIG_FILE).is_file()), None)) is None:
        raise UserError(f"only a part of {folder} fits, and its run's {CONFIG_FILE} must say what that computes.")
    theirs, ours = unseen(stored_conf(conf_file(root, step))), unseen(conf)
    for key in (key for key in {**ours, **theirs} if theirs.get(key) != ours.get(key)):
        wanted = theirs.get(key, _UNSEEN_SETTINGS[key.rpartition(".")[2]])
        raise UserError(f"the networks of {root} would compute something else in this run. Set {key} = {wanted!r}.")
