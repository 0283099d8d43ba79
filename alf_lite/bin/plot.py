"""Draw return against steps and against time. Runs whose confs differ only in the seed share a 95% band."""

import argparse
import functools
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alf_lite.bin import command
from alf_lite.config.trainer_config import CONFIG_FILE, SEED
from alf_lite.errors import UserError, did_you_mean
from alf_lite.storage.migrations import stored_conf
from alf_lite.storage.run_folder import METRICS_FILE
from alf_lite.system.files import replacing

AXES = {"env_steps": "environment steps", "seconds": "seconds of training"}
_POINTS = 200

parser = argparse.ArgumentParser("alf-lite plot", description=__doc__, allow_abbrev=False)
parser.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="run folders; by default the newest")
parser.add_argument("--metric", default="return", help="any key of metrics.jsonl, such as eval_return")
parser.add_argument("--out", type=Path, default=Path("plot.png"), metavar="FILE", help="a .png, .svg or .pdf")


def grouped(folders: Sequence[Path]) -> dict[str, list[Path]]:
    """Each group is named by what its folders' names share. Confs are only read, so nothing in them runs."""
    by_conf: dict[frozenset[str], list[Path]] = {}
    for folder in {folder.resolve(): folder for folder in folders}.values():
        conf = stored_conf(folder / CONFIG_FILE)
        conf.bind(SEED, 0)
        by_conf.setdefault(frozenset(conf.text().splitlines()), []).append(folder)
    groups = {}
    for members in by_conf.values():
        names = [folder.resolve().name for folder in members]
        shared = os.path.commonprefix(names)  # noqa: RUF071, since these are names, not paths
        name = shared if len(names) == 1 else shared.rstrip("-_0123456789")
        groups[name if name and name not in groups else str(members[0])] = members
    return groups


class Band(NamedTuple):
    """The mean over the runs that reach ``x``, and the half-width of its 95% confidence interval: 0 for one run."""

    x: np.ndarray
    mean: np.ndarray
    margin: np.ndarray


def read_curve(folder: Path, axis: str, metric: str) -> np.ndarray:
    """``[N, 2]`` points. A vector counts as its sum, and a line that is still being written is left out."""
    path = folder / METRICS_FILE
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
        logged = [json.loads(line) for line in lines if line.strip() and line.rstrip(" \t").endswith(("}", "\n"))]
        points = [(each[axis], np.sum(each[metric])) for each in logged if each.get(metric) is not None]
        curve = np.array(points, float)
    except (ValueError, KeyError, AttributeError, TypeError, RecursionError) as error:
        raise UserError(f"{path} has a line that training did not write ({error}).") from None
    if not points:
        known = {name for each in logged for name in each} - {metric}
        raise UserError(f"{path} has no value of {metric!r}.{did_you_mean(metric, known)}")
    return curve


def axes_for(folders: Sequence[Path], metric: str) -> dict[str, str]:
    """Runs on a dataset take no step, so their iterations stand in for steps."""
    if any(read_curve(folder, "env_steps", metric)[:, 0].any() for folder in folders):
        return AXES
    return {"iteration": "iterations", "seconds": AXES["seconds"]}


def band_of(curves: Sequence[np.ndarray]) -> Band:
    """Wherever any of the curves has values. None is drawn out beyond its ends."""
    if len(curves) == 1:
        return Band(curves[0][:, 0], curves[0][:, 1], np.zeros(len(curves[0])))
    ends = np.concatenate([curve[[0, -1], 0] for curve in curves])
    x = np.union1d(np.linspace(ends.min(), ends.max(), _POINTS), ends)
    values = np.array([np.interp(x, curve[:, 0], curve[:, 1], left=np.nan, right=np.nan) for curve in curves])
    is_covered = ~np.isnan(values).all(0)
    x, values = x[is_covered], values[:, is_covered]
    freedom = np.maximum((~np.isnan(values)).sum(0) - 1, 1)
    student_t = np.array([_student_t(each) for each in freedom.tolist()])
    return Band(x, np.nanmean(values, 0), student_t * np.nanstd(values, 0) / np.sqrt(freedom))


def draw(groups: Mapping[str, Sequence[Path]], metric: str, out: Path) -> None:
    """One panel against steps and one against time."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UserError(f"cannot write an image named {out}. End its name with .png, .svg or .pdf.")
    axes = axes_for([folder for folders in groups.values() for folder in folders], metric)
    panels = figure.subplots(1, len(axes), sharey=True)
    for panel, (axis, title) in zip(panels, axes.items(), strict=True):
        lines = []
        for folders in groups.values():
            curves = [read_curve(folder, axis, metric) for folder in folders]
            x, mean, margin = band_of(curves)
            lines += panel.plot(x, mean, marker="o" if x[0] == x[-1] else None)
            color = lines[-1].get_color()
            panel.fill_between(x, mean - margin, mean + margin, color=color, alpha=0.2, linewidth=0)
            for curve in curves if len(curves) > 1 else ():  # These show where a seed leaves the mean.
                panel.plot(*curve.T, color=color, alpha=0.4, linewidth=0.6, marker="." if len(curve) == 1 else None)
        panel.set_xlabel(title)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel(_as_text(metric), parse_math=False)
    labels = [f"{_as_text(name)} ({len(runs)} seed{'s' * (len(runs) > 1)})" for name, runs in groups.items()]
    for text in panels[-1].legend(lines, labels, fontsize="small").get_texts():
        text.set_parse_math(False)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        figure.savefig(partial, dpi=90)


def _as_text(name: str) -> str:
    """A folder's name may hold control characters, which would break an SVG file, or bytes that are no text."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in name)


@functools.cache
def _student_t(freedom: int) -> float:
    """The 97.5th percentile. With ``t = sqrt(freedom) * tan(a)``, ``a`` has density ``cos(a) ** (freedom - 1)``."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95, mass / mass[-1], edges[1:]))


@command.entry_point(parser)
def main(flags: argparse.Namespace) -> None:
    draw(grouped([command.find_run(folder) for folder in flags.runs or [None]]), flags.metric, flags.out)
    print(f"Wrote {flags.out}")


if __name__ == "__main__":
    raise SystemExit(main())
