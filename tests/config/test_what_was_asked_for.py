"""A setting takes effect, or is refused before training."""

import functools
import json
from pathlib import Path

import gin
import pytest
import torch
from torch.testing import assert_close

import alf_lite
from alf_lite import Conf, UserError, algorithms
from alf_lite.api.training import _conf_for
from alf_lite.bin.command import main
from alf_lite.config.conf import bindings_of
from alf_lite.storage.migrations import stored_conf
from tests.building import ROOT, SHORT, metrics_of, quickly

WITHOUT_A_CONF = {"Algorithm", "AlgorithmWrapper", "TemporalDifferenceAlgorithm", "ICMAlgorithm", "RNDAlgorithm"}
EXPORTED = [getattr(algorithms, name) for name in algorithms.__all__] + [alf_lite.DistillationAlgorithm]
CLASSES = [each for each in EXPORTED if isinstance(each, type) and issubclass(each, alf_lite.Algorithm)]


@pytest.mark.parametrize("kind", [each for each in CLASSES if each.__name__ not in WITHOUT_A_CONF])
def test_each_class_and_its_subclasses_start_from_a_conf_of_that_class_which_names_no_task(kind):
    own = Conf(kind.general_conf)
    named = getattr(algorithms, own.get("TrainerConfig.algorithm_ctor").target, alf_lite.DistillationAlgorithm)
    named = kind if (named, kind) == (algorithms.DefaultAgent, algorithms.GuidedAgent) else named  # Its chooser does.
    assert named is kind or (issubclass(named, kind) and kind.__name__ in ("PolicyAlgorithm", "LatentModelAlgorithm"))
    assert own.get("create_environment.env_name") is None
    for given in (kind, type("Mine", (kind,), {})):
        [change] = _conf_for(given, {}).changes_from(own)
        assert change.startswith("TrainerConfig.algorithm_ctor")


def test_each_way_to_name_an_algorithm_trains_the_same_weights():
    kind, name, short = algorithms.PPOAlgorithm, "ppo", {"num_iterations": 1, "num_updates_per_train_iter": 1}
    Path("mine.gin").write_text(f"include '{name}.gin'")
    ways = [f"{name}.gin", ROOT / f"confs/{name}.gin", [name], "mine.gin", kind, type("Mine", (kind,), {})]
    first = quickly(name, **short).algorithm.state_dict()
    for index, way in enumerate([*ways, functools.partial(kind), "run/config.gin"]):
        assert_close(quickly(way, root_dir=str(index), **short).algorithm.state_dict(), first, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "random_seed: 0 -> 1"),
        ({"params": {"Adam.lr": 0.5}}, r"Adam\.lr: .* -> 0\.5"),
        ({"params": {"create_environment.env_kwargs": {"length": 4}}}, "env_kwargs: unset -> {'length': 4}"),
        ({"num_iterations": 1}, "num_iterations: 2 -> 1"),
        ({"seed": 1, "num_iterations": 3}, "random_seed: 0 -> 1"),
        ({"init_from": "run", "num_iterations": 3}, "init_from: unset -> 'run'"),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused_and_the_folder_is_untouched(change, named):
    quickly(env="tests.worlds:Counter")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=named):
        quickly(env="tests.worlds:Counter", **change)
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before
    quickly(env="tests.worlds:Counter", num_threads=2, callbacks=[alf_lite.Callback()])


def test_a_folder_that_the_conf_names_is_resumed_with_its_seed():
    for iterations in (1, 2):
        quickly(root_dir=None, seed=None, num_iterations=iterations, params={"TrainerConfig.root_dir": "run"})
    assert [line["iteration"] for line in metrics_of()] == [1, 2]


def test_a_general_conf_alone_trains_on_no_placeholder(capsys):
    assert main(["train", "--conf=ppo"]) == 2 and "names no task" in capsys.readouterr().err
    quickly(save_trajectories=True)
    with pytest.raises(UserError, match=r"names no task.*give no conf"):
        quickly(env=None, num_iterations=3)
    policy = quickly("bc", env=None, root_dir="clone", dataset="run/trajectories")
    assert policy(0) in (0, 1, 2) and stored_conf("clone/config.gin").get("create_environment.env_name") is None


