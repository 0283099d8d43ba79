import json
import math
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from alf_lite import Conf, UserError
from alf_lite.bin import play, tune
from alf_lite.tuning import Sweep
from alf_lite.tuning.ray_tune import SweepRunner
from alf_lite.tuning.record import Record
from alf_lite.tuning.sweep import Space, share_of_gpus, suggest, trials_that_fit
from alf_lite.tuning.trial import Trial
from tests.building import ROOT, metrics_of
from tests.isolation import isolated, run_isolated

BANDIT = """
include 'a2c.gin'
create_environment.env_name = 'tests.worlds:Bandit'
TrainerConfig.num_iterations = 16
TrainerConfig.unroll_length = 4
TrainerConfig.random_seed = 0
"""
TUNE = "python", "-m", "alf_lite.bin.tune", "--root_dir=sweep"


def write(*lines):
    Path("sweep.gin").write_text(BANDIT + "\n".join(lines))
    return Conf("sweep.gin")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Sweep.space = {'Adam.lrr': [1]}", "Adam has no parameter 'lrr'. Did you mean 'lr'?"),
        ("Sweep.space = {'Adm.lr': [1]}", "nothing configurable is named 'Adm'"),
        ("Sweep.space = {'SGD.lr': [1]}", "names 'SGD.lr', which nothing in this conf reads"),
        ("Sweep.space = {'actr/Adam.lr': [1]}", "nothing in this conf reads"),
        ("Sweep.space = {'lr': [1]}", "nothing in this conf reads"),
        ("Sweep.space = {'TrainerConfig.unroll_length': [4, 'long']}", "must be a whole number"),
        ("Sweep.space = {'Adam.lr': ('loguniform', 0, 1)}", "above 0"),
        ("Sweep.space = {'Adam.lr': (1, 2)}", "[list] of choices"),
        ("Sweep.space = {'Adam.lr': ('uniform', 0, 1)}\nSweep.search = 'grid'", "needs a list"),
        ("Sweep.space = {'Adam.lr': [1]}\nSweep.metric = 'eval_return'", "evaluate = True"),
        (
            "Sweep.space = {'EncodingNetwork.fc_layer_params': [(4,), (8,)]}\nSweep.scheduler = 'pbt'",
            "could not load its parent's weights",
        ),
        ("Sweep.space = {'MlflowLogger.tracking_uri': ['a://b:1@c', 'a://b:2@c']}", "differ only in a password"),
        ("Sweep.space = {'Adam.eps': [1, 2]}\nLR/LinearScheduler.progress_type = 'percent'", "would have no effect"),
        ("", "Sweep.space must be a dict"),
    ],
)
def test_a_bad_space_is_refused_before_anything_starts(line, cause, capsys, monkeypatch):
    monkeypatch.setattr("alf_lite.distributed.ray.connect", lambda _: pytest.fail("it went on to start Ray"))
    write(line)
    assert tune.main(["--conf=sweep.gin", "--root_dir=sweep"]) == 2
    assert cause in capsys.readouterr().err and not Path("sweep").exists()


def test_a_space_can_choose_classes_and_the_settings_of_only_one_of_them():
    conf = write("Sweep.space = {'ActorCriticAlgorithm.optimizer': [@Adam(), @SGD()], 'SGD.momentum': [0, 0.9]}")
    conf.bind("Sweep.search", "grid")
    sweep = Sweep.of(conf)
    sweep.check(conf)
    assert len(sweep.grid) == 4 and "optimizer = @SGD()" in sweep.trial_conf(conf, sweep.grid[3]).text()


def test_samples_and_mutations_stay_within_their_ranges():
    space, rng = Space({"a": ("loguniform", 1e-6, 1), "b": ("int", 1, 3), "c": ["x", "y"]}), np.random.default_rng(0)
    samples = [space.sample(rng) for _ in range(400)]
    assert np.mean([each["a"] < 1e-3 for each in samples]) == pytest.approx(0.5, abs=0.1)
    assert {each["b"] for each in samples} == {1, 2, 3} and {each["c"] for each in samples} == {"x", "y"}
    assert space.mutated({"a": 0.9, "b": 1, "c": "y"}, [1.25], 0, rng) == {"a": 1, "b": 2, "c": "y"}


