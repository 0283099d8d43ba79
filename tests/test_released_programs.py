"""A program that follows the last release's user docs works today, or CHANGELOG.md has its upgrade step.

At a release, ``python -m tests.test_released_programs`` writes that release's programs to ``last_release``.
"""

import functools
import inspect
import re
import runpy
import shutil
from pathlib import Path

import pytest

import alf_lite
from alf_lite import Conf, RLTrainer, TrainerConfig
from alf_lite.bin import command
from alf_lite.config.parameters import parameters_of
from alf_lite.tuning import Sweep
from docs import hooks
from tests import programs
from tests.building import ROOT, run_python
from tests.programs import blocks, commands_in, confs_in

KEPT = ROOT / "tests/last_release"
PAGES = {page.stem: page for page in sorted(KEPT.glob("*.md"))}
CHANGELOG = (ROOT / "CHANGELOG.md").read_text().split("\n## ")[1]

#: Their commands need servers on fixed ports, torchrun or mjlab, so they are checked and not run.
NOT_RUN = {"gpu", "remote-environments", "scale-out"}
SLOW = {"README", "offline", "planning", "tuning"}
#: These confs trained on the task that a general conf named, so they need the upgrade step.
NEED_A_TASK = {"apex_on_ray", "own_unroll", "two_teachers"}


def test_the_python_programs_run():
    """Those that the manual still has are left to test_docs.py."""
    todays = {text for page in programs.PAGES.values() for text in blocks(page, "python")}
    released = [texts for page in PAGES.values() if (texts := blocks(page, "python"))]
    assert released
    for texts in released:
        if not todays.issuperset(texts):
            with programs.small_budget():
                programs.run_blocks(texts)
            shutil.rmtree("runs", ignore_errors=True)


def test_the_confs_train():
    """Those that the manual still has are left to test_docs.py."""
    todays = {text for page in programs.PAGES.values() for text in confs_in(page)}
    released = {text for page in PAGES.values() for text in confs_in(page)}
    assert released
    for text in sorted(released - todays):
        programs.run_conf(text)
        shutil.rmtree("run", ignore_errors=True)


def record(folder, env):
    flags = f"--env={env}", "--conf_param=TrainerConfig.save_trajectories=True", "--root_dir=recorded"
    programs.run_commands([["train", "--conf=ppo", *flags]])
    Path("recorded/trajectories").rename(folder)
    shutil.rmtree("recorded")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in PAGES if commands_in(PAGES[name])],
)
def test_the_commands_run(name):
    commands = commands_in(PAGES[name])
    if name in NOT_RUN or (name == "tutorial" and commands == commands_in(programs.PAGES[name])):
        for arguments in commands:
            programs.check_command(arguments)
        return
    if name == "confs":
        Path("mine.gin").write_text("include 'ppo.gin'")
        Path("mixin.gin").write_text("Adam.eps = 1e-6")
        commands = [["CartPole-v1" if each == "ID" else each for each in arguments] for arguments in commands]
    if name == "offline":
        record("DIR", "Hopper-v5")
        commands[0].append("--root_dir=OFFLINE_RUN")
    programs.run_commands(commands)


def run_examples():
    for folder in ("expert", "novice"):
        record(folder, "CartPole-v1")
    for script in ("curriculum.py", "early_stopping.py"):
        with programs.small_budget():
            runpy.run_path(str(KEPT / "examples" / script))
    for path in sorted(KEPT.glob("examples/*.gin")):
        print(path.name, flush=True)
        task = ["create_environment.env_name='CartPole-v1'"] * (path.stem in NEED_A_TASK)
        if task:
            assert command.main(["train", f"--conf={path}"]) == 2 and "add `--env CartPole-v1`" in CHANGELOG
        if (conf := Conf(path, task)).get("Sweep.space"):  # A sweep would start Ray, and so would those collectors.
            Sweep.of(conf).check(conf)
        elif conf.get("Collectors.on_ray"):
            with conf.applied():
                RLTrainer(TrainerConfig(None)).close()
        else:
            programs.run_commands([["train", f"--conf={path}", *(f"--conf_param={each}" for each in task)]])


@pytest.mark.slow
def test_the_examples_run():
    """In another process, because their modules and gin names are those of today's examples too."""
    output = run_python("-c", "from tests.test_released_programs import run_examples; run_examples()")
    assert all(path.name in output for path in KEPT.glob("examples/*.gin"))


def parameter_names(target):
    if hasattr(target, "_fields"):
        return list(target._fields)
    return [name for name in parameters_of(target)[0] if name != "self"]


def missing_from_the_api():
    for path, parameters in re.findall(r"^alf_lite\.(\S+)\((.*)\)$", (KEPT / "api.txt").read_text(), re.MULTILINE):
        target = functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), alf_lite)
        if target is None:
            yield path
        else:
            yield from (
                f"{path}.{name}" for name in parameters.split(", ") if name not in ["", *parameter_names(target)]
            )


def test_each_name_and_parameter_in_the_reference_exists_or_has_its_upgrade_step():
    mentioned = {word for span in re.findall(r"`([^`]+)`", CHANGELOG) for word in re.findall(r"\w+", span)}
    assert [path for path in missing_from_the_api() if path.rpartition(".")[2] not in mentioned] == []


def keep(root=ROOT):
    """Of each page, only the code is kept."""
    shutil.rmtree(KEPT, ignore_errors=True)
    shutil.copytree(root / "examples", KEPT / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    for page in [root / "README.md", *root.glob("docs/*.md")]:
        if code := re.findall(r"^```\w*\n.*?^```\n", page.read_text(), re.DOTALL | re.MULTILINE):
            (KEPT / page.name).write_text("\n".join(code))
    with (KEPT / "api.txt").open("w") as file:
        for path, member in hooks.public():
            print(f"{path}({', '.join(parameter_names(member))})", file=file)
            for name, method in vars(member).items() if inspect.isclass(member) else ():
                if inspect.isfunction(method) and method.__doc__ and not name.startswith("_"):
                    print(f"{path}.{name}({', '.join(parameter_names(method))})", file=file)


if __name__ == "__main__":
    keep()
