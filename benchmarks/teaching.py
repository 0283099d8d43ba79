"""Make the runs of teaching that have no result yet, and write their tables.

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
from benchmarks.teaching_tasks import CHANGES, SPEED_LIMITS, VARIATIONS, MetaWorld, SpeedLimit, scripted_controller

ROOT = Path(__file__).parent.parent
RESULTS, PAGE, DATA = ROOT / "benchmarks/teaching_results", ROOT / "docs/teaching-results.md", ROOT / "build/offline"
#: For the jobs whose names match, the seeds. No setting was chosen on those.
SEEDS = {
    "offline": (3007, 3008, 3009),
    "dataset|demonstrations": (3008, 3009, 3010),
    "limits.*longer": (3014, 3015, 3016),
    "limits.*auto": (3011, 3012, 3013),
    "": (3004, 3005, 3006),
}
ARM_TASKS, ARM_STEPS = ("pick-place", "assembly", "peg-insert-side"), 100_000
#: The conf of the run that makes a task's offline data, and the medium policy's share of that run's best return.
DATA_RUNS = {"Hopper-v5": ("auto", 2 / 3), "HalfCheetah-v5": ("crossq", 1.0)}
LIMITED_STEPS = {"auto": 300_000, "ppo": 1_000_000}
LIMITED = {
    f"limits-{task}-{conf}": (task, conf, steps) for task in SPEED_LIMITS for conf, steps in LIMITED_STEPS.items()
}
LIMITED["limits-HalfCheetah-v5-auto-longer"] = "HalfCheetah-v5", "auto", 600_000
_ONE_CORE: dict[str, Any] = {"show_progress": False, "num_threads": 1}
_IN_PROCESS = {"create_environment.num_workers": 0}
_WIDTH, _HOPPER = 10, "Hopper-v5"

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
    (conf, share), run = DATA_RUNS[task], DATA / task / "run"
    options = {"num_env_steps": 200_000, "save_trajectories": True, "params": _IN_PROCESS, **_ONE_CORE}
    if not run.exists():
        alf_lite.train(conf, task, root_dir=run, seed=1, **options)
    policies = [alf_lite.load(run, step) for step in Checkpointer(checkpoint_dir(run)).steps()]
    scores = [_mean_return(played(policy, task, _WIDTH)) for policy in policies]
    medium = min(range(len(scores)), key=lambda index: abs(scores[index] - share * max(scores)))
    with contextlib.closing(create_environment(task, seed=1, batch_size=_WIDTH)) as env, torch.no_grad():
        torch.manual_seed(1)
        rollout = Rollout(env, policies[medium].algorithm, 1.0)
        writer = TrajectoryWriter(DATA / task / "medium", specs=StoredSpecs.of(env).text())
        for _ in range(100_000 // _WIDTH + 1):
            step = rollout.decide()
            writer.add(step.raw, step.policy_step)
            rollout.execute(step)
    rows = [line.split(",") for line in (run / "episodes.csv").read_text().splitlines()]
    replay_mean = statistics.fmean(float(row[rows[0].index("return")]) for row in rows[1:])
    _keep(f"offline-{task}-medium", "data", {"mean": _mean_return(rollout.tracker.episodes), "best": scores[medium]})
    _keep(f"offline-{task}-replay", "data", {"mean": replay_mean, "best": max(scores)})


def offline(task: str, kind: str, seed: int, folder: Path) -> Result:
    dataset = DATA / task / ("medium" if kind == "medium" else "run/trajectories")
    policy = alf_lite.train(dataset=str(dataset), root_dir=folder, seed=seed, **_ONE_CORE)
    return _minutes() | {"score": _mean_return(played(policy, task, 20))}


def limited(task: str, conf: str, steps: int, seed: int, folder: Path) -> Result:
    params = {"create_environment.env_kwargs": {"task": task}, **_IN_PROCESS}
    options = {"num_env_steps": steps, "cost_limits": {"cost": 25}, "params": params, **_ONE_CORE}
    policy, result = alf_lite.train(conf, SpeedLimit, root_dir=folder, seed=seed, **options), _minutes()
    episodes = played(policy, SpeedLimit, 50, env_kwargs={"task": task}, info_keys=["cost"])
    return result | {"score": _mean_return(episodes), "cost": statistics.fmean(e.info["cost_sum"] for e in episodes)}


def from_a_clone(seed: int, folder: Path) -> Result:
    """PPO from a clone of Hopper's medium data, and for as long from nothing."""
    options: dict[str, Any] = {"seed": seed, **_ONE_CORE}
    data = str(DATA / _HOPPER / "medium")
    policies = {"clone": alf_lite.train("bc", dataset=data, root_dir=folder / "bc", num_iterations=500, **options)}
    options |= {"num_env_steps": 60_000, "params": _IN_PROCESS}
    for name, own in {"after": {"init_from": str(folder / "bc")}, "alone": {}}.items():
        policies[name] = alf_lite.train("ppo", _HOPPER, root_dir=folder / name, **options, **own)
    return {name: _mean_return(played(policy, _HOPPER, 20)) for name, policy in policies.items()}


