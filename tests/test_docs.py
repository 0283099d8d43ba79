"""The manual's programs run, its links lead somewhere, and each public parameter is explained."""

import inspect
import pkgutil
import re
import types
from pathlib import Path

import griffe
import pytest
import torch

import alf_lite
from alf_lite import TensorSpec
from alf_lite.bin import command
from alf_lite.compile import purity
from alf_lite.config.parameters import meanings_of, parameters_of
from docs import hooks
from tests import programs
from tests.building import ROOT, mean_return, metrics_of, trained, world
from tests.programs import PAGES, blocks, commands_in, confs_in, run_blocks, small_budget

#: The tests further down run the Python of these pages, and check more of it.
CHECKED_APART = {"compiling", "custom-algorithms", "extending", "migrating", "tutorial"}


def python_of(name):
    return blocks(PAGES[name], "python")


def test_links_lead_somewhere():
    for page in [*PAGES.values(), ROOT / "CHANGELOG.md"]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            heading = rf"(?im)^#+ {anchor.replace('-', ',?.')}$"
            assert not anchor or re.search(heading, target.read_text()), (page.name, name, anchor)


@pytest.mark.parametrize("name", [name for name in PAGES if name not in CHECKED_APART and python_of(name)])
def test_the_python_programs_train(name):
    with small_budget() as trainers:
        run_blocks(python_of(name))
    assert trainers


def test_the_programs_for_users_of_other_libraries_train_and_write_summaries():
    with small_budget() as trainers:
        steps = run_blocks(python_of("migrating"))["steps"]
    assert trainers and len(steps) == 4 and sum(steps) > 200 and any(Path("runs/events").iterdir())


def exists(name):
    """Whether it is a path from ``alf_lite``, or a parameter or an attribute of a public name."""
    owner, _, member = name.rpartition(".")
    for path, each in hooks.public():
        if path.endswith(f".{owner}") and (member in parameters_of(each)[0] or hasattr(each, member)):
            return True
    try:
        return bool(pkgutil.resolve_name(f"alf_lite.{name.removeprefix('alf_lite.')}"))
    except (AttributeError, ImportError):
        return False


def test_the_dotted_names_that_alfs_are_mapped_to_exist():
    tables = PAGES["migrating"].read_text().partition("## Stable-Baselines3")[0]
    ours = " ".join(line.split(" | ")[1] for line in tables.splitlines() if line.startswith("| "))
    others = {"episodes.csv", "typing.NamedTuple", "copy.deepcopy", "nn.Module"}
    names = set(re.findall(r"`(\w+\.[\w.]+)`", ours)) - others
    assert [name for name in names if not exists(name)] == [] and len(names) > 40


def test_the_traceable_example_passes_its_check():
    kind = run_blocks(python_of("compiling"))["CautiousPPO"]
    assert purity.is_declared(kind(observation_spec=TensorSpec((1,)), action_spec=TensorSpec((1,))))


def test_the_algorithm_shown_learns():
    assert mean_return(trained(run_blocks(python_of("custom-algorithms"))["Greedy"], world("Bandit", 16), 30)) == 1


@pytest.mark.parametrize(
    "text",
    [pytest.param(text, id=f"{name}-{index}") for name in PAGES for index, text in enumerate(confs_in(PAGES[name]))],
)
def test_the_confs_train(text, capsys):
    programs.run_conf(text)
    assert not capsys.readouterr().err
    if "MultiAgentAlgorithm" in text:
        assert {"return/hunters", "return/prey"} <= metrics_of()[-1].keys()


def test_the_commands_parse_and_name_confs_that_exist():
    commands = [arguments for page in PAGES.values() for arguments in commands_in(page)]
    assert len(commands) > 25
    for arguments in commands:
        programs.check_command(arguments)


