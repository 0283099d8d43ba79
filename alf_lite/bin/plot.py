"""Draw return against steps and against time. Runs whose confs differ only in the seed share a 95% band."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from alf_lite.bin import command
from alf_lite.config.trainer_config import CONFIG_FILE, SEED


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("alf-lite plot", description=__doc__, allow_abbrev=False)
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="run folders; by default the newest")
    parser.add_argument("--metric", default="return", help="any key of metrics.jsonl, such as eval_return")
    parser.add_argument("--out", type=Path, default=Path("plot.png"), metavar="FILE", help="a .png, .svg or .pdf")
    return parser


def grouped(folders: Sequence[Path]) -> dict[str, list[Path]]:
    """Each group is named by what its folders' names share. Confs are only read, so nothing in them runs."""
    from alf_lite.config.conf import Conf

    by_conf: dict[frozenset[str], list[Path]] = {}
    for folder in {folder.resolve(): folder for folder in folders}.values():
        conf = Conf.stored(folder / CONFIG_FILE)
        conf.bind(SEED, 0)
        by_conf.setdefault(frozenset(conf.text().splitlines()), []).append(folder)
    groups = {}
    for members in by_conf.values():
        names = [folder.resolve().name for folder in members]
        shared = os.path.commonprefix(names)  # noqa: RUF071, since these are names, not paths
        name = shared if len(names) == 1 else shared.rstrip("-_0123456789")
        groups[name if name and name not in groups else str(members[0])] = members
    return groups


def plot(flags: argparse.Namespace) -> None:
    from alf_lite.playback.curves import draw

    draw(grouped([command.find_run(folder) for folder in flags.runs or [None]]), flags.metric, flags.out)
    print(f"Wrote {flags.out}")


def main(argv: Sequence[str] | None = None) -> int:
    return command.run_command(plot, make_parser().parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
