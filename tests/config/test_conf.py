import math
import pkgutil
import shutil
from pathlib import Path

import gin
import pytest
import torch

from alf_lite import Conf, RLTrainer, TrainerConfig, UserError
from alf_lite.config import reading, values
from alf_lite.config.conf import our_configurables
from alf_lite.tuning import Sweep
from tests.building import ROOT, quickly

PLAIN = "include 'ppo.gin'\nTrainerConfig.num_env_steps = 1000000\nTrainerConfig.unroll_length = 16\n"
# Cloning cannot be built without demonstrations.
MIXINS = {"bc", *(path.stem for path in (ROOT / "confs/mixins").glob("*.gin"))}
CONTINUOUS = "apex_ddpg apex_td3 crossq ddpg sac td3 tdmpc2 tqc"
TASKS = dict.fromkeys(CONTINUOUS.split(), "Pendulum-v1") | {
    "distill": "Hopper-v5",
    "multi_agent": "mpe2.simple_spread_v4:parallel_env",
    "self_play": "pettingzoo.classic.tictactoe.tictactoe:raw_env",
    "cql": "tests.worlds:Bandit",
    "iql": "tests.worlds:Aim",
    "td3_bc": "tests.worlds:Aim",
}


def config_of(*files, params=()):
    with Conf(files, params).applied():
        return TrainerConfig("run")


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode(),
        f"# Réglages d'été\n{PLAIN}".encode(),
        f"# Réglages d'été\n{PLAIN}".encode("cp1252"),
        PLAIN.replace("1000000", "1e6").encode(),
        PLAIN.rstrip().encode(),
    ],
)
def test_a_conf_as_people_save_it_is_the_plain_one(data):
    Path("plain.gin").write_text(PLAIN)
    Path("saved.gin").write_bytes(data)
    assert repr(config_of("saved.gin")) == repr(config_of("plain.gin"))


def test_an_include_is_the_sibling_not_the_working_folders_file():
    Path("sub").mkdir()
    Path("sub/main.gin").write_text("include 'base.gin'")
    Path("sub/base.gin").write_text("TrainerConfig.unroll_length = 2")
    Path("base.gin").write_text("TrainerConfig.unroll_length = 3")
    assert config_of("sub/main.gin").unroll_length == 2


@pytest.mark.parametrize("form", ["{}", "{}.gin", "confs/{}.gin", "confs/tasks/{}.gin", f"{ROOT}/confs/{{}}.gin"])
def test_a_packaged_conf_is_found_by_its_name_with_or_without_its_folder(form):
    assert reading.find_conf(form.format("ppo_cartpole")).samefile(ROOT / "confs/tasks/ppo_cartpole.gin")


def test_each_packaged_conf_has_a_name_of_its_own_and_lies_in_the_folder_of_its_kind():
    confs = reading.packaged_confs()
    assert len(confs) == len(list((ROOT / "confs").rglob("*.gin")))
    for name, path in confs.items():
        has_task = Conf(name).get("create_environment.env_name")
        kind = "mixins" if path.read_text().startswith("# A mixin") else "tasks" if has_task else "algorithms"
        assert path.parent.name == ("confs" if name == "ppo_humanoid" else kind), name


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "PPOAlgorithm.entropy_reg = 1",
            "mine.gin line 2: PPOAlgorithm has no parameter 'entropy_reg'. Did you mean 'entropy_regularization'?",
        ),
        ("PPOAlgoritm.gamma = 1", "line 2: nothing configurable is named 'PPOAlgoritm'. Did you mean 'PPOAlgorithm'?"),
        ("PPOAlgorithm.optimizer = @Adan()", "Did you mean 'Adam'?"),
        ("PPOAlgorithm.gamma = %GAMMA", "no macro is named 'GAMMA'"),
        ("PPOAlgorithm.gamma = '0.9'", "line 2: PPOAlgorithm.gamma must be a number"),
        ("create_environment.env_name = CartPole-v1", "line 2: cannot read the value"),
        ("EncodingNetwork.fc_layer_params = (64,", "mine.gin"),
        ("include 'mine.gin'", "includes itself"),
        ("include 'missing.gin'", "line 2: no conf 'missing.gin'"),
        ("import missing_module", "line 2: no module 'missing_module'"),
    ],
)
def test_a_mistake_is_named_with_its_place(line, message):
    Path("mine.gin").write_text(f"# A comment.\n{line}\n")
    with pytest.raises(UserError) as raised:
        config_of("mine.gin")
    assert message in str(raised.value)


