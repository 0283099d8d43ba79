"""``play``: load a checkpoint and run episodes with it."""

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from alf_lite.algorithms.algorithm import Algorithm
from alf_lite.checks.arguments import checking_arguments
from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import Count, NonNegative, Share
from alf_lite.engine.collector import Row
from alf_lite.engine.evaluation import run_episodes
from alf_lite.environments.window import can_open_window
from alf_lite.playback.recorder import NO_DISPLAY, VideoRecorder, WindowViewer
from alf_lite.processes.machine import torch_threads
from alf_lite.replay import TrajectoryWriter
from alf_lite.runtime.metrics import info_name
from alf_lite.storage.stored_specs import StoredSpecs
from alf_lite.storage.weights import load_weights


@checking_arguments
def play(
    root_dir: str | os.PathLike[str],
    env: Any,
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
        checkpoint_step: an iteration, ``"latest"`` or ``"best"``.
        epsilon_greedy: the chance of sampling an action, and not taking the likeliest.
        num_episodes, num_steps: play ends at either of these; 0 is no limit.
        max_episode_length: truncate episodes after so many steps; 0 takes the run's ``episode_step_limit``.
        sleep_time_per_step: the seconds between frames in a window.
        record_file, render: record the first environment to this file, or else show it in a window. By default
            there is a window if there is a display.
        future_steps: plot this many coming rewards and actions beside the picture, and any plan.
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

    def observe(row: Row, playing: list[int]) -> None:
        if writer:
            writer.add(row.raw, row.policy_step, playing)
        if viewer and 0 in playing:
            viewer.capture_frame(row.raw, row.policy_step, bool(row.raw.is_last()[0]))
            if not record_file:
                time.sleep(sleep_time_per_step)

    with viewer or contextlib.nullcontext(), torch_threads(1):
        episodes = run_episodes(env, algorithm, epsilon_greedy, num_episodes, max_episode_length, num_steps, observe)
    keys = dict.fromkeys(key for each in episodes for key in each.info)
    infos = {key: [None if np.isnan(got := each.info.get(key, np.nan)) else got for each in episodes] for key in keys}
    returns, lengths = [each.total_reward.tolist() for each in episodes], [each.length for each in episodes]
    result: dict[str, Any] = {"returns": returns, "lengths": lengths, "checkpoint_step": step}
    return {info_name(key, "|".join(result)): values for key, values in infos.items()} | result
