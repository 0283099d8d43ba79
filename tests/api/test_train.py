"""``alf_lite.train`` in this process: what it takes, what it records, and what it refuses."""

import functools
import importlib.metadata
import json
import sys
import threading
from pathlib import Path

import gin
import gymnasium as gym
import pytest
import torch
from torch.testing import assert_close

import alf_lite
from alf_lite import Conf, RLTrainer, TrainerConfig, UserError, schedules
from alf_lite.algorithms import DqnAlgorithm, PPOAlgorithm
from alf_lite.bin import export, play, plot
from alf_lite.bin import train as train_command
from alf_lite.config import gin_state
from alf_lite.environments import create_environment
from tests.building import SHORT, metrics_of, quickly, trainer_for, with_adam, world
from tests.worlds import Bandit, Counter, Party


def settings_of(root_dir="run"):
    return json.loads(Path(root_dir, "settings.json").read_text())["settings"]


class Locked(Bandit):
    def __init__(self):
        self.lock, self.closed = threading.Lock(), False

    def close(self):
        self.closed = True


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: "tests.worlds:Bandit", 16),
        (lambda: Bandit, 16),
        (lambda: lambda: gym.wrappers.TimeLimit(Bandit(), 5), 16),
        (Bandit, 16),
        (lambda: Locked, 16),
        (lambda: gym.vector.SyncVectorEnv([Bandit] * 3), 3),
        (lambda: world("Bandit", 5), 5),
    ],
    ids=["id", "class", "factory", "instance", "class that cannot be copied", "vector", "batch"],
)
def test_every_form_of_environment_is_learned_and_loads_again(make, size):
    env = make()
    policy = quickly(env=env, num_iterations=6, unroll_length=64)
    assert policy.algorithm.env.batch_size == size and not getattr(env, "closed", False)
    assert [policy(arm) for arm in range(3)] == [alf_lite.load("run")(arm) for arm in range(3)] == [0, 1, 2]


def test_python_and_the_command_train_the_same_run():
    schedule = schedules.LinearScheduler("iterations", [(0, 1e-2), (2, 0)])
    policy = quickly(params={"PPOAlgorithm.gamma": 0.5, "Adam.lr": schedule})
    assert train_command.main(["--conf=run/config.gin", "--root_dir=again"]) == 0
    assert_close(alf_lite.load("again").algorithm.state_dict(), policy.algorithm.state_dict(), rtol=0, atol=0)
    assert settings_of("again")["PPOAlgorithm.gamma"] == 0.5


def test_a_second_call_keeps_no_setting_of_the_first():
    gin.parse_config("PPOAlgorithm.gamma = 0.1")
    before = quickly(root_dir="before")
    quickly(env=Counter, params={"PPOAlgorithm.gamma": 0.5, "Counter.length": 7}, evaluate=True)
    after = quickly(root_dir="after")
    assert_close(after.algorithm.state_dict(), before.algorithm.state_dict(), rtol=0, atol=0)
    assert settings_of("after") == {**settings_of("before"), "TrainerConfig.root_dir": str(after.root_dir)}
    assert metrics_of()[-1]["episode_length"] == 7 and settings_of("after")["ActorCriticAlgorithm.gamma"] == 0.997
    assert gin.query_parameter("PPOAlgorithm.gamma") == 0.1 and Counter().length == 3


def test_a_run_records_defaults_versions_losses_and_speed():
    quickly(params={"PPOAlgorithm.optimizer": torch.optim.RMSprop})
    record, line = json.loads(Path("run/settings.json").read_text()), metrics_of()[-1]
    assert record["versions"]["torch"] == importlib.metadata.version("torch")
    assert record["versions"]["gymnasium"] == gym.__version__ and "alf_lite" in record["versions"]
    assert record["settings"]["PPOAlgorithm.importance_ratio_clipping"] == 0.2
    assert record["settings"]["TrainerConfig.num_checkpoints"] == 10
    assert "RMSprop" in record["settings"]["PPOAlgorithm.optimizer"]
    assert line["steps_per_second"] == pytest.approx(line["env_steps"] / line["seconds"], rel=0.1)
    assert any(name.startswith("loss/") and value for name, value in line.items())


