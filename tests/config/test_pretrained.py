"""The trained runs that come with the package."""

from pathlib import Path

import pytest

import alf_lite
from alf_lite import UserError
from alf_lite.bin import export, play, train
from tests.building import ROOT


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
    params = {"create_environment.num_workers": 0, "Muon.lr": 0.0, "actor/Muon.lr": 0.0}
    started = alf_lite.train("ppo_humanoid", init_from=name, params=params, num_iterations=1, unroll_length=2)
    assert all(a.equal(b) for a, b in zip(started.algorithm.parameters(), policy.algorithm.parameters(), strict=True))
    assert train.main([f"--root_dir={name}"]) == 2 and "init_from" in capsys.readouterr().err
    with pytest.raises(UserError, match="Did you mean 'ppo_humanoid'"):
        alf_lite.load("pretrained:ppo_humanod")
    assert sorted((ROOT / "pretrained").rglob("*")) == before
    assert sum(each.stat().st_size for each in before) < 15_000_000
