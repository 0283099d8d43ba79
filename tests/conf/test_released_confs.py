"""A run or a sweep that began with a released conf resumes with the same command, however that conf has changed."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import alf_lite
from alf_lite import Conf, UserError
from alf_lite.bin import command, export, play, train
from alf_lite.settings import reading
from tests.building import ROOT, metrics_of

SHORT = ["--conf_param=TrainerConfig.unroll_length=4", "--conf_param=create_environment.num_workers=0"]


def test_each_released_conf_can_still_be_read_as_it_was():
    """Before you change what a conf binds, copy it to confs/released/1."""
    wanted = json.loads((ROOT / "tests/fixtures/v1/confs.json").read_text())
    with reading.as_released(1):
        assert {name: hashlib.sha256(Conf(name).text().encode()).hexdigest()[:12] for name in wanted} == wanted


@pytest.mark.parametrize("name", ["apex_cartpole", "confs/apex_cartpole.gin", "mine.gin"])
def test_the_same_command_gives_the_conf_that_the_folder_began_with(name):
    shutil.copytree(ROOT / "confs", "confs")
    Path("mine.gin").write_text("include 'apex_cartpole.gin'")

    def conf_in(folder):
        conf, _ = command.starting_conf(train.make_parser().parse_args([f"--conf={name}", f"--root_dir={folder}"]))
        Path(folder).mkdir(exist_ok=True), Path(folder, "config.gin").write_text(conf.text())
        return conf.get("DqnAlgorithm.target_update_period")

    with reading.as_released(1):
        assert conf_in("old") == 20
    assert [conf_in("old"), conf_in("new"), conf_in("new"), conf_in("old")] == [20, 8, 8, 20]


def test_a_released_humanoid_run_resumes_from_the_command_and_from_python(capsys):
    def flags(iterations):
        return [
            "--conf=ppo_humanoid",
            "--root_dir=run",
            *SHORT,
            f"--conf_param=TrainerConfig.num_iterations={iterations}",
        ]

    with reading.as_released(1):
        assert train.main(flags(1)) == 0
    assert train.main(flags(2)) == 0 and "confs of release 1" in capsys.readouterr().err
    alf_lite.train("ppo_humanoid", root_dir="run", num_iterations=3, unroll_length=4)
    assert metrics_of()[-1]["iteration"] == 3 and Conf("run/config.gin").get("TrainerConfig.compile") is None


@pytest.mark.parametrize("name", sorted(each.name for each in (ROOT / "pretrained").iterdir()))
def test_each_pretrained_run_loads_plays_and_starts_its_conf(name):
    weights = alf_lite.load(f"pretrained:{name}").algorithm.state_dict()
    assert play.main([f"--root_dir=pretrained:{name}", "--norender", "--num_steps=3"]) == 0
    with alf_lite.Conf(name, ["create_environment.num_workers = 0"]).applied():
        trainer = alf_lite.RLTrainer(alf_lite.TrainerConfig(None, init_from=f"pretrained:{name}"))
    trainer.close()
    assert all(value.equal(weights[key]) for key, value in trainer.algorithm.state_dict().items())


def test_a_pretrained_run_opens_by_name_and_is_never_written_to(capsys):
    name, before = "pretrained:ppo_humanoid", sorted((ROOT / "pretrained").rglob("*"))
    policy = alf_lite.load(name)
    assert play.main([f"--root_dir={name}", "--norender", "--num_episodes=1", "--max_episode_length=5"]) == 0
    assert export.main([f"--root_dir={name}"]) == 0 and Path("policy.onnx").exists()
    params = {"create_environment.num_workers": 0, "Adam.lr": 0.0}
    started = alf_lite.train("ppo_humanoid", init_from=name, params=params, num_iterations=1, unroll_length=2)
    assert all(a.equal(b) for a, b in zip(started.algorithm.parameters(), policy.algorithm.parameters(), strict=True))
    assert train.main([f"--root_dir={name}"]) == 2 and "init_from" in capsys.readouterr().err
    with pytest.raises(UserError, match="Did you mean 'ppo_humanoid'"):
        alf_lite.load("pretrained:ppo_humanod")
    assert sorted((ROOT / "pretrained").rglob("*")) == before
    assert sum(each.stat().st_size for each in before) < 15_000_000
