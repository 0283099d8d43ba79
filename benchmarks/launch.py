"""Seconds from launching ``train`` to the end of a first iteration of one step, beside importing torch."""

import statistics
import subprocess
import sys
import tempfile
import time

TASKS = {"ppo": "CartPole-v1", "sac": "Pendulum-v1", "ppo_humanoid": "HumanoidBulletEnv-v0"}
ONE_STEP = [f"--conf_param=TrainerConfig.{name}=1" for name in ("unroll_length", "num_updates_per_train_iter")]


def seconds_until(text: str, *arguments: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-u", *arguments], stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout or () if text in line)
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def launch(conf: str) -> float:
    flags = f"--conf={conf}", f"--env={TASKS[conf]}", *ONE_STEP
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return seconds_until("steps/s", "-m", "alf_lite.bin.train", f"--root_dir={folder}", *flags)


def main() -> None:
    rounds = [[seconds_until("done", "-c", "import torch; print('done')"), *map(launch, TASKS)] for _ in range(5)]
    bare, *launches = map(statistics.median, zip(*rounds, strict=True))
    print(f"import torch: {bare:.1f} s")
    for conf, seconds in zip(TASKS, launches, strict=True):
        print(f"{conf}: {seconds:.1f} s, which is {seconds - bare:.1f} s more")


if __name__ == "__main__":
    main()
