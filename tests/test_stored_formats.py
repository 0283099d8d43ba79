"""``fixtures/`` holds what each released format version wrote. Every later version must open it, so never edit it.

``v1/run`` is 45 steps of SAC on Pendulum, with normalisers and a prioritised ring of 32 steps that has wrapped.
The trajectory is an episode that ``play`` wrote from it.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from alf_lite import Checkpointer, Conf, RLTrainer, TensorSpec, TrainerConfig
from alf_lite.bin import play, plot, train
from alf_lite.playback.play import opened_run
from alf_lite.replay import load_trajectories
from alf_lite.training.loop import loop_of
from tests.building import ROOT, metrics_of

V1 = ROOT / "tests/fixtures/v1"


@pytest.fixture
def run():
    return shutil.copytree(V1 / "run", Path("run"))


@pytest.fixture
def episode():
    return load_trajectories(V1 / "episode-000000.npz", TensorSpec((3,)), TensorSpec((1,)))


def test_a_trajectory_opens_whole(episode):
    assert episode.step_type.flatten().tolist() == [0, *[1] * 9, 2] and episode.discount.all()
    assert episode.observation[-1, 0].tolist() == pytest.approx([-0.9183974, 0.3956592, -4.754057])
    assert episode.action[:2].flatten().tolist() == pytest.approx([-0.03983189, -0.03811426])
    assert episode.reward.sum().item() == pytest.approx(-69.90575)


def test_a_checkpoint_chooses_the_actions_that_it_once_did(run, episode):
    with opened_run(run, Conf(run / "config.gin")) as (_, algorithm):
        Checkpointer(run / "train/algorithm", algorithm=algorithm).load()
        steps = episode.time_step()._replace(observation=episode.observation[:-1, 0])
        step, _ = algorithm.transform_timestep(steps, algorithm.get_initial_transform_state(10))
        chosen = algorithm.predict_step(step, algorithm.get_initial_predict_state(10), 0.0).output
    assert_close(chosen, episode.action[:-1, 0])


def test_replay_moments_and_counters_are_restored(run, caplog):
    with Conf(run / "config.gin").applied():
        trainer = RLTrainer(TrainerConfig(run))
    with trainer.started():
        buffer, groups = loop_of(trainer.algorithm).source.shards.buffer, trainer.algorithm._ownership.groups
        assert (buffer.position, trainer.metrics()["env_steps"]) == (49, 45)
        assert trainer.metrics()["return"] == pytest.approx(-49.000773)
        # Steps 22 to 32 are the third episode.
        assert buffer.everything().reward[22 - 17 : 33 - 17].sum().item() == pytest.approx(-71.487722)
        assert buffer.priorities.weights[1:3].tolist() == pytest.approx([0.91845, 0.72699], abs=1e-5)
        steps = torch.stack([group.moments_of(each)["step"] for group in groups for each in group.parameters])
        assert steps.unique().tolist() == [29]
    assert "afresh" not in caplog.text


def test_the_commands_resume_play_and_plot_it(run):
    before = (run / "episodes.csv").read_text()
    assert train.main(["--root_dir=run", "--conf_param=TrainerConfig.num_env_steps=60"]) == 0
    assert [line["env_steps"] for line in metrics_of()][:3] == [19, 37, 45] and metrics_of()[-1]["env_steps"] == 60
    assert (run / "episodes.csv").read_text().startswith(f"{before}55,0,")
    assert play.main(["--root_dir=run", "--norender", "--checkpoint_step=49", "--result_file=r.json"]) == 0
    assert json.loads(Path("r.json").read_text())["lengths"] == [10] * 10
    assert plot.main(["run"]) == 0