def test_optuna_learns_from_scores_and_failures_where_random_search_cannot():
    def late_error(search):
        sweep, history = Sweep({"x": ("uniform", 0, 10), "y": ["bad", "good"]}, search, mode="min"), []
        for number in range(40):
            setting = suggest(sweep, 0, number, history)
            history.append((setting, None if setting["y"] == "bad" else abs(setting["x"] - 7)))
        return np.mean([9 if score is None else score for _, score in history[20:]])

    assert late_error("optuna") < late_error("random") / 2


def test_a_clone_has_its_parents_weights_and_moments_and_steps_at_the_mutated_rate():
    conf = write("Sweep.space = {'SGD.lr': ('uniform', 0, 1)}", "ActorCriticAlgorithm.optimizer = @SGD()")
    sweep = Sweep(conf.get("Sweep.space"), factors=[2], resample_probability=0, num_seeds=2)
    parent, child = (Trial(sweep, Path("sweep"), name) for name in ("parent", "child"))
    for trial, lr in ((parent, 0.001), (child, 0.5)):
        trial.create(sweep.trial_conf(conf, {"SGD.lr": lr}))
        trial.train_until(0.25)
    parent.copy_to(Path("copy"))
    Path("sweep/child/notes.txt").write_text("mine")
    child.become_mutant_of(Path("copy"), np.random.default_rng(0))
    child.train_until(0.25)
    assert child.setting() == {"SGD.lr": 0.002}
    assert Path("sweep/set-aside/child-1/notes.txt").read_text() == "mine"
    assert len(Path("sweep/set-aside/child-1/episodes.csv").read_text().splitlines()) > 1
    ours, theirs = ([each._trainer.algorithm for each in trial._trainers] for trial in (child, parent))
    for own, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(own.state_dict(), other.state_dict())
        torch.testing.assert_close(own._ownership.state_dict(), other._ownership.state_dict())
    assert not torch.equal(ours[0].value.value.weight, ours[1].value.value.weight)
    bias = ours[0].value.value.bias
    before = bias.item()
    child.train_until(5 / 16)
    assert (before - bias.item()) / bias.grad.item() == pytest.approx(0.002, rel=1e-3)
    for trial in (parent, child):
        trial.close()


@pytest.mark.slow
def test_a_killed_sweep_resumes_without_repeating_and_ends_with_a_table_and_the_best_conf(capsys):
    lines = "Sweep.space = {'Adam.lr': [0.01, 1e-7, 1e-8, -1, 1e-9]}", "Sweep.search = 'grid'", "Sweep.num_reports = 4"
    write(*lines, "Sweep.scheduler = 'asha'", "Sweep.cpus_per_trial = 2", "Sweep.keep_checkpoints = 1")
    with isolated(*TUNE, "--conf=sweep.gin") as process:
        output = ""
        while "trial-001 at" not in output:
            output += (line := process.stdout.readline())
            assert line, output
    finished = Path("sweep/trial-000/metrics.jsonl").stat().st_mtime_ns
    time.sleep(0.5)  # Killed processes take a moment to let go of their folders.
    output = run_isolated(*TUNE, "--conf_param=Sweep.cpus_per_trial=1")
    assert "trial-000 at" not in output and Path("sweep/trial-000/metrics.jsonl").stat().st_mtime_ns == finished
    statuses = [entry.status for _, entry in sorted(Record(Path("sweep")).trials.items())]
    assert statuses == ["finished", "stopped", "stopped", "failed", "stopped"]
    assert "\n1     trial-000" in output and "lr must be a number of at least 0" in output
    assert Conf("sweep/best.gin").get("Adam.lr") == 0.01 and "Sweep" not in Path("sweep/best.gin").read_text()
    for name, lowest in (("trial-000", 1), ("trial-002", 0)):
        assert len(list(Path("sweep", name).glob("train/algorithm/ckpt-*"))) == 1
        assert play.main([f"--root_dir=sweep/{name}", "--norender", "--result_file=r.json"]) == 0
        assert min(json.loads(Path("r.json").read_text())["returns"]) >= lowest
    conf = Conf("sweep/config.gin")
    assert SweepRunner(Sweep.of(conf), conf, Path("sweep"), Record(Path("sweep"))).waiting == ["trial-003"]
    assert tune.main(["--root_dir=sweep", "--conf_param=TrainerConfig.unroll_length=5"]) == 2
    assert "would not match: TrainerConfig.unroll_length" in capsys.readouterr().err


