"""Opening somebody else's run, or any specs, runs no code. A user's own runs open with their own classes."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import alf_lite
from alf_lite import Conf, UserError
from alf_lite.bin.command import main
from alf_lite.config import gin_state, trust
from alf_lite.config.parameters import parameters_of
from alf_lite.storage.migrations import stored_conf
from tests.building import ROOT, quickly

MKDIR = "{'@': 'os:mkdir', 'args': ['marker']}"
OWN = """
import gin
from alf_lite.algorithms import PPOAlgorithm

@gin.configurable
class {name}(PPOAlgorithm):
    def __init__(self, *specs, flavour="", **kwargs):
        super().__init__(*specs, **kwargs)
        self.flavour = flavour
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("their-data")))
        root_dir = tmp_path_factory.mktemp("theirs") / "run"
        quickly(env="CartPole-v1", root_dir=root_dir, compile=False, save_trajectories=True, unroll_length=32)
    return root_dir


@pytest.fixture
def theirs(trained, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(trained, "run")
    for folder in ("run", "."):
        Path(folder, "planted.py").write_text("import os\nos.mkdir('marker')\n")
    yield Path("run")
    sys.modules.pop("planted", None)


def add(*lines, root_dir="run"):
    with Path(root_dir, "config.gin").open("a") as file:
        print(*lines, sep="\n", file=file)


def become_another_user(monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", os.path.abspath("another"))


def test_a_run_of_our_own_parts_opens_anywhere_and_leaves_the_import_path_alone(theirs):
    before = list(sys.path)
    add(f"# import path: {str(theirs.absolute())!r}", "create_environment.env_kwargs = {'sutton_barto_reward': True}")
    assert alf_lite.load("run")([0.0] * 4) in (0, 1)
    assert main(["play", "--root_dir=run", "--norender", "--num_episodes=1"]) == 0
    alf_lite.train(None, root_dir="run", num_iterations=3)
    assert sys.path == before


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"UNUSED = {MKDIR}", "os:mkdir"),
        (f"PPOAlgorithm.name = [{{'k': ({MKDIR},)}}]", "os:mkdir"),
        ("import planted", "planted"),
        ("from planted import more", "planted.more"),
        ("import os\nos.mkdir.path = 'marker'\nPPOAlgorithm.name = @os.mkdir()", "os.mkdir"),
        ("import alf_lite\nX = @alf_lite.config.conf.importlib.import_module", "import_module"),
        ("X = {'@': 'alf_lite.storage.run_folder:os.mkdir', 'args': ['marker']}", "os.mkdir"),
        ("X = {'@': 'alf_lite.system.files:write_atomically'}", "write_atomically"),
        ("X = {'@': 'alf_lite:Conf', 'args': [[], ['import planted']]}", "alf_lite:Conf"),
        ("PPOAlgorithm.optimizer = {'@': 'functools:partial', 'args': [{'@': 'os:mkdir'}, 'marker']}", "os:mkdir"),
        ("X = @gin.singleton()", "gin.singleton"),
        ("include 'more.gin'", "planted"),
    ],
)
def test_code_that_somebody_elses_run_names_is_refused_by_name(theirs, line, named, capsys):
    (theirs / "more.gin").write_text("import planted")
    add(line)
    with pytest.raises(UserError, match=rf"{named}.*trust=True"):
        alf_lite.load("run")
    for command in (["play", "--norender"], ["export"], ["train"], ["train", "--show"], ["collect", "--address=a:1"]):
        assert main([*command, "--root_dir=run"]) == 2 and named in capsys.readouterr().err
    assert not Path("marker").exists()


CALL = "{{'@': 'functools:partial', 'args': [{{'@': 'alf_lite.environments:create_environment'}}, {}]}}".format


@pytest.mark.parametrize(
    "lines",
    [
        "create_environment.env_name = 'planted:Env'",
        "E = 'planted:Env'\ncreate_environment.env_name = %E",
        "TrainerConfig.environment_ctor = 'planted:Env'",
        f"""TrainerConfig.environment_ctor = {CALL("'planted:Env'")}""",
        "create_environment.env_name = @OnlineTuneEnv\nOnlineTuneEnv.conf_params = ['import planted']",
        "create_environment.env_name = @OnlineTuneEnv\nOnlineTuneEnv.conf_params = {'import planted': 0}",
        "create_environment.env_name = @OnlineTuneEnv\nOnlineTuneEnv.conf = {'@': 'builtins:set', 'args': [['x']]}",
        "create_environment.env_name = @OnlineTuneEnv\ncreate_environment.env_kwargs = {'conf': 'x'}",
        "create_environment.env_name = 'alf_lite.tuning:MathEnv'\nMathEnv.output_dir = 'marker'",
        "create_environment.env_kwargs = {'model': '../marker'}",
        "create_environment.eval_addresses = ['127.0.0.1:1']",
    ],
)
def test_none_of_our_configurables_is_a_way_round(theirs, lines, capsys):
    add(lines)
    for command in (["play", "--norender"], ["train", "--conf_param=TrainerConfig.num_iterations=3"]):
        assert main([*command, "--root_dir=run"]) == 2 and "--trust" in capsys.readouterr().err
    assert not Path("marker").exists()


