"""Print the shares of a run's CPU time that its vital signs take, and its diagnoses with their looks at the task.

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
from alf_lite.training.task_watch import TaskWatch
from alf_lite.training.vitals import VitalSigns

_DISCRETE = "auto", "a2c", "ppo", "pg", "trpo", "trac", "dqn", "rainbow", "pqn", "muzero"
JOBS = dict.fromkeys(_DISCRETE, "CartPole-v1") | dict.fromkeys(("sac", "td3", "tqc", "crossq", "tdmpc2"), "Pendulum-v1")
# All of writing a line of metrics counts as diagnosing, though only a part of it is.
_TIMED = {
    "signs": [(VitalSigns, "before_updates"), (VitalSigns, "after_updates")],
    "task": [(TaskWatch, "add"), (VitalSigns, "_look_at_the_task")],
    "lines": [(RunLogger, "log_metrics")],
}


class Clock(alf_lite.Callback):
    def __init__(self) -> None:
        self.parts, self.total = dict.fromkeys(_TIMED, 0.0), 0.0

    def on_start(self, trainer: Any) -> None:
        self.total -= time.thread_time()

    def on_end(self, trainer: Any) -> None:
        self.total += time.thread_time()

    def timed(self, part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, result = time.thread_time(), method(*arguments)
            self.parts[part] += time.thread_time() - start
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
            for part, kind, name in [(key, *each) for key in _TIMED for each in _TIMED[key]]:
                patches.enter_context(mock.patch.object(kind, name, clock.timed(part, getattr(kind, name))))
            alf_lite.train(conf, JOBS[conf], root_dir=folder, callbacks=[clock], **options)
        signs, task, lines = (each / clock.total for each in clock.parts.values())  # The first holds the second.
        print(f"{conf}, {clock.total:.0f} s: vital signs {signs - task:.1%}, diagnosing {task + lines:.1%}", flush=True)


if __name__ == "__main__":
    main()
