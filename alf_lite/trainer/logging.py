"""What a run writes as it goes, apart from its checkpoints, and the lines of metrics with their evaluations."""

import contextlib
import copy
import csv
import errno
import io
import itertools
import json
import logging
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from alf_lite import summary
from alf_lite.algorithm import Algorithm, run_of
from alf_lite.callbacks.callback import numbers_in
from alf_lite.config import record
from alf_lite.config.choices import Choice, text_of
from alf_lite.config.trainer_config import CONFIG_FILE
from alf_lite.environments.base import Environment
from alf_lite.metrics import Episode, MetricSet, finite, info_name
from alf_lite.replay import TrajectoryWriter
from alf_lite.storage.run_folder import CHOICES_FILE, EPISODES_FILE, METRICS_FILE, SETTINGS_FILE, TRAJECTORIES, UNSAVED
from alf_lite.storage.stored_specs import StoredSpecs
from alf_lite.storage.weights import replace_conf, replace_specs
from alf_lite.system.files import write_atomically
from alf_lite.system.seeds import ForkedGenerators
from alf_lite.trainer.findings import FindingsPrinter
from alf_lite.training.episodes import LONG_EPISODE, EpisodeTimeout, RolloutStats
from alf_lite.training.evaluation import run_episodes
from alf_lite.training.loop import TrainingLoop

_EPISODE_COLUMNS = ["env_steps", "env_id", "return", "length"]
# A spreadsheet would run a cell that starts so.
_FORMULA = r"\s*[-=+@].*"
_NOT_FOR_INFO = "|".join([*_EPISODE_COLUMNS, r"return_\d+", _FORMULA])
# The counters are TensorBoard's axis, and the learner writes the losses along with its other summaries.
_COUNTERS, _WRITTEN_BY_THE_LEARNER = ("iteration", "env_steps", "seconds"), ("loss/", "extra/")

_AT_THE_START = "# What this run chose from its environment's spaces and its budget.\n\n"
_SINCE = "\n# What it has chosen from its own steps, up to its last checkpoint.\n\n"

_CHECKS = 20

_log = logging.getLogger(__name__)