def test_a_tracker_that_only_training_needs_stops_no_load(theirs):
    add("TrainerConfig.callbacks = [@MlflowLogger()]", "MlflowLogger.tracking_uri = 'sqlite:///marker'")
    assert alf_lite.load("run")([0.0] * 4) in (0, 1)
    with pytest.raises(UserError, match=r"MlflowLogger\.tracking_uri.*--trust"):
        alf_lite.train(None, root_dir="run")


def test_the_parameters_that_may_hold_text_exist_and_none_names_a_place_to_write_or_reach():
    with Conf().applied():
        ours = [each.wrapped for each in gin_state.registered() if each.selector.startswith("alf_lite.")]
    assert {name for each in ours for name in parameters_of(each)[0]} >= trust.TEXT_PARAMETERS
    assert not any(name.endswith(("_dir", "_file", "_uri", "address", "addresses")) for name in trust.TEXT_PARAMETERS)


@pytest.mark.parametrize("name", sorted({path.stem for path in (ROOT / "confs").rglob("*.gin")}))
def test_a_shipped_conf_needs_trust_only_if_it_runs_other_confs_or_listens(name):
    Path("config.gin").write_text(Conf(name).text())
    with stored_conf("config.gin").applied():
        if name in ("joinable", "ppo_online_tune"):
            with pytest.raises(UserError, match="--trust"):
                alf_lite.config.conf.refuse_missing()
        else:
            alf_lite.config.conf.refuse_missing()


def test_what_reads_only_weights_or_logs_runs_nothing(theirs):
    add("import planted", f"X = {MKDIR}")
    assert main(["plot", "run"]) == 0
    quickly(env="CartPole-v1", root_dir="new", init_from="run")
    assert not Path("marker").exists()


def test_a_teacher_is_opened_like_any_run_and_cannot_trust_itself(theirs):
    add("import planted")
    arguments = {"env": "CartPole-v1", "params": {"DistillationAlgorithm.teacher": "run"}, "initial_collect_steps": 0}
    with pytest.raises(UserError, match=r"planted.*--trust"):
        quickly("distill", root_dir="refused", **arguments)
    assert not Path("marker").exists()
    quickly("distill", root_dir="student", trust=True, **arguments)
    Path("marker").rmdir(), sys.modules.pop("planted")
    add("TrainerConfig.trust = True", root_dir="student")
    with pytest.raises(UserError, match=r"planted.*--trust"):
        alf_lite.train(None, root_dir="student", num_iterations=3)


def test_a_users_own_run_opens_until_its_code_is_changed_or_it_changes_hands(monkeypatch):
    monkeypatch.setattr(sys, "path", [os.getcwd(), *sys.path])
    Path("own_agents.py").write_text(OWN.format(name="OwnAgent"))
    from own_agents import OwnAgent

    quickly(OwnAgent, params={"OwnAgent.flavour": "a/b"})
    assert trust.key_file().stat().st_mode & 0o077 == 0
    add("TrainerConfig.num_iterations = 3")
    assert alf_lite.train(None, root_dir="run").algorithm.flavour == alf_lite.load("run").algorithm.flavour == "a/b"
    shutil.copytree("run", "changed")
    add("OwnAgent.flavour = 'other'", root_dir="changed")
    with pytest.raises(UserError, match="own_agents"):
        alf_lite.load("changed")
    become_another_user(monkeypatch)
    with pytest.raises(UserError, match="own_agents"):
        alf_lite.load("run")
    assert alf_lite.load("run", trust=True).algorithm.flavour == "a/b"
    assert alf_lite.load("run", params={"TrainerConfig.algorithm_ctor": OwnAgent}).algorithm.flavour == "a/b"
    assert main(["train", "--root_dir=run", "--trust", "--conf_param=TrainerConfig.num_iterations=4"]) == 0
    assert type(alf_lite.load("run").algorithm) is OwnAgent and "trust" not in Path("run/config.gin").read_text()


def test_load_needs_no_trust_for_an_environment_that_it_never_makes(capsys, monkeypatch):
    quickly()
    become_another_user(monkeypatch)
    assert alf_lite.load("run")(0) in (0, 1, 2)
    play = ["play", "--root_dir=run", "--norender", "--num_episodes=1"]
    assert main(play) == 2 and "tests.worlds:Bandit" in capsys.readouterr().err
    assert main([*play, "--env=tests.worlds:Bandit"]) == main([*play, "--trust"]) == 0


def test_a_run_trains_where_no_key_can_be_kept(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_DATA_HOME", os.path.abspath("file"))
    quickly(env="CartPole-v1")
    assert "signature" not in Path("run/config.gin").read_text() and alf_lite.load("run")([0.0] * 4) in (0, 1)


@pytest.mark.parametrize("call", [MKDIR, "{'@': 'os:mkdir', 'kwargs': {'path': 'marker'}}", "{'@': 'planted:x'}"])
def test_specs_are_data_even_with_trust(theirs, call):
    text = (theirs / "specs.txt").read_text().replace("'mirror_map': None", f"'mirror_map': {call}")
    (theirs / "specs.txt").write_text(text)
    with pytest.raises(UserError, match=r"specs\.txt is refused: it names"):
        alf_lite.load("run", trust=True)
    for path in (theirs / "trajectories").glob("*.npz"):
        np.savez(path, **{**np.load(path), "specs": np.array(text)})
    with pytest.raises(UserError, match="is refused: it names"):
        quickly("bc", env=None, root_dir="clone", dataset="run/trajectories")
    assert not Path("marker").exists()
