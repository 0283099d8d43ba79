import contextlib
import json
import os
import pty
import re
import shutil
import statistics
from pathlib import Path

import imageio_ffmpeg
import pytest

from alf_lite import Conf, RLTrainer, TrainerConfig
from alf_lite.bin import play, train
from tests.building import ROOT, SHORT, mean_return, metrics_of, run_python

PRETRAINED = ROOT / "pretrained/ppo_humanoid"
PPO = "--conf=ppo", "--env=CartPole-v1"


def returns_of_play(*flags):
    assert play.main(["--norender", "--result_file=r.json", *flags]) == 0
    return json.loads(Path("r.json").read_text())["returns"]


@pytest.mark.parametrize(("module", "usage"), [("train", "alf-lite train"), ("command", "alf-lite [-h] COMMAND")])
def test_help_does_not_import_torch(module, usage):
    """The second imports every command."""
    output = run_python("-X", "importtime", "-m", f"alf_lite.bin.{module}", "--help")
    assert f"usage: {usage}" in output and not re.search(r"\| +torch\b", output)


@pytest.mark.slow
def test_the_main_job_runs_from_an_installed_wheel_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__", "*.mp4")
    source, site = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored), tmp_path / "site"
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    run_python("-m", "pip", "install", "--quiet", *offline, f"--target={site}", source, path="")
    shutil.rmtree(source)
    assert str(site) in run_python("-c", "import alf_lite; print(alf_lite.__file__)", path=site)
    output = run_python(site / "bin/alf-lite", "train", "--conf", "confs/ppo_humanoid.gin", *SHORT, path=site)
    assert "Run folder: runs/ppo_humanoid-" in output and "steps/s" in output and "warning" not in output
    assert "Using the newest run" in run_python(
        "-m", "alf_lite.bin.play", "--record_file=out.mp4", "--num_episodes=1", path=site
    )
    assert next(imageio_ffmpeg.read_frames("out.mp4"))["size"] == (640, 480)
    run_python("-c", "import alf_lite; alf_lite.load('pretrained:ppo_humanoid')([0.0] * 44)", path=site)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["HumanoidBulletEnv-v0", "pybullet_envs_gymnasium:HumanoidBulletEnv-v0"])
def test_the_pretrained_humanoid_runs_in_our_task_and_in_the_reference(env):
    # It falls in about one episode of a hundred, and which ones depends on the machine's rounding.
    returns = returns_of_play(
        f"--root_dir={PRETRAINED}", f"--env={env}", "--num_episodes=24", "--max_episode_length=250"
    )
    running = [each for each in returns if each > 400]
    assert len(running) >= 21 and statistics.mean(running) > 850
    assert sum(file.stat().st_size for file in PRETRAINED.rglob("*")) < 2_000_000


@pytest.mark.slow
def test_ppo_solves_cartpole_from_its_conf():
    assert train.main(["--conf=ppo_cartpole", "--seed=0"]) == 0
    assert statistics.mean(returns_of_play("--num_episodes=20")) >= 475


@pytest.mark.slow
def test_a_users_class_trains_resumes_and_plays_from_elsewhere(tmp_path):
    mine = shutil.copytree(ROOT / "examples", tmp_path / "mine")
    (mine / "more.gin").write_text(
        "TrainerConfig.algorithm_ctor = @ReplayedGreedy\nTrainerConfig.whole_replay_buffer_training = False"
    )
    flags = ["--env=tests.worlds:Bandit", "--root_dir=run", "--conf_param=TrainerConfig.num_iterations=10"]
    run_python("-m", "alf_lite.bin.train", "--conf", mine / "greedy.gin", "--conf", mine / "more.gin", *flags)
    output = run_python("-m", "alf_lite.bin.train", "--root_dir=run", "--conf_param=TrainerConfig.num_iterations=30")
    assert "resuming from iteration 10" in output and "TrainerConfig.num_iterations: 10 -> 30" in output
    assert "checkpoint 30: return 1.0 ± 0.0" in run_python(
        "-m", "alf_lite.bin.play", "--root_dir", tmp_path / "run", "--norender", cwd="/"
    )


def test_a_run_repeats_from_its_own_config_and_evaluates():
    assert train.main([*PPO, "--root_dir=first", "--conf_param=TrainerConfig.evaluate=True", *SHORT]) == 0
    assert train.main(["--conf=first/config.gin", "--root_dir=second"]) == 0
    assert Path("first/episodes.csv").read_text() == Path("second/episodes.csv").read_text()
    assert metrics_of("first")[-1]["eval_return"] == metrics_of("second")[-1]["eval_return"] > 0


