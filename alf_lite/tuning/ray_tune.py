"""A sweep on Ray Tune, which places the trials and decides which to stop or clone.

Tune's own state is thrown away. A sweep resumes from its ``Record``, which is written at every report
and does not depend on Ray's version.
"""

import contextlib
import json
import logging
import math
import os
import shutil
import traceback
import types
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray import tune
from ray.tune import schedulers, search

from alf_lite.config.conf import Conf
from alf_lite.config.reading import written
from alf_lite.config.trainer_config import CONFIG_FILE, SEED
from alf_lite.config.trust import masked, redacted_settings
from alf_lite.errors import UserError, WorkerError, message_of
from alf_lite.tuning.record import SCRATCH, TRACEBACK_FILE, Entry, Record
from alf_lite.tuning.sweep import Setting, Sweep, suggest, trials_that_fit
from alf_lite.tuning.trial import Trial

_ORIGIN = "origin.json"
# What made a trial fail, such as a full disk, may have been fixed since.
_TO_RUN = ("unfinished", "failed")

_log = logging.getLogger(__name__)


class SweepRunner:
    def __init__(self, sweep: Sweep, conf: Conf, root: Path, record: Record) -> None:
        self.sweep, self.record, self._conf, self._root = sweep, record, conf, root.resolve()
        names = (f"trial-{number:03}" for number in range(len(sweep.grid) or sweep.num_trials))
        self.waiting = [name for name in names if record.trials.get(name, Entry()).status in _TO_RUN]
        self._done_before = {name: len(record.trials.get(name, Entry()).scores) for name in self.waiting}
        # These are read now, so that a folder which is no trial is refused before anything starts.
        trials = (Trial(sweep, self._root, name) for name in dict.fromkeys([*self.waiting, *record.trials]))
        self._settings = {each.name: each.setting() for each in trials if (each.folders[0] / CONFIG_FILE).exists()}

    def __getstate__(self) -> dict[str, Any]:
        """Tune writes its searcher and callbacks to disk, and we never read them back."""
        return {}

    def run(self, gpus_per_trial: float) -> None:
        sweep, scratch = self.sweep, self._root / SCRATCH
        for switch in ("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "TUNE_DISABLE_STRICT_METRIC_CHECKING"):
            os.environ.setdefault(switch, "1")
        os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")  # The newer reporter is never silent.
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # Its errors are tracebacks of what the record has.
        resources = {"CPU": sweep.cpus_per_trial, "GPU": gpus_per_trial}
        # Tune refuses a searcher beside population-based training, so that gets its trials as a grid.
        at_once = sweep.scheduler == "pbt"
        space = {"job": tune.grid_search([self.next_job() for _ in self.waiting[:]])} if at_once else {}
        options = tune.TuneConfig(
            search_alg=None if at_once else _Searcher(self, resources),
            scheduler=self._scheduler(),
            num_samples=1 if at_once else len(self.waiting),
            time_budget_s=sweep.max_seconds or None,
            reuse_actors=True,
            trial_name_creator=lambda trial: trial.config["job"]["name"],
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        running = tune.RunConfig(
            name=scratch.name,
            storage_path=str(self._root),
            callbacks=[_Recorder(self)],
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(num_to_keep=3, checkpoint_at_end=False),
            failure_config=tune.FailureConfig(fail_fast=at_once),
        )
        # The conf travels through Ray's memory, since the one in the folder lacks its passwords.
        trainable = tune.with_resources(tune.with_parameters(_Trainable, conf=self._conf), dict(resources))
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            tune.Tuner(trainable, param_space=space, tune_config=options, run_config=running).fit()
        finally:
            self.record.save()
            shutil.rmtree(scratch, ignore_errors=True)

    def next_job(self) -> dict[str, Any]:
        """Write the next trial's folders, unless an earlier start has; returns what its ``_Trainable`` needs."""
        sweep, name = self.sweep, self.waiting.pop(0)
        trial, seed = Trial(sweep, self._root, name), self._conf.get(SEED)
        if name not in self._settings:
            self._settings[name] = suggest(sweep, seed, int(name.partition("-")[2]), self._history())
        trial.create(sweep.trial_conf(self._conf, self._settings[name]))
        # A population reports in step, so after a kill those that were ahead report again.
        reports = min(self._done_before.values()) if sweep.scheduler == "pbt" else self._done_before[name]
        reports = min(reports, sweep.num_reports - 1)
        return {"name": name, "root": str(self._root), "cwd": os.getcwd(), "reports": reports, "seed": seed}

    def _history(self) -> list[tuple[Setting, float | None]]:
        trials = self.record.trials if self.sweep.reads_history else {}
        ended = (name for name, entry in trials.items() if entry.status != "unfinished" and name in self._settings)
        return [(dict(self._settings[name]), trials[name].score) for name in ended]

    def _scheduler(self) -> schedulers.TrialScheduler | None:
        """It has the metric and the mode, so ``TuneConfig`` may not have them too."""
        sweep = self.sweep
        if sweep.scheduler == "pbt":
            # The trial mutates its own conf when it finds that it has been handed another's checkpoint.
            return schedulers.PopulationBasedTraining(
                "training_iteration",
                metric="score",
                mode=sweep.mode,
                perturbation_interval=1,
                quantile_fraction=sweep.quantile,
                custom_explore_fn=lambda config: config,
                log_config=False,
                synch=True,
            )
        if sweep.scheduler is None:
            return None
        cuts: dict[str, Any] = {"grace_period": sweep.grace_reports, "reduction_factor": sweep.reduction_factor}
        asha = schedulers.ASHAScheduler("report", "score", sweep.mode, max_t=sweep.num_reports, **cuts)
        # A resumed sweep tells it the scores of the trials that have ended.
        for name, entry in self.record.trials.items():
            earlier: Any = types.SimpleNamespace(trial_id=name)
            asha.on_trial_add(earlier, earlier)
            for report, score in enumerate(entry.scores if name not in self.waiting else (), 1):
                result = {"report": report, "score": math.nan if score is None else score}
                asha.on_trial_result(earlier, earlier, result)
        return asha


class _Searcher(search.Searcher):
    def __init__(self, runner: SweepRunner, resources: dict[str, float]) -> None:
        super().__init__()
        self._runner, self._resources, self._running = runner, resources, set[str]()

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        """Tune asks before it has room for a trial. By the time that it has, one more score is known."""
        if self._runner.sweep.reads_history and self._running:
            nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
            if len(self._running) >= sum(trials_that_fit(self._resources, node) for node in nodes):
                return None
        self._running.add(trial_id)
        return {"job": self._runner.next_job()}

    def on_trial_complete(self, trial_id: str, *arguments: Any, **options: Any) -> None:
        self._running.discard(trial_id)

    def get_state(self) -> dict[str, Any]:
        return {}


class _Recorder(tune.Callback):
    def __init__(self, runner: SweepRunner) -> None:
        self._runner = runner

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        report, score = result["report"], result["score"]
        self._runner.record.add_report(str(trial), report, score, json.loads(result["setting"]), result["error"])
        outcome = f"failed: {result['error']}" if result["error"] else f"{self._runner.sweep.metric} {score:.5g}"
        _log.info("%s at %d/%d: %s", trial, report, self._runner.sweep.num_reports, outcome)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        entry = self._runner.record.trials[str(trial)]
        whole = len(entry.scores) == self._runner.sweep.num_reports
        self._runner.record.end(str(trial), "failed" if entry.error else "finished" if whole else "stopped")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        """Its process died, perhaps with its machine. It stays unfinished, and the next start takes it up."""
        self._runner.record.end(str(trial), "unfinished", "its process was lost")
        _log.info("%s failed: its process was lost, as when it is killed or runs out of memory.", trial)


class _Trainable(tune.Trainable):
    def setup(self, config: dict[str, Any], conf: Any = None) -> None:
        self._conf: Conf = conf
        self._take(config["job"])

    def _take(self, job: dict[str, Any]) -> None:
        os.chdir(job["cwd"])
        self._job, self._sweep = job, Sweep.of(self._conf)
        # After a clone, the config is the parent's, and only Tune's name for the trial is its own.
        self._trial = Trial(self._sweep, Path(job["root"]), self.trial_name)
        self._trial.create(self._sweep.trial_conf(self._conf, self._trial.setting()))
        self._report = job["reports"]
        self._error: str | None = None

    def step(self) -> dict[str, Any]:
        sweep, self._report = self._sweep, self._report + 1
        score = -math.inf if sweep.mode == "max" else math.inf
        try:
            score = score if self._error else self._trial.train_until(self._report / sweep.num_reports)
        except Exception as error:
            self._error = masked(self._cause(error))
        # In a population, a failed trial stays on with the worst score, to be replaced by a clone.
        done = self._report == sweep.num_reports or bool(self._error and sweep.scheduler != "pbt")
        setting = json.dumps({key: written(value) for key, value in redacted_settings(self._trial.setting()).items()})
        return {"report": self._report, "score": score, "setting": setting, "error": self._error, "done": done}

    def _cause(self, error: Exception) -> str:
        """One line. The traceback of an error in the user's own code goes to a file."""
        if isinstance(error, UserError):
            return message_of(error)
        with contextlib.suppress(OSError):
            text = masked("".join(traceback.format_exception(error)))
            (self._trial.folders[0] / TRACEBACK_FILE).write_text(text, "utf-8")
        # A worker's error holds its traceback, which ends with the cause. gin adds its calls after another's.
        cause = str(error).splitlines()[-1] if isinstance(error, WorkerError) else repr(error)
        return f"{cause.rstrip('.')}. See {self._trial.name}/{TRACEBACK_FILE}."

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        # A paused trial may go on in another actor, while this one lives on and would hold its folders.
        self._trial.close()
        self._trial.copy_to(Path(checkpoint_dir))
        Path(checkpoint_dir, _ORIGIN).write_text(json.dumps([self._trial.name, self._report, self._error]))

    def load_checkpoint(self, checkpoint: Any) -> None:
        name, self._report, self._error = json.loads(Path(checkpoint, _ORIGIN).read_text())
        if name != self._trial.name:
            rng = np.random.default_rng([self._job["seed"], self._report, *self._trial.name.encode()])
            self._trial.become_mutant_of(Path(checkpoint), rng)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self._take(new_config["job"])
        return True

    def cleanup(self) -> None:
        self._trial.close()