def test_help_explains_each_parameter_in_a_public_signature():
    bare, public = [], list(hooks.public())
    for path, each in public:
        own = vars(each).get("__init__") if inspect.isclass(each) else each
        shown = meanings_of(types.SimpleNamespace(__doc__=inspect.getdoc(each)))
        names = parameters_of(own)[0].keys() - {"self"} if own else ()
        bare += [f"{path}.{name}" for name in sorted(names) if not shown.get(name)]
    assert bare == [] and len(public) > 100


def test_each_parameter_that_is_passed_on_has_a_meaning_too():
    for path, each in hooks.public():
        assert parameters_of(each)[0].keys() - meanings_of(each).keys() == set(), path


def test_a_subclass_inherits_meanings_and_one_entry_may_explain_two_parameters():
    class Base:
        """A base.

        Args:
            low, high: the limits, as in
                this: 0 and 1.
            size: how many.
        """

    class Child(Base):
        """A child.

        Args:
            size: how large.
        """

    class Untidy(Child):
        """A user's.

        Args:
            whatever they like
        """

    limits = "the limits, as in this: 0 and 1."
    assert meanings_of(Child) == meanings_of(Untidy) == {"low": limits, "high": limits, "size": "how large."}


def test_the_reference_gives_inherited_parameters_their_nearest_default_and_their_meaning():
    package = griffe.load("alf_lite", search_paths=[ROOT], extensions=griffe.load_extensions(hooks.AllParameters))
    entries = {each.name: each for each in package["algorithms.Td3Algorithm"].docstring.parsed[-1].value}
    assert (entries["num_critic_replicas"].value, entries["n_step"].value) == ("2", "1")
    assert "rewards" in entries["n_step"].description and "::: alf_lite.algorithms.Td3Algorithm" in hooks.reference()


@pytest.mark.slow
def test_the_tutorial_runs_as_written_and_both_of_its_policies_learn(monkeypatch):
    monkeypatch.setattr("secrets.randbelow", lambda _: 0)  # Its runs draw their seeds.
    *commands, report = commands_in(PAGES["tutorial"])
    for arguments in commands:
        assert command.main(arguments) == 0
    assert Path("pole.mp4").exists() and Path("humanoid.mp4").exists() and metrics_of("runs/pole")[-1]["return"] > 100
    names = run_blocks(python_of("tutorial"))
    for policy in (names["policy"], names["improver"]):
        assert policy([1.0, -1.0])[0] < 0 < policy([1.0, -1.0])[1]
    assert names["finding"].kind == "steps_too_large" and (names["mended"] - names["broken"]).interval[0] > 0
    assert command.main(report) == 0 and "steps_too_large" in Path("report.html").read_text()


@pytest.mark.slow
def test_the_extended_ppo_and_sac_keep_to_the_cost_limit_and_their_second_critics_learn_the_cost():
    names, half = run_blocks(python_of("extending")), torch.full((1, 1), 0.5)
    for name, inputs in (("ppo", half), ("sac", (half, half))):
        policy, motor, costs = names[name], names["Motor"](), []
        heat, _ = motor.reset(seed=0)
        for _ in range(20):
            heat, _, _, _, info = motor.step(policy(heat))
            costs.append(info["cost"])
        assert costs[-1] == pytest.approx(0.25, abs=0.05), name
        # A cost of 0.25 in every step, discounted by 0.8.
        assert policy.algorithm.cost_critic(inputs)[0].item() == pytest.approx(0.25 / (1 - 0.8), abs=0.25), name
    assert metrics_of("runs/ppo")[-1]["price"] > 0


@pytest.mark.slow
@pytest.mark.compiles
def test_the_cart_is_taught_as_written(monkeypatch):
    monkeypatch.setattr("secrets.randbelow", lambda _: 0)
    names = run_blocks(python_of("teaching"))
    copied, careful = (alf_lite.evaluate(names[name], names["Pillar"], 20) for name in ("copy", "careful"))
    assert names["shown"].mean == 1 and copied.mean >= 0.9 and names["result"].mean == 1
    assert names["result"].lengths.mean() < 0.85 * names["shown"].lengths.mean() and Path("pillar.onnx").exists()
    assert careful.mean == 1 and careful.sums["wear"].mean() <= 20
