import csv
import sys
import types
from pathlib import Path

import pytest

from alf_lite.bin import train
from tests.building import ROOT, metrics_of
from tests.isolation import run_isolated

PPO = """
include 'ppo.gin'
include 'collectors.gin'
Collectors.ray_cpus = 1
create_environment.env_name = 'tests.worlds:Located'
create_environment.info_keys = ['network']
TrainerConfig.unroll_length = 16
TrainerConfig.num_iterations = 6
TrainerConfig.random_seed = 0
"""
TRAIN_TWICE = """
from alf_lite.bin import train
assert train.main(['--conf=two.gin', '--root_dir=run', '--ray_address=10.9.0.1:6379']) == 0
assert train.main(['--root_dir=run', '--conf_param=TrainerConfig.num_iterations=12']) == 0
"""


@pytest.mark.slow
def test_the_users_class_runs_on_a_local_cluster_and_outlives_a_killed_actor():
    Path("doom").touch()
    confs = f"--conf={ROOT}/examples/greedy.gin", "--conf=ray", "--env=tests.worlds:Located", "--root_dir=run"
    params = "TrainerConfig.algorithm_ctor=@ReplayedGreedy", "TrainerConfig.num_iterations=25", "Collectors.count=1"
    run_isolated("python", "-m", "alf_lite.bin.train", *confs, *(f"--conf_param={param}" for param in params))
    assert metrics_of()[-1]["return"] > 0.9 and metrics_of()[-1]["replaced_collectors"] == 1


@pytest.mark.slow
def test_two_nodes_train_ppo_and_resume():
    Path("two.gin").write_text(PPO)
    output = run_isolated(ROOT / "tests/distributed/two_nodes.sh", "python", "-c", TRAIN_TWICE)
    episodes = list(csv.DictReader(Path("run/episodes.csv").read_text().splitlines()))
    assert "resuming from iteration 6" in output and len(episodes) == 12 * 2 * 16 * 8
    assert len({row["network"] for row in episodes}) == 2 and metrics_of()[-1]["return"] > 0.9


@pytest.mark.parametrize(
    ("flag", "cause"), [("--conf=ray", "pip install '.[ray]'"), ("--ray_address=127.0.0.1:1", "needs collectors")]
)
def test_ray_without_its_extra_or_without_collectors_is_refused(flag, cause, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ray", None)
        assert train.main(["--conf=ppo_cartpole", flag]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("wanted", "cause"), [("cpus=1.5", "1.5 cores do not fit in 2"), ("gpus=1", "1 GPUs do not fit in 0")]
)
def test_actors_that_a_local_cluster_has_no_room_for_are_refused(wanted, cause, monkeypatch, capsys):
    cluster = types.SimpleNamespace(is_initialized=lambda: True, cluster_resources=lambda: {"CPU": 2.0})
    monkeypatch.setitem(sys.modules, "ray", cluster)
    assert train.main(["--conf=ppo_cartpole", "--conf=ray", f"--conf_param=Collectors.ray_{wanted}"]) == 2
    assert f"2 actors of {cause}" in capsys.readouterr().err


RESERVING = """
import os, ray, alf_lite
ray.init(num_cpus=2, num_gpus=1, include_dashboard=False)  # Ray only counts this GPU.

class Look(alf_lite.Callback):
    def on_iteration(self, trainer):
        total, free = ray.cluster_resources(), ray.available_resources()
        self.taken = {kind: round(total[kind] - free.get(kind, 0), 3) for kind in ("memory", "GPU")}
        if self.taken == {"memory": 2e8, "GPU": 0.5}:
            trainer.stop()

collectors = alf_lite.Collectors(2, on_ray=True, ray_memory=1e8, ray_gpus=0.25)
alf_lite.train("a2c", "CartPole-v1", root_dir="run", collectors=collectors, callbacks=[look := Look()], max_seconds=60)
print(look.taken)
"""


@pytest.mark.slow
def test_collectors_reserve_memory_and_gpus():
    assert "{'memory': 200000000.0, 'GPU': 0.5}" in run_isolated("python", "-c", RESERVING)
