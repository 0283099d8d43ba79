"""The hooks, the best checkpoint, and reaching environments from a callback."""

import csv
import os
from pathlib import Path

import pytest
from torch.testing import assert_close

import alf_lite
from alf_lite import Callback, Checkpointer, Collectors, UserError
from alf_lite.bin import play
from tests.building import metrics_of, quickly
from tests.worlds import Counter, Recall


class Diary(Callback):
    def __init__(self):
        self.hooks, self.episodes, self.lines, self.paths = [], [], [], []

    def on_start(self, trainer):
        self.hooks.append("start")

    def on_episode(self, trainer, episode):
        self.episodes.append(episode)

    def on_metrics(self, trainer, metrics):
        self.hooks.append("metrics")
        self.lines.append(metrics)

    def on_iteration(self, trainer):
        self.hooks.append("iteration")

    def on_checkpoint(self, trainer, path):
        self.hooks.append("checkpoint")
        self.paths.append(path / "model.pt")

    def on_end(self, trainer):
        self.hooks.append("end")
        self.lengths = trainer.env.get_attr("length")


def steps_saved():
    return Checkpointer("run/train/algorithm").steps()


def test_the_hooks_come_in_order_and_see_what_the_folder_holds():
    quickly(env=Counter, callbacks=[diary := Diary()], num_iterations=4, summary_interval=2, num_checkpoints=1)
    assert " ".join(diary.hooks) == "start iteration metrics iteration iteration metrics iteration checkpoint end"
    assert diary.lines == metrics_of() and diary.paths == [Path.cwd() / "run/train/algorithm/ckpt-4/model.pt"]
    rows = list(csv.DictReader(Path("run/episodes.csv").read_text().splitlines()))
    assert [(each.env_steps, each.length) for each in diary.episodes] == [(int(row["env_steps"]), 3) for row in rows]
    assert rows and diary.lengths == [3] * 16


def test_stop_ends_the_run_with_a_line_and_a_checkpoint_and_it_resumes():
    class Stop(Callback):
        def on_episode(self, trainer, episode):
            trainer.stop()

    quickly(callbacks=[Stop()], num_iterations=50, evaluate=True)
    assert steps_saved() == [1] and [line["iteration"] for line in metrics_of()] == [1]
    assert "eval_return" in metrics_of()[0]
    with pytest.raises(UserError, match=r"callbacks was .*Stop, which has no importable name\. Pass it again"):
        alf_lite.train(None, root_dir="run")
    alf_lite.train(None, root_dir="run", callbacks=[], num_iterations=3)
    assert steps_saved()[-1] == 3


@pytest.mark.parametrize("hook", ["on_episode", "on_metrics", "on_iteration", "on_checkpoint", "on_end"])
def test_a_callback_that_raises_ends_the_run_with_a_checkpoint(hook):
    def fail(self, trainer, *arguments):
        self.weights = trainer.algorithm.state_dict()
        raise ZeroDivisionError

    broken, diary = type("Broken", (Callback,), {hook: fail})(), Diary()
    with pytest.raises(ZeroDivisionError):
        quickly(env=Counter, callbacks=[diary, broken], num_iterations=6, num_checkpoints=2, summary_interval=2)
    assert steps_saved()[-1] == {"on_metrics": 2, "on_checkpoint": 3, "on_end": 6}.get(hook, 1)
    assert_close(alf_lite.load("run").algorithm.state_dict(), broken.weights, rtol=0, atol=0)
    assert diary.hooks[-1] == "end"


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Diary, r"Write Diary\(\)"),
        (print, "takes instances of alf_lite.Callback"),
        (type("Typo", (Callback,), {"on_metric": print})(), "Typo.on_metric is not a hook.*'on_metrics'"),
    ],
)
def test_a_callback_that_would_never_run_is_refused(callback, message):
    with pytest.raises(UserError, match=message):
        quickly(callbacks=[callback])


class Pay(Callback):
    """Sets what each step of the next evaluation pays, and keeps each iteration's weights."""

    def __init__(self, *prizes):
        self.prizes, self.weights = list(prizes), []

    def on_start(self, trainer):
        trainer.eval_env.set_attr("rewards", [self.prizes.pop(0)])

    def on_iteration(self, trainer):
        self.weights.append({name: value.clone() for name, value in trainer.algorithm.state_dict().items()})
        if self.prizes:
            self.on_start(trainer)


def test_the_best_checkpoint_outlives_worse_ones_and_a_resume(capsys):
    options = {"env": Counter, "keep_best": True, "evaluate": True, "eval_interval": 1, "keep_checkpoints": 1}
    quickly(callbacks=[pay := Pay(-5, -1, -3)], num_iterations=3, **options)
    quickly(callbacks=[Pay(-2)], num_iterations=4, **options)
    assert [line["eval_return"] for line in metrics_of()] == [-15, -3, -9, -6] and steps_saved() == [4]
    assert_close(alf_lite.load("run", "best").algorithm.state_dict(), pay.weights[1], rtol=0, atol=0)
    assert play.main(["--root_dir=run", "--checkpoint_step=best", "--num_episodes=1", "--norender"]) == 0
    quickly(callbacks=[Pay(0)], num_iterations=5, **options)
    assert Checkpointer("run/train/best").steps() == [5]
    quickly(env=Counter, root_dir="next", init_from="run/train/best")


@pytest.mark.parametrize(
    ("name", "message"), [("retrun", "Did you mean 'return'"), ("eval_return", "needs .*evaluate")]
)
def test_keep_best_names_a_metric(name, message):
    with pytest.raises(UserError, match=message):
        quickly(keep_best=name)


@pytest.mark.parametrize(
    ("conf", "workers", "collectors", "processes"),
    [("ppo", 0, 0, 1), ("ppo", 2, 0, 2), pytest.param("impala", 1, 2, 2, marks=pytest.mark.slow)],
)
def test_call_get_attr_and_set_attr_reach_every_environment(conf, workers, collectors, processes):
    class Reach(Callback):
        def on_iteration(self, trainer):
            trainer.env.set_attr("delay", 5)
            self.delays, self.processes = trainer.env.get_attr("delay"), trainer.env.call("process_id", offset=1)
            with pytest.raises(UserError, match=r"Recall has no attribute 'dealy'\. Did you mean 'delay'"):
                trainer.env.set_attr("dealy", 1)

    params = {"create_environment.num_workers": workers, "create_environment.num_parallel_environments": 4}
    pool = Collectors(collectors) if collectors else None
    quickly(conf, Recall, params=params, collectors=pool, callbacks=[reach := Reach()], num_iterations=24)
    assert reach.delays == [5] * 4 * max(collectors, 1) and len(set(reach.processes)) == processes
    assert (os.getpid() + 1 in reach.processes) == (workers == 0) and metrics_of()[-1]["episode_length"] == 6
