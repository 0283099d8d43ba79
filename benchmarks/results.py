"""Write the table and the curves of the measured runs into docs/results.md, from the metrics in benchmarks/runs.

With --add, first keep those runs, which benchmarks.returns has trained and played.
"""

import argparse
import json
import math
import re
import shutil
import statistics
from pathlib import Path

import numpy as np

import alf_lite
from alf_lite.analysis.curves import band_of
from alf_lite.analysis.runs import RunLog
from alf_lite.storage.run_folder import checkpoint_dir
from alf_lite.storage.weights import WeightsAndCounters
from alf_lite.training.loop import loop_of

ROOT = Path(__file__).parent.parent
RUNS, PAGE, PLOT = ROOT / "benchmarks/runs", ROOT / "docs/results.md", ROOT / "docs/curves.png"
#: For a conf and an environment: another library's published figure or the task's threshold, and its source.
REFERENCES = json.loads((RUNS / "references.json").read_text())

_TABLE = re.compile(r"(?<=<!-- benchmarks\.results writes this table\. -->\n\n)(\|.*\n)*")
_POINTS_KEPT, _PANELS_ACROSS = 100, 4


def keep(run: Path, conf: str) -> None:
    """Its curve, thinned out, and what ``play`` found."""
    settings, played = alf_lite.Conf(run / "config.gin"), json.loads((run / "result.json").read_text())
    env, seed = settings.get("create_environment.env_name"), settings.get("TrainerConfig.random_seed")
    folder = RUNS / conf / env.replace("/", "-") / f"seed-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    kept = lines[::-1][:: math.ceil(len(lines) / _POINTS_KEPT)][::-1]
    points = [{"env_steps": each["env_steps"], "seconds": each["seconds"], "return": each["return"]} for each in kept]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in points))
    (folder / "result.json").write_text(json.dumps(played) + "\n")


def ship(run: Path, name: str) -> None:
    """Make it ``pretrained:NAME``: its weights and counters, without the optimizers' moments or replay."""
    folder, algorithm = ROOT / "pretrained" / name, alf_lite.load(run).algorithm
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for file in ("config.gin", "specs.txt", "metrics.jsonl"):
        shutil.copyfile(run / file, folder / file)
    counters = loop_of(algorithm).run
    saved = WeightsAndCounters(algorithm, counters)
    alf_lite.Checkpointer(checkpoint_dir(folder), algorithm=saved).save(counters.iteration)


def tasks() -> dict[tuple[str, str], list[Path]]:
    """The seeds' folders of each conf and environment, with those that have a reference last, in its order."""
    found = {(each.parent.name, each.name): sorted(each.iterdir()) for each in sorted(RUNS.glob("*/*/"))}
    listed = [(conf, env) for conf in REFERENCES for env in REFERENCES[conf]]
    return {
        task: found[task]
        for task in dict.fromkeys([*(task for task in found if task not in listed), *listed])
        if task in found
    }


def table() -> str:
    rows = [["conf", "task", "steps", "return, by seed", "minutes", "to compare"], ["---"] * 6]
    for (conf, env), folders in tasks().items():
        ends = [json.loads((each / "metrics.jsonl").read_text().splitlines()[-1]) for each in folders]
        figure, source = REFERENCES.get(conf, {}).get(env, (None, ""))
        rows.append(
            [
                f"`{conf}`",
                env,
                _steps(ends[0]["env_steps"]),
                "; ".join(map(_score, folders)),
                ", ".join(f"{end['seconds'] / 60:.0f}" for end in ends),
                "" if figure is None else f"{figure:,}, {source}",
            ]
        )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def draw() -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    shown = tasks()
    rows = math.ceil(len(shown) / _PANELS_ACROSS)
    figure = Figure(figsize=(12, 2.4 * rows), layout="constrained")
    for place, ((conf, env), folders) in enumerate(shown.items(), 1):
        panel = figure.add_subplot(rows, _PANELS_ACROSS, place)
        curves = [RunLog(folder).curve("env_steps", "return") for folder in folders]
        steps = band_of(curves).x
        returns = np.array([np.interp(steps, *curve.T) for curve in curves])
        panel.plot(steps, returns.mean(0))
        panel.fill_between(steps, returns.min(0), returns.max(0), alpha=0.2)
        if env in REFERENCES.get(conf, {}):
            panel.axhline(REFERENCES[conf][env][0], color="grey", linestyle="--", linewidth=1)
        panel.set_title(f"{conf}: {env}", fontsize="small")
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.tick_params(labelsize="small")
    figure.savefig(PLOT, dpi=80)


def page_with_table() -> str:
    return _TABLE.sub(lambda _: table(), PAGE.read_text())


def _score(folder: Path) -> str:
    played = json.loads((folder / "result.json").read_text())
    mean, successes = statistics.mean(played["returns"]), played.get("is_success")
    score = f"{folder.name.removeprefix('seed-')}: {mean:,.{0 if abs(mean) >= 100 else 2}f}"
    return f"{score}, with {statistics.mean(successes):.0%} successes" if successes else score


def _steps(count: int) -> str:
    return f"{count / 1e6:.2g}M" if count >= 1e6 else f"{count / 1e3:.2g}k" if count < 1e5 else f"{count / 1e4:.0f}0k"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--add", nargs="+", type=Path, default=[], metavar="RUN", help="folders named CONF-SEED")
    parser.add_argument("--ship", metavar="NAME", help="also make the first of them pretrained:NAME")
    flags = parser.parse_args()
    for run in flags.add:
        keep(run, run.resolve().name.rpartition("-")[0])
    if flags.ship:
        ship(flags.add[0], flags.ship)
    PAGE.write_text(page_with_table())
    draw()


if __name__ == "__main__":
    main()