def test_resuming_with_a_packaged_conf_takes_that_conf_as_it_is():
    Path("mine.gin").write_text("include 'a2c.gin'\nTrainerConfig.compile = False")
    quickly("mine.gin")
    quickly("a2c", num_iterations=3)
    stored = Conf("run/config.gin")
    assert all(stored.get(each.key) == each.value for each in bindings_of(Conf("a2c")) if "Trainer" not in each.key)
    assert stored.get("TrainerConfig.compile") == "auto"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("LR/LinearScheduler.schedule = [(0, 1), (1, 0)]", "scope 'LR'. Did you mean 'lr/LinearScheduler.schedule'"),
        ("DqnAlgorithm.gamma = 0.5", "builds no DqnAlgorithm"),
        ("num_env_steps = 100", "Nothing uses %num_env_steps"),
        ("Optimizer.lr = 0.1", r"Set Adam\.lr"),
        ("PPOAlgorithm.gamma = 0.5\nActorCriticAlgorithm.gamma = 0.7", r"Set PPOAlgorithm\.gamma"),
        ("PPOAlgorithm.optimizer = @own/Adam()\nown/Adam.lr = 1\nAdam.lr = 0.5", r"Set own/Adam\.lr"),
        ("TrainerConfig.num_env_steps = 20.000", "could mean 20 or 20000"),
        ("STEPS = 20.000\nTrainerConfig.num_env_steps = %STEPS", "could mean 20 or 20000"),
        ("lr/LinearScheduler.schedule = [(0, 1e-3),\n(20.000, 0)]", "could mean 20 or 20000"),
        ("lr/LinearScheduler.schedule = [(0, 1e-3), (20,000, 0)]", "takes no comma"),
        ("Adam.lr = 0,0003", "takes no comma"),
        ("TrainerConfig.num_env_steps = 20,000", "takes no comma"),
        ("TrainerConfig.num_env_steps = 20 000", "takes no spaces"),
        ("TrainerConfig.num_env_steps = 1.000.000", "second point"),
        ("TrainerConfig.num_env_steps = 20k", "takes no unit"),
        ("Adam.lr = 1/1000", "no arithmetic"),
        ("X = 1\nAdam.lr = -%X", "no arithmetic"),
        ("X = %Y\nY = [%X]\nAdam.lr = %X", "refers to itself"),
    ],
)
def test_a_line_that_would_be_ignored_or_misread_is_refused(lines, message):
    Path("mine.gin").write_text(f"include 'ppo.gin'\n{lines}")
    with pytest.raises(UserError, match=rf"mine\.gin line \d.*{message}"):
        alf_lite.train("mine.gin", "CartPole-v1", root_dir="run", num_iterations=1, unroll_length=2)
    assert not Path("run").exists()


def test_numbers_that_are_clear_are_read():
    conf = Conf("ppo", ["PPOAlgorithm.gamma = 1.000", "EncodingNetwork.fc_layer_params = (64,256)", "X = [1,0,-2]"])
    with conf.applied():
        assert gin.query_parameter("PPOAlgorithm.gamma") == 1 and conf.get("X") == [1, 0, -2]


class Actor(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)


class Value(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)


def test_lines_that_were_replaced_on_purpose_say_nothing_also_in_the_runs_own_conf(caplog):
    Path("mine.gin").write_text(
        "include 'ppo.gin'\nAdam.lr = @own/StepScheduler()\nown/StepScheduler.schedule = [(1, 1e-3)]"
    )
    params = {"PPOAlgorithm.actor_network_ctor": Actor, "PPOAlgorithm.value_network_ctor": Value, "Adam.lr": 1e-3}
    quickly("mine.gin", "CartPole-v1", params=params)
    quickly("run/config.gin", None, root_dir="again")
    assert not caplog.text


@gin.configurable
def called_late(size=0):
    return size


def test_a_users_function_may_be_first_called_in_training(caplog):
    class Late(alf_lite.Callback):
        def on_iteration(self, trainer):
            self.size = called_late()

    quickly(params={"called_late.size": 3}, callbacks=[late := Late()])
    assert late.size == 3 and not caplog.text
    quickly(root_dir="other", params={"called_late.size": 3})
    assert "has read called_late.size" in caplog.text


def test_the_values_in_force_are_shown_and_recorded(capsys):
    assert main(["train", "--conf=ppo", "--show"]) == 0
    assert "# PPOAlgorithm.gamma: 'auto' from ActorCriticAlgorithm.gamma\n" in capsys.readouterr().out
    assert main(["train", "--conf=ppo", "--env=CartPole-v1", "--show"]) == 0
    assert "from ActorCriticAlgorithm.gamma; on this task, 0.99\n" in capsys.readouterr().out
    assert main(["train", "--conf=ppo", "--env=CartPole-v1", "--root_dir=run", *SHORT]) == 0
    settings = json.loads(Path("run/settings.json").read_text())["settings"]
    assert settings["ActorCriticAlgorithm.gamma"] == settings["PPOAlgorithm.gamma"] == 0.99
