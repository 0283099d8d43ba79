"""Print the share of a run's CPU time that its vital signs, its looks at the task and its diagnoses take.

They are timed within the run, since two runs differ by more than they cost. Compiling is left out of the total.
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import alf_lite
from alf_lite.trainer.logging import RunLogger
from alf_lite.training.vitals import VitalSigns

_DISCRETE = "auto", "a2c", "ppo", "pg", "trpo", "trac", "dqn", "rainbow", "pqn", "muzero"
JOBS = dict.fromkeys(_DISCRETE, "CartPole-v1") | dict.fromkeys(("sac", "td3", "tqc", "crossq", "tdmpc2"), "Pendulum-v1")
# All of writing a line of metrics is counted, though only a part of that is for the signs.
_TIMED = (VitalSigns, "before_updates"), (VitalSigns, "after_updates"), (RunLogger, "log_metrics")


class Clock(alf_lite.Callback):
    def __init__(self) -> None:
        self.watching = self.total = 0.0

    def on_start(self, trainer: Any) -> None:
        self.total -= time.thread_time()

    def on_end(self, trainer: Any) -> None:
        self.total += time.thread_time()

    def timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, result = time.thread_time(), method(*arguments)
            self.watching += time.thread_time() - start
            return result

        return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("confs", nargs="+", choices=JOBS)
    parser.add_argument("--steps", type=int, help="by default the conf's own")
    parser.add_argument("--seconds", type=float, default=0, help="end each run after so long")
    parser.add_argument("--eager", action="store_true")
    flags = parser.parse_args()
    options: dict[str, Any] = {
        "compile": not flags.eager,
        "show_progress": False,
        "seed": 0,
        "max_seconds": flags.seconds,
    }
    options |= {"num_env_steps": flags.steps} if flags.steps else {}
    for conf in flags.confs:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as patches:
            clock = Clock()
            for kind, name in _TIMED:
                patches.enter_context(mock.patch.object(kind, name, clock.timed(getattr(kind, name))))
            alf_lite.train(conf, JOBS[conf], root_dir=folder, callbacks=[clock], **options)
        print(f"{conf}: {clock.watching / clock.total:.1%} of {clock.total:.0f} s", flush=True)


if __name__ == "__main__":
    main()