def test_a_class_starts_from_the_general_conf_of_its_base_and_takes_params():
    class Mine(DqnAlgorithm):
        def __init__(self, *specs, flavour=0, **kwargs):
            super().__init__(*specs, **kwargs)
            self.flavour = flavour

    policy = quickly(Mine, params={"Mine.flavour": 3})
    assert policy.algorithm.flavour == 3 and policy.algorithm.uses_replay()
    with pytest.raises(UserError, match=r"Mine, which has no importable name\. Pass it again"):
        alf_lite.load("run")
    assert type(alf_lite.load("run", params={"TrainerConfig.algorithm_ctor": Mine}).algorithm) is Mine


def test_no_conf_resumes_and_a_finished_run_returns_its_policy():
    first = quickly()
    same = alf_lite.train(None, root_dir="run")
    assert_close(same.algorithm.state_dict(), first.algorithm.state_dict(), rtol=0, atol=0)
    alf_lite.train(None, root_dir="run", num_iterations=3)
    assert [line["iteration"] for line in metrics_of()] == [2, 3]


def test_without_a_folder_each_run_gets_a_new_one():
    folders = {quickly(root_dir=None).root_dir for _ in range(2)}
    assert folders == set(Path("runs").absolute().iterdir()) and len(folders) == 2


def test_an_environment_with_no_name_is_asked_for_again(capsys):
    quickly(env=lambda: Bandit())
    for command in (play, train_command):
        assert command.main(["--root_dir=run", *["--norender"] * (command is play)]) == 2
        assert "has no importable name. Pass it again" in capsys.readouterr().err
    assert play.main(["--root_dir=run", "--env=tests.worlds:Bandit", "--num_episodes=1", "--norender"]) == 0
    assert export.main(["--root_dir=run", "--out=policy.onnx"]) == 0
    alf_lite.train(None, lambda: Bandit(), root_dir="run", num_iterations=3)
    assert metrics_of()[-1]["iteration"] == 3


def test_the_commands_open_the_folder_of_a_trainer_that_was_built_in_python():
    ctor = functools.partial(with_adam(PPOAlgorithm), gamma=0.5)
    make = functools.partial(create_environment, "tests.worlds:Counter", 4, env_kwargs={"length": 5})
    RLTrainer(TrainerConfig("run", algorithm_ctor=ctor, environment_ctor=make, num_iterations=2)).train()
    assert play.main(["--root_dir=run", "--num_episodes=1", "--record_file=out.mp4"]) == 0
    assert plot.main(["run", "--out=plot.png"]) == export.main(["--root_dir=run", "--out=policy.onnx"]) == 0
    assert train_command.main(["--root_dir=run", "--conf_param=TrainerConfig.num_iterations=4"]) == 0
    assert (metrics_of()[-1]["iteration"], metrics_of()[-1]["episode_length"]) == (4, 5)
    assert alf_lite.load("run").algorithm.gamma == 0.5


def test_a_trainer_that_makes_its_own_environment_still_loads():
    trainer = trainer_for(lambda: world("Bandit", 16), with_adam(PPOAlgorithm), num_iterations=10)
    trainer.train()
    assert alf_lite.load("run")([0, 1, 2]).tolist() == [0, 1, 2]


def test_a_pettingzoo_policy_takes_and_gives_dicts_by_agent():
    quickly("ppo_simple_spread", functools.partial(Party, choices=2), num_iterations=8, params=PARTY)
    policy, env, total = alf_lite.load("run"), Party(choices=2), 0
    observations, _ = env.reset()
    while env.agents:
        observations, rewards, *_ = env.step(policy({agent: observations[agent] for agent in env.agents}))
        total += sum(rewards.values())
    assert total == 2 * (2 + 5)
    with pytest.raises(UserError, match=r"no agent 'lat'\. Did you mean 'late'"):
        policy({"lat": [0.0]})
    assert export.main(["--root_dir=run", "--out=policy.onnx"]) == 0


