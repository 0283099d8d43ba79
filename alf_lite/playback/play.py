"""Open a saved run, and play episodes with it."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from alf_lite.algorithm import Algorithm
from alf_lite.config import choices, record, values
from alf_lite.config.arguments import Count, NonNegative, Share, checking_arguments, only_warning
from alf_lite.config.choices import Choice
from alf_lite.config.conf import Conf, bindings_of
from alf_lite.config.trainer_config import ENV_NAME, TrainerConfig
from alf_lite.environments.base import Environment
from alf_lite.environments.create import make_environment
from alf_lite.environments.window import can_open_window, has_display
from alf_lite.errors import TooLongError, UserError
from alf_lite.metrics import info_name
from alf_lite.playback.video import NO_DISPLAY, VideoRecorder, WindowViewer
from alf_lite.replay import TrajectoryWriter
from alf_lite.storage.stored_specs import StoredSpecs
from alf_lite.storage.weights import load_weights
from alf_lite.system.machine import torch_threads
from alf_lite.system.seeds import derive_seeds, seed_generators
from alf_lite.trainer.growth import Growth
from alf_lite.training.building import build_algorithm
from alf_lite.training.evaluation import run_episodes
from alf_lite.training.rollout import RolloutStep


@contextlib.contextmanager
def opened_run(
    root_dir: Path | None, conf: Conf, seed: int | None = None, renders: bool = False, device: str | None = None
) -> Iterator[tuple[Environment, Algorithm]]:
    """One environment and the algorithm, whose checkpoint is not loaded yet. ``seed`` defaults to the run's."""
    if not has_display():
        os.environ.setdefault("MUJOCO_GL", "egl")
    with _config_for_acting(root_dir, conf, device) as config:
        # These streams are apart from all that training drew from.
        env_seed, own_seed = derive_seeds(config.random_seed if seed is None else seed, 2, 0, 1)
        rendering: dict[str, Any] = {"render_mode": "rgb_array"} if renders else {}
        with contextlib.closing(make_environment(config, seed=env_seed, batch_size=1, **rendering)) as env:
            seed_generators(own_seed)
            yield env, build_algorithm(config, env)


def play_run(root_dir: Path, conf: Conf, seed: int | None, renders: bool, **options: Any) -> dict[str, Any]:
    """Open a run and ``play`` it. Whenever an observation outgrows its padding, that starts again with more."""
    growth = Growth(conf)
    while True:
        with growth, opened_run(root_dir, conf, seed, renders) as (env, algorithm):
            growth.check(algorithm)
            return play(root_dir, env, algorithm, **options)


def settings_chosen(conf: Conf) -> tuple[dict[str, Any], list[Choice]]:
    """On the conf's environment, if it names one: what the algorithm makes of each ``'auto'``, and the choices."""
    has_auto = any(each.value == "auto" and each.selector != "TrainerConfig" for each in bindings_of(conf))
    if not ((has_auto or conf.get(choices.CHOOSER)) and conf.get(ENV_NAME)):
        return {}, []
    with _config_for_acting(None, conf, "cpu") as config, contextlib.closing(make_environment(config, seed=0)) as env:
        made = choices.choices_for(config, conf, env)
        with choices.in_force(made, config):
            return record.chosen_by(build_algorithm(config, env)), made


def names_its_environment(conf: Conf) -> bool:
    """Whether another process can make it: false if only the training script or notebook had it."""
    names = values.names_in([conf.get("TrainerConfig.environment_ctor") or conf.get(ENV_NAME)])
    return all(name and not name.startswith("__main__:") for name in names)


def algorithm_for(root_dir: Path, conf: Conf, specs: StoredSpecs, device: str) -> Algorithm:
    """The same algorithm with no environment, whose module is not even imported."""
    conf = conf.without("create_environment").without("TrainerConfig.environment_ctor")
    with _config_for_acting(root_dir, conf, device) as config:
        return build_algorithm(config, specs)


@contextlib.contextmanager
def _config_for_acting(root_dir: Path | None, conf: Conf, device: str | None) -> Iterator[TrainerConfig]:
    """Without what only training reads, which may be an object that has no importable name."""
    for field in ("callbacks", "collectors", "hindsight", "batch_source"):
        conf = conf.without(f"TrainerConfig.{field}")
    # A run that was trained with a value which is now refused still opens.
    with only_warning(), conf.applied():
        config = TrainerConfig(root_dir=str(root_dir) if root_dir else None)
        config.device, config.data_parallel = device or config.device, False
        yield config


