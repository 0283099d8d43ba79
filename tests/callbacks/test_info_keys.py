"""Whatever an info key is called, it stays text, and neither it nor a metric of the run's own is lost."""

import csv
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from alf_lite.environments import create_environment
from alf_lite.metrics import MetricSet
from tests import worlds
from tests.building import REPLAY, OffPolicySpy, metrics_of, trainer_for

FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1"]
ODD = [*FORMULAS, "a\nb", "a\rb", "a\u2028b", 'a,"b"', "../../x", "/x", "[red]", "a[0]", "a(0)"]
TAKEN = ["return", "return_std", "seconds", "iteration", "env_steps", "episode_length", "steps_per_second"]
TAKEN += ["eval_return", "loss/loss", "extra/x", "replay_ratio", "info_seconds"]
COLUMNS = ["length", "env_id", "info_length"]
KEYS = [*ODD, *TAKEN, *COLUMNS]
VALUES = {key: 1000.0 + index for index, key in enumerate(KEYS)}


class Talkative(worlds.Counter):
    def step(self, action):
        return *super().step(action)[:4], dict(VALUES)


def train(iterations, keys=KEYS, **config):
    options = {"num_iterations": iterations, "evaluate": True, "num_eval_episodes": 1, **REPLAY, **config}
    trainer_for(lambda: create_environment(Talkative, 1, info_keys=keys), OffPolicySpy, **options).train()


def episodes():
    with Path("run/episodes.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_each_key_is_logged_beside_the_runs_own_numbers_and_the_run_resumes():
    train(1), train(2)
    line, rows = metrics_of()[-1], episodes()
    assert {key: line[f"info_{key}" if key in TAKEN else key] for key in KEYS} == VALUES
    assert line["eval_info_return"] == VALUES["return"] and line["eval_../../x"] == VALUES["../../x"]
    own = "iteration", "env_steps", "return", "return_std", "episode_length", "eval_return"
    assert [line[name] for name in own] == [2, 12, 3, 0, 3, 3] and line["replay_ratio"] < 1000

    renamed = {*FORMULAS, *COLUMNS, "return", "env_steps"}
    columns = {"env_id": 0, "return": 3, "length": 3} | {"info_" * (key in renamed) + key: VALUES[key] for key in KEYS}
    numbers = [{name: float(text) for name, text in row.items()} for row in rows]
    assert numbers == [{"env_steps": 3 * number, **columns} for number in range(1, 5)]

    events = EventAccumulator("run/train").Reload()
    for key in KEYS:
        assert events.Scalars(f"metrics/{'info_' * (key in TAKEN)}{key}")[-1].value == VALUES[key]


def test_a_formula_that_an_earlier_release_wrote_becomes_text_when_the_run_resumes():
    train(1, ["=1+1"])
    (path := Path("run/episodes.csv")).write_text(path.read_text().replace("info_=", "="))
    train(2, ["=1+1"])
    assert [row["info_=1+1"] for row in episodes()] == ["1000.0"] * 4 and len(episodes()[0]) == 5


@pytest.mark.parametrize("stored_as", ["return_std", "info_return_std"])
def test_the_values_that_either_release_saved_go_on_under_the_keys_own_name(stored_as):
    (metrics := MetricSet(5)).load_state_dict({"return": {"values": [1.0, 3.0]}, stored_as: {"values": [7.0]}})
    assert metrics.results() == {"return": 2, "return_std": 1, "episode_length": None, "info_return_std": 7}


@pytest.mark.slow
def test_mlflow_accepts_every_name_and_none_merge():
    from alf_lite.callbacks.trackers import _with_mlflow_names
    from tests.isolation import run_isolated

    renamed = _with_mlflow_names({name: name for name in [*KEYS, "a_0_", "", ".", "a//b", "a/", "x" * 300, "x" * 301]})
    assert len(renamed) == len(KEYS) + 7 and renamed["a_0_"] == "a_0_"
    check = (
        f"from mlflow.utils.validation import _validate_metric\nfor n in {list(renamed)}: _validate_metric(n, 1, 1, 1)"
    )
    run_isolated("python", "-c", check)
