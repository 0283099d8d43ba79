"""Nothing good is replaced or lost, and nothing waits for ever."""

import csv
import json
import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch

import alf_lite
from alf_lite import Callback, Checkpointer, UserError, algorithms
from alf_lite.bin import export, play, train
from alf_lite.trainer import logging as run_logging
from alf_lite.training import episodes as tracking
from alf_lite.training.evaluation import run_episodes
from tests import worlds
from tests.building import SHORT, Spy, metrics_of, quickly, start_python, trained, trainer_for, with_adam, world

ENDLESS = {"length": -1}


def saved_steps():
    return Checkpointer("run/train/algorithm").steps()


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.fixture
def short_timeout(monkeypatch):
    for module in (tracking, run_logging):
        monkeypatch.setattr(module, "LONG_EPISODE", 30)


@pytest.mark.parametrize(("config", "length"), [({"max_seconds": 1e-3}, 30), ({"episode_step_limit": 70}, 70)])
def test_an_endless_evaluation_saves_first_says_why_and_ends(config, length, short_timeout, caplog):
    class Watch(Callback):
        def on_checkpoint(self, trainer, path):
            lines_at_each_save.append(len(metrics_of()))

    lines_at_each_save, config = [], {"num_iterations": 1, "evaluate": True, "callbacks": [Watch()], **config}
    trainer_for(lambda: world("Counter", 1, ENDLESS), Spy, **config).train(show_progress=False)
    assert lines_at_each_save == [0, 1] and metrics_of()[-1]["eval_episode_length"] == length
    assert "max_episode_steps" in caplog.text and not Checkpointer("run/train/algorithm").is_interim(1)


def test_a_signal_ends_an_evaluation_at_once_with_a_checkpoint():
    class Signalling(Spy):
        def predict_step(self, time_step, state, epsilon_greedy):
            if time_step.observation[0] == 5:
                signal.raise_signal(signal.SIGTERM)
            assert time_step.observation[0] < 8
            return self.rollout_step(time_step, state)

    with pytest.raises(KeyboardInterrupt):
        trainer_for(lambda: world("Counter", 1, ENDLESS), Signalling, evaluate=True, eval_interval=2).train(False)
    assert saved_steps() == [2] and "eval_return" not in metrics_of()[-1]


def test_waiting_for_complete_episodes_is_bounded(short_timeout, caplog):
    spy = trained(Spy, world("Counter", 1, ENDLESS), 1, complete_episodes=True, episode_step_limit=70)
    assert len(spy.transitions()) == 70
    assert "complete_episodes is waiting" in caplog.text
    trainer_for(lambda: world("Counter", 1, ENDLESS), Spy, complete_episodes=True, max_seconds=1e-3).train(False)
    assert metrics_of()[-1]["env_steps"] == 30


def test_play_says_why_it_waits(short_timeout, caplog):
    quickly(env="tests.worlds:Counter", params={"Counter.length": 40})
    assert play.main(["--root_dir=run", "--norender", "--num_episodes=2"]) == 0
    assert caplog.text.count("play is waiting for an episode") == 1


def test_metrics_evaluate_only_when_that_is_due():
    trainer = trainer_for(lambda: world("Counter"), Spy, evaluate=True, eval_interval=3, num_eval_episodes=1)
    with trainer.started():
        lines = [trainer.train_iter() or trainer.metrics() for _ in range(4)]
        assert ["eval_return" in line for line in lines] == [False, False, True, False]
        assert trainer.eval_env.get_attr("total") == [3] and trainer.evaluate()["eval_return"] == 3


def test_each_checkpoint_plays_with_the_conf_that_trained_it():
    def outputs(checkpoint):
        return alf_lite.load("run", checkpoint).algorithm.value(torch.arange(3))[0].tolist()

    quickly(keep_best=True, params={"EncodingNetwork.activation": "tanh"})
    first = outputs(2)
    for iterations, activation in ((3, "gelu"), (4, "relu"), (6, "elu")):
        policy = quickly(None, num_iterations=iterations, params={"EncodingNetwork.activation": activation})
        assert outputs(2) == first
    assert outputs("latest") == policy.algorithm.value(torch.arange(3))[0].tolist()
    assert [alf_lite.load("run", step).algorithm.value.activation for step in (1, 4)] == [torch.tanh_, torch.relu_]


