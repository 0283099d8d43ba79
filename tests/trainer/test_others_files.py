"""A run changes no file that it did not make, and runs no code from a checkpoint."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import alf_lite
from alf_lite import Checkpointer, UserError
from alf_lite.storage.run_folder import holds_run
from tests.building import ROOT, Spy, metrics_of, quickly, trainer_for, world

CONF = "TrainerConfig.random_seed = 1\n"


def write(files, root="run"):
    for name, text in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(text)


def contents(root="run"):
    return {path: path.is_file() and path.read_bytes() for path in Path(root).rglob("*")}


def train(iterations=1):
    trainer_for(lambda: world("Counter"), Spy, num_iterations=iterations, save_trajectories=True).train(False)


def test_a_folder_with_the_users_own_conf_settings_and_episodes_is_refused_and_untouched():
    write({"config.gin": CONF, "settings.json": '{"theme": "dark"}', "episodes.csv": "season,title\n1,Pilot\n"})
    before = contents()
    with pytest.raises(UserError, match=r"holds config\.gin, settings\.json, episodes\.csv, which no run has written"):
        quickly()
    assert contents() == before


@pytest.mark.parametrize(
    "name",
    [
        *("config.gin", "config-until-9.gin", "settings.json", "specs.txt", "metrics.jsonl", "episodes.csv"),
        *("train", "eval/events.out.tfevents.1", "train/algorithm/ckpt-5", "train/best/ckpt-5/weights.bin"),
        *("trajectories/episode-000000.npz", "wandb_run.txt", "set-aside/1/notes"),
    ],
)
def test_any_file_that_a_run_would_write_or_move_is_refused(name):
    write({name: CONF})
    before = contents()
    with pytest.raises(UserError, match="no run has written"):
        train()
    assert contents() == before and not holds_run("run")


def test_unrelated_files_stay_through_training_and_resuming():
    write({name: "mine" for name in ("notes.txt", "mine.gin", "train/images.csv", "eval/a.py", "wandb/debug.log")})
    before = contents()
    train(1), train(2)
    assert before.items() <= contents().items() and len(metrics_of()) == 2


@pytest.mark.parametrize("release", [1, 2])
def test_a_run_of_either_release_that_never_saved_starts_again(release):
    if release == 1:
        write({"config.gin": (ROOT / "tests/fixtures/v1/run/config.gin").read_text()})
        write({"metrics.jsonl": "", "episodes.csv": "env_steps,env_id,return,length\n3,0,3.0,3\n"})
    else:
        with trainer_for(lambda: world("Counter"), Spy).started():
            pass
    assert holds_run("run")
    train()
    assert Checkpointer("run/train/algorithm").steps() == [1]


def test_a_run_that_has_lost_its_checkpoints_starts_again_once_its_metrics_are_removed():
    train()
    shutil.rmtree("run/train/algorithm"), os.remove("run/metrics.jsonl")
    train()
    assert len(metrics_of()) == 1 and Path("run/set-aside/1/episodes.csv").is_file()


@pytest.mark.parametrize(
    "name", ["config.gin", "metrics.jsonl", ".unsaved", "train", "train/algorithm/ckpt-1", "trajectories", "eval"]
)
def test_a_link_in_a_run_folder_is_not_written_through(name):
    train()
    link, target = Path("run", name), Path("outside/precious").absolute()
    os.mkdir("outside")
    link.symlink_to(link.rename(target) if link.exists() else target)
    before = contents("outside")
    with pytest.raises(UserError, match="is a symbolic link"):
        train(4)
    assert contents("outside") == before


def test_a_link_in_the_place_of_a_temporary_file_is_not_written_through_and_the_folder_may_be_a_link():
    os.mkdir("real"), os.symlink("real", "run")
    train()
    write({"precious": "mine"}, ".")
    os.symlink(Path("precious").absolute(), "run/.partial.config.gin")
    train(2)
    assert Path("precious").read_text() == "mine" and len(metrics_of()) == 2


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("part", ["model", "optimizer", "replay"])
def test_no_part_of_a_checkpoint_runs_code(part, monkeypatch):
    quickly(num_checkpoints=1)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"format_version": 2, "state": MakesAFolder()}, f"run/train/algorithm/ckpt-2/{part}.pt")
    with pytest.raises(UserError, match="something other than tensors"):
        alf_lite.train(None, root_dir="run", num_iterations=3)
    assert not os.path.exists("made")
