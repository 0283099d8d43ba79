"""``Reporter``: the lines of ``metrics.jsonl``, with their evaluations."""

import logging
from collections.abc import Callable
from typing import Any

from alf_lite.engine.evaluation import Tempered, run_episodes
from alf_lite.engine.loop import Engine
from alf_lite.engine.patience import LONG_EPISODE, Patience
from alf_lite.processes.generators import Generators
from alf_lite.runtime.metrics import MetricSet, finite

_log = logging.getLogger(__name__)


class Reporter:
    """``save`` is called when an evaluation threatens to take long."""

    def __init__(self, engine: Engine, eval_env: Any, save: Callable[[], None]) -> None:
        self._engine, self._run, self._eval_env = engine, engine.run, eval_env
        # The counters at the last line, or at the start; the speed is measured from there.
        self._iteration, self._steps, self._seconds = -1, self._run.env_steps, self._run.seconds
        self._speed: float | None = None
        self._evaluation: dict[str, Any] = {}
        self._evaluated_at = self._reported_evaluation_at = -1
        self._patience = Patience("evaluation", is_hurried=lambda: self._run.is_hurried(), on_long=save)

    def next_line(self, interrupted: bool = False) -> dict[str, Any] | None:
        """The line that is due now, if one is. A run ends with an evaluated one, unless it was ``interrupted``."""
        run = self._run
        evaluates = self._is_evaluation_due and self._reported_evaluation_at != run.iteration
        is_due = run.progress >= 1 or interrupted or run.iteration % run.config.summary_interval == 0
        if not (evaluates or (is_due and self._iteration != run.iteration)):
            return None
        line = self.line()
        self._iteration, self._steps, self._seconds = run.iteration, run.env_steps, run.seconds
        self._reported_evaluation_at = run.iteration if evaluates else self._reported_evaluation_at
        return line

    def line(self) -> dict[str, Any]:
        run = self._run
        counters = {"iteration": run.iteration, "env_steps": run.env_steps, "seconds": round(run.seconds, 3)}
        if run.seconds > self._seconds:
            self._speed = round((run.env_steps - self._steps) / (run.seconds - self._seconds), 1)
        evaluation = self.evaluation() if self._is_evaluation_due else {}
        return finite(
            {**counters, "steps_per_second": self._speed, **self._engine.statistics(), **evaluation, **counters}
        )

    def evaluation(self) -> dict[str, Any]:
        """The weights of an iteration are evaluated once. A signal ends that with no result."""
        if self._eval_env is not None and self._evaluated_at != self._run.iteration:
            results = self._evaluate()
            self._evaluation = {} if self._run.is_signalled() else {f"eval_{name}": results[name] for name in results}
            self._evaluated_at = self._run.iteration
        return finite(self._evaluation)

    @property
    def _is_evaluation_due(self) -> bool:
        run = self._run
        return self._eval_env is not None and (run.progress >= 1 or run.iteration % run.config.eval_interval == 0)

    def _evaluate(self) -> dict[str, Any]:
        config, engine = self._run.config, self._engine
        self._patience.long = max(LONG_EPISODE, 3 * int(engine.metrics.metrics["episode_length"].result()))
        results = self._played(engine.algorithm, config.epsilon_greedy)
        for temperature in config.eval_temperatures:
            own = self._played(Tempered(engine.algorithm, temperature), 0.0)
            results |= {f"temperature_{temperature:g}/{name}": value for name, value in own.items()}
        return results

    def _played(self, policy: Any, epsilon_greedy: float) -> dict[str, Any]:
        count = self._run.config.num_eval_episodes
        metrics = MetricSet(count, self._run.env.reward_spec().shape)
        with self._run.active(), Generators(), self._run.waiting():
            for episode in run_episodes(self._eval_env, policy, epsilon_greedy, count, gives_up=self._gives_up):
                metrics.record(episode)
        return metrics.results()

    def _gives_up(self, steps: int) -> bool:
        if is_over := self._patience(steps):
            _log.warning("evaluation has cut an episode off after %d steps, and plays no further ones.", steps)
        return is_over or self._run.is_signalled()