class Failing(algorithms.PPOAlgorithm):
    def update(self, *arguments):
        raise RuntimeError("a bad idea")


@pytest.mark.parametrize("params", [{"Adam.betas": 0.9}, {"TrainerConfig.algorithm_ctor": Failing}])
def test_a_resume_that_cannot_update_leaves_the_folder_untouched(params):
    quickly()
    before = contents()
    with pytest.raises((UserError, RuntimeError), match=r"betas|a bad idea"):
        quickly(None, num_iterations=4, params=params)
    assert contents() == before


@pytest.mark.parametrize("gone", ["train", "train/algorithm"])
def test_a_run_whose_checkpoints_are_gone_keeps_its_logs(gone):
    quickly()
    shutil.rmtree(f"run/{gone}")
    before = contents()
    with pytest.raises(UserError, match="has the logs of a run, but no checkpoint"):
        quickly()
    assert contents() == before


def killed_after(iterations, make_env=lambda: world("Counter", 2), **config):
    """The loop is left with no last checkpoint, as after a kill."""
    config = {"num_iterations": 10, "num_checkpoints": 2, "summary_interval": 1, "unroll_length": 7, **config}
    trainer = trainer_for(make_env, Spy, **config)
    with trainer.started():
        for _ in range(iterations):
            trainer.train_iter()
    with Path("run/episodes.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again():
    assert len(killed_after(2)) > len(killed_after(1)) and len(metrics_of()) == 1


@pytest.mark.parametrize("complete_episodes", [False, True])
def test_trajectories_agree_with_the_log_after_a_kill(complete_episodes):
    for iterations in (3, 8, 5):
        episodes = killed_after(iterations, save_trajectories=True, complete_episodes=complete_episodes)
        assert len(list(Path("run/trajectories").iterdir())) == len(episodes) > 0
    env = world("Counter")
    steps = alf_lite.replay.load_trajectories("run/trajectories", env.observation_spec(), env.action_spec())
    assert steps.observation.flatten().tolist() == [0, 1, 2, 3] * len(episodes)


def test_new_info_keys_get_a_column():
    old = len(killed_after(5))
    episodes = killed_after(5, lambda: world("Counter", 2, info_keys=["is_success"]))
    assert [each["is_success"] for each in episodes] == [""] * old + ["0.0"] * (len(episodes) - old)
    assert metrics_of()[-1]["is_success"] == 0


def test_an_environment_that_fails_costs_nothing_that_was_learned():
    with pytest.raises(RuntimeError, match="gearbox"):
        trainer_for(lambda: world("Counter", 1, {"fault": ("raise", 20)}), Spy).train(False)
    assert saved_steps() == [3]


def test_a_run_that_was_stopped_plays_long_episodes_to_their_end(short_timeout):
    trainer = trainer_for(lambda: world("Counter"), Spy)
    with trainer.started():
        trainer.stop(), trainer.train_iter()
    (episode,) = run_episodes(world("Counter", 1, {"length": 40}), trainer.algorithm, 0.0, 1)
    assert episode.length == 40


def test_sighup_saves():
    class HangUp(Callback):
        def on_iteration(self, trainer):
            signal.raise_signal(signal.SIGHUP)

    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(KeyboardInterrupt, match="saved at iteration 1"):
            trainer_for(lambda: world("Counter"), Spy, callbacks=[HangUp()]).train(False)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved_steps() == [1]


@pytest.mark.slow
def test_a_worker_inside_a_long_step_does_not_outlive_a_killed_trainer():
    flags = "Counter.fault=('sleep', 1)", "create_environment.num_workers=1"
    Path("mine.gin").write_text("\n".join(["include 'ppo.gin'", "import tests.worlds", *flags]))
    trainer = start_python("-m", "alf_lite.bin.train", "--conf=mine.gin", "--env=tests.worlds:Counter")
    while not Path("asleep").exists():
        assert trainer.poll() is None
        time.sleep(0.1)
    (worker,) = psutil.Process(trainer.pid).children()
    trainer.kill()
    # The worker shares the trainer's output, which closes when both have ended. It would sleep for two minutes.
    trainer.communicate(timeout=60)
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE or worker.wait(30) is None


def test_a_huge_reward_is_named_and_no_checkpoint_holds_its_overflow():
    ctor = with_adam(algorithms.ActorCriticAlgorithm)
    kwargs = {"length": 99, "rewards": (*[1.0] * 20, 1e30, 1.0)}
    with pytest.raises(UserError, match=r"a reward of size 1e\+30 at step 21"):
        trainer_for(lambda: world("Counter", 1, kwargs), ctor, num_iterations=10).train(False)
    assert saved_steps() == [1, 2]


class Boundless(worlds.Counter):
    def step(self, action):
        return *super().step(action)[:4], {"distance": float("inf")}


def test_an_infinite_info_value_leaves_valid_json():
    Path("boundless.py").write_text("from tests.trainer.test_nothing_lost import Boundless")
    flags = "--env=boundless:Boundless", "--conf_param=create_environment.info_keys=['distance']"
    assert train.main(["--conf=ppo", "--root_dir=run", *flags, *SHORT]) == 0
    assert play.main(["--root_dir=run", "--norender", "--num_episodes=1", "--result_file=r.json"]) == 0
    read = [json.loads(Path(name).read_text(), parse_constant=pytest.fail) for name in ("run/metrics.jsonl", "r.json")]
    assert [each["distance"] for each in read] == [None, [None]]


@pytest.mark.parametrize("fault", ["environment", "disk", "interrupt"])
def test_a_recording_that_fails_leaves_the_old_video(fault, monkeypatch):
    quickly(env="tests.worlds:Counter")
    flags = ["--root_dir=run", "--num_episodes=4", "--record_file=out.mp4"]
    assert play.main(flags) == 0
    good = Path("out.mp4").read_bytes()
    if fault == "disk":  # As on a full disk, ffmpeg can write only the start of its file.
        real = alf_lite.playback.video.imageio_ffmpeg.get_ffmpeg_exe()
        Path("ffmpeg").write_text(f"#!/bin/sh\ntrap '' XFSZ\nulimit -f 1\nexec '{real}' \"$@\"\n")
        Path("ffmpeg").chmod(0o755)
        monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(Path("ffmpeg").absolute()))
        assert play.main(flags) == 2
    elif fault == "interrupt":
        assert play.main([*flags, "--conf_param=Counter.fault=('interrupt', 5)"]) == 130
    else:
        with pytest.raises(RuntimeError, match="gearbox"):
            play.main([*flags, "--conf_param=Counter.fault=('raise', 5)"])
    assert Path("out.mp4").read_bytes() == good and not list(Path().glob(".*partial*"))


