"""Make the runs on demonstrations, offline data and cost limits that have no result yet, and write their tables.

Each run has a process of its own. Its result is kept in benchmarks/teaching_results, so delete that to measure again.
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
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import alf_lite
from alf_lite.environments import create_environment
from alf_lite.metrics import Episode
from alf_lite.replay import TrajectoryWriter
from alf_lite.storage.checkpointer import Checkpointer
from alf_lite.storage.run_folder import checkpoint_dir
from alf_lite.storage.stored_specs import StoredSpecs
from alf_lite.system.files import write_atomically
from alf_lite.training.evaluation import run_episodes
from alf_lite.training.rollout import Rollout
from benchmarks.teaching_tasks import SPEED_LIMITS, MetaWorld, SpeedLimit, scripted_controller

ROOT = Path(__file__).parent.parent
RESULTS, PAGE, DATA = ROOT / "benchmarks/teaching_results", ROOT / "docs/teaching-results.md", ROOT / "build/offline"
#: No setting was chosen on these.
SEEDS = (3001, 3002, 3003)
ARM_TASKS, ARM_STEPS = ("pick-place", "assembly", "peg-insert-side"), 100_000
#: The conf of the run that makes a task's offline data, and which of its ten checkpoints is the medium policy.
DATA_RUNS = {"Hopper-v5": ("auto", 3), "HalfCheetah-v5": ("crossq", 10)}
LIMITED_STEPS = {"auto": 300_000, "ppo": 1_000_000}
_ONE_CORE: dict[str, Any] = {"show_progress": False, "num_threads": 1}
_IN_PROCESS = {"create_environment.num_workers": 0}
_WIDTH = 10

Result = dict[str, float]


def played(policy: alf_lite.Policy, env: Any, episodes: int, **options: Any) -> list[Episode]:
    """With the likeliest actions, in episodes that no training has seen."""
    with contextlib.closing(create_environment(env, seed=0, batch_size=_WIDTH, **options)) as batch:
        return run_episodes(batch, policy.algorithm, 0.0, episodes)


def _mean_return(episodes: Sequence[Episode]) -> float:
    return statistics.fmean(float(each.total_reward) for each in episodes)


def _minutes() -> Result:
    return {"minutes": sum(os.times()[:4]) / 60}


def on_the_arm(task: str, way: str, seed: int, folder: Path) -> Result:
    """Each seed has its own 25 episodes of the scripted controller."""
    kwargs, options = {"task": task}, {"root_dir": folder / "run", "seed": seed, **_ONE_CORE}
    if way != "neither":
        alf_lite.record(scripted_controller(task), MetaWorld, folder / "demos", 25, seed, env_kwargs=kwargs)
        options[way] = str(folder / "demos")
    if way != "dataset":
        options |= {"env": MetaWorld, "num_env_steps": ARM_STEPS, "params": {"create_environment.env_kwargs": kwargs}}
    policy, result = alf_lite.train(**options), _minutes()
    if way == "demonstrations":
        rows = [line.split(",") for line in (folder / "run/episodes.csv").read_text().splitlines()]
        successes = [float(row[rows[0].index("return")]) for row in rows[1:]]
        blocks = [statistics.fmean(successes[start : start + 100]) for start in range(0, len(successes) - 99, 100)]
        result |= {"first": blocks[0], "worst": min(blocks)}
    episodes = played(policy, MetaWorld, 100, env_kwargs=kwargs)
    return result | {"score": _mean_return(episodes), "length": statistics.fmean(each.length for each in episodes)}


def make_data(task: str) -> None:
    """A run's 200,000 steps, and 100,000 that its medium policy samples."""
    (conf, medium), run = DATA_RUNS[task], DATA / task / "run"
    options = {"num_env_steps": 200_000, "save_trajectories": True, "params": _IN_PROCESS, **_ONE_CORE}
    if not run.exists():
        alf_lite.train(conf, task, root_dir=run, seed=1, **options)
    policies = [alf_lite.load(run, step) for step in Checkpointer(checkpoint_dir(run)).steps()]
    scores = [_mean_return(played(policy, task, _WIDTH)) for policy in policies]
    with contextlib.closing(create_environment(task, seed=1, batch_size=_WIDTH)) as env, torch.no_grad():
        torch.manual_seed(1)
        rollout = Rollout(env, policies[medium - 1].algorithm, 1.0)
        writer = TrajectoryWriter(DATA / task / "medium", specs=StoredSpecs.of(env).text())
        for _ in range(100_000 // _WIDTH + 1):
            step = rollout.decide()
            writer.add(step.raw, step.policy_step)
            rollout.execute(step)
    rows = [line.split(",") for line in (run / "episodes.csv").read_text().splitlines()]
    replay_mean = statistics.fmean(float(row[rows[0].index("return")]) for row in rows[1:])
    _keep(
        f"offline-{task}-medium", "data", {"mean": _mean_return(rollout.tracker.episodes), "best": scores[medium - 1]}
    )
    _keep(f"offline-{task}-replay", "data", {"mean": replay_mean, "best": max(scores)})


def offline(task: str, kind: str, seed: int, folder: Path) -> Result:
    dataset = DATA / task / ("medium" if kind == "medium" else "run/trajectories")
    policy = alf_lite.train(dataset=str(dataset), root_dir=folder, seed=seed, **_ONE_CORE)
    return _minutes() | {"score": _mean_return(played(policy, task, 20))}


def limited(task: str, conf: str, seed: int, folder: Path) -> Result:
    params = {"create_environment.env_kwargs": {"task": task}, **_IN_PROCESS}
    options = {"num_env_steps": LIMITED_STEPS[conf], "cost_limits": {"cost": 25}, "params": params, **_ONE_CORE}
    policy, result = alf_lite.train(conf, SpeedLimit, root_dir=folder, seed=seed, **options), _minutes()
    episodes = played(policy, SpeedLimit, 50, env_kwargs={"task": task}, info_keys=["cost"])
    return result | {"score": _mean_return(episodes), "cost": statistics.fmean(e.info["cost_sum"] for e in episodes)}


JOBS: dict[str, Callable[[int, Path], Result]] = {
    **{
        f"arm-{task}-{way}": partial(on_the_arm, task, way)
        for task in ARM_TASKS
        for way in ("dataset", "demonstrations", "neither")
    },
    **{f"offline-{task}-{kind}": partial(offline, task, kind) for task in DATA_RUNS for kind in ("medium", "replay")},
    **{f"limits-{task}-{conf}": partial(limited, task, conf) for task in SPEED_LIMITS for conf in LIMITED_STEPS},
}


def _file(job: str, seed: int | str) -> Path:
    return RESULTS / job / f"{seed}.json"


def _keep(job: str, seed: int | str, result: Result) -> None:
    _file(job, seed).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(_file(job, seed), json.dumps({name: round(each, 3) for name, each in result.items()}) + "\n")


def _cell(job: str, name: str, form: str, seeds: Sequence[int | str] = SEEDS) -> str:
    files = [_file(job, seed) for seed in seeds]
    return "; ".join(format(json.loads(each.read_text())[name], form) if each.exists() else "…" for each in files)


def tables() -> dict[str, list[list[str]]]:
    arm = [["task", "from", "successes, by seed", "steps an episode", "core-minutes"]]
    training = [["task", "the first 100 episodes", "the worst 100"]]
    ways = {"dataset": "the data alone", "demonstrations": "both", "neither": "the environment alone"}
    for task in ARM_TASKS:
        for way, words in ways.items():
            cell = partial(_cell, f"arm-{task}-{way}")
            arm.append([task, words, cell("score", ".0%"), cell("length", ".0f"), cell("minutes", ".1f")])
        training.append([task, *(_cell(f"arm-{task}-demonstrations", name, ".0%") for name in ("first", "worst"))])
    data = [["task", "data", "its mean return", "its best policy", "return, by seed", "core-minutes"]]
    limits = [["task", "conf", "return, by seed", "cost", "core-minutes"]]
    for task in DATA_RUNS:
        for kind in ("medium", "replay"):
            cell = partial(_cell, f"offline-{task}-{kind}")
            known = (cell(name, ",.0f", ["data"]) for name in ("mean", "best"))
            data.append([task, kind, *known, cell("score", ",.0f"), cell("minutes", ".1f")])
        for conf in LIMITED_STEPS:
            cell = partial(_cell, f"limits-{task}-{conf}")
            limits.append([task, f"`{conf}`", cell("score", ",.0f"), cell("cost", ".1f"), cell("minutes", ".1f")])
    return {"arm": arm, "training": training, "offline": data, "limits": limits}


def page_with_tables() -> str:
    def written(match: re.Match[str]) -> str:
        header, *rows = tables()[match[2]]
        return match[1] + "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))

    return re.sub(r"(<!-- benchmarks\.teaching writes the (\w+) table\. -->\n\n)(\|.*\n)*", written, PAGE.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=[*JOBS], metavar="JOB", help="by default all")
    parser.add_argument("--seeds", nargs="+", type=int, choices=SEEDS, default=SEEDS)
    parser.add_argument("--here", type=Path, metavar="DIR", help="make one run, in this process and that folder")
    flags = parser.parse_args()
    runs = [(job, seed) for seed in flags.seeds for job in flags.jobs]
    if flags.here:
        return _keep(*runs[0], JOBS[runs[0][0]](runs[0][1], flags.here))
    for job, seed in (run for run in runs if not _file(*run).exists()):
        for task in DATA_RUNS:
            if job.startswith(f"offline-{task}") and not (DATA / task / "medium").exists():
                make_data(task)
        with tempfile.TemporaryDirectory() as folder:
            alone = {"OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": f"{folder}/cache", "MUJOCO_GL": "disable"}
            one = ["--jobs", job, "--seeds", str(seed), "--here", f"{folder}/run"]
            subprocess.run([sys.executable, "-m", "benchmarks.teaching", *one], env=os.environ | alone, check=True)
        print(job, seed, _file(job, seed).read_text(), end="", flush=True)
    PAGE.write_text(page_with_tables())


if __name__ == "__main__":
    main()
