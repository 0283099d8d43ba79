"""Learning curves: each seed's, their mean, and its 95% confidence band."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from alf_lite.analysis.runs import AXES, RunLog
from alf_lite.analysis.statistics import student_t

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINE_STYLES = ("solid", "dashed", "dotted")
_POINTS = 200


class Band(NamedTuple):
    """The mean over the runs that reach ``x``, and the half-width of its 95% confidence interval: 0 for one run."""

    x: np.ndarray
    mean: np.ndarray
    margin: np.ndarray


def style_of(index: int) -> tuple[str, str]:
    """The colour and the line style of a group."""
    return _COLORS[index % len(_COLORS)], _LINE_STYLES[index // len(_COLORS) % len(_LINE_STYLES)]


def curves_of(
    runs: Sequence[RunLog], axis: str, metric: str, smoothing: float = 0.0, most_points: int = 2000
) -> dict[RunLog, np.ndarray]:
    """Of the runs that have the metric. A longer curve than ``most_points`` has its neighbouring points averaged."""
    curves = {run: smoothed(curve, smoothing) for run in runs if len(curve := run.curve(axis, metric))}
    for run, curve in curves.items():
        if len(curve) > most_points:  # Both ends stay as they are.
            starts = np.unique([0, *np.linspace(1, len(curve) - 1, most_points - 1).astype(int)])
            curves[run] = np.add.reduceat(curve, starts) / np.diff([*starts, len(curve)])[:, None]
    return curves


def smoothed(curve: np.ndarray, share: float) -> np.ndarray:
    """Each value is the mean of those around it, within that share of the curve's span.

    The window narrows towards the ends, so that a rising curve is not bent there.
    """
    x, y = curve.T
    if not share:
        return curve
    reach = np.minimum(share * (x[-1] - x[0]) / 2, np.minimum(x - x[0], x[-1] - x)) * (1 + 1e-9)
    low, high, sums = x.searchsorted(x - reach), x.searchsorted(x + reach, "right"), np.cumsum([0, *y])
    return np.stack([x, (sums[high] - sums[low]) / np.maximum(high - low, 1)], 1)


def band_of(curves: Sequence[np.ndarray]) -> Band:
    """Wherever any curve has values. Ends within a hundredth of the span count as one, or the mean would jump."""
    if len(curves) == 1:
        return Band(curves[0][:, 0], curves[0][:, 1], np.zeros(len(curves[0])))
    ends = np.concatenate([curve[[0, -1], 0] for curve in curves])
    x = np.union1d(np.linspace(ends.min(), ends.max(), _POINTS), ends)
    firsts, lasts = ends[::2, None], ends[1::2, None]
    is_first, is_last = firsts - x[0] <= (near := (x[-1] - x[0]) / 100), x[-1] - lasts <= near
    is_within = ((x >= firsts) | is_first) & ((x <= lasts) | is_last)
    values = np.where(is_within, [np.interp(x, *curve.T) for curve in curves], np.nan)
    is_covered = ~np.isnan(values).all(0)
    x, values = x[is_covered], values[:, is_covered]
    freedom = np.maximum((~np.isnan(values)).sum(0) - 1, 1)
    factors = np.array([student_t(each) for each in freedom.tolist()])
    return Band(x, np.nanmean(values, 0), factors * np.nanstd(values, 0) / np.sqrt(freedom))


def draw(panel: Any, groups: Sequence[Sequence[np.ndarray]], axis: str, has_bands: bool = True) -> list[Any]:
    """Each group's curves, on Matplotlib's ``Axes``. Returns the lines of the means."""
    from matplotlib.ticker import EngFormatter

    lines, bands = [], []
    for index, curves in enumerate(groups):
        color, style = style_of(index)
        if curves:
            x, mean, margin = band_of(curves)
            lines += panel.plot(x, mean, color=color, linestyle=style, marker="o" if x[0] == x[-1] else None)
            bands.append((x, mean - margin, mean + margin, color))
        for curve in curves if len(curves) > 1 else ():  # These show where a seed leaves the mean.
            panel.plot(*curve.T, color=color, alpha=0.55, linewidth=0.7, marker="." if len(curve) == 1 else None)
    panel.set_ylim(panel.get_ylim())  # The band of two seeds is so wide that it would flatten the curves.
    for *band, color in bands if has_bands else ():
        panel.fill_between(*band, color=color, alpha=0.15, linewidth=0)
    if axis != "seconds":
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panel.set_xlabel(AXES[axis])
    panel.grid(alpha=0.3)
    panel.spines[["top", "right"]].set_visible(False)
    return lines