@pytest.mark.parametrize("exports", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_simulator_that_changes_directory_moves_none_of_the_files(exports, tmp_path, monkeypatch):
    def run(command, *flags):
        os.chdir(tmp_path)
        assert command.main([*flags, "--conf_param=create_environment.num_workers=0"]) == 0
        assert Path.cwd() == elsewhere

    (elsewhere := tmp_path / "elsewhere").mkdir()
    # Each new environment is asked for this attribute.
    monkeypatch.setattr(worlds.Counter, "reward_space", property(lambda _: os.chdir(elsewhere)), raising=False)
    env, short = "--env=tests.worlds:Counter", "--conf_param=TrainerConfig.num_iterations=2"
    run(train, "--conf=ppo", "--root_dir=run", env, *SHORT)
    run(play, "--root_dir=run", "--num_episodes=2", "--record_file=a.gif", "--result_file=a.json", "--out=data")
    if exports:  # Loading the exporter takes seconds.
        run(export, "--root_dir=run", "--out=a.onnx")
    run(train, "--conf=ppo", "--root_dir=later", env, *SHORT, "--conf_param=TrainerConfig.init_from='run'")
    run(train, "--conf=cql", "--root_dir=offline", env, short, "--dataset=data")
    assert not list(elsewhere.iterdir())
    os.chdir(tmp_path)
    assert saved_steps() == [1, 2] and all(Path(name).is_file() for name in ("a.gif", "a.json", *["a.onnx"] * exports))
    assert "TrainerConfig.dataset = 'data'" in Path("offline/config.gin").read_text()


def test_a_failure_to_add_a_column_is_the_error_that_is_raised(monkeypatch):
    def write(path, text):
        if "is_success" in text:
            raise OSError("the disk is full")
        path.write_text(text)

    monkeypatch.setattr("alf_lite.trainer.logging.write_atomically", write)
    with pytest.raises(OSError, match="the disk is full"):
        trainer_for(lambda: world("Counter", info_keys=["is_success"]), Spy).train(False)
    assert saved_steps() == [1]
