"""Refuse at start-up the settings that a source cannot train with."""

import logging
from typing import Any

from torch import nn

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.processes.machine import check_fits
from alf_lite.replay.buffer import check_buffer_fits
from alf_lite.runtime.model_version import model_version_of
from alf_lite.settings.trainer_config import TrainerConfig, changed, num_collectors
from alf_lite.sources.base import BatchSource, Window
from alf_lite.sources.epochs import Epochs
from alf_lite.sources.sampled import Dataset, Replay, WholeBuffer
from alf_lite.sources.stores import replay_device_of, shards_of

# The tensor objects of one row of an unroll take at least this much, whatever they hold.
_ROW_BYTES = 2000

_log = logging.getLogger(__name__)


def check(kind: type[BatchSource], algorithm: Any, config: TrainerConfig, env: Any) -> None:
    if config.data_parallel and config.complete_episodes and kind is not BatchSource:
        raise UserError("several learners cannot run epochs over complete_episodes, whose lengths differ.")
    if kind is WholeBuffer and config.collectors:
        raise UserError("collectors cannot fill a buffer that is trained on whole and never cleared.")
    if kind is Dataset:
        if not config.dataset or config.collectors:
            raise UserError("training on a dataset needs a path as TrainerConfig.dataset, and no collectors.")
        if config.num_env_steps and not (config.num_iterations or config.max_seconds):
            raise UserError("a dataset takes no environment steps. Set TrainerConfig.num_iterations or max_seconds.")
    else:
        _check_warm_up(kind, config, env)
    _check_sizes(kind, algorithm, config, env)


def began_without_these_limits(config: TrainerConfig) -> bool:
    """Whether this resumes a run from before model version 3, which must go on with the settings that it has."""
    return model_version_of(changed(config, init_from=None)) < 3


def _is_recurrent(algorithm: Any) -> bool:
    """State that no weights produce, such as a counter, needs no training."""
    stateful = (
        module
        for module in algorithm.modules()
        if isinstance(module, nn.RNNBase | nn.RNNCellBase) or not nest.is_empty(getattr(module, "state_spec", ()))
    )
    trains = any(weight.requires_grad for module in stateful for weight in module.parameters())
    return trains and not nest.is_empty(algorithm.train_state_spec)


def _check_warm_up(kind: type[BatchSource], config: TrainerConfig, env: Any) -> None:
    problem = f"TrainerConfig.initial_collect_steps is {config.initial_collect_steps:,}, so no update would come within"
    if 0 < config.num_env_steps < config.initial_collect_steps:
        raise UserError(f"{problem} num_env_steps = {config.num_env_steps:,}. Lower the one, or raise the other.")
    steps = config.num_iterations * config.unroll_length * env.batch_size
    is_known = kind.keeps_steps and not (config.collectors or config.data_parallel or config.complete_episodes)
    if is_known and 0 < steps < config.initial_collect_steps:
        _log.warning("%s num_iterations = %d.", problem, config.num_iterations)


def _check_sizes(kind: type[BatchSource], algorithm: Any, config: TrainerConfig, env: Any) -> None:
    """These are lower bounds: only observations and actions are counted."""
    specs = nest.flatten((env.observation_spec(), env.action_spec(), env.action_spec()))
    step_bytes, device = sum(spec.numel * spec.dtype.itemsize for spec in specs), algorithm.device
    width = env.batch_size * num_collectors(config)
    if kind in (Replay, WholeBuffer):
        place = replay_device_of(config, device)
        check_buffer_fits(env.batch_size * shards_of(config)[0] * config.replay_buffer_length, step_bytes, place)
    steps = max(config.unroll_length * env.batch_size, 0 if kind.keeps_steps else config.initial_collect_steps)
    remedy = "Lower TrainerConfig.unroll_length or initial_collect_steps."
    check_fits("an unroll", steps, step_bytes + _ROW_BYTES // env.batch_size, device, remedy)
    if kind is not BatchSource:
        window, size = Window.of(config, algorithm), config.mini_batch_size or width
        if window.burn_in + window.length == 1 and _is_recurrent(algorithm) and not began_without_these_limits(config):
            raise UserError(
                f"{algorithm.name} has recurrent state, which sequences of one step cannot train. Raise "
                "TrainerConfig.mini_batch_length, for example to 8, and lower mini_batch_size by that factor."
            )
        if issubclass(kind, Epochs):  # Epochs cut their minibatches from what there is.
            window, size = window._replace(length=min(window.length, config.unroll_length)), min(size, width)
        remedy = "Lower TrainerConfig.mini_batch_size, mini_batch_length or burn_in_length."
        check_fits("a minibatch", size * window.rows, step_bytes, device, remedy)
