"""``train --seeds``: a process and a run folder for each seed, as many at once as there are cores."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from alf_lite.bin import command
from alf_lite.config import record
from alf_lite.config.trainer_config import CONFIG_FILE, RUNS
from alf_lite.errors import UserError, WorkerError
from alf_lite.storage.run_folder import holds_run, locked, seed_dir, seed_dirs

# Each seed's process gets its own value of these flags, or none.
_OF_EACH_SEED = ("root_dir", "seed", "seeds")
_MISTAKE, _INTERRUPTED = 2, 130


def seeds_to_train(flags: argparse.Namespace) -> list[int]:
    """Those of ``--seeds``, or else those that ``--root_dir`` has begun with; or none, for an ordinary run."""
    has_seeds = flags.root_dir and not holds_run(flags.root_dir) and seed_dirs(flags.root_dir)
    seeds = list(dict.fromkeys(flags.seeds or has_seeds or ()))
    if seeds and flags.seed is not None:
        raise UserError("--seed is for one run. For a folder with a run for each seed, give --seeds alone.")
    if seeds and flags.root_dir and holds_run(flags.root_dir):
        raise UserError(f"{flags.root_dir} holds one run, so --seeds cannot put others in it. Choose another root_dir.")
    return seeds


def train_seeds(flags: argparse.Namespace, seeds: Sequence[int]) -> None:
    """A seed that fails does not stop the others. After a signal, each saves, and no further one starts."""
    from alf_lite.system.learners import started_by_torchrun
    from alf_lite.system.machine import available_cores

    if started_by_torchrun():
        raise UserError("--seeds starts its own processes. Under torchrun, give each seed a command of its own.")
    begun = (
        [each for each in seed_dirs(flags.root_dir).values() if (each / CONFIG_FILE).is_file()]
        if flags.root_dir
        else []
    )
    # A seed that has not started takes the conf of one that has.
    sibling = {"conf_from": flags.conf_from or begun[0]} if begun and not flags.conf else {}
    first = argparse.Namespace(**vars(flags) | sibling | {"root_dir": None})
    conf = command.starting_conf(first)
    named = conf.get("TrainerConfig.root_dir")
    root = Path(flags.root_dir or named or record.new_folder(RUNS, [*first.conf, "seeds"][0])).expanduser()

    def arguments(seed: int) -> list[str]:
        folder = seed_dir(root, seed)
        given = {name: value for name, value in vars(flags).items() if name not in _OF_EACH_SEED}
        given |= {"root_dir": folder, "seed": seed} | ({} if folder in begun else sibling)
        pairs = [
            (name, each) for name, value in given.items() for each in (value if isinstance(value, list) else [value])
        ]
        return [
            f"--{name}" + f"={each}" * (each is not True)
            for name, each in pairs
            if each is not None and each is not False
        ]

    with locked(str(root)):
        for seed in seeds:
            seed_dir(root, seed).mkdir(exist_ok=True)  # From these, a resume knows the seeds that have yet to start.
        print(f"Run folder: {root}", flush=True)
        statuses = _SideBySide().run({seed: arguments(seed) for seed in seeds}, available_cores())
    failed = [str(seed) for seed, status in statuses.items() if status not in (0, _INTERRUPTED)]
    if failed:
        error = UserError if set(statuses.values()) <= {0, _MISTAKE, _INTERRUPTED} else WorkerError
        raise error(f"seed{'s' * (len(failed) > 1)} {', '.join(failed)} failed, as shown above.")
    if _INTERRUPTED in statuses.values():
        raise KeyboardInterrupt(f"train on {root} again to resume")
    print(f"Compare the seeds with: alf-lite report {root}")


class _SideBySide:
    """The processes have a group of their own, so each gets a signal once: from here."""

    def __init__(self) -> None:
        self._running: list[subprocess.Popen[str]] = []
        self._is_stopping, self._lock = False, threading.RLock()

    def run(self, arguments: dict[int, list[str]], cores: int) -> dict[int, int]:
        """Each seed's exit status."""
        with contextlib.ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:
                    stack.callback(signal.signal, number, signal.signal(number, self._pass_on))
            with ThreadPoolExecutor(cores) as pool:
                return dict(zip(arguments, pool.map(self._train, arguments, arguments.values()), strict=True))

    def _pass_on(self, number: int, frame: object) -> None:
        with self._lock:
            self._is_stopping = True
            for process in self._running:
                process.send_signal(number)

    def _train(self, seed: int, arguments: list[str]) -> int:
        code = f"from {__name__} import train_for; train_for({os.getpid()})"
        variables = {
            "OMP_NUM_THREADS": "1",
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        with self._lock:
            if self._is_stopping:
                return _INTERRUPTED
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=variables,
                errors="replace",
                process_group=0,
            )
            self._running.append(process)
        with process:
            for line in process.stdout or ():
                with contextlib.suppress(OSError):  # A closed terminal must not keep a seed from saving.
                    print(f"seed {seed}: {line}", end="", flush=True)
        return _INTERRUPTED if self._is_stopping and process.returncode < 0 else process.returncode


def train_for(caller: int) -> None:
    """In a seed's process. If the caller is killed, the seed saves and ends."""

    def watch() -> None:
        while os.getppid() == caller:
            time.sleep(0.5)
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, sys.stdout.fileno())
        os.dup2(nowhere, sys.stderr.fileno())
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
    raise SystemExit(command.main(["train", *sys.argv[1:]]))