class RunLogger:
    """A new run records its conf, settings and specs at once. One that resumes keeps the old until it has trained."""

    def __init__(self, root_dir: str, algorithm: Algorithm, settings: dict[str, Any], choices: list[Choice]) -> None:
        self._root, self._algorithm, self._settings, self._choices = Path(root_dir), algorithm, settings, choices
        self._run = run = run_of(algorithm)
        self._resumed_at, self._is_recorded, self._eval_writer = run.iteration, False, None
        if not run.iteration:
            (self._root / UNSAVED).touch()
        if not (run.iteration and (self._root / CONFIG_FILE).exists()):
            self.write_record()

    def write_record(self) -> None:
        if not self._is_recorded:
            replace_conf(self._root, self._run.conf_text, self._resumed_at)
            replace_specs(self._root, StoredSpecs.of(self._run.env).text(), self._resumed_at)
            used = {"settings": self._settings, "versions": record.versions()}
            write_atomically(self._root / SETTINGS_FILE, json.dumps(used, indent=1) + "\n")
            self._write_choices()
            self._is_recorded = True

    def _write_choices(self) -> None:
        """A resumed run has the first choices as ordinary bindings, so their reasons come from the file."""
        path = self._root / CHOICES_FILE
        before = path.read_text(encoding="utf-8") if path.is_file() else ""
        if self._choices or before.startswith(_AT_THE_START):
            first = _AT_THE_START + text_of(self._choices) if self._choices else before.partition(_SINCE)[0]
            found = self._algorithm.describe_choices()
            write_atomically(path, first + (_SINCE + text_of(found) if found else ""))

    def open(self) -> None:
        """Append to the logs from now on, and switch ``summary`` on."""
        run, self._metrics, self._episodes = self._run, self._opened(METRICS_FILE), self._opened(EPISODES_FILE)
        with (self._root / EPISODES_FILE).open(encoding="utf-8", newline="") as file:
            header, *rows = list(itertools.islice(csv.reader(file), 2)) or [[]]
        self._columns = header if rows else []
        if not rows:
            self._episodes.truncate(0)
        elif formulas := {name for name in header if re.match(_FORMULA, name)}:  # Earlier releases wrote those.
            self._set_columns([info_name(name, _FORMULA) if name in formulas else name for name in header])
        run.first_step, run.summaries_enabled = run.step, True
        self._findings = FindingsPrinter(self._root, run)
        if run.config.save_trajectories:
            self._trajectories = TrajectoryWriter(self._root / TRAJECTORIES, specs=StoredSpecs.of(run.env).text())

    def log_episodes(self, stats: RolloutStats) -> None:
        for trajectory in stats.trajectories:
            self._trajectories.write({**trajectory, "iteration": self._run.iteration})
        for episode in stats.episodes:
            self._log_episode(episode)

    def log_metrics(self, metrics: dict[str, Any]) -> None:
        """In TensorBoard, evaluation's have a folder of their own."""
        self._metrics.write(json.dumps(metrics) + "\n")
        self._metrics.flush()
        self._episodes.flush()
        for name, value in numbers_in(metrics).items():
            if name.startswith("eval_"):
                writer = self._eval_writer or summary.open_writer(str(self._root / "eval"), self._run.first_step or 0)
                writer.add_scalar(f"metrics/{name.removeprefix('eval_')}", value, self._run.step)
                self._eval_writer = writer
            elif name not in _COUNTERS and not name.startswith(_WRITTEN_BY_THE_LEARNER):
                folder = "" if name.startswith(("vitals/", "task/")) else "metrics/"
                summary.writer().add_scalar(folder + name, value, self._run.step)
        self._findings.after(metrics)

    def flush(self) -> None:
        """Before a checkpoint: the folder must hold all that led up to it."""
        self.write_record()
        self._write_choices()
        for each in filter(None, (self._metrics, self._episodes, self._run.writer, self._eval_writer)):
            each.flush()

    def close(self) -> None:
        writers, self._run.writer, self._run.summaries_enabled = (self._run.writer, self._eval_writer), None, False
        with self._metrics, self._episodes:
            for writer in filter(None, writers):
                writer.close()
            if not self._columns:
                self._episodes.write(",".join(_EPISODE_COLUMNS) + "\n")

    def _log_episode(self, episode: Episode) -> None:
        reward = episode.total_reward
        values = episode.env_steps, episode.env_id, float(reward.sum()), episode.length
        row: dict[str, Any] = dict(zip(_EPISODE_COLUMNS, values, strict=True))
        if reward.ndim:
            row.update({f"return_{index}": float(part) for index, part in enumerate(reward.flat)})
        row.update({info_name(key, _NOT_FOR_INFO): value for key, value in episode.info.items()})
        if added := [name for name in row if name not in self._columns]:
            self._set_columns(self._columns + added)
        csv.writer(self._episodes, lineterminator="\n").writerow([row.get(column, "") for column in self._columns])

    def _set_columns(self, names: list[str]) -> None:
        """New ones are empty for the episodes before."""
        self._episodes.flush()
        with (path := self._root / EPISODES_FILE).open(encoding="utf-8", newline="") as file:
            rows = [row + [""] * (len(names) - len(row)) for row in csv.reader(file)][1:]
        # The writer quotes only the line breaks that it uses itself, which are both kinds by default.
        csv.writer(header := io.StringIO()).writerow(names)
        csv.writer(body := io.StringIO(), lineterminator="\n").writerows(rows)
        self._episodes.close()
        try:
            write_atomically(path, header.getvalue().removesuffix("\r\n") + "\n" + body.getvalue())
            self._columns = names
        finally:  # After an error, saving the run still flushes this file.
            self._episodes = self._opened(EPISODES_FILE)

    def _opened(self, name: str) -> io.TextIOWrapper:
        return (self._root / name).open("a", encoding="utf-8", newline="")