def test_a_binding_that_only_a_worker_reads_counts_as_used(capsys):
    Path("mine.gin").write_text("include 'ppo_lstm_cartpole_no_velocity.gin'\nSelectObservation.indices = [0, 1, 2]")
    assert train.main(["--conf=mine.gin", "--conf_param=create_environment.num_workers=1", *SHORT]) == 0
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("main", "flags", "message"),
    [
        (train.main, [], "give an --env"),
        (train.main, ["--conf=ppo_cartpol"], "Did you mean 'ppo_cartpole'?"),
        (train.main, ["--conf=ppo", "--env=Nothing-v0"], "unknown environment"),
        (train.main, ["--conf=dqn", "--env=Pendulum-v1"], "needs one discrete action"),
        (train.main, ["--conf=ppo", "--env=mpe2.simple_spread_v4:env"], "parallel"),
        (train.main, ["--conf=bc", "--env=CartPole-v1"], "needs TrainerConfig.demonstrations"),
        (train.main, [*PPO, "--conf_param=TrainerConfig.device='gpu'"], "device 'gpu'"),
        (train.main, [*PPO, "--root_dir=/dev/null/run"], "cannot use"),
        (train.main, [*PPO, "--root_dir=/proc/self"], "cannot use"),
        (train.main, [*PPO, "--conf_param=TrainerConfig.unroll_length=1e12"], "an unroll needs"),
        (train.main, [*PPO, "--conf_param=TrainerConfig.burn_in_length=1e12"], "a minibatch needs"),
        (
            train.main,
            ["--conf=sac", "--env=Pendulum-v1", "--conf_param=TrainerConfig.mini_batch_size=1e12"],
            "a minibatch needs",
        ),
        (
            train.main,
            ["--conf=sac", "--env=Pendulum-v1", "--conf_param=TrainerConfig.replay_buffer_length=1e12"],
            "replay buffer needs",
        ),
        (
            train.main,
            [*PPO, "--conf_param=create_environment.num_parallel_environments=1e9"],
            "from 1 to 65,536",
        ),
        (play.main, [], "no run under runs/"),
        (play.main, ["--root_dir=empty"], "holds no run"),
        (play.main, [f"--root_dir={PRETRAINED}"], "no display"),
        (play.main, [f"--root_dir={PRETRAINED}", "--record_file=out.txt"], "cannot record"),
    ],
)
def test_a_mistake_gets_one_line_and_status_two_and_writes_nothing(main, flags, message, capsys, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    assert main(flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert os.listdir() == []


def test_an_error_in_the_users_code_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="gearbox"):
        train.main(
            [
                "--conf=ppo",
                "--env=tests.worlds:Counter",
                "--conf_param=create_environment.env_kwargs={'fault': ('raise', 2)}",
            ]
        )


@pytest.mark.parametrize(
    ("conf", "change", "message"),
    [
        ("ppo_cartpole", "EncodingNetwork.fc_layer_params=(8,)", "does not fit"),
        ("dqn_cartpole", "TrainerConfig.replay_buffer_length=500", "Restore those settings"),
        ("dqn_recall", "TrainerConfig.use_rollout_state=False", "other fields"),
    ],
)
def test_a_conf_that_does_not_fit_the_run_leaves_its_folder_untouched(conf, change, message, capsys):
    assert train.main([f"--conf={conf}", "--root_dir=run", *SHORT]) == 0
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert train.main(["--root_dir=run", f"--conf_param={change}", "--conf_param=TrainerConfig.num_iterations=4"]) == 2
    assert message in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_a_terminal_gets_a_live_bar():
    ours, theirs = pty.openpty()
    with open(theirs, "w", encoding="utf-8") as terminal, contextlib.redirect_stdout(terminal):
        assert train.main([*PPO, *SHORT]) == 0
    with open(ours, "rb", buffering=0) as screen:
        output = screen.read(100_000).decode()
    assert "━" in output and "steps/s" in output and "left" in output


def test_a_new_process_plays_with_the_statistics_that_training_ended_with():
    with Conf(
        "ppo", ["create_environment.env_name = 'tests.worlds:Aim'", "TrainerConfig.num_iterations = 2"]
    ).applied():
        trainer = RLTrainer(TrainerConfig("run", unroll_length=8))
        trainer.train()
    run_python("-m", "alf_lite.bin.play", "--root_dir=run", "--norender", "--result_file=r.json")
    assert json.loads(Path("r.json").read_text())["returns"] == pytest.approx(
        [mean_return(trainer.algorithm)] * 10, abs=1e-5
    )
