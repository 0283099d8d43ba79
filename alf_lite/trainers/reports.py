"""``Reporter``: the lines of ``metrics.jsonl``, with their evaluations."""

import math
from typing import Any

from alf_lite.engine.evaluation import run_episodes
from alf_lite.engine.loop import Engine
from alf_lite.processes.machine import Generators
from alf_lite.runtime.metrics import MetricSet


class Reporter:
    def __init__(self, engine: Engine, eval_env: Any) -> None:
        self._engine, self._run, self._eval_env = engine, engine.run, eval_env
        # The counters at the last line, or at the start; the speed is measured from there.
        self._iteration, self._steps, self._seconds = -1, self._run.env_steps, self._run.seconds
        self._speed: float | None = None
        self._evaluated_at = -1

    def next_line(self, interrupted: bool = False) -> dict[str, Any] | None:
        """The line that is due now, if one is. A run ends with an evaluated one, unless it was ``interrupted``."""
        run, config = self._run, self._run.config
        ending = run.progress >= 1
        evaluates = self._eval_env is not None and self._evaluated_at != run.iteration
        evaluates = evaluates and (ending or run.iteration % config.eval_interval == 0)
        is_due = ending or interrupted or run.iteration % config.summary_interval == 0
        if not (evaluates or (is_due and self._iteration != run.iteration)):
            return None
        line = self.line(evaluates)
        self._iteration, self._steps, self._seconds = run.iteration, run.env_steps, run.seconds
        self._evaluated_at = run.iteration if evaluates else self._evaluated_at
        return line

    def line(self, evaluates: bool) -> dict[str, Any]:
        run = self._run
        counters = {"iteration": run.iteration, "env_steps": run.env_steps, "seconds": round(run.seconds, 3)}
        if run.seconds > self._seconds:
            self._speed = round((run.env_steps - self._steps) / (run.seconds - self._seconds), 1)
        evaluation = {f"eval_{name}": value for name, value in self._evaluate().items()} if evaluates else {}
        values = {**counters, "steps_per_second": self._speed, **self._engine.statistics(), **evaluation, **counters}
        return {name: _finite(value) for name, value in values.items()}

    def _evaluate(self) -> dict[str, Any]:
        config, algorithm = self._run.config, self._engine.algorithm
        metrics = MetricSet(config.num_eval_episodes, self._run.env.reward_spec().shape)
        with self._run.active(), Generators():
            for episode in run_episodes(self._eval_env, algorithm, config.epsilon_greedy, config.num_eval_episodes):
                metrics.record(episode)
        return metrics.results()


def _finite(value: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(value, list):
        return [_finite(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