def varied(seed: int, folder: Path) -> Result:
    """PPO with and without the wrappers, each on the usual Hopper and on a changed one."""
    result = {}
    for name, wrappers in {"plain": [], "varied": VARIATIONS}.items():
        options = {"params": {"create_environment.gym_env_wrappers": wrappers, **_IN_PROCESS}, **_ONE_CORE}
        policy = alf_lite.train("ppo", _HOPPER, root_dir=folder / name, seed=seed, num_env_steps=600_000, **options)
        for place, changes in {"usual": [], "changed": CHANGES}.items():
            result[f"{name}_{place}"] = _mean_return(played(policy, _HOPPER, 20, gym_env_wrappers=changes))
    return result


JOBS: dict[str, Callable[[int, Path], Result]] = {
    **{
        f"arm-{task}-{way}": partial(on_the_arm, task, way)
        for task in ARM_TASKS
        for way in ("dataset", "demonstrations", "neither")
    },
    **{f"offline-{task}-{kind}": partial(offline, task, kind) for task in DATA_RUNS for kind in ("medium", "replay")},
    **{job: partial(limited, *run) for job, run in LIMITED.items()},
    "clone-Hopper-v5": from_a_clone,
    "varied-Hopper-v5": varied,
}


def _seeds_of(job: str) -> Sequence[int]:
    return next(seeds for pattern, seeds in SEEDS.items() if re.search(pattern, job))


def _file(job: str, seed: int | str) -> Path:
    return RESULTS / job / f"{seed}.json"


def _keep(job: str, seed: int | str, result: Result) -> None:
    _file(job, seed).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(_file(job, seed), json.dumps({name: round(each, 3) for name, each in result.items()}) + "\n")


def _cell(job: str, name: str, form: str, seeds: Sequence[int | str] = ()) -> str:
    files = [_file(job, seed) for seed in seeds or _seeds_of(job)]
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
    limits = [["task", "conf", "steps", "return, by seed", "cost", "core-minutes"]]
    for task in DATA_RUNS:
        for kind in ("medium", "replay"):
            cell = partial(_cell, f"offline-{task}-{kind}")
            known = (cell(name, ",.0f", ["data"]) for name in ("mean", "best"))
            data.append([task, kind, *known, cell("score", ",.0f"), cell("minutes", ".1f")])
    for job, (task, conf, steps) in LIMITED.items():
        cells = (_cell(job, name, form) for name, form in {"score": ",.0f", "cost": ".1f", "minutes": ".1f"}.items())
        limits.append([task, f"`{conf}`", f"{steps:,}", *cells])
    cell = partial(_cell, "clone-Hopper-v5", form=",.0f")
    clone = [["the clone", "PPO from the clone", "PPO from nothing"], [*map(cell, ("clone", "after", "alone"))]]
    cell, changed = partial(_cell, "varied-Hopper-v5", form=",.0f"), [["trained", "the usual robot", "the changed one"]]
    for name, words in {"plain": "without the wrappers", "varied": "with them"}.items():
        changed.append([words, cell(f"{name}_usual"), cell(f"{name}_changed")])
    return {"clone": clone, "changed": changed, "arm": arm, "training": training, "offline": data, "limits": limits}


def page_with_tables() -> str:
    def written(match: re.Match[str]) -> str:
        header, *rows = tables()[match[2]]
        return match[1] + "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))

    return re.sub(r"(<!-- benchmarks\.teaching writes the (\w+) table\. -->\n\n)(\|.*\n)*", written, PAGE.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=[*JOBS], metavar="JOB", help="by default all")
    parser.add_argument("--seeds", nargs="+", type=int, help="by default all of each job's")
    parser.add_argument("--here", type=Path, metavar="DIR", help="make one run, in this process and that folder")
    flags = parser.parse_args()
    runs = [(job, seed) for job in flags.jobs for seed in _seeds_of(job) if seed in (flags.seeds or [seed])]
    if flags.here:
        return _keep(*runs[0], JOBS[runs[0][0]](runs[0][1], flags.here))
    for job, seed in (run for run in runs if not _file(*run).exists()):
        for task in DATA_RUNS:
            if job.startswith((f"offline-{task}", f"clone-{task}")) and not (DATA / task / "medium").exists():
                make_data(task)
        with tempfile.TemporaryDirectory() as folder:
            alone = {"OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": f"{folder}/cache", "MUJOCO_GL": "disable"}
            one = ["--jobs", job, "--seeds", str(seed), "--here", f"{folder}/run"]
            subprocess.run([sys.executable, "-m", "benchmarks.teaching", *one], env=os.environ | alone, check=True)
        print(job, seed, _file(job, seed).read_text(), end="", flush=True)
    PAGE.write_text(page_with_tables())


if __name__ == "__main__":
    main()
