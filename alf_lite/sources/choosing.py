"""From a config and what an algorithm declares to its source of batches."""

from collections.abc import Sequence
from typing import Any

from alf_lite.checks.errors import UserError, did_you_mean
from alf_lite.settings.trainer_config import TrainerConfig
from alf_lite.sources import limits
from alf_lite.sources.base import BatchSource
from alf_lite.sources.epochs import Epochs
from alf_lite.sources.sampled import Dataset, Replay, WholeBuffer

SOURCES: dict[str, type[BatchSource]] = {
    "unroll": BatchSource,
    "epochs": Epochs,
    "buffer": WholeBuffer,
    "replay": Replay,
    "dataset": Dataset,
}
#: The settings that only some sources read.
_READ_BY = {
    "priority_replay": ("replay",),
    "demonstrations": ("replay",),
    "hindsight": ("replay", "dataset"),
    "dataset": ("dataset",),
}
#: The same, for those that size, place or pace replay. Mixed policies share them, and each takes what it reads.
_OF_REPLAY = {
    "replay_buffer_length": ("replay", "buffer", "dataset"),
    "replay_device": ("replay", "buffer", "dataset"),
    "max_replay_ratio": ("replay",),
}


def source_for(algorithm: Any, config: TrainerConfig, env: Any) -> BatchSource:
    """Refuses a source that the algorithm cannot learn from, and settings that the source would ignore."""
    declared = algorithm.batch_sources()
    name = _name_in(config, algorithm.is_on_policy())
    for own in (*declared, name):
        if callable(own):
            return own(algorithm, config, env)
    if name not in SOURCES:
        raise UserError(
            f"TrainerConfig.batch_source must be a BatchSource class or one of {list(SOURCES)}, not {name!r}."
            f"{did_you_mean(str(name), SOURCES)}"
        )
    learns_from = f"{algorithm.name} learns from {' or '.join(map(repr, declared))}"
    if name not in declared:
        raise UserError(f"{learns_from}, but TrainerConfig asks for {name!r}.")
    for option, readers in (_READ_BY | _OF_REPLAY).items():
        is_ignored = (getattr(config, option) or _default(option)) != _default(option) and name not in readers
        if is_ignored and not (option in _OF_REPLAY and limits.began_without_these_limits(config)):
            remedy = f"Set TrainerConfig.batch_source = {readers[0]!r}" if readers[0] in declared else learns_from
            raise UserError(
                f"TrainerConfig.{option} needs batches from {readers[0]!r}, not {name!r}. {remedy}"
                f"{', or' if readers[0] in declared else ', so'} leave {option} at {_default(option)}."
            )
    limits.check(SOURCES[name], algorithm, config, env)
    return SOURCES[name](algorithm, config, env)


def share_replay_settings(policies: Sequence[Any]) -> None:
    """Of policies that inherit one config, those that do not read a setting leave it to those that do."""
    names = [_name_in(policy.config, policy.is_on_policy()) for policy in policies]
    for option, readers in _OF_REPLAY.items():
        for policy, name in zip(policies, names, strict=True):
            if name in SOURCES and name not in readers and any(each in readers for each in names):
                setattr(policy.config, option, _default(option))


def _default(option: str) -> Any:
    return TrainerConfig.__dataclass_fields__[option].default


def _name_in(config: TrainerConfig, on_policy: bool) -> Any:
    if config.batch_source or config.dataset:
        return next(
            (name for name, kind in SOURCES.items() if kind is config.batch_source), config.batch_source or "dataset"
        )
    if on_policy:
        return "unroll"
    if config.whole_replay_buffer_training:
        return "epochs" if config.clear_replay_buffer else "buffer"
    return "replay"