class Reporter:
    """``save`` is called when an evaluation threatens to take long."""

    def __init__(self, loop: TrainingLoop, eval_env: Environment | None, save: Callable[[], None]) -> None:
        self._loop, self._run, self._eval_env, self._save = loop, loop.run, eval_env, save
        # The counters at the last line, or at the start; the speed is measured from there.
        self._iteration, self._steps, self._seconds = -1, self._run.env_steps, self._run.seconds
        self._speed: float | None = None
        self._evaluation: dict[str, Any] = {}
        self._evaluated_at = self._reported_evaluation_at = -1
        self._timeout = EpisodeTimeout("evaluation")
        self._next_check, self._checked_at = _check_after(self._run.progress), -1
        # The best weights that were found within ``cost_limits``, after their return and their iteration.
        self._within_limits: tuple[float, int, dict[str, Any]] | None = None

    def next_line(self, interrupted: bool = False) -> dict[str, Any] | None:
        """The line that is due now, if one is. A run ends with an evaluated one, unless it was ``interrupted``."""
        run = self._run
        evaluates = self._is_evaluation_due and self._reported_evaluation_at != run.iteration
        intervals = run.config.summary_interval, run.config.summary_interval_steps
        is_due = run.progress >= 1 or interrupted or run.is_due(*intervals)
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
        line = counters | {"steps_per_second": self._speed} | self._loop.statistics() | evaluation
        return finite(line | counters)

    def evaluation(self) -> dict[str, Any]:
        """The weights of an iteration are evaluated once. A signal ends that with no result."""
        if self._eval_env is not None and self._evaluated_at != self._run.iteration:
            results = self._evaluate()
            if self._run.config.cost_limits and not self._run.signalled and self._goes_back(results):
                results = self._evaluate()
            self._evaluation = {} if self._run.signalled else {f"eval_{name}": results[name] for name in results}
            self._evaluated_at = self._run.iteration
        return finite(self._evaluation)

    @property
    def _is_evaluation_due(self) -> bool:
        run, intervals = self._run, (self._run.config.eval_interval, self._run.config.eval_interval_steps)
        is_due = run.progress >= 1 or (run.config.evaluate and run.is_due(*intervals))
        # A line is built after its evaluation, which has moved the next check on.
        checks = run.config.cost_limits and (self._next_check <= run.progress or self._checked_at == run.iteration)
        return self._eval_env is not None and bool(is_due or checks)

    def _goes_back(self, results: dict[str, Any]) -> bool:
        """A run ends with the best weights within ``cost_limits``, if its last may exceed them or are clearly worse."""
        algorithm, run = self._loop.algorithm, self._run
        penalty: Any = algorithm.data_transformer.stages[-1]
        if penalty.is_held and not (self._within_limits and self._within_limits[0] > results["return"]):
            self._within_limits = results["return"], run.iteration, copy.deepcopy(algorithm.state_dict())
        if run.progress < 1 or not self._within_limits:
            return False
        best, iteration, weights = self._within_limits
        if (
            penalty.is_held
            and best <= results["return"] + 2 * results["return_std"] / run.config.num_eval_episodes**0.5
        ):
            return False
        fault = "earn less than earlier ones within" if penalty.is_held else "may exceed"
        _log.warning("the last weights %s cost_limits, so the run ends with those of iteration %d.", fault, iteration)
        algorithm.load_state_dict(weights)
        return True

    def _evaluate(self) -> dict[str, Any]:
        config, loop = self._run.config, self._loop
        self._timeout.long = max(LONG_EPISODE, 3 * int(loop.metrics.metrics["episode_length"].result()))
        if self._next_check <= self._run.progress:
            self._next_check, self._checked_at = _check_after(self._run.progress), self._run.iteration
        results = self._played(config.epsilon_greedy)
        for temperature in config.eval_temperatures:
            own = self._played(0.0, temperature)
            results |= {f"temperature_{temperature:g}/{name}": value for name, value in own.items()}
        return results

    def _played(self, epsilon: float, temperature: float | None = None) -> dict[str, Any]:
        env, algorithm, count = self._eval_env, self._loop.algorithm, self._run.config.num_eval_episodes
        assert env is not None
        metrics = MetricSet(count, self._run.env.reward_spec().shape)
        with self._run.active(), ForkedGenerators(), self._run.waiting():
            played = run_episodes(env, algorithm, epsilon, count, gives_up=self._gives_up, temperature=temperature)
        for episode in played:
            metrics.record(episode)
        if temperature is None and not self._run.signalled:
            algorithm.data_transformer.observe_evaluation(played)
        return metrics.results()

    def _gives_up(self, steps: int) -> bool:
        if steps == self._timeout.long:
            self._save()
        if is_over := self._timeout(steps):
            _log.warning("evaluation has cut an episode off after %d steps, and plays no further ones.", steps)
        return is_over or self._run.signalled


def _check_after(progress: float) -> float:
    """When a run with ``cost_limits`` next evaluates."""
    return (math.floor(_CHECKS * progress) + 1) / _CHECKS


@contextlib.contextmanager
def reporting_a_full_disk() -> Iterator[None]:
    """Whichever library was writing, the user needs one line."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(f"{error}. Free some space, then train again to resume from the last checkpoint.") from error
