"""The seconds of whole runs under each value of ``TrainerConfig.compile``, from launch and with an empty cache.

A run is stopped once it has taken half as long again as ``'auto'``, since it cannot then be the better one.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time

RUNS = [
    ("ppo", "CartPole-v1", 16_000),
    ("ppo", "CartPole-v1", 100_000),
    ("dqn", "CartPole-v1", 16_000),
    ("sac", "Pendulum-v1", 2000),
    ("auto", "CartPole-v1", 12_000),
    ("sac", "Pendulum-v1", 8000),
    ("dqn", "CartPole-v1", 300_000),
    ("ppo", "CartPole-v1", 4_000_000),
]


def seconds_of(conf: str, env: str, steps: int, choice: bool | str, most: float | None = None) -> float:
    settings = {"num_env_steps": steps, "compile": choice}
    flags = [f"--conf={conf}", f"--env={env}", "--seed=0"]
    flags += [f"--conf_param=TrainerConfig.{name}={value!r}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "alf_lite.bin.train", f"--root_dir={folder}/run", *flags]
        start, variables = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": folder}
        try:
            subprocess.run(command, env=variables, check=True, capture_output=True, timeout=most)
        except subprocess.TimeoutExpired:
            return math.inf
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    for run in RUNS:
        autos = (seconds_of(*run, "auto") for _ in range(repeats))
        rounds = [[*(seconds_of(*run, choice, 1.5 * auto) for choice in (False, True)), auto] for auto in autos]
        never, always, auto = map(statistics.median, zip(*rounds, strict=True))
        times = f"False {never:.1f} s, True {always:.1f} s, 'auto' {auto:.1f} s"
        print(f"{run}: {times}, which is {auto / min(never, always):.2f} of the better", flush=True)


if __name__ == "__main__":
    main()
