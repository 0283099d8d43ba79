"""Train the default agent on each task and seed of the scorecard that has no result yet, and write the tables.

Each run has a process and a core of its own, and starts from an empty compiler's cache. Its result is kept as soon as
it ends. Delete benchmarks/scorecard to measure a changed agent.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import alf_lite
from alf_lite.analysis.statistics import interquartile_interval, interquartile_mean
from alf_lite.system.files import write_atomically
from alf_lite.system.machine import available_cores
from benchmarks.scorecard_tasks import HELD_OUT, LISTED, SEEDS, Task

ROOT = Path(__file__).parent.parent
RESULTS, PAGE = ROOT / "benchmarks/scorecard", ROOT / "docs/results.md"
_WRITTEN = re.compile(r"(?<=<!-- benchmarks\.scorecard writes from here\. -->\n).*?(?=<!-- To here\. -->)", re.DOTALL)
_MOST_ENVIRONMENTS = 10


def result_file(task: Task, seed: int | str) -> Path:
    return RESULTS / task.name / f"{seed}.json"


def measure(task: Task, seed: int) -> None:
    """Train in this process, whose CPU time until then is the run's, with the compiler's; then play."""
    params = {"create_environment.env_kwargs": task.env_kwargs} if task.env_kwargs else {}
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"root_dir": folder, "seed": seed, "params": params, "show_progress": False}
        policy = alf_lite.train(env=task.env, num_env_steps=task.steps, **options)
        minutes = sum(os.times()[:4]) / 60
    if not result_file(task, "random").exists():
        _keep(task, "random", score=score_of(task, None, 0))
    _keep(task, seed, score=score_of(task, policy.algorithm, seed), core_minutes=round(minutes, 2))


def score_of(task: Task, algorithm: Any, seed: int) -> float:
    """Of the algorithm's likeliest actions or, without one, of random ones. Training has seen none of the episodes."""
    from alf_lite.algorithms import RandomAlgorithm
    from alf_lite.environments import create_environment
    from alf_lite.training.evaluation import run_episodes

    options = {"env_kwargs": task.env_kwargs, "info_keys": [task.info_key] if task.info_key else []}
    made = create_environment(task.env, seed=seed, batch_size=min(task.episodes, _MOST_ENVIRONMENTS), **options)
    with contextlib.closing(made) as env:
        player = algorithm or RandomAlgorithm(env.observation_spec(), env.action_spec())
        played = run_episodes(env, player, 0.0 if algorithm else 1.0, task.episodes)
    return statistics.fmean(each.info[task.info_key] if task.info_key else each.total_reward.sum() for each in played)


def _keep(task: Task, seed: int | str, **result: float) -> None:
    (path := result_file(task, seed)).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(result) + "\n")


def _run_apart(task: Task, seed: int) -> bool:
    with tempfile.TemporaryDirectory() as cache:
        alone = {"OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": cache}
        environment = {**os.environ, **alone, "MUJOCO_GL": "disable", "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-m", "benchmarks.scorecard", "--here", "--tasks", task.name, "--seeds", str(seed)]
        done = subprocess.run(command, cwd=cache, env=environment, capture_output=True, text=True)
    outcome = f"failed:\n{done.stderr[-2000:]}" if done.returncode else result_file(task, seed).read_text().strip()
    print(f"{task.name}, seed {seed}: {outcome}", flush=True)
    return not done.returncode


def results_of(task: Task) -> dict[int, dict[str, float]]:
    """By seed, each with its ``share`` of the way from random play to the mark."""
    found = {seed: json.loads(path.read_text()) for seed in SEEDS if (path := result_file(task, seed)).exists()}
    low = json.loads(result_file(task, "random").read_text())["score"] if found else 0
    return {seed: each | {"share": (each["score"] - low) / (task.mark - low)} for seed, each in found.items()}


def summary_of(tasks: Sequence[Task]) -> str:
    shares = [own for task in tasks if (own := [each["share"] for each in results_of(task).values()])]
    count, wanted = sum(map(len, shares)), len(tasks) * len(SEEDS)
    text = "" if count == wanted else f"Of these {wanted} runs, {count} have been made.\n"
    if shares:
        medians, mean = [statistics.median(own) for own in shares], interquartile_mean(np.concatenate(shares))
        text += f"The median seed reaches the mark on {sum(each >= 1 for each in medians)} of {len(shares)} tasks, "
        text += f"and is under half of it on {sum(each < 0.5 for each in medians)}.\n"
        text += f"The interquartile mean of the share of the mark is {mean:.2f}"
        has_seeds = min(map(len, shares)) > 1
        text += (
            ", with a 95% interval from {:.2f} to {:.2f}.\n".format(*interquartile_interval(shares))
            if has_seeds
            else ".\n"
        )
    return text


def table_of(tasks: Sequence[Task]) -> str:
    header = ["task", "steps", "random", "mark", "score, by seed", "median share", "core-minutes", "at most"]
    rows = [header, ["---"] * len(header)]
    for task in tasks:
        results = results_of(task)
        runs = [results.get(seed) for seed in SEEDS]
        row = [task.name, f"{task.steps / 1e6:g}M" if task.steps >= 1e6 else f"{task.steps // 1000}k"]
        row.append(_figure(json.loads(result_file(task, "random").read_text())["score"]) if results else "")
        row += [f"{task.mark:,g}: {task.source}", "; ".join(_figure(each["score"]) if each else "…" for each in runs)]
        row.append(f"{statistics.median(each['share'] for each in results.values()):.2f}" if results else "")
        row.append("; ".join(f"{each['core_minutes']:.1f}" if each else "…" for each in runs))
        rows.append([*row, f"{task.most_minutes:g}" if task.most_minutes else ""])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _figure(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def page_with_tables() -> str:
    held_out = (
        "### Held-out tasks\n\nNo setting of the agent was chosen on these, with one exception: its restarts leave the"
        " first half of\nthe warm-up whole because MountainCarContinuous needs a long random walk."
    )
    parts = summary_of(LISTED), table_of(LISTED), f"{held_out}\n{summary_of(HELD_OUT)}", table_of(HELD_OUT)
    return _WRITTEN.sub(lambda _: "".join(f"\n{part}" for part in parts) + "\n", PAGE.read_text())


def main() -> None:
    tasks = {task.name: task for task in (*LISTED, *HELD_OUT)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=tasks, default=[*tasks], metavar="TASK", help="by default all")
    parser.add_argument("--seeds", nargs="+", type=int, choices=SEEDS, default=SEEDS)
    parser.add_argument("--cores", type=int, default=available_cores(), help="how many runs go side by side")
    parser.add_argument("--here", action="store_true", help="make one run, in this process")
    flags = parser.parse_args()
    runs = [(tasks[name], seed) for seed in flags.seeds for name in flags.tasks]
    if flags.here:
        return measure(*runs[0])
    with ThreadPoolExecutor(flags.cores) as pool:
        ended_well = list(pool.map(lambda run: result_file(*run).exists() or _run_apart(*run), runs))
    PAGE.write_text(page_with_tables())
    raise SystemExit(not all(ended_well))


if __name__ == "__main__":
    main()