@checking_arguments
def play(
    root_dir: str | os.PathLike[str],
    env: Environment,
    algorithm: Algorithm,
    checkpoint_step: int | str = "latest",
    epsilon_greedy: Share = 0.0,
    num_episodes: Count = 10,
    max_episode_length: Count = 0,
    sleep_time_per_step: NonNegative = 0.01,
    record_file: str | os.PathLike[str] | None = None,
    future_steps: Count = 0,
    append_blank_frames: Count = 0,
    render: bool | None = None,
    render_prediction: bool = False,
    ignored_parameter_prefixes: str | Sequence[str] = (),
    num_steps: Count = 0,
    out: str | os.PathLike[str] | None = None,
    save_infos: bool = False,
) -> dict[str, Any]:
    """Returns ``returns``, ``lengths`` and each ``env_info`` value by episode, and the ``checkpoint_step``.

    Args:
        root_dir: the run folder, whose checkpoint is loaded into ``algorithm``.
        env: the batch of environments to play in.
        algorithm: one that is built as the run's was.
        checkpoint_step: an iteration, ``"latest"`` or ``"best"``.
        epsilon_greedy: the chance of sampling an action, and not taking the likeliest.
        num_episodes, num_steps: play ends at either of these; 0 is no limit.
        max_episode_length: truncate episodes after so many steps; 0 takes the run's ``episode_step_limit``.
        sleep_time_per_step: the seconds between frames in a window.
        record_file, render: record the first environment to this file, or else show it in a window. By default
            there is a window if there is a display.
        future_steps: plot this many coming rewards and actions beside the frame, and any plan.
        append_blank_frames: the black frames after each episode.
        render_prediction: draw the policy's distribution, action, value and info.
        ignored_parameter_prefixes: weights whose names start with one of these are not loaded.
        out, save_infos: a folder for trajectories, and whether they include the infos.
    """
    if not (num_episodes or num_steps):
        raise UserError("play needs num_episodes or num_steps above 0.")
    if save_infos and not out:
        raise UserError("save_infos adds to the trajectories, so it needs out: a folder for them.")
    if not record_file:
        if render and not can_open_window():
            raise UserError(NO_DISPLAY)
        render = can_open_window() if render is None else render
        if not render and (future_steps or append_blank_frames or render_prediction):
            raise UserError("future_steps, append_blank_frames and render_prediction need a window or a record_file.")
    step = load_weights(root_dir, algorithm, checkpoint_step, ignored_parameter_prefixes)
    writer = TrajectoryWriter(out, save_infos, StoredSpecs.of(env).text()) if out else None
    viewer: Any = None
    if record_file:
        viewer = VideoRecorder(env, record_file, future_steps, append_blank_frames, render_prediction)
    elif render and hasattr(env, "render"):
        viewer = WindowViewer(env, future_steps, append_blank_frames, render_prediction)

    def observe(played: RolloutStep, playing: list[int]) -> None:
        if writer:
            writer.add(played.raw, played.policy_step, playing)
        if viewer and 0 in playing:
            viewer.capture_frame(played.raw, played.policy_step, bool(played.raw.is_last()[0]))
            if not record_file:
                time.sleep(sleep_time_per_step)

    with viewer or contextlib.nullcontext(), torch_threads(1):
        limits = num_episodes, max_episode_length, num_steps
        try:
            episodes = run_episodes(env, algorithm, epsilon_greedy, *limits, observe)
        except TooLongError:
            for file in writer.written if writer else ():  # Playing again, with more padding, would write them twice.
                file.unlink(missing_ok=True)
            raise
    keys = dict.fromkeys(key for each in episodes for key in each.info)
    infos = {key: [None if np.isnan(got := each.info.get(key, np.nan)) else got for each in episodes] for key in keys}
    returns, lengths = [each.total_reward.tolist() for each in episodes], [each.length for each in episodes]
    result: dict[str, Any] = {"returns": returns, "lengths": lengths, "checkpoint_step": step}
    return {info_name(key, "|".join(result)): values for key, values in infos.items()} | result
