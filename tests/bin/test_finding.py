"""Finding commands, confs and settings from the command line, and importing where little is installed."""

from pathlib import Path

import pytest
from PIL import Image

import alf_lite
from alf_lite import Conf, UserError
from alf_lite.bin.command import COMMANDS, main
from tests.building import ROOT, quickly, run_python


@pytest.mark.parametrize("name", [None, *COMMANDS, "serve-env"])
def test_one_command_has_all_the_others(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"] if name else [])
    assert f"usage: alf-lite {(name or '[-h] COMMAND').replace('_', '-')}" in capsys.readouterr().out


def test_the_list_has_a_line_on_every_conf_and_the_mixins_last(capsys):
    assert main(["train", "--list"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines.keys() == {path.stem for path in (ROOT / "confs").rglob("*.gin")}
    marks = [line.startswith("A mixin") for line in lines.values()]
    assert marks == sorted(marks) and any(marks)
    assert all(
        line.startswith("A mixin") or Conf(name).get("TrainerConfig.algorithm_ctor") for name, line in lines.items()
    )


def test_a_mixin_alone_says_what_it_goes_with(capsys):
    assert main(["train", "--conf=confs/residual.gin"]) == 2 and "add to sac, tqc or td3" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"collectors cannot run alone.*such as ppo"):
        alf_lite.train("collectors")
    assert not Path("runs").exists()


def test_the_settings_that_are_shown_are_the_same_conf_with_meanings_and_defaults(capsys):
    assert main(["train", "--conf=ppo_humanoid", "--seed=1", "--conf_param=rate=3", "--show"]) == 0
    Path("shown.gin").write_text(shown := capsys.readouterr().out)
    assert Conf("shown.gin").changes_from(Conf("ppo_humanoid", ["TrainerConfig.random_seed=1", "rate=3"])) == []
    assert "# PPOAlgorithm.td_loss_weight: by default 0.5\n#     the weight of the value's loss, and its" in shown
    assert not Path("runs").exists()


def test_the_settings_that_are_shown_include_the_dataset(capsys):
    assert main(["train", "--conf=iql", "--dataset=episodes", "--show"]) == 0
    assert "\nTrainerConfig.dataset = 'episodes'" in capsys.readouterr().out


def test_a_recording_can_be_a_gif():
    quickly(env="alf_lite/Catch-v0")
    assert main(["play", "--root_dir=run", "--num_episodes=1", "--record_file=out.gif"]) == 0
    with Image.open("out.gif") as gif:
        assert (gif.format, gif.n_frames, gif.size) == ("GIF", 8, (64, 64))
        assert {colour for _, colour in gif.convert("RGB").getcolors()} == {(0, 0, 0), (80, 160, 255), (255, 255, 255)}


def test_a_policy_loads_without_pybullet_or_the_modules_of_unix_and_a_bullet_task_says_what_it_needs():
    program = """
import os, signal, sys, torch
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pybullet", "pybullet_data"]))
del signal.SIGHUP, os.sysconf, os.sched_getaffinity, os.sched_yield
import alf_lite
from alf_lite.bin.command import main
[getattr(alf_lite, name) for name in alf_lite.__all__]
print(alf_lite.load("pretrained:ppo_humanoid")([0.0] * 44).shape, main(["train", "--conf=ppo_hopper"]))
"""
    output = run_python("-c", program)
    assert "(17,) 2" in output and "pybullet is not installed" in output and "'.[bullet]'" in output
