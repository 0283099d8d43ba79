import signal
import time
from pathlib import Path

import psutil
import pytest
import torch

import alf_lite
from alf_lite import Checkpointer
from alf_lite.bin import play, train
from tests.building import SHORT, metrics_of, start_python

RUN = ["--conf=ppo", "--env=CartPole-v1", *SHORT]


def weights_of(folder):
    return torch.nn.utils.parameters_to_vector(alf_lite.load(folder).algorithm.parameters())


@pytest.mark.slow
def test_each_seed_is_the_run_that_it_would_be_alone_and_a_resume_needs_only_the_folder(capsys):
    assert train.main([*RUN, "--seeds", "0", "2", "--root_dir=a"]) == 0
    assert "seed 2: " in capsys.readouterr().out and train.main([*RUN, "--seed=2", "--root_dir=alone"]) == 0
    assert weights_of("a/seed-2").equal(weights_of("alone")) and not weights_of("a/seed-0").equal(weights_of("alone"))
    Path("a/seed-0").rename("set-aside")
    Path("a/seed-5").mkdir()  # As a seed is left that had not started.
    assert train.main(["--root_dir=a", "--conf_param=TrainerConfig.num_iterations=3"]) == 0
    assert [[line["iteration"] for line in metrics_of(f"a/seed-{seed}")] for seed in (2, 5)] == [[2, 3], [3]]
    assert "random_seed = 5" in Path("a/seed-5/config.gin").read_text()
    assert play.main(["--root_dir=a"]) == 2 and "such as a/seed-2" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_seed_saves_and_ends_when_the_command_does(number, status):
    endless = "--conf_param=TrainerConfig.num_iterations=100000", "--conf_param=TrainerConfig.summary_interval=1"
    with start_python("-m", "alf_lite.bin.train", *RUN, *endless, "--seeds", 1, "--root_dir=a") as process:
        while "steps/s" not in (line := process.stdout.readline()):
            assert line
        (child,) = psutil.Process(process.pid).children()
        process.send_signal(number)
        assert process.wait(60) == status
    deadline = time.monotonic() + 60
    while child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert Checkpointer("a/seed-1/train/algorithm").steps() == [metrics_of("a/seed-1")[-1]["iteration"]]


@pytest.mark.slow
def test_a_seed_that_fails_is_named_and_the_others_finish(capsys):
    Path("a/seed-1").mkdir(parents=True)
    Path("a/seed-1/episodes.csv").write_text("mine")
    assert train.main([*RUN, "--seeds", "1", "2", "--root_dir=a"]) == 2
    printed = capsys.readouterr()
    assert "seed 1 failed" in printed.err and "seed 1: error: " in printed.out and metrics_of("a/seed-2")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([*RUN, "--seeds", "1", "--seed=1"], "--seed is for one run"),
        ([*RUN, "--seeds", "1", "--root_dir=one"], "holds one run"),
        ([*RUN, "--seed=1", "--root_dir=many"], "--seed is for one run"),
        (["--seeds", "1"], "give an --env"),
        (["--conf=pop", "--seeds", "1"], "pop"),
        ([*RUN, "--conf_from=one"], "either"),
    ],
)
def test_a_mistake_is_named_before_any_process_starts(flags, cause, capsys):
    Path("many/seed-1").mkdir(parents=True)
    Path("one").mkdir()
    Path("one/.unsaved").touch()
    assert train.main(flags) == 2 and cause in capsys.readouterr().err and not Path("runs").exists()
