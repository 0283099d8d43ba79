"""A stored conf may name what has since moved or gone. Its run opens, plays and resumes as it did."""

import json
import pkgutil
import re
import shutil
import sys
from pathlib import Path

import gin
import pytest

from alf_lite import UserError
from alf_lite.bin.command import main
from alf_lite.config import gin_state, trust
from alf_lite.config.conf import our_configurables
from alf_lite.storage.migrations import current_name, stored_conf
from alf_lite.storage.stored_specs import StoredSpecs
from alf_lite.tuning import Sweep
from tests import stored_runs
from tests.building import ROOT, metrics_of

FIXTURES = ROOT / "tests/fixtures"
PINNED = json.loads((FIXTURES / "v2/numbers.json").read_text())
# The full gin names of the first release, and those that the second added.
LISTS = FIXTURES / "v1/configurables.txt", Path(__file__).with_name("second_release_names.txt")
RELEASED = [name for path in LISTS for name in path.read_text().split()]


def stored(*lines, **options):
    Path("config.gin").write_text("\n".join(lines))
    return stored_conf("config.gin", **options)


def rewritten(fixture, replacements, *lines):
    """A copy of that run, as its release would have stored it had the user written those names."""
    path = shutil.copytree(FIXTURES / fixture, Path("run")) / "config.gin"
    text = path.read_text()
    for pattern, name in replacements.items():
        text, count = re.subn(pattern, name, text, flags=re.MULTILINE)
        assert count, pattern
    path.write_text(text + "".join(f"{line}\n" for line in lines))
    return path


@pytest.mark.parametrize("parts", [2, 3, 10], ids=["file", "package", "whole"])
def test_each_released_full_name_is_the_same_configurable(parts):
    lines = (f"X{index} = @a/b/{'.'.join(name.split('.')[-parts:])}" for index, name in enumerate(RELEASED))
    with stored(*lines).applied():
        found = [gin.query_parameter(f"%X{index}") for index in range(len(RELEASED))]
    assert [each.configurable for each in found] == [our_configurables()[name.split(".")[-1]] for name in RELEASED]
    assert all(each.scopes == ["a", "b"] for each in found)


def test_a_run_of_the_second_release_with_old_names_plays_and_resumes_as_it_did():
    names = {
        r"^create_environment\.": "alf_lite.environments.create.create_environment.",
        r"^TrainerConfig\.": "config.TrainerConfig.",
        r"@PPOAlgorithm$": "{'@': 'alf_lite.algorithms.ppo:PPOAlgorithm'}",
        r"^PPOAlgorithm\.": "ppo.PPOAlgorithm.",
        r"\bAdam\b": "optimizers.rules.Adam",
    }
    imports = "import alf_lite.algorithms.ppo", "from alf_lite.engine import loop"
    rewritten("v2/ppo", names, *imports, "TrainerConfig.num_envs = 2")
    close = {"rel": 2e-3, "abs": 2e-4}
    assert stored_runs.actions_of("run") == pytest.approx(PINNED["ppo"]["actions"], abs=1e-5)
    assert stored_runs.returns_of("run") == pytest.approx(PINNED["ppo"]["returns"], **close)
    assert stored_runs.resumed("run") == pytest.approx(PINNED["ppo"]["resumed"], **close)
    assert not re.search(r"num_envs|ppo[.:]|rules|engine", Path("run/config.gin").read_text())
    assert main(["play", "--root_dir=run", "--norender", "--num_episodes=1", "--checkpoint_step=4"]) == 0


def test_a_run_of_the_first_release_with_old_names_acts_alike_and_resumes():
    names = {r"\bSacAlgorithm\b": "alf_lite.algorithms.sac.SacAlgorithm", "@Obs": "@observations.Obs"}
    rewritten("v1/run", names, "import alf_lite.trainers.rl_trainer", "alf_lite.config.TrainerConfig.num_envs = 1")
    assert stored_runs.actions_of("run") == stored_runs.actions_of(FIXTURES / "v1/run")
    assert main(["train", "--root_dir=run", "--conf_param=TrainerConfig.num_env_steps=60"]) == 0
    assert metrics_of()[-1]["env_steps"] == 60


