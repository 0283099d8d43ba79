"""A tracker that is down costs neither the run nor a line, and its errors show no password. Both are stand-ins."""

import hashlib
import sys
import types
from pathlib import Path

import pytest

from alf_lite import Callback, UserError
from alf_lite.callbacks import MlflowLogger, WandbLogger
from tests.building import metrics_of, quickly

ADDRESS = "https://me:hunter2@tracker.invalid"


class Refusal(Exception):
    def get_http_status_code(self):
        return 401


class Tracker(Callback):
    """Plays the parts of both libraries. As a callback, it is down after the iterations in ``outage``."""

    def __init__(self, monkeypatch, outage=()):
        self.outage, self.is_down, self.error = outage, 0 in outage, ConnectionError
        self.iterations, self.runs, self.has_ended, self.tracking_uri = [], 0, False, ADDRESS
        self.config = types.SimpleNamespace(update=self.answer)
        self.update_run = self.define_metric = self.answer
        entities = types.SimpleNamespace(**dict.fromkeys(["Metric", "Param", "RunTag"], lambda *fields: fields))
        errors = types.SimpleNamespace(CommError=ConnectionError, AuthenticationError=Refusal)
        mlflow = types.SimpleNamespace(MlflowClient=lambda uri: self, entities=entities, MlflowException=Refusal)
        monkeypatch.setitem(sys.modules, "mlflow", mlflow)
        monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=self.init, errors=errors))

    def on_iteration(self, trainer):
        self.is_down = trainer.metrics()["iteration"] in self.outage

    def answer(self, *arguments, **keywords):
        if self.is_down:
            raise self.error(f"the request to {ADDRESS}/api failed")

    def init(self, **options):
        return self.answer() or self

    def log(self, numbers):
        self.answer()
        self.iterations.append(numbers["iteration"])

    def finish(self, *arguments, **keywords):
        self.has_ended = not self.answer()

    set_terminated = finish

    def get_experiment_by_name(self, name):
        return self.answer() or types.SimpleNamespace(experiment_id="1")

    def create_run(self, experiment, run_name):
        self.runs += 1
        return types.SimpleNamespace(info=types.SimpleNamespace(run_id=f"run{self.runs}"))

    def get_run(self, run_id):
        metrics = {"iteration": self.iterations[-1]} if self.iterations else {}
        return self.answer() or types.SimpleNamespace(data=types.SimpleNamespace(params={}, metrics=metrics))

    def log_batch(self, run_id, metrics=(), params=(), tags=()):
        self.answer()
        self.iterations += [value for name, value, *_ in metrics if name == "iteration"]


def train(*callbacks, iterations=4):
    quickly(callbacks=list(callbacks), num_iterations=iterations, summary_interval=1, unroll_length=2)


LOGGERS = pytest.mark.parametrize(
    "logger", [MlflowLogger(tracking_uri=ADDRESS), WandbLogger()], ids=["mlflow", "wandb"]
)


@LOGGERS
@pytest.mark.parametrize("outage", [(1, 2, 3), (0, 1)], ids=["midway", "at the start"])
def test_training_goes_on_and_the_tracker_catches_up(logger, outage, monkeypatch, caplog):
    train(tracker := Tracker(monkeypatch, outage), logger)
    assert tracker.iterations == [line["iteration"] for line in metrics_of()] == [1, 2, 3, 4] and tracker.has_ended
    assert "it will catch up" in caplog.text and "tracker.invalid" in caplog.text and "hunter2" not in caplog.text


@LOGGERS
def test_a_tracker_that_refuses_the_run_is_named_before_training_without_the_password(logger, monkeypatch):
    (tracker := Tracker(monkeypatch, [0])).error = Refusal
    with pytest.raises(UserError, match=r"Logger cannot start \(Refusal") as raised:
        train(logger)
    assert "hunter2" not in str(raised.value) and raised.value.__suppress_context__ and not metrics_of()
    assert not tracker.iterations


def test_mlflow_gets_at_the_next_start_what_it_has_missed_under_the_same_id(monkeypatch):
    tracker = Tracker(monkeypatch)
    train(MlflowLogger(), iterations=2), train(iterations=3)
    with_password = hashlib.sha256(f"{ADDRESS} 1".encode()).hexdigest()[:16]
    assert with_password not in Path("run/mlflow_run.txt").read_text()
    Path("run/mlflow_run.txt").write_text(f"run1 {with_password}\n")  # As an earlier release wrote it.
    train(MlflowLogger(), iterations=4)
    tracker.tracking_uri = ADDRESS.replace("hunter2", "changed")
    train(MlflowLogger(), iterations=5)
    assert (tracker.iterations, tracker.runs) == ([1, 2, 3, 4, 5], 1)
