"""Play a trained run in a window, to a video, or to trajectory files."""

import argparse
import functools
import json

import numpy as np

from alf_lite.bin import command
from alf_lite.errors import UserError
from alf_lite.system.files import write_atomically

_OWN_FLAGS = ("root_dir", "conf_param", "env", "seed", "result_file", "trust")

parser = command.parser_for("play", __doc__, "the run folder; by default the newest under runs/")
command.add_checkpoint_flag(parser)
add = parser.add_argument
add_count = functools.partial(add, type=command.count, default=0, metavar="N")
add_output = functools.partial(add, type=command.output_path)
add("--epsilon_greedy", type=float, default=0.0, metavar="P", help="the chance of sampling, and not taking the mode")
add_count("--num_episodes", default=None, help="default: 10, or no limit with --num_steps")
add_count("--num_steps", help="stop after this many steps, cutting the last episode off")
add_count("--max_episode_length", help="cut episodes off at this length")
add("--sleep_time_per_step", type=float, default=0.01, metavar="SECONDS", help="the pause between frames in a window")
add_output("--record_file", metavar="out.mp4", help="record a video or a GIF, and open no window")
add_count("--future_steps", help="plot this many coming rewards and actions")
add_count("--append_blank_frames", help="black frames after each episode")
add("--render", action="store_true", default=True, help="show a window (the default)")
add("--norender", dest="render", action="store_false", help="show no window")
add("--render_prediction", action="store_true", help="draw the policy's distribution, action, value and info")
add("--ignored_parameter_prefixes", default="", metavar="A,B", help="weights not to load")
add_output("--result_file", metavar="r.json", help="write each episode's return and length")
add_output("--out", metavar="DIR", help="write the episodes as trajectory files")
add("--save_infos", action="store_true", help="with --out: also write env_info and the policy's info")


@command.entry_point(parser)
def main(flags: argparse.Namespace) -> None:
    root_dir = command.find_run(flags.root_dir)
    options = {name: value for name, value in vars(flags).items() if name not in _OWN_FLAGS}
    options["ignored_parameter_prefixes"] = flags.ignored_parameter_prefixes.replace(",", " ").split()
    if flags.num_episodes is None:
        options["num_episodes"] = 0 if flags.num_steps else 10
    if flags.result_file:
        flags.result_file.parent.mkdir(parents=True, exist_ok=True)
        if flags.result_file.is_dir():
            raise UserError(f"--result_file {flags.result_file} is a folder.")

    from alf_lite.environments.window import can_open_window
    from alf_lite.metrics import finite
    from alf_lite.playback.play import play_run
    from alf_lite.playback.video import NO_DISPLAY
    from alf_lite.storage.weights import conf_file

    if flags.render and not flags.record_file and not can_open_window():
        raise UserError(NO_DISPLAY)
    conf = command.read_conf([], flags, conf_file(root_dir, flags.checkpoint_step))
    result = play_run(root_dir, conf, flags.seed, bool(flags.render or flags.record_file), **options)
    totals = np.reshape(result["returns"], (len(result["returns"]), -1)).sum(axis=1)
    scores = f"return {totals.mean():.1f} ± {totals.std():.1f}, length {np.mean(result['lengths']):.1f}"
    print(f"{len(totals)} episodes of checkpoint {result['checkpoint_step']}: {scores}")
    if flags.result_file:
        write_atomically(flags.result_file, json.dumps(finite(result)) + "\n")
    for written in filter(None, (flags.record_file, flags.result_file, flags.out)):
        print(f"Wrote {written}")


if __name__ == "__main__":
    raise SystemExit(main())
