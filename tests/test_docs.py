import importlib
import re
import shlex
from pathlib import Path

import pytest

from alf_lite import Checkpointer, Conf, TensorSpec
from alf_lite.bin import command, train
from alf_lite.compile import snapshot
from alf_lite.config.parameters import parameters_of
from alf_lite.tuning import Sweep
from docs import hooks
from tests.building import ROOT, SHORT, mean_return, metrics_of, trained, world

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language=""):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [text for kind, text in found if kind == language]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            assert re.search(rf"^#+ {anchor.replace('-', ',?.')}$", target.read_text(), re.IGNORECASE | re.MULTILINE)


@pytest.mark.parametrize(
    ("page", "index", "folder"),
    [
        ("README", 0, "cartpole"),
        ("docs/python", 0, "python"),
        ("docs/python", 1, "by_hand"),
        ("docs/algorithms", 1, "own"),
        ("docs/migrating", 1, "cartpole"),
    ],
)
def test_the_python_examples_train(page, index, folder):
    exec(blocks(f"{page}.md", "python")[index], {})
    assert Checkpointer(f"runs/{folder}/train/algorithm").steps()[-1] >= 2


def test_the_program_for_alfs_users_trains_and_writes_summaries():
    exec(blocks("docs/migrating.md", "python")[0], names := {})
    assert len(names["steps"]) == 4 and sum(names["steps"]) > 200 and any(Path("runs/events").iterdir())


def test_the_dotted_names_that_alfs_are_mapped_to_exist():
    tables = (ROOT / "docs/migrating.md").read_text().partition("## Stable-Baselines3")[0]
    ours = " ".join(line.split(" | ")[1] for line in tables.splitlines() if line.startswith("| "))
    names = set(re.findall(r"`(\w+\.[\w.]+)`", ours)) - {
        "episodes.csv",
        "typing.NamedTuple",
        "copy.deepcopy",
        "nn.Module",
    }
    surface = (ROOT / "tests/public_surface.txt").read_text()
    for name in names:
        owner, _, member = name.rpartition(".")
        is_pinned = re.search(rf"\.{re.escape(name)}\b|\.{owner}\(.*\b{member}=", surface)
        assert is_pinned or importlib.util.find_spec(name), name
    assert len(names) > 40


def test_the_traceable_example_passes_its_check():
    exec(blocks("docs/compiling.md", "python")[0], names := {"__name__": "mine"})
    assert snapshot.is_declared(names["CautiousPPO"](observation_spec=TensorSpec((1,)), action_spec=TensorSpec((1,))))


def test_the_algorithm_shown_learns():
    # gin's registry would keep the name for the rest of the tests.
    exec(blocks("docs/algorithms.md", "python")[0].replace("@gin.configurable\n", ""), names := {})
    assert mean_return(trained(names["Greedy"], world("Bandit", 16), 30)) == 1


@pytest.mark.parametrize(("page", "index"), [("confs", 0), ("confs", 1), ("scale-out", 0)])
def test_the_conf_examples_train(page, index, capsys):
    Path("my_envs.py").write_text("import gymnasium\ngymnasium.register('MyTask-v0', 'tests.worlds:Bandit')")
    Path("mine.gin").write_text(blocks(f"docs/{page}.md", "gin")[index])
    assert train.main(["--conf=ppo_cartpole", "--conf=mine.gin", "--root_dir=run", *SHORT]) == 0
    assert metrics_of()[-1]["iteration"] == 2 and not capsys.readouterr().err


def test_the_sweep_example_is_accepted():
    Path("mine.gin").write_text(blocks("docs/tuning.md", "gin")[0])
    conf = Conf("mine.gin")
    sweep = Sweep.of(conf)
    sweep.check(conf)
    assert (sweep.num_trials, sweep.scheduler) == (8, "asha")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_shown_parse_and_name_confs_that_exist(page):
    for name, rest in re.findall(r"^alf-lite ([\w-]+)(.*)", page.read_text().replace("\\\n", ""), re.M):
        parser = importlib.import_module(f"alf_lite.bin.{name.replace('-', '_')}").make_parser()
        confs = getattr(parser.parse_args(shlex.split(rest, comments=True)), "conf", ())
        assert not confs or "mine.gin" in confs or Conf(confs).get("TrainerConfig.algorithm_ctor")


def test_the_multi_agent_example_trains():
    Path("tag.gin").write_text(blocks("docs/multi-agent.md")[0])
    assert train.main(["--conf=tag.gin", "--root_dir=run", *SHORT]) == 0
    assert {"return/hunters", "return/prey"} <= metrics_of()[-1].keys()


def test_each_public_parameter_has_a_meaning():
    chosen = list(hooks.public())
    bare = [
        f"{path}.{name}" for path, each in chosen for name, own in parameters_of(each)[0].items() if not own.meaning
    ]
    assert bare == [] and len(chosen) > 100


def test_the_reference_gives_inherited_parameters_their_nearest_default_and_their_meaning():
    td3 = hooks.reference().partition("### Td3Algorithm")[2].partition("###")[0]
    assert "| `policy_delay` | `2` | the actor and the targets move on every so many updates. |" in td3
    assert "| `n_step` | `1` | the number of real rewards in a target. |" in td3 and "Args" not in td3


@pytest.mark.slow
def test_the_tutorial_runs_as_written_and_both_of_its_policies_learn():
    for line in "".join(blocks("docs/tutorial.md", "sh")).splitlines():
        assert command.main(shlex.split(line)[1:]) == 0
    assert Path("pole.mp4").exists() and Path("humanoid.mp4").exists() and metrics_of("runs/pole")[-1]["return"] > 100
    exec("".join(blocks("docs/tutorial.md", "python")), names := {"__name__": "__main__"})
    for policy in (names["policy"], names["improver"]):
        assert policy([1.0, -1.0])[0] < 0 < policy([1.0, -1.0])[1]