@pytest.mark.parametrize(
    "lines",
    [
        "create_environment.env_name = 'alf_lite.environments.tasks:Catch'",
        "create_environment.env_name = {'@': 'alf_lite.environments.tasks:Catch'}",
        "import alf_lite.environments.tasks\ncreate_environment.env_name = @tasks.Catch",
        "from alf_lite.environments import tasks\ncreate_environment.env_name = @Catch",
    ],
    ids=["id", "record", "reference", "short reference"],
)
def test_a_class_that_has_moved_needs_trust_as_before_and_a_signed_run_stays_signed(lines, capsys):
    path = rewritten("v2/ppo_integers", {r"^create_environment\.env_name = .*": lines})
    play = ["play", "--root_dir=run", "--norender", "--num_episodes=1"]
    assert main(play) == 2 and re.search("Catch.*--trust", capsys.readouterr().err)
    path.write_text(trust.signed(path.read_text()))
    assert stored_runs.returns_of("run") == pytest.approx(PINNED["ppo_integers"]["returns"])
    assert main(["train", "--root_dir=run", "--conf_param=TrainerConfig.num_iterations=5"]) == 0
    assert main(play) == main([*play, "--checkpoint_step=4"]) == 0


@pytest.mark.parametrize(
    "lines",
    [
        "X = {'@': 'alf_lite.storage.run_folder:write_atomically', 'args': ['marker', '']}",
        "import alf_lite.trainers.run_folder\nX = @run_folder.write_atomically()",
        "X = {'@': 'alf_lite.settings.conf:Conf', 'args': [[], ['import os']]}",
        "create_environment.env_name = 'alf_lite.tuning.digits:DigitsEvaluator.__init__'",
    ],
)
def test_an_old_name_is_no_way_round_trust(lines):
    with pytest.raises(UserError, match="names code that opening it would import"), stored(lines).applied():
        pass


def test_a_stored_conf_cannot_trust_itself_or_choose_its_folder_under_an_old_name():
    with stored("config.TrainerConfig.trust = True", "config.TrainerConfig.root_dir = 'x'", trust=True).applied():
        assert gin.get_bindings("TrainerConfig") == {}


def test_a_users_module_that_is_named_like_an_old_file_keeps_its_names(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("rules.py").write_text("import gin\n@gin.configurable\ndef SGD(): return 'mine'")
    try:
        with stored("import rules", "A = @rules.SGD", "B = @optimizers.rules.SGD", trust=True).applied():
            selectors = [gin.query_parameter(name).configurable.selector for name in ("%A", "%B")]
    finally:
        gin_state.REGISTRY.pop("rules.SGD")
    assert selectors == ["rules.SGD", "alf_lite.optimizers.SGD"]


def test_a_sweeps_space_is_translated_like_its_trials():
    sweep = Sweep.of(stored("sweep.Sweep.space = {'actor/rules.Adam.lr': [1, 2], 'Adam.eps': [3]}"))
    stored("actor/rules.Adam.lr = 2", "Adam.eps = 3")
    assert sweep.setting_in(Path("config.gin")) == {"actor/alf_lite.optimizers.Adam.lr": 2, "Adam.eps": 3}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("alf_lite.environments.bullet:HopperBulletEnv-v0", "HopperBulletEnv-v0"),
        ("alf_lite.environments.tasks:alf_lite/Catch-v0", "alf_lite/Catch-v0"),
        ("alf_lite.optimizers.rules:Adam", "alf_lite.optimizers:Adam"),
        ("alf_lite.environments.wrappers:TimeLimit", "alf_lite.environments.wrappers:TimeLimit"),
        ("alf_lite.engine.loop:NoSuchThing", "alf_lite.engine.loop:NoSuchThing"),
        ("alf_lite_tasks.tasks:Catch", "alf_lite_tasks.tasks:Catch"),
    ],
)
def test_a_name_with_a_module_becomes_the_one_that_is_written_today(old, new):
    assert current_name(old) == new


def test_the_environments_and_functions_that_a_release_recorded_by_their_files_are_found():
    modules = {
        "environments.tasks": "Catch Recall",
        "environments.atari": "AtariVectorEnv",
        "environments.retro": "RetroGame",
        "algorithms.policy_only": "PolicyAlgorithm",
        "runtime.schedules": "exploration_points",
    }
    for old in (f"alf_lite.{module}:{name}" for module, names in modules.items() for name in names.split()):
        assert pkgutil.resolve_name(current_name(old)).__name__ == old.partition(":")[2]


def test_specs_may_name_a_class_by_the_file_that_it_had():
    text = (FIXTURES / "v2/ppo/specs.txt").read_text()
    old = text.replace("'alf_lite:", "'alf_lite.data.specs:")
    assert old != text and StoredSpecs.parse(old, "here") == StoredSpecs.parse(text, "here")


def test_a_stored_conf_that_relied_on_the_default_environment_keeps_it():
    assert stored("TrainerConfig.algorithm_ctor = @PPOAlgorithm").get("create_environment.env_name") == "CartPole-v1"
