"""Refuse at start-up the settings that a learner cannot train with."""

from typing import Any

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.engine.protocol import Trainable
from alf_lite.processes.machine import check_fits, resolve_device
from alf_lite.replay.buffer import check_buffer_fits
from alf_lite.settings.trainer_config import TrainerConfig

# The tensor objects of one row of an unroll take at least this much, whatever they hold.
_ROW_BYTES = 2000


def check_settings(algorithm: Trainable, config: TrainerConfig, samples: bool, keeps_steps: bool) -> None:
    for option in ("priority_replay", "hindsight", "demonstrations"):
        if getattr(config, option) and not samples:
            raise UserError(
                f"TrainerConfig.{option} needs an off-policy algorithm and whole_replay_buffer_training = False."
            )
    if config.data_parallel and config.complete_episodes and not algorithm.is_on_policy():
        raise UserError("several learners cannot run epochs over complete_episodes, whose lengths differ.")
    if keeps_steps and not samples and config.collectors:
        raise UserError("collectors cannot fill a buffer that is trained on whole and never cleared.")


def check_sizes(algorithm: Trainable, config: TrainerConfig, env: Any, samples: bool, keeps_steps: bool) -> None:
    """These are lower bounds: only observations and actions are counted."""
    specs = nest.flatten((env.observation_spec(), env.action_spec(), env.action_spec()))
    step_bytes, device = sum(spec.numel * spec.dtype.itemsize for spec in specs), algorithm.device
    width = env.batch_size * (config.collectors.count if config.collectors else 1)
    if keeps_steps:
        place = resolve_device(config.replay_device) if config.replay_device else device
        check_buffer_fits(width * config.replay_buffer_length, step_bytes, place)
    steps = max(config.unroll_length * env.batch_size, 0 if keeps_steps else config.initial_collect_steps)
    remedy = "Lower TrainerConfig.unroll_length or initial_collect_steps."
    check_fits("an unroll", steps, step_bytes + _ROW_BYTES // env.batch_size, device, remedy)
    if not algorithm.is_on_policy():
        length, size = config.mini_batch_length or config.unroll_length, config.mini_batch_size or width
        if not samples:  # Epochs cut their minibatches from what there is.
            length, size = min(length, config.unroll_length), min(size, width)
        remedy = "Lower TrainerConfig.mini_batch_size, mini_batch_length or burn_in_length."
        check_fits("a minibatch", size * (config.burn_in_length + length), step_bytes, device, remedy)
