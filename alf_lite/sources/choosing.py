"""Choose an algorithm's source of batches, and refuse the settings that the source cannot train with."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

from torch import nn

from alf_lite import nest
from alf_lite.config import conf
from alf_lite.config.checking import is_packaged
from alf_lite.config.trainer_config import TrainerConfig, changed, num_collectors
from alf_lite.context import model_version_of
from alf_lite.errors import UserError, did_you_mean
from alf_lite.networks import state_spec_of
from alf_lite.replay.buffer import check_buffer_fits
from alf_lite.sources.base import BatchSource, Trainable, Window
from alf_lite.sources.epochs import Epochs
from alf_lite.sources.replay import Dataset, Replay, WholeBuffer
from alf_lite.sources.stores import replay_device_of, shards_of
from alf_lite.system.machine import check_fits

SOURCES: dict[str, type[BatchSource]] = {
    "unroll": BatchSource,
    "epochs": Epochs,
    "buffer": WholeBuffer,
    "replay": Replay,
    "dataset": Dataset,
}
_CUT_BATCHES = "epochs", "buffer", "replay", "dataset"
_CHOOSE_THE_SOURCE = "TrainerConfig.algorithm_ctor", "TrainerConfig.batch_source", "TrainerConfig.dataset"
#: The settings that only some sources read.
_READ_BY = {
    **dict.fromkeys(("priority_replay", "initial_restarts"), ("replay",)),
    **dict.fromkeys(("demonstrations", "demonstration_updates", "successful_return"), ("replay",)),
    "hindsight": ("replay", "dataset"),
    "dataset": ("dataset",),
}
#: The same, for those that size, place or pace a source. Mixed policies share them, and each takes what it reads.
_SIZES = {
    "replay_buffer_length": ("replay", "buffer"),
    "replay_device": ("replay", "buffer", "dataset"),
    "max_replay_ratio": ("replay",),
    **dict.fromkeys(("mini_batch_size", "mini_batch_length", "num_updates_per_train_iter"), _CUT_BATCHES),
}
# The tensor objects of one time step of an unroll take at least this much, whatever they hold.
_STEP_BYTES = 2000

_log = logging.getLogger(__name__)


def source_for(algorithm: Trainable, config: TrainerConfig, env: Any) -> BatchSource:
    """Refuses a source that the algorithm cannot learn from, and settings that the source would ignore."""
    declared, name = algorithm.batch_sources(), _name_in(config, algorithm.is_on_policy())
    for own in (*declared, name):
        if callable(own):
            return own(algorithm, config, env)
    if name not in SOURCES:
        known = f"a BatchSource class or one of {list(SOURCES)}"
        raise UserError(f"TrainerConfig.batch_source must be {known}, not {name!r}.{did_you_mean(str(name), SOURCES)}")
    learns_from = f"{algorithm.name} learns from {' or '.join(map(repr, declared))}"
    if name not in declared:
        raise UserError(f"{learns_from}, but TrainerConfig asks for {name!r}.")
    for option, readers in (_READ_BY | _SIZES).items():
        if name not in readers and _is_asked_of(name, option, config):
            remedy = f"Set TrainerConfig.batch_source = {readers[0]!r}, or" if readers[0] in declared else ""
            if (name, option) == ("dataset", "replay_buffer_length"):
                remedy = "Set TrainerConfig.dataset_buffer_length, and"
            problem = f"TrainerConfig.{option} needs batches from {readers[0]!r}, not {name!r}."
            raise UserError(f"{problem} {remedy or f'{learns_from}, so'} leave {option} out.")
    _check_limits(SOURCES[name], config, env)
    _check_sizes(SOURCES[name], algorithm, config, env)
    return SOURCES[name](algorithm, config, env)


def share_replay_settings(policies: Sequence[Any]) -> None:
    """Of policies that inherit one config, those that do not read a setting leave it to those that do."""
    names = [_name_in(policy.config, policy.is_on_policy()) for policy in policies]
    for option, readers in _SIZES.items():
        for policy, name in zip(policies, names, strict=True):
            if name in SOURCES and name not in readers and any(each in readers for each in names):
                setattr(policy.config, option, _default(option))


def _name_in(config: TrainerConfig, on_policy: bool) -> Any:
    if config.batch_source:
        return next((name for name, kind in SOURCES.items() if kind is config.batch_source), config.batch_source)
    if config.dataset or on_policy:
        return "dataset" if config.dataset else "unroll"
    if config.whole_replay_buffer_training:
        return "epochs" if config.clear_replay_buffer else "buffer"
    return "replay"


def _is_asked_of(source: str, option: str, config: TrainerConfig) -> bool:
    """Whether a setting that the source does not read asks for something that it does not do."""
    value, default = getattr(config, option), _default(option)
    if (value or default) == default or (option, value) == ("num_updates_per_train_iter", 1):
        return False
    is_common = _SIZES.get(option) is _CUT_BATCHES or (source, option) == ("dataset", "replay_buffer_length")
    if is_common and not _is_meant_for_this_source(f"TrainerConfig.{option}"):
        return False
    return option in _READ_BY or not _predates_the_limits(config)


def _is_meant_for_this_source(key: str) -> bool:
    """Whether the user has bound it, and not in a file for a source that a later file or argument has replaced."""
    from_it_on = list(itertools.dropwhile(lambda each: each.key != key, conf.bindings_of(conf.in_force())))
    if not from_it_on or (own := from_it_on[0]).is_stored or is_packaged(own):
        return False
    files = {each.place.rpartition(" line ")[0] for each in from_it_on if each.key in _CHOOSE_THE_SOURCE}
    return not own.is_from_a_file or files <= {own.place.rpartition(" line ")[0]}


def _default(option: str) -> Any:
    return TrainerConfig.__dataclass_fields__[option].default


def _predates_the_limits(config: TrainerConfig) -> bool:
    """Whether this resumes a run from before model version 3, which must go on with the settings that it has."""
    return model_version_of(changed(config, init_from=None)) < 3


def _check_limits(kind: type[BatchSource], config: TrainerConfig, env: Any) -> None:
    if config.data_parallel and config.complete_episodes and kind is not BatchSource:
        raise UserError("several learners cannot run epochs over complete_episodes, whose lengths differ.")
    if kind is WholeBuffer and config.collectors:
        raise UserError("collectors cannot fill a buffer that is trained on whole and never cleared.")
    if kind is Dataset:
        if not config.dataset or config.collectors:
            raise UserError("training on a dataset needs a path as TrainerConfig.dataset, and no collectors.")
        if config.num_env_steps and not (config.num_iterations or config.max_seconds):
            raise UserError("a dataset takes no environment steps. Set TrainerConfig.num_iterations or max_seconds.")
        return
    problem = f"TrainerConfig.initial_collect_steps is {config.initial_collect_steps:,}, so no update would come within"
    if 0 < config.num_env_steps < config.initial_collect_steps:
        raise UserError(f"{problem} num_env_steps = {config.num_env_steps:,}. Lower the one, or raise the other.")
    is_known = kind.keeps_steps and not (config.collectors or config.data_parallel or config.complete_episodes)
    if is_known and 0 < config.num_iterations * config.unroll_length * env.batch_size < config.initial_collect_steps:
        _log.warning("%s num_iterations = %d.", problem, config.num_iterations)


def _check_sizes(kind: type[BatchSource], algorithm: Trainable, config: TrainerConfig, env: Any) -> None:
    """These are lower bounds: only observations and actions are counted."""
    specs = nest.flatten((algorithm.data_transformer.stored_spec(env.observation_spec()), [env.action_spec()] * 2))
    step_bytes, device = sum(spec.numel * spec.dtype.itemsize for spec in specs), algorithm.device
    if kind in (Replay, WholeBuffer):
        steps = env.batch_size * shards_of(config)[0] * config.replay_buffer_length
        check_buffer_fits(steps, step_bytes, replay_device_of(config, device))
    steps = max(config.unroll_length * env.batch_size, 0 if kind.keeps_steps else config.initial_collect_steps)
    remedy = "Lower TrainerConfig.unroll_length or initial_collect_steps."
    check_fits("an unroll", steps, step_bytes + _STEP_BYTES // env.batch_size, device, remedy)
    if kind is not BatchSource:
        width = env.batch_size * num_collectors(config)
        window, size = Window.of(config, algorithm), config.mini_batch_size or width
        if window.burn_in + window.length == 1 and _is_recurrent(algorithm) and not _predates_the_limits(config):
            raise UserError(
                f"{algorithm.name} has recurrent state, which sequences of one step cannot train. Raise "
                "TrainerConfig.mini_batch_length, for example to 8, and lower mini_batch_size by that factor."
            )
        if issubclass(kind, Epochs):  # Epochs cut their minibatches from what there is.
            window, size = window._replace(length=min(window.length, config.unroll_length)), min(size, width)
        remedy = "Lower TrainerConfig.mini_batch_size, mini_batch_length or burn_in_length."
        check_fits("a minibatch", size * window.rows, step_bytes, device, remedy)


def _is_recurrent(algorithm: Trainable) -> bool:
    """State that no weights produce, such as a counter, needs no training."""
    cells, modules = (nn.RNNBase, nn.RNNCellBase), algorithm.modules()
    stateful = (each for each in modules if isinstance(each, cells) or not nest.is_empty(state_spec_of(each)))
    trains = any(weight.requires_grad for module in stateful for weight in module.parameters())
    return trains and not nest.is_empty(algorithm.train_state_spec)