@pytest.mark.slow
def test_a_population_replaces_its_worst_with_a_mutant_of_its_best():
    space = "Sweep.space = {'Adam.lr': ('loguniform', 1e-9, 1)}", "Sweep.start = {'Adam.lr': [0.01, 1e-9]}"
    population = "Sweep.scheduler = 'pbt'", "Sweep.factors = [2]", "Sweep.resample_probability = 0"
    write(*space, *population, "Sweep.search = 'grid'", "Sweep.num_reports = 2")
    run_isolated(*TUNE, "--conf=sweep.gin")
    weak = Record(Path("sweep")).trials["trial-001"]
    assert [each["Adam.lr"] for each in weak.settings] == ["1e-09", "0.02"] and weak.status == "finished"
    assert weak.scores[0] < 0.6 and metrics_of("sweep/trial-001")[-1]["return"] > 0.9


@pytest.mark.parametrize(
    ("settings", "device", "gpus", "share"),
    [
        ({}, "auto", 2, 0.25),
        ({}, "cuda", 3, 0.3333),
        ({"cpus_per_trial": 8}, "auto", 4, 1),
        ({}, "cpu", 2, 0),
        ({}, "auto", 0, 0),
        ({"gpus_per_trial": 2}, "auto", 2, 2),
    ],
)
def test_trials_are_spread_over_the_gpus_by_default(settings, device, gpus, share):
    assert share_of_gpus(Sweep({"Adam.lr": [0.1, 0.2]}, **settings), device, {"CPU": 8, "GPU": gpus}) == share


@pytest.mark.parametrize(
    ("cpus", "gpus", "count"), [(3, 0, 2), (0.1, 0, 80), (1, 0.4, 4), (1, 2, 1), (9, 0, 0), (0, 0, math.inf)]
)
def test_a_suggester_waits_for_room_on_a_node(cpus, gpus, count):
    assert trials_that_fit({"CPU": cpus, "GPU": gpus}, {"CPU": 8.0, "GPU": 2.0}) == count


OWN_SEARCH = """
import gin

@gin.configurable
def next_fault(space, history, rng):
    print("history", [(setting["Counter.fault"], score) for setting, score in history])
    next_fault.calls = getattr(next_fault, "calls", 0) + 1
    return {"Counter.fault": space["Counter.fault"][next_fault.calls - 1]}
"""


@pytest.mark.slow
def test_a_users_suggester_chooses_the_trials_and_failed_ones_show_one_line():
    Path("mine.py").write_text(OWN_SEARCH)
    space = "Sweep.space = {'Counter.fault': [None, ('raise', 2), ('nan', 2), ('exit', 2)]}"
    task = "import mine", "import tests.worlds", "create_environment.env_name = 'tests.worlds:Counter'"
    write(*task, space, "Sweep.search = @next_fault", "Sweep.num_trials = 4", "Sweep.num_reports = 1")
    output = run_isolated(*TUNE, "--conf=sweep.gin", "--conf_param=Sweep.cpus_per_trial=2")
    assert "history []\n" in output and "history [(None, 3.0)]\n" in output, output
    assert "Traceback" not in output and "ray::" not in output, output
    assert "failed: RuntimeError('the gearbox broke'). See trial-001/error.txt." in output
    assert "trial-003 failed: its process was lost" in output and "failed: environment 0 returned NaN" in output
    assert "worlds.py" in Path("sweep/trial-001/error.txt").read_text()
    assert "Error file" not in output


def test_the_example_suggester_closes_in_on_the_best_rate():
    sweep, history = Sweep.of(Conf(ROOT / "examples/hill_climbing.gin")), []
    for number in range(40):
        setting = suggest(sweep, 0, number, history)
        history.append((setting, -abs(math.log(setting["Adam.lr"] / 1e-3))))
    assert max(score for _, score in history) > -0.05 > max(score for _, score in history[:3])
    assert type(setting["Adam.lr"]) is float


@pytest.mark.parametrize(("setting", "cause"), [({"Adam.lr": 2}, "lies outside"), ({}, "with the keys"), (3, "a dict")])
def test_a_suggesters_mistake_is_named(setting, cause):
    with pytest.raises(UserError, match=cause):
        suggest(Sweep({"Adam.lr": ("uniform", 0, 1)}, search=lambda *_: setting), 0, 0, [])
