"""A sweep's folder: its record, what it leaves alone, and what it never runs or writes."""

import json
from pathlib import Path

import gin
import pytest

from alf_lite import Callback, Conf, UserError
from alf_lite.bin import tune
from alf_lite.config.conf import bindings_of
from alf_lite.tuning import Sweep, record
from alf_lite.tuning.ray_tune import SweepRunner, _Trainable
from alf_lite.tuning.record import Record
from alf_lite.tuning.trial import Trial
from tests.isolation import run_isolated
from tests.tuning.test_sweep import TUNE, write

SPACE = "Sweep.space = {'Adam.lr': [0.01, 0.02]}", "Sweep.search = 'grid'", "Sweep.num_reports = 1"
MKDIR = {"@": "os:mkdir", "args": ["ran"]}


@pytest.fixture(autouse=True)
def _without_ray(monkeypatch):
    """The trials run here, one after another."""

    def run(runner, gpus):
        while runner.waiting:
            trainable, job = object.__new__(_Trainable), runner.next_job()
            monkeypatch.setattr(_Trainable, "trial_name", job["name"])
            trainable.setup({"job": job}, runner._conf)
            result = trainable.step()
            trainable.cleanup()
            runner.record.add_report(job["name"], 1, result["score"], json.loads(result["setting"]), result["error"])
            runner.record.end(job["name"], "failed" if result["error"] else "finished")

    cluster = type("Cluster", (), {"cluster_resources": lambda: {"CPU": 1}})
    monkeypatch.setattr("alf_lite.distributed.ray.connect", lambda address: cluster)
    monkeypatch.setattr(SweepRunner, "run", run)


def as_the_last_release_left_it(*lines):
    """Unsigned, with a first trial that has finished and a second that has only its conf."""
    Path("sweep/trial-001").mkdir(parents=True)
    Path("sweep/trial-000").mkdir()
    conf = write(*SPACE, "create_environment.env_name = 'CartPole-v1'", "TrainerConfig.num_iterations = 4", *lines)
    Path("sweep/config.gin").write_text("".join(f"{each}\n" for each in bindings_of(conf)))
    for name, lr in (("trial-000", 0.01), ("trial-001", 0.02)):
        Path("sweep", name, "config.gin").write_text(f"{conf.without('Sweep').text()}Adam.lr = {lr}\n")
    entry = {"status": "finished", "scores": [900.0], "settings": [{"Adam.lr": "0.01"}], "error": None}
    Path("sweep/sweep.json").write_text(json.dumps({"format_version": 1, "trials": {"trial-000": entry}}))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_report_costs_the_same_however_many_trials_there_are(monkeypatch):
    whole_writes, write_atomically = [], record.write_atomically
    monkeypatch.setattr(record, "write_atomically", lambda *given: whole_writes.append(write_atomically(*given)))
    kept, sizes = Record(Path()), [0]
    for number in range(100):
        for report in range(1, 4):
            kept.add_report(f"trial-{number:03}", report, 1.0, {"Adam.lr": "0.1"}, None)
        kept.end(f"trial-{number:03}", "finished")
        sizes.append(Path("sweep.jsonl").stat().st_size)
    assert len(whole_writes) == 1 and sizes[100] == 100 * sizes[1]
    assert Record(Path()).trials == kept.trials
    kept.save()
    assert len(json.loads(Path("sweep.json").read_text())["trials"]) == 100 and not Path("sweep.jsonl").exists()


def test_the_record_survives_a_kill_within_a_line_or_within_its_saving():
    kept = Record(Path())
    for report in (1, 2):
        kept.add_report("trial-000", report, report, {}, None)
    journal = Path("sweep.jsonl").read_text()
    kept.save()
    Path("sweep.jsonl").write_text(journal + '{"name": "tri')
    Record(Path()).end("trial-000", "stopped")
    assert Record(Path()).trials == {"trial-000": record.Entry("stopped", [1, 2], [{}, {}])}


@pytest.mark.parametrize("trials", [{"../../elsewhere": {}}, {"trial-000": {"scores": ["a"]}}, [], {"trial-000": 1}])
def test_a_record_that_no_sweep_wrote_is_refused(trials):
    Path("sweep.json").write_text(json.dumps({"format_version": 1, "trials": trials}))
    with pytest.raises(UserError, match=r"sweep\.json cannot be read"):
        Record(Path())


