"""Kill training at random moments, and check that only the steps since the last save are lost.

python -m tests.kills [--kills 50]
"""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path

import psutil
import torch

from alf_lite import Checkpointer
from tests.building import run_python, start_python

UNROLL = 4
ENVIRONMENTS = {"ppo": "CartPole-v1", "sac": "Pendulum-v1"}
# Saving after every iteration puts many of the kills inside a save.
PARAMS = [
    "TrainerConfig.num_env_steps=1e9",
    f"TrainerConfig.unroll_length={UNROLL}",
    "TrainerConfig.initial_collect_steps=0",
    "TrainerConfig.checkpoint_seconds=1e-6",
    "TrainerConfig.summary_interval=1",
    "create_environment.num_parallel_environments=2",
    "create_environment.num_workers=2",
    "create_environment.max_episode_steps=10",
]


def saved_state(folder):
    """The newest checkpoint's iteration, and the log lines that it covers, after checking that all of it is there."""
    checkpoints = folder / "train/algorithm"
    if not (steps := Checkpointer(checkpoints).steps()):
        return 0, [], []
    newest = steps[-1]
    assert Checkpointer(checkpoints).load(newest) == newest
    parts = {file.stem: torch.load(file)["state"] for file in checkpoints.glob(f"ckpt-{newest}/*.pt")}
    counters = parts["optimizer"]["algorithm/run"]
    assert counters["iteration"] == newest
    if "SacAlgorithm" in (folder / "config.gin").read_text():
        assert parts["replay"]["algorithm/buffer"]["shards"][0]["position"] == UNROLL * newest
    metrics = (folder / "metrics.jsonl").read_text().splitlines()[:newest]
    assert [json.loads(line)["iteration"] for line in metrics] == list(range(1, newest + 1))
    rows = (folder / "episodes.csv").read_text().split("\n")[1:-1]
    return newest, metrics, [row for row in rows if int(row.partition(",")[0]) <= counters["env_steps"]]


def survive(conf, kills, folder, rng):
    """Returns the last iteration, and how many of the kills fell inside a save."""
    flags = [
        f"--conf={conf}",
        f"--env={ENVIRONMENTS[conf]}",
        f"--root_dir={folder}",
        *(f"--conf_param={param}" for param in PARAMS),
    ]
    shared, (iteration, metrics, episodes), inside, start_up = set(os.listdir("/dev/shm")), saved_state(folder), 0, None
    for _ in range(kills):
        started, process = time.monotonic(), start_python("-m", "alf_lite.bin.train", *flags)
        if start_up and rng.random() < 0.2:
            time.sleep(rng.uniform(0.7, 1) * start_up)
        else:
            lines = [process.stdout.readline() for _ in range(1 + bool(iteration))]
            assert lines[-1].startswith("Run folder"), lines + process.stdout.readlines()
            assert not iteration or lines[0] == f"resuming from iteration {iteration}\n"
            start_up = time.monotonic() - started
            while not Checkpointer(folder / "train/algorithm").has_checkpoint():
                assert process.poll() is None, process.stdout.read()
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 1))
        workers, seen = psutil.Process(process.pid).children(True), Checkpointer(folder / "train/algorithm").steps()
        process.kill()
        output, _ = process.communicate(timeout=60)  # The workers hold the pipe open for as long as they live.
        assert process.returncode == -9 and "damaged" not in output, output
        assert not [each for each in psutil.wait_procs(workers, 5)[1] if each.status() != psutil.STATUS_ZOMBIE]
        assert set(os.listdir("/dev/shm")) <= shared
        inside += (folder / "train/algorithm/.partial").exists()
        before, (iteration, metrics, episodes) = (metrics, episodes), saved_state(folder)
        assert iteration >= max(seen)
        assert (metrics[: len(before[0])], episodes[: len(before[1])]) == before
    run_python("-m", "alf_lite.bin.train", *flags, f"--conf_param=TrainerConfig.num_iterations={iteration + 2}")
    assert saved_state(folder)[0] == iteration + 2
    assert not list(folder.rglob(".*"))
    return iteration, inside


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="for each of PPO and SAC")
    kills = parser.parse_args().kills
    for conf in ("ppo", "sac"):
        with tempfile.TemporaryDirectory() as folder:
            iteration, inside = survive(conf, kills, Path(folder), random.Random(0))
        print(f"{conf}: {kills} kills, {inside} of them inside a save; whole at iteration {iteration}", flush=True)


if __name__ == "__main__":
    main()
