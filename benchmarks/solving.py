"""The seconds from launch until PPO solves CartPole, and the steady steps a second, beside each peer.

Each run is a new process with an empty cache, on so many cores. A figure is the median over the seeds.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import solvers

ROOT = Path(__file__).parent.parent


def measured(name: str, python: str, seed: int, cores: int, steps: int) -> dict[str, Any]:
    def pin() -> None:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])

    with tempfile.TemporaryDirectory() as cache:
        own = {"XDG_CACHE_HOME": cache, "OMP_NUM_THREADS": str(cores), "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
        command = [python, "-m", solvers.__name__, name, str(seed), str(time.time()), str(steps)]
        printed = subprocess.check_output(command, env=os.environ | own, preexec_fn=pin, text=True)
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--solvers", nargs="+", choices=solvers.SOLVERS, default=solvers.SOLVERS)
    parser.add_argument("--cores", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seeds", nargs="+", type=int, default=[201, 202, 203])
    parser.add_argument("--steps", type=int, default=solvers.MOST_STEPS, help="after which a run has failed")
    parser.add_argument("--rejax", default=str(ROOT / ".venv-rejax/bin/python"), help="the Python that has Rejax")
    flags = parser.parse_args()
    for cores in flags.cores:
        pythons = {name: flags.rejax if name == "Rejax" else sys.executable for name in flags.solvers}
        rounds = [
            {each[0]: measured(*each, seed, cores, flags.steps) for each in pythons.items()} for seed in flags.seeds
        ]
        for name in flags.solvers:
            runs = [each[name] for each in rounds]
            first, rate = (statistics.median(run[key] for run in runs) for key in ("first", "rate"))
            solved = ", ".join(f"{run['seconds'] or math.inf:.1f} s ({run['steps'] or 0:,} steps)" for run in runs)
            print(
                f"{cores} cores, {name}: training after {first:.1f} s, {rate:,.0f} steps/s; solved at {solved}",
                flush=True,
            )


if __name__ == "__main__":
    main()
