"""Write one HTML page that compares runs: their scores, findings, curves, vital signs, settings and videos."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from alf_lite.analysis import runs
from alf_lite.analysis.comparison import comparisons_of, scores_of
from alf_lite.analysis.runs import RunLog, printable
from alf_lite.bin import command
from alf_lite.storage.run_folder import checkpoint_dir
from alf_lite.system.files import write_atomically

_VIDEO_STEPS, _VIDEO_SECONDS = 240, 120

parser = argparse.ArgumentParser("alf-lite report", description=__doc__, allow_abbrev=False)
command.add_comparison_flags(parser)
add = parser.add_argument
add("--out", type=command.output_path, default="report.html", metavar="FILE", help="default: report.html")
add("--metric", help="what is compared; by default eval_return if all runs have it, and else return")
add("--novideo", dest="video", action="store_false", help="make no environment, and record nothing")
add("--trust", action="store_true", help="for a video, let somebody else's run import the code that it names")


def video_of(group: Sequence[RunLog], metric: str, trust: bool) -> tuple[bytes, str]:
    """Of the median seed, with its caption; or else the reason why there is none.

    It is played in another process, since a renderer may crash or hang.
    """
    saved = [run for run in group if any(checkpoint_dir(run.folder).glob("ckpt-*"))]
    if not saved:
        return b"", "it has no checkpoint yet."
    saved.sort(key=lambda run: run.curve("iteration", metric)[-1:, 1].sum())
    run = saved[(len(saved) - 1) // 2]
    if any(key.endswith("addresses") and value not in ("[]", "()") for key, value in run.bindings.items()):
        return b"", "its environment is behind a server."
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "video.mp4")
        flags = f"--root_dir={run.folder}", f"--record_file={file}", f"--num_steps={_VIDEO_STEPS}", "--seed=0"
        arguments = [sys.executable, "-P", "-m", "alf_lite.bin.play", *flags, *["--trust"] * trust]
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        try:
            done = subprocess.run(
                arguments, env=variables, capture_output=True, errors="replace", timeout=_VIDEO_SECONDS
            )
        except subprocess.TimeoutExpired:
            return b"", f"recording took more than {_VIDEO_SECONDS} seconds."
        if done.returncode:
            last = [f"play ended with status {done.returncode}.", *done.stderr.strip().splitlines()][-1]
            return b"", last.removeprefix("error: ")
        return file.read_bytes(), f"The newest checkpoint of {run.folder.name}" + ", the median seed." * (
            len(saved) > 1
        )


@command.entry_point(parser)
def main(flags: argparse.Namespace) -> None:
    from alf_lite.analysis.report import page_of

    command.refuse_output(flags.out, ".html")
    groups = command.groups_of(flags)
    if flags.metric:
        runs.require_metric({"": [run for own in groups.values() for run in own]}, flags.metric)
    evaluates = all(run.has("eval_return") for own in groups.values() for run in own)
    metric = flags.metric or ("eval_return" if evaluates else "return")
    videos = {name: video_of(own, metric, flags.trust) for name, own in groups.items() if flags.video}
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(flags.out, page_of(groups, metric, videos))
    scores = scores_of(groups, runs.steps_axis(groups), metric)
    for own in scores:
        seeds = f"the interquartile mean of {len(own.values)} seeds" if len(own.values) > 1 else "one seed"
        print(printable(f"{own.name}: {metric} {own.interquartile_mean:.4g}, {seeds}"))
    for each in comparisons_of(scores):
        print(printable(f"{each.first} against {each.second}: {each.verdict}"))
    print(f"Wrote {flags.out}")


if __name__ == "__main__":
    raise SystemExit(main())