def test_the_written_conf_reads_back_with_macros_references_and_infinity():
    conf = Conf(
        ["ppo"], ["SIZES = (8,)", "EncodingNetwork.fc_layer_params = %SIZES", "TrainerConfig.max_seconds = 1e999"]
    )
    Path("whole.gin").write_text(conf.text())
    assert Conf("whole.gin").changes_from(conf) == []
    assert config_of("whole.gin").max_seconds == math.inf


@pytest.mark.parametrize(
    "name",
    ["TrainerConfig", "Collectors", "algorithms.SacAlgorithm", "optimizers.Adam", "environments.wrappers.TimeLimit"],
)
def test_a_configurables_full_name_is_its_public_one(name):
    entry = our_configurables()[name.rpartition(".")[2]]
    assert entry.selector == f"alf_lite.{name}" and pkgutil.resolve_name(entry.selector) is entry.wrapper


def test_confs_nest_without_leaking():
    gin.bind_parameter("TrainerConfig.eval_interval", 77)
    with Conf(params=["TrainerConfig.unroll_length = 2"]).applied():
        assert config_of(params=["TrainerConfig.num_iterations = 5"]).unroll_length == 8
        assert (TrainerConfig("run").unroll_length, TrainerConfig("run").eval_interval) == (2, 10)
    assert (TrainerConfig("run").unroll_length, TrainerConfig("run").eval_interval) == (8, 77)


@pytest.mark.parametrize("name", sorted({path.stem for path in (ROOT / "confs").rglob("*.gin")} - MIXINS))
def test_each_shipped_conf_builds_and_uses_all_its_bindings(name):
    conf = Conf(name, ["create_environment.num_workers = 0"])
    if not conf.get("create_environment.env_name"):
        conf.bind("create_environment.env_name", TASKS.get(name, "CartPole-v1"))
    if name == "distill":
        conf.bind("DistillationAlgorithm.teacher", "pretrained:crossq_hopper")
    if "mjlab" in name:  # test_mjlab.py has the real one.
        conf.bind("create_environment.env_name", "tests.simulators:IsaacRamp")
    if "swingup" in name:  # The tests do not install dm_control.
        conf.bind("create_environment.env_name", "Pendulum-v1")
    if is_offline := name in ("iql", "td3_bc", "cql"):
        quickly(env=TASKS[name], root_dir="data", save_trajectories=True)
        conf.bind("TrainerConfig.dataset", "data/trajectories")
    with conf.applied():
        trainer = RLTrainer(TrainerConfig("run"))
        trainer.close()
        assert [binding for binding in conf.unused() if ": Sweep." not in binding] == []
    if conf.get("Sweep.space"):
        Sweep.of(conf).check(conf)
    assert is_offline or trainer.config.num_env_steps > 0


@pytest.mark.parametrize("name", ["apex_on_ray", "flat_goals", "two_teachers", "whole_episodes"])
def test_each_example_conf_builds_and_uses_all_its_bindings(name):
    for folder in ("expert", "novice") if name == "two_teachers" else ():
        quickly(env="CartPole-v1", root_dir="teacher", save_trajectories=True, unroll_length=32, num_iterations=1)
        Path("teacher/trajectories").rename(folder)
        shutil.rmtree("teacher")
    with (conf := Conf(ROOT / f"examples/{name}.gin")).applied():
        RLTrainer(TrainerConfig("run")).close()
        assert conf.unused() == []


def test_a_tensor_from_python_is_recorded_with_its_values():
    weights = torch.tensor([[1.0, math.inf]], dtype=torch.float64)
    torch.testing.assert_close(values.decode(values.encode(weights), "weights", []), weights)


@pytest.mark.parametrize("owner", ["PPOAlgorithm", "ActorCriticAlgorithm"])
def test_a_confs_setting_is_overridden_on_its_class_or_a_subclass(owner):
    assert quickly(params={f"{owner}.gamma": 0.5}).algorithm.gamma == 0.5
