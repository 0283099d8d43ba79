"""Run the CUDA tests and the GPU benchmark, and write what they print into one report."""

import argparse
import importlib.util
import platform
import subprocess
import sys
from pathlib import Path

import torch

JOBS = ("sac", "td3", "dqn", "ppo_8", "ppo_256")


def section(title: str, *arguments: str) -> tuple[str, bool]:
    """The report's part for one Python command, and whether that succeeded."""
    print(f"{title}...", flush=True)
    done = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    outcome = f"It failed, with status {done.returncode}." if done.returncode else "It succeeded."
    output = "".join(f"    {line}\n" for line in done.stdout.splitlines())
    return f"## {title}\n\n`python {' '.join(arguments)}`\n\n{outcome}\n\n{output}", not done.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu_report.md"))
    parser.add_argument("--jobs", nargs="*", default=JOBS)
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device.")
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Python {platform.python_version()}"
    commands = {"The CUDA tests": ("-m", "pytest", "-k", "cuda", "--tb=short")}
    # SBX needs a JAX that was built for CUDA.
    has_jax = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
    peers = ("stable_baselines3", *["sbx"] * has_jax)
    for job in flags.jobs:
        commands[job] = ("-m", "benchmarks.speed", "--compile", "--device=cuda", f"--jobs={job}", "--peers", *peers)
    parts, succeeded = [f"# GPU report\n\n{machine}.\n"], True
    for title, command in commands.items():
        text, is_good = section(title, *command)
        parts, succeeded = [*parts, text], succeeded and is_good
        flags.out.write_text("\n".join(parts), encoding="utf-8")  # A run that is cut short keeps what it has.
    print(f"Wrote {flags.out}.")
    return int(not succeeded)


if __name__ == "__main__":
    sys.exit(main())
