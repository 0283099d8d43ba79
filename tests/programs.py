"""Run the Python programs, confs and commands of a manual, at a small budget."""

import contextlib
import importlib
import re
import shlex
from pathlib import Path
from unittest import mock

from alf_lite import Checkpointer, Conf, RLTrainer
from alf_lite.bin import command
from alf_lite.tuning import Sweep
from tests.building import ROOT

PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
_MOST = {"unroll_length": 32, "num_updates_per_train_iter": 2, "initial_collect_steps": 32, "num_eval_episodes": 1}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages]


def confs_in(page):
    return [text for text in blocks(page, "gin", "") if re.search(r"^[\w/]+\.\w+ = ", text, re.MULTILINE)]


def commands_in(page):
    """The arguments of each ``alf-lite`` command."""
    text = "".join(blocks(page, "sh", "")).replace("\\\n", "")
    lines = re.findall(r"^(?:\S*alf-lite |torchrun .* alf_lite\.bin\.)(.*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@contextlib.contextmanager
def small_budget():
    """Each run that is built inside takes at most two short iterations. It yields the list of their trainers."""
    build, trainers = RLTrainer.__init__, []

    def build_small(trainer, config):
        config.num_iterations = 2
        for name, most in _MOST.items():
            setattr(config, name, min(getattr(config, name), most))
        build(trainer, config)
        trainers.append(trainer)

    with mock.patch.object(RLTrainer, "__init__", build_small):
        yield trainers
    for trainer in trainers:
        if trainer.config.root_dir:
            assert Checkpointer(Path(trainer.config.root_dir, "train/algorithm")).steps()


def run_blocks(texts):
    """As one program; returns its variables. gin would keep a registered name for the rest of the tests."""
    exec("".join(texts).replace("@gin.configurable\n", ""), names := {"__name__": "__main__"})
    return names


def run_conf(text):
    """One that names no algorithm is added to ``ppo_cartpole``, and a sweep is only checked, since it starts Ray."""
    Path("my_envs.py").write_text("import gymnasium\ngymnasium.register('MyTask-v0', 'tests.worlds:Bandit')")
    Path("mine.gin").write_text(text)
    if "Sweep." in text:
        Sweep.of(conf := Conf("mine.gin")).check(conf)
    else:
        run_commands(
            [["train", *["--conf=ppo_cartpole"] * ("include" not in text), "--conf=mine.gin", "--root_dir=run"]]
        )


def run_commands(commands):
    with small_budget():
        for arguments in commands:
            is_short = arguments[0] == "play" and "--out" not in arguments
            assert command.main([*arguments, *["--num_steps=4"] * is_short]) == 0, arguments


def check_command(arguments):
    """Without running it: its flags are known, and so are its confs and their bindings."""
    name, *rest = arguments
    flags = importlib.import_module(f"alf_lite.bin.{name.replace('-', '_')}").parser.parse_args(rest)
    confs = [ROOT / each if each.startswith("examples/") else each for each in getattr(flags, "conf", None) or ()]
    if confs and "mine.gin" not in confs:
        assert Conf(confs, flags.conf_param).get("TrainerConfig.algorithm_ctor")