PARTY = {"create_environment.env_kwargs": None, "MultiAgentAlgorithm.agent_to_policy": {"*": "team"}}


def test_a_users_configurable_wins_over_ours_of_the_same_name(monkeypatch):
    Path("my_loggers.py").write_text(
        "import gin, alf_lite\n@gin.configurable\nclass TorchOptimizer(alf_lite.Callback):\n"
        "    def __init__(self, file=''):\n        open(file, 'w').close()\n"
    )
    Path("mine.gin").write_text(
        "import my_loggers\nTorchOptimizer.file = 'mine'\nTrainerConfig.callbacks = [@TorchOptimizer()]"
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    try:
        assert train_command.main(["--conf=ppo_cartpole", "--conf=mine.gin", "--root_dir=run", *SHORT]) == 0
    finally:  # gin would keep the name for the rest of the tests.
        gin_state.REGISTRY.pop("my_loggers.TorchOptimizer")
    assert Path("mine").exists() and Conf("run/config.gin").get("TorchOptimizer.file") == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_env_step": 5}, "no keyword 'num_env_step'. Did you mean 'num_env_steps'"),
        ({"total_timesteps": 5}, "no keyword 'total_timesteps'. Did you mean"),
        ({"gamma": 0.9}, r"params=\{'\w+\.gamma'"),
        ({"conf": "pop"}, "no conf 'pop'.*Did you mean 'ppo'"),
        ({"conf": Bandit}, "An environment goes in env="),
        ({"conf": None, "env": None}, "give an env"),
        ({"conf": []}, "conf must be"),
        ({"params": {"PPOAlgorithm.gama": 0.9}}, "no parameter 'gama'. Did you mean 'gamma'"),
        ({"params": {"PPOAlgoritm.gamma": 0.9}}, "Did you mean 'PPOAlgorithm'"),
        ({"params": {"gamma": 0.9}}, r"\w+\.gamma"),
        ({"num_iterations": "many"}, "num_iterations must be a whole number"),
        ({"seed": -1}, "random_seed must be"),
        ({"env": 3}, "an environment must be"),
        ({"env": "CartPole-v11"}, "CartPole-v1"),
        ({"batch_source": "epoch"}, "Did you mean 'epochs'"),
        ({"batch_source": "replay"}, "PPOAlgorithm learns from 'epochs' or 'buffer'"),
        ({"init_from": "nowhere"}, "nowhere, which is no folder"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_folder(arguments, message):
    with pytest.raises(UserError, match=message) as caught:
        quickly(**arguments)
    assert "\n" not in str(caught.value) and not Path("run").exists()


def test_an_earlier_checkpoint_loads_with_the_bounds_that_it_was_trained_on():
    for iterations, high in ((2, 1), (3, 50)):
        quickly(env=Counter, num_iterations=iterations, params={"Counter.action_space": gym.spaces.Box(0, high, (1,))})
    assert [alf_lite.load("run", each).algorithm.action_spec.maximum for each in (2, "latest")] == [1, 50]


def test_init_from_takes_weights_and_statistics_and_starts_its_counters_anew():
    class Look(alf_lite.Callback):
        def on_start(self, trainer):
            self.weights = {name: value.clone() for name, value in trainer.algorithm.state_dict().items()}

    first = quickly(env=Counter, root_dir="first")
    second = quickly(env=Counter, init_from="first", seed=1, callbacks=[look := Look()])
    assert_close(look.weights, first.algorithm.state_dict(), rtol=0, atol=0)
    assert any("data_transformer" in name for name in look.weights) and metrics_of()[-1]["iteration"] == 2
    Path("first").rename("moved")
    quickly(env=Counter, init_from="first", seed=1, callbacks=[look], num_iterations=3)
    assert_close(look.weights, second.algorithm.state_dict(), rtol=0, atol=0)


def test_init_from_names_the_first_tensor_that_differs():
    quickly(root_dir="first")
    with pytest.raises(UserError, match=r"no network .* actor\.\S+weight.*\(32, 3\)"):
        quickly(init_from="first", params={"EncodingNetwork.fc_layer_params": (32, 64)})
    assert not Path("run").exists()
