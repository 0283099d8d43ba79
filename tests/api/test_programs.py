"""Whole programs, as users write them: scripts with no main guard, notebooks, the examples and a type check."""

import json
import re
from pathlib import Path

import pytest

from alf_lite.bin import export, play, plot, train
from tests.building import ROOT, metrics_of, run_python

# The cue is shown once, so only a policy that remembers it can score 1.
RECALL = """
import os, gymnasium as gym, numpy as np

class Recall(gym.Env):
    metadata = {"render_modes": ["rgb_array"]}
    observation_space = gym.spaces.Dict({"cue": gym.spaces.Box(-1, 1), "time": gym.spaces.Discrete(4)})
    action_space = gym.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode, self.prize = render_mode, 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return {"cue": np.float32([2 * self.cue - 1]), "time": 0}, {}

    def step(self, action):
        self.time += 1
        reward = self.prize * (self.time == 3 and action == self.cue)
        return {"cue": np.float32([0]), "time": self.time}, reward, self.time == 3, False, {"pid": os.getpid()}

    def render(self):
        return np.zeros((32, 32, 3), np.uint8)

def score(policy):
    env, total = Recall(), 0
    for seed in range(20):
        (observation, _), ended = env.reset(seed=seed), False
        policy.reset()
        while not ended:
            observation, reward, ended, *_ = env.step(policy(observation))
            total += reward
    return total / 20
"""
FIVE_LINES = """
import alf_lite
params = {"EncodingNetwork.lstm_hidden_size": 16, "create_environment.num_workers": 1}
settings = dict(unroll_length=32, mini_batch_length=8, mini_batch_size=16, num_updates_per_train_iter=2)
policy = alf_lite.train("ppo", env=Recall, root_dir="run", seed=0, params=params, num_env_steps=20_000, **settings)
print("score", score(policy))
"""
ON_COLLECTORS = """
import gin, alf_lite

@gin.configurable
class Mine(alf_lite.algorithms.ImpalaAlgorithm):
    def __init__(self, *specs, flavour=0, **kwargs):
        super().__init__(*specs, **kwargs)
        assert flavour == 3

@gin.configurable
class Paying(Recall):
    def __init__(self, prize=0.0):
        self.prize = prize

    def process(self):
        return os.getpid()

class Look(alf_lite.Callback):
    def on_start(self, trainer):
        print("prizes", set(trainer.env.get_attr("prize")), "elsewhere", os.getpid() not in trainer.env.call("process"))

params = {"Mine.flavour": 3, "Paying.prize": 5.0, "create_environment.num_parallel_environments": 2}
alf_lite.train(Mine, Paying, params=params, collectors=alf_lite.Collectors(1), num_iterations=2, callbacks=[Look()])
"""


def run_cells(*cells):
    """IPython runs them as a notebook's kernel does: in a ``__main__`` that has no file."""
    Path("cells.json").write_text(json.dumps(cells))
    shell = "import json, IPython; shell = IPython.InteractiveShell.instance()"
    return run_python("-c", f"{shell}\nfor cell in json.load(open('cells.json')): shell.run_cell(cell).raise_error()")


@pytest.mark.slow
def test_five_lines_train_a_recurrent_policy_in_a_worker_and_every_command_opens_it(capsys):
    Path("recall.py").write_text(RECALL)
    Path("script.py").write_text("from recall import Recall, score" + FIVE_LINES)
    assert "score 1.0" in run_python("script.py")
    assert "score 1.0" in run_python(
        "-c", "import alf_lite, recall; print('score', recall.score(alf_lite.load('run')))"
    )
    assert play.main(["--root_dir=run", "--num_episodes=3", "--record_file=out.mp4"]) == 0
    assert plot.main(["run", "--out=plot.png"]) == export.main(["--root_dir=run", "--out=policy.onnx"]) == 0
    assert train.main(["--root_dir=run", "--conf_param=TrainerConfig.num_env_steps=21000"]) == 0
    assert metrics_of()[-1]["env_steps"] >= 21_000 and "resuming" in capsys.readouterr().err
    assert all(Path(name).stat().st_size for name in ("out.mp4", "plot.png", "policy.onnx"))


@pytest.mark.slow
def test_a_script_with_no_main_guard_runs_once_with_its_own_classes_in_workers_and_collectors():
    Path("script.py").write_text(f"print('started'){RECALL}{FIVE_LINES}{ON_COLLECTORS}")
    output = run_python("script.py")
    assert output.count("started") == 1 and "score 1.0" in output and "prizes {5.0} elsewhere True" in output
    assert "score 1.0" in run_python("-c", f"import alf_lite{RECALL}print('score', score(alf_lite.load('run')))")


@pytest.mark.slow
def test_a_notebook_trains_its_own_classes_and_its_cells_can_run_again():
    resume = "alf_lite.train(None, Recall, root_dir='run', num_env_steps=21_000)"
    output = run_cells(
        RECALL,
        FIVE_LINES,
        RECALL,
        resume,
        "gin = __import__('gin'); gin.enter_interactive_mode()",
        *[ON_COLLECTORS] * 2,
    )
    assert "score 1.0" in output and output.count("prizes {5.0} elsewhere True") == 2
    assert metrics_of()[-1]["env_steps"] >= 21_000


@pytest.mark.parametrize("name", ["curriculum", "early_stopping"])
@pytest.mark.slow
def test_an_example_is_short_and_does_what_it_says(name):
    script = ROOT / f"examples/{name}.py"
    output, lines = run_python(script), metrics_of(next(Path("runs").iterdir()))
    assert len(script.read_text().splitlines()) < 15
    if name == "curriculum":
        tracks = [float(each) for each in re.findall(r"ends at (\S+)", output)]
        good = sum(line["return"] > 100 for line in lines)
        assert good and tracks == pytest.approx([2.4 * 0.9 ** (count + 1) for count in range(good)])
    else:
        solved = [line["eval_return"] >= 475 for line in lines if "eval_return" in line]
        assert solved[-1] and not any(solved[:-1]) and lines[-1]["env_steps"] < 200_000


@pytest.mark.slow
def test_a_users_type_checker_sees_the_type_of_every_exported_name(monkeypatch):
    import alf_lite

    packages = [alf_lite, *(each for name in alf_lite.__all__ if hasattr(each := getattr(alf_lite, name), "__all__"))]
    names = [f"{package.__name__}.{name}" for package in packages for name in package.__all__]
    Path("mine.py").write_text("import alf_lite\n" + "".join(f"reveal_type({name})\n" for name in names))
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    output = run_python("-m", "mypy", "--follow-imports=silent", "mine.py")
    types = dict(zip(names, re.findall(r'Revealed type is "(.*)"', output), strict=True))
    assert [name for name, kind in types.items() if kind == "Any" or kind.startswith("def (*Any, **Any)")] == [
        "alf_lite.nest.Nest"  # A nest may be anything.
    ]
    assert types["alf_lite.train"].endswith("Policy")
