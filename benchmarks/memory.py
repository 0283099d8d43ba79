"""Run ``train`` with the given flags, and print the memory of all its processes once a minute."""

import subprocess
import sys

import psutil


def megabytes(process: psutil.Process) -> int:
    """Pages that the process and its descendants share are counted once."""
    family = [process, *process.children(recursive=True)]
    return round(sum(each.memory_full_info().pss for each in family) / 1e6)


def main() -> None:
    sizes = []
    with subprocess.Popen([sys.executable, "-m", "alf_lite.bin.train", *sys.argv[1:]]) as training:
        while training.poll() is None:
            try:
                training.wait(60)
            except subprocess.TimeoutExpired:
                sizes.append(megabytes(psutil.Process(training.pid)))
    print(f"MB after each minute: {sizes}")
    sys.exit(training.returncode)


if __name__ == "__main__":
    main()