@pytest.mark.parametrize("name", ["config.gin", "best.gin", "sweep.json", ".tune/notes", "trial-000/config.gin"])
def test_a_users_files_are_left_alone(name, capsys):
    write(*SPACE)
    (path := Path("sweep", name)).parent.mkdir(parents=True)
    path.write_text(f"# My notes.\n{Path('sweep.gin').read_text()}")
    before = contents("sweep")
    assert tune.main(["--conf=sweep.gin", "--root_dir=sweep"]) == 2 and name[:5] in capsys.readouterr().err
    assert contents("sweep") == before


def test_a_link_in_somebody_elses_sweep_is_not_followed(capsys):
    as_the_last_release_left_it()
    Path("sweep/best.gin").symlink_to(Path("sweep.gin").resolve())
    assert tune.main(["--root_dir=sweep"]) == 2 and "symbolic link" in capsys.readouterr().err


def test_an_earlier_releases_sweep_resumes_and_nothing_in_a_trials_folder_runs():
    as_the_last_release_left_it()
    Path("sweep/trial-001/theirs.py").write_text("open('ran', 'w')")
    with open("sweep/trial-001/config.gin", "a") as file:
        file.write(f"import theirs\nunused = {MKDIR}\n")
    assert tune.main(["--root_dir=sweep"]) == 0 and not Path("ran").exists()
    trials = Record(Path("sweep")).trials
    assert [(each.status, each.settings) for each in trials.values()] == [
        ("finished", [{"Adam.lr": lr}]) for lr in ("0.01", "0.02")
    ]
    assert Conf("sweep/best.gin").get("Adam.lr") == 0.01 and not Path("sweep/trial-000/train").exists()


@pytest.mark.parametrize(
    "line",
    [
        f"unused = {MKDIR}",
        f"Sweep.start = {{'Adam.lr': [{MKDIR}]}}",
        "Sweep.space = {'Adam.lr': [0.01, 0.02], 'create_environment.env_name': ['CartPole-v1', 'theirs:Task']}",
    ],
)
def test_somebody_elses_sweep_runs_no_code(line, capsys, monkeypatch):
    as_the_last_release_left_it(line)
    Path("theirs.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(".")
    assert tune.main(["--root_dir=sweep"]) == 2 and "--trust" in capsys.readouterr().err
    assert not Path("ran").exists()


@gin.configurable
class Tracker(Callback):
    def __init__(self, address):
        self.address = address

    def on_iteration(self, *arguments):
        raise ConnectionError(f"no answer from {self.address}, whose password has {len(self.address) - 13} letters")


SECRET = (
    f"import {__name__}",
    "TrainerConfig.callbacks = [@Tracker()]",
    "Sweep.space = {'Tracker.address': ['sql://me:hunter2@one', 'sql://me:hunter2@two']}",
    *SPACE[1:],
)


def test_a_password_reaches_the_trials_and_no_file(capsys):
    write(*SECRET)
    assert tune.main(["--conf=sweep.gin", "--root_dir=sweep"]) == 2
    assert "has 7 letters" in Path("sweep/trial-001/error.txt").read_text()
    assert "hunter2" not in str((contents("sweep"), capsys.readouterr()))


@pytest.mark.slow
def test_ray_writes_no_password_either():
    write(*SECRET)
    keeping = "from alf_lite.tuning import ray_tune; from unittest import mock; ray_tune.shutil = mock.Mock()\n"
    keeping += "from alf_lite.bin import tune; tune.main()"
    assert "has 7 letters" in run_isolated("python", "-c", keeping, *TUNE[3:], "--conf=sweep.gin")
    assert contents("sweep/.tune") and "hunter2" not in str(contents("sweep"))


SLOPES = []


@gin.configurable
def sloped(features, slope=0.0):
    SLOPES.append(slope)
    return features.maximum(slope * features)


def test_a_trial_trains_with_the_bindings_of_a_function():
    conf = write(f"import {__name__}", "EncodingNetwork.activation = @sloped", "Sweep.space = {'sloped.slope': [0.5]}")
    trial = Trial(sweep := Sweep.of(conf), Path("sweep"), "trial-000")
    trial.create(sweep.trial_conf(conf, {"sloped.slope": 0.5}))
    trial.train_until(0.1)
    trial.close()
    assert set(SLOPES) == {0.5}
