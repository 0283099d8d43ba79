"""Play a trained run in a window, to a video, or to trajectory files."""

import argparse
import json
import sys
from collections.abc import Sequence

from alf_lite.bin import command
from alf_lite.errors import UserError

_OWN_FLAGS = ("root_dir", "conf_param", "env", "seed", "result_file", "trust")


def make_parser() -> argparse.ArgumentParser:
    parser = command.parser_for("play", __doc__, "the run folder; by default the newest under runs/")
    add = parser.add_argument
    command.add_checkpoint_flag(parser)
    add(
        "--epsilon_greedy",
        type=float,
        default=0.0,
        metavar="P",
        help="the chance of sampling an action, not taking the mode",
    )
    add("--num_episodes", type=command.count, metavar="N", help="default: 10, or no limit with --num_steps")
    add(
        "--num_steps",
        type=command.count,
        default=0,
        metavar="N",
        help="stop after this many steps, cutting the last episode off",
    )
    add("--max_episode_length", type=command.count, default=0, metavar="N", help="cut episodes off at this length")
    add(
        "--sleep_time_per_step",
        type=float,
        default=0.01,
        metavar="SECONDS",
        help="the pause between frames in a window",
    )
    add(
        "--record_file", type=command.output_path, metavar="out.mp4", help="record a video or a GIF, and open no window"
    )
    add("--future_steps", type=command.count, default=0, metavar="N", help="plot this many coming rewards and actions")
    add("--append_blank_frames", type=command.count, default=0, metavar="N", help="black frames after each episode")
    add("--render", action="store_true", default=True, help="show a window (the default)")
    add("--norender", dest="render", action="store_false", help="show no window")
    add("--render_prediction", action="store_true", help="draw the policy's distribution, action, value and info")
    add(
        "--ignored_parameter_prefixes",
        type=lambda text: tuple(filter(None, map(str.strip, text.split(",")))),
        default=(),
        metavar="A,B",
        help="weights not to load",
    )
    add("--result_file", type=command.output_path, metavar="r.json", help="write each episode's return and length")
    add("--out", type=command.output_path, metavar="DIR", help="write the episodes as trajectory files")
    add("--save_infos", action="store_true", help="with --out: also write env_info and the policy's info")
    return parser


def play_run(flags: argparse.Namespace) -> None:
    root_dir = command.find_run(flags.root_dir)
    options = {name: value for name, value in vars(flags).items() if name not in _OWN_FLAGS}
    if flags.num_episodes is None:
        options["num_episodes"] = 0 if flags.num_steps else 10
    if flags.result_file:
        flags.result_file.parent.mkdir(parents=True, exist_ok=True)
        if flags.result_file.is_dir():
            raise UserError(f"--result_file {flags.result_file} is a folder.")

    import numpy as np

    from alf_lite.environments.window import can_open_window
    from alf_lite.metrics import finite
    from alf_lite.playback.play import opened_run, play
    from alf_lite.playback.video import NO_DISPLAY
    from alf_lite.storage.weights import conf_file
    from alf_lite.system.files import write_atomically

    if flags.render and not flags.record_file and not can_open_window():
        raise UserError(NO_DISPLAY)
    conf = command.read_conf([], flags, conf_file(root_dir, flags.checkpoint_step))
    with opened_run(root_dir, conf, flags.seed, renders=bool(flags.render or flags.record_file)) as (env, algorithm):
        result = play(root_dir, env, algorithm, **options)
    totals = np.reshape(result["returns"], (len(result["returns"]), -1)).sum(axis=1)
    scores = f"return {totals.mean():.1f} ± {totals.std():.1f}, length {np.mean(result['lengths']):.1f}"
    print(f"{len(totals)} episodes of checkpoint {result['checkpoint_step']}: {scores}")
    if flags.result_file:
        write_atomically(flags.result_file, json.dumps(finite(result)) + "\n")
    for written in filter(None, (flags.record_file, flags.result_file, flags.out)):
        print(f"Wrote {written}")


def main(argv: Sequence[str] | None = None) -> int:
    return command.run_command(play_run, make_parser().parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
