"""Draw return against steps and against time. Runs whose confs differ only in the seed share a 95% band."""

import argparse
import csv
import io
import math

import numpy as np

from alf_lite.analysis import curves, runs
from alf_lite.analysis.runs import AXES, RunLog, printable
from alf_lite.bin import command
from alf_lite.errors import UserError
from alf_lite.system.files import replacing, write_atomically

# For each axis and each group: the runs' curves.
_Panels = dict[str, dict[str, dict[RunLog, np.ndarray]]]
_LARGEST_SIDE = 50

parser = argparse.ArgumentParser("alf-lite plot", description=__doc__, allow_abbrev=False)
command.add_comparison_flags(parser)
add = parser.add_argument
add("--metric", default="return", help="any key of metrics.jsonl, such as eval_return")
add("--out", type=command.output_path, default="plot.png", metavar="FILE", help="a .png, .svg or .pdf")
add("--csv", type=command.output_path, metavar="FILE", help="also write the points that are drawn")
add("--x", nargs="+", choices=AXES, help="the axis of each panel (default: env_steps seconds)")
add("--smooth", type=float, default=0.0, metavar="SHARE", help="average over this share of a run, such as 0.05")
add("--xlim", nargs=2, type=float, metavar=("LOW", "HIGH"), help="the limits of the first panel's axis")
add("--ylim", nargs=2, type=float, metavar=("LOW", "HIGH"), help="the limits of the metric's axis")
add("--title", default="", help="a title above the figure")
add("--ylabel", help="the title of the metric's axis")
add("--size", nargs=2, type=float, metavar=("WIDTH", "HEIGHT"), help="in inches (default: 5 by 4 for each panel)")


def write_figure(panels: _Panels, flags: argparse.Namespace) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # Publishers refuse Type 3 fonts, and text in an SVG should stay editable. A "$" in a name is no formula.
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none", "text.parse_math": False}):
        figure = Figure(figsize=flags.size or (5 * len(panels), 4), layout="constrained")
        if flags.out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise UserError(f"cannot write an image named {flags.out.name}. End its name with .png, .svg or .pdf.")
        drawn = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for panel, (axis, groups) in zip(drawn, panels.items(), strict=True):
            lines = curves.draw(panel, [[*own.values()] for own in groups.values()], axis)
        drawn[0].set(xlim=flags.xlim, ylim=flags.ylim, ylabel=printable(flags.ylabel or flags.metric))
        counted = [f"{name} ({len(own)} seed{'s' * (len(own) > 1)})" for name, own in groups.items()]
        drawn[-1].legend(lines, [*map(printable, flags.labels or counted)], fontsize="small")
        if flags.title:
            figure.suptitle(printable(flags.title))
        flags.out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(flags.out) as partial:
            figure.savefig(partial, dpi=150)


def table_of(panels: _Panels) -> str:
    """A row for each point of a mean, with its band, and for each point of a run."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["group", "run", "axis", "x", "value", "low", "high"])
    for axis, groups in panels.items():
        for name, own in groups.items():
            for x, mean, margin in zip(*curves.band_of([*own.values()]), strict=True):
                band = (mean - margin, mean + margin) if len(own) > 1 else ("", "")
                writer.writerow([_cell(name), "mean", axis, x, mean, *band])
            for run, curve in own.items():
                writer.writerows([_cell(name), _cell(str(run.folder)), axis, x, y, "", ""] for x, y in curve.tolist())
    return text.getvalue()


def _cell(name: str) -> str:
    """A spreadsheet would run a cell that starts with one of these."""
    return "'" * name.lstrip().startswith(("=", "+", "-", "@")) + printable(name)


def _check(flags: argparse.Namespace) -> None:
    if not 0 <= flags.smooth <= 1:
        raise UserError(f"--smooth is a share of the run, from 0 to 1, such as 0.05; not {flags.smooth:g}.")
    for name in ("xlim", "ylim"):
        if (limits := getattr(flags, name)) and not -math.inf < limits[0] < limits[1] < math.inf:
            raise UserError(f"--{name} needs two numbers, the lower one first.")
    if flags.size and not all(1 <= side <= _LARGEST_SIDE for side in flags.size):
        raise UserError(f"--size is in inches, from 1 to {_LARGEST_SIDE}.")
    if flags.csv:
        command.refuse_output(flags.csv, ".csv")


@command.entry_point(parser)
def main(flags: argparse.Namespace) -> None:
    _check(flags)
    groups = command.groups_of(flags)
    runs.require_metric(groups, flags.metric)
    panels = {
        axis: {name: curves.curves_of(own, axis, flags.metric, flags.smooth) for name, own in groups.items()}
        for axis in flags.x or (runs.steps_axis(groups), "seconds")
    }
    write_figure(panels, flags)
    if flags.csv:
        flags.csv.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(flags.csv, table_of(panels))
    for written in filter(None, (flags.out, flags.csv)):
        print(f"Wrote {written}")


if __name__ == "__main__":
    raise SystemExit(main())
