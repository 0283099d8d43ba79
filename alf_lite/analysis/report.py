"""One HTML page that compares groups of runs. It holds all that it shows, and has no script."""

import base64
import html
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

from alf_lite.analysis import curves
from alf_lite.analysis.comparison import Scores, comparisons_of, scores_of
from alf_lite.analysis.diagnosis import NO_VITALS, Finding, findings_in
from alf_lite.analysis.runs import AXES, Groups, RunLog, differences, printable, steps_axis

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
_MOST_CHARTS, _MOST_POINTS = 36, 300
_OF_ANY_SIZE = ("/kl", "/gradient_norm", "/weight_change", "/learning_rate")
#: The vital signs in the order shown, each with how to read it.
_VITALS = {
    "kl": "How far an iteration moves the policy. For PPO, 0.003 to 0.05 is usual.",
    "clip_fraction": "The share of steps that end an iteration outside PPO's clip range.",
    "entropy": "How random the policy is, in nats. It should fall slowly.",
    "policy_std": "The standard deviation of a continuous action.",
    "exploration": "How far actions depart from the likeliest. At 0, nothing new is tried.",
    "explained_variance": "The share of the returns' variance that the values predict.",
    "predicted_return": "The mean value of recent steps.",
    "realized_return": "The discounted return that followed those steps.",
    "temperature": "The weight of the entropy.",
    "gradient_norm": "Of the last update, before any clipping.",
    "learning_rate": "The highest of the optimizers' rates.",
    "weight_change": "How far the weights have moved, as a share of their first size.",
    "actions_at_bounds": "The share of continuous actions that lie at a bound.",
    "dormant_units": "The share of hidden units whose output hardly varies.",
}


class _Markup(str):
    """HTML. Any other string is text."""


def _tag(name: str, *children: Any, **attributes: str) -> _Markup:
    """A child is markup, text, or several of those."""
    own = "".join(f' {key.strip("_").replace("_", "-")}="{_text(value)}"' for key, value in attributes.items())
    return _Markup(f"<{name}{own}>" + ("" if name in ("img", "meta", "link") else f"{_text(children)}</{name}>"))


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content if isinstance(content, _Markup) else html.escape(printable(content))
    return "".join(map(_text, content))


