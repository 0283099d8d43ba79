"""Learning curves of run folders, with the seeds of one conf as one band."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alf_lite.checks.errors import UserError, did_you_mean
from alf_lite.storage.run_folder import METRICS_FILE, replacing

AXES = {"env_steps": "environment steps", "seconds": "seconds of training"}

_POINTS = 200


class Band(NamedTuple):
    """The mean over runs, and the half-width of its 95% confidence interval: 0 for one run."""

    x: np.ndarray
    mean: np.ndarray
    margin: np.ndarray


def read_curve(folder: Path, axis: str, metric: str) -> np.ndarray:
    """``[N, 2]`` points. A vector counts as its sum, and a line that is still being written is left out."""
    path = folder / METRICS_FILE
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
        rows = [
            json.loads(line) for line in lines if line.rstrip().endswith("}") or (line.strip() and line[-1] == "\n")
        ]
        points = [(row[axis], np.sum(row[metric])) for row in rows if row.get(metric) is not None]
    except (ValueError, KeyError, AttributeError) as error:
        raise UserError(f"{path} has a line that training did not write ({error}).") from None
    if not points:
        known = {name for row in rows for name in row} - {metric}
        raise UserError(f"{path} has no value of {metric!r}.{did_you_mean(metric, known)}")
    return np.array(points, float)


def axes_for(folders: Sequence[Path], metric: str) -> dict[str, str]:
    """Runs on a dataset take no step, so their iterations stand in for steps."""
    if any(read_curve(folder, "env_steps", metric)[:, 0].any() for folder in folders):
        return AXES
    return {"iteration": "iterations", "seconds": AXES["seconds"]}


def band_of(curves: Sequence[np.ndarray]) -> Band:
    """Over the span that all the curves cover."""
    start, end = max(curve[0, 0] for curve in curves), min(curve[-1, 0] for curve in curves)
    x = curves[0][:, 0] if len(curves) == 1 else np.linspace(min(start, end), end, _POINTS)
    values = np.array([np.interp(x, *curve.T) for curve in curves])
    if len(curves) == 1:
        return Band(x, values[0], np.zeros(len(x)))
    return Band(x, values.mean(0), _student_t(len(curves) - 1) * values.std(0, ddof=1) / math.sqrt(len(curves)))


def draw(groups: Mapping[str, Sequence[Path]], metric: str, out: Path) -> None:
    """One panel against steps and one against time."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UserError(f"cannot write a picture named {out}. End its name with .png, .svg or .pdf.")
    axes = axes_for([folder for folders in groups.values() for folder in folders], metric)
    panels = figure.subplots(1, len(axes), sharey=True)
    for panel, (axis, title) in zip(panels, axes.items(), strict=True):
        lines = []
        for folders in groups.values():
            x, mean, margin = band_of([read_curve(folder, axis, metric) for folder in folders])
            lines += panel.plot(x, mean, marker="o" if x[0] == x[-1] else None)
            panel.fill_between(x, mean - margin, mean + margin, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
        panel.set_xlabel(title)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel(metric, parse_math=False)
    labels = [f"{label} ({len(folders)} seed{'s' * (len(folders) > 1)})" for label, folders in groups.items()]
    for text in panels[-1].legend(lines, labels, fontsize="small").get_texts():
        text.set_parse_math(False)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        figure.savefig(partial, dpi=90)


def _student_t(freedom: int) -> float:
    """The 97.5th percentile. With ``t = sqrt(freedom) * tan(a)``, ``a`` has density ``cos(a) ** (freedom - 1)``."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95, mass / mass[-1], edges[1:]))