def page_of(groups: Groups, metric: str, videos: Mapping[str, tuple[bytes, str]]) -> str:
    """``videos`` has, for some groups, an MP4 file and its caption; or no bytes, and the reason for that."""
    axis = steps_axis(groups)
    keys = {name: _key(index, name) for index, name in enumerate(groups)}
    sections = {
        "Scores": _scores(groups, scores_of(groups, axis, metric), keys, axis, metric),
        "Findings": _findings(groups, keys),
        "Curves": _charts(groups, keys, axis, metric),
        "Settings that differ": _settings(groups),
        "Videos": _videos(videos, keys),
    }
    bodies = {title: body for title, own in sections.items() if (body := list(own))}
    anchors = {title: title.split()[0].lower() for title in bodies}
    title = " against ".join(groups) if len(groups) <= 3 else f"{len(groups)} groups of runs"
    head = (
        _tag("meta", charset="utf-8"),
        _tag("meta", name_="viewport", content="width=device-width, initial-scale=1"),
        _tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        _tag("link", rel="icon", href="data:,"),
        _tag("title", title),
        _tag("style", _Markup(resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8"))),
    )
    links = _tag("nav", (_tag("a", each, href=f"#{anchor}") for each, anchor in anchors.items()))
    parts = (_tag("section", _tag("h2", each), body, id=anchors[each]) for each, body in bodies.items())
    return "<!doctype html>\n" + _tag(
        "html", _tag("head", head), _tag("body", _tag("h1", title), links, parts), lang="en"
    )


def _key(index: int, name: str) -> _Markup:
    color, style = curves.style_of(index)
    return _tag("span", _tag("span", class_="key", style=f"border-top-color: {color}; border-top-style: {style}"), name)


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> _Markup:
    """On a phone each row becomes a card, whose cells are named by ``data-name``."""
    body = (
        _tag("tr", (_tag("td", cell, data_name=name) for name, cell in zip(header, row, strict=True))) for row in rows
    )
    table = _tag("table", _tag("thead", _tag("tr", (_tag("th", name) for name in header))), _tag("tbody", body))
    return _tag("div", table, class_="scroll")


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _scores(
    groups: Groups, scores: list[Scores], keys: dict[str, _Markup], axis: str, metric: str
) -> Iterator[_Markup]:
    def row(own: Scores) -> list[Any]:
        interval = " to ".join(map(_number, own.interval)) if own.interval else "too few seeds"
        seeds = "; ".join(map(_number, own.values))
        return [keys[own.name], str(len(own.values)), f"{own.x:,.0f}", _number(own.interquartile_mean), interval, seeds]

    yield _tag(
        "p",
        "A seed's score is its ",
        _tag("code", metric),
        " at the furthest point that all seeds of its group have reached.",
    )
    if scores:
        yield _table(
            ["group", "seeds", AXES[axis], "interquartile mean", "95% interval", "each seed"], map(row, scores)
        )
    for run in (run for runs in groups.values() for run in runs if not run.has(metric)):
        yield _tag("p", f"{run.folder} has no score yet, and is left out.", class_="note")
    if comparisons := comparisons_of(scores):
        rows = (
            [
                keys[first],
                keys[second],
                f"{chance:.0%}",
                "{:.0%} to {:.0%}".format(*interval) if interval else "too few seeds",
                verdict,
            ]
            for first, second, chance, interval, verdict in comparisons
        )
        yield _table(["group", "against", "chance that a seed wins", "95% interval", "verdict"], rows)
    method = "The intervals are bootstrapped, and with fewer than ten seeds they tend to be too narrow."
    yield _tag("p", method, " A verdict rests on Mann and Whitney's rank test." * bool(comparisons), class_="note")


def _findings(groups: Groups, keys: dict[str, _Markup]) -> Iterator[_Markup]:
    for name, runs in groups.items():
        by_kind: dict[str, list[tuple[RunLog, Finding]]] = {}
        for run in runs:
            for kind, finding in {each.kind: each for each in findings_in(run)}.items():
                by_kind.setdefault(kind, []).append((run, finding))
        for kind, ((run, finding), *others) in by_kind.items():
            seeds = f" in {1 + len(others)} of {len(runs)} seeds" * (len(runs) > 1)
            evidence = _tag("p", f"In {run.folder.name}: " * (len(runs) > 1), finding.evidence)
            remedy = _tag("p", _tag("b", "Remedy: "), finding.remedy)
            yield _tag(
                "div", _tag("h3", keys[name], ": ", _tag("code", kind), seeds), evidence, remedy, class_="finding"
            )
        if not by_kind:
            has_vitals = any(run.has_vitals for run in runs)
            yield _tag("p", keys[name], ": nothing was found." if has_vitals else f": {NO_VITALS}")


def _charts(groups: Groups, keys: dict[str, _Markup], axis: str, metric: str) -> Iterator[_Markup]:
    def grid(charts: Iterable[_Markup], kind: str = "") -> _Markup:
        return _tag("div", charts, class_=f"grid {kind}".strip())

    runs = [run for own in groups.values() for run in own]
    names = [*dict.fromkeys(name for run in runs for name in run.columns if run.has(name) and name not in AXES)]
    main = [name for name in dict.fromkeys([metric, "return"]) if name in names]
    vitals = {
        name: sign for sign in _VITALS for name in names if name.startswith("vitals/") and name.endswith(f"/{sign}")
    }
    others = [name for name in names if name not in main and not name.startswith(("vitals/", "task/"))]
    yield _tag("p", keys.values(), class_="legend")
    yield _tag("p", "A thin line is one seed, a thick one their mean, and the band its 95% interval.", class_="note")
    for name in main:
        yield grid((_chart(groups, each, name, is_large=True) for each in (axis, "seconds")), "wide")
    if vitals:
        yield _tag("h2", "Vital signs")
        yield grid(_chart(groups, axis, name, _VITALS[sign]) for name, sign in [*vitals.items()][:_MOST_CHARTS])
    if others:
        charts = grid(_chart(groups, axis, name) for name in others[:_MOST_CHARTS])
        yield _tag("details", _tag("summary", "Other metrics"), charts)
    if left := max(len(vitals) - _MOST_CHARTS, 0) + max(len(others) - _MOST_CHARTS, 0):
        yield _tag("p", f"{left} more metrics are not shown. alf-lite plot draws any of them.", class_="note")


def _chart(groups: Groups, axis: str, metric: str, meaning: str = "", is_large: bool = False) -> _Markup:
    """As an image, in which nothing can clash with the page. Names are in the caption, and not in the picture."""
    import matplotlib
    from matplotlib.figure import Figure

    drawn = [[*curves.curves_of(runs, axis, metric, most_points=_MOST_POINTS).values()] for runs in groups.values()]
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 11 if is_large else 10}):
        figure = Figure(figsize=(5.6, 3.6) if is_large else (4, 2.4))
        panel = figure.add_axes((0.12, 0.14, 0.85, 0.8) if is_large else (0.16, 0.2, 0.8, 0.72))
        highs = [high for own in drawn for curve in own if (high := curve[:, 1].max()) > 0]
        if metric.endswith(_OF_ANY_SIZE) and highs and max(highs) > 20 * min(highs):
            panel.set_yscale("log")  # It has no place for a rate that has fallen to 0, or for the KL that follows.
            drawn = [[kept for each in own if len(kept := each[each[:, 1] > min(highs) / 1000])] for own in drawn]
        curves.draw(panel, drawn, axis, has_bands=is_large)
        panel.locator_params("x", nbins=5)
        figure.savefig(
            image := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    caption = _tag("figcaption", _tag("b", metric.removeprefix("vitals/")), _tag("span", meaning))
    return _tag(
        "figure",
        caption,
        _tag("img", src=_data("image/svg+xml", image.getvalue()), alt=f"{metric} against {AXES[axis]}"),
    )


def _settings(groups: Groups) -> Iterator[_Markup]:
    def shown(value: Any) -> Any:
        return "not used" if value is ... else _tag("code", value if isinstance(value, str) else json.dumps(value))

    differing = differences(groups)
    rows = {key: [_tag("code", key), *map(shown, values)] for key, values in differing.items()}
    # Another algorithm or optimizer brings many settings of its own, which would bury those that were changed.
    shared = [row for key, row in rows.items() if ... not in differing[key]]
    if shared:
        yield _table(["setting", *groups], shared)
    if rest := [row for key, row in rows.items() if ... in differing[key]]:
        summary = _tag("summary", f"Settings that only some groups use ({len(rest)})")
        yield _tag("details", summary, _table(["setting", *groups], rest), **{} if shared else {"open": ""})
    if len(groups) > 1 and not rows:
        yield _tag("p", "The groups differ only in their seeds.")


def _videos(videos: Mapping[str, tuple[bytes, str]], keys: dict[str, _Markup]) -> Iterator[_Markup]:
    options = dict.fromkeys(("autoplay", "controls", "loop", "muted", "playsinline"), "")
    figures = [
        _tag(
            "figure",
            _tag("figcaption", keys[name], _tag("span", caption)),
            _tag("video", src=_data("video/mp4", file), **options),
        )
        for name, (file, caption) in videos.items()
        if file
    ]
    if figures:
        yield _tag("div", figures, class_="grid")
    yield from (
        _tag("p", keys[name], f" has no video: {reason}") for name, (file, reason) in videos.items() if not file
    )


def _data(kind: str, content: bytes) -> _Markup:
    return _Markup(f"data:{kind};base64,{base64.b64encode(content).decode()}")
