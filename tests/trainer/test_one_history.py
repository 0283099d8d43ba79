"""Wherever a run is killed, and whatever it resumes from, its folder holds one history and loses nothing."""

import contextlib
import csv
import errno
import json
import os
import random
import re
import shutil
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.summary.writer import event_file_writer

import alf_lite
from alf_lite import Checkpointer
from alf_lite.storage.checkpointer import checkpoint_path
from alf_lite.storage.stored_specs import StoredSpecs
from alf_lite.storage.weights import conf_file, specs_file
from tests.building import Spy, metrics_of, quickly, trainer_for, world

RUN = Path("run")
CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.utime"}
watchers = []


def audit(event, arguments):
    is_change = watchers and (event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)))
    if is_change and threading.current_thread() is threading.main_thread():
        watchers[-1]()


sys.addaudithook(audit)


@pytest.fixture(autouse=True)
def oldest_files_first(monkeypatch):
    """A disk may list files in any order. Names that are made in one second sort by a counter's digits."""
    glob = Path.glob
    monkeypatch.setattr(Path, "glob", lambda *arguments: iter(sorted(glob(*arguments))))
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(100_000))


@contextlib.contextmanager
def before_each_change(watcher):
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.pop()


def files():
    return {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file()}


def restore(state):
    shutil.rmtree(RUN, ignore_errors=True)
    for path, data in state.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def states_during(action):
    """What a kill would leave at each operation on the disk: what is there, without what is still in buffers."""
    states = []
    with before_each_change(lambda: states.append(files())):
        action()
    return [state for state, after in zip(states, [*states[1:], None], strict=True) if state != after] + [files()]


class Chronicle(Spy):
    """Each start of the run is a life, whose number goes into the weights, the logs, the rewards and the conf."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.register_buffer("lives", torch.zeros(12, dtype=torch.int64))

    def calc_loss(self, experience, train_info):
        life, iteration = self.config.num_eval_episodes, self._run.iteration
        self.lives[iteration] = life
        score = iteration / 4 + random.Random(100 * life + iteration).random() - 9 * (life == 9)
        extra = {"life": torch.tensor(float(life)), "score": torch.tensor(score)}
        return super().calc_loss(experience, train_info)._replace(extra=extra)


def live(life, iterations):
    """Each iteration has one episode of three steps. There is a checkpoint after every second one, and no other."""
    options = {"unroll_length": 4, "summary_interval": 1, "num_checkpoints": 1, "checkpoint_interval": 2}
    options |= {"num_eval_episodes": life, "keep_best": "extra/score", "save_trajectories": True}
    trainer = trainer_for(lambda: world("Counter", 1, {"rewards": [life]}), Chronicle, **options)
    with trainer.started():
        for _ in range(iterations):
            trainer.train_iter()


def offered(root=RUN):
    """For each part of the folder, the iterations that it tells of, each with the life that made it."""

    def lines(name):
        return (root / name).read_text().split("\n")[:-1] if (root / name).exists() else []

    events = [each for path in sorted(root.glob("train/events*")) for each in LegacyEventFileLoader(str(path)).Load()]
    episodes = map(np.load, sorted(root.glob("trajectories/*.npz")))
    parts = {
        "metrics": [(line["iteration"], line["extra/life"]) for line in map(json.loads, lines("metrics.jsonl"))],
        "episodes": [(int(row[0]) // 3, float(row[2]) / 3) for row in csv.reader(lines("episodes.csv")[1:])],
        "trajectories": [(int(each["iteration"]), float(each["reward"][0])) for each in episodes],
        "events": [
            (each.step // 3, value.simple_value)
            for each in events
            for value in each.summary.value
            if value.tag == "extra/life"
        ],
    }
    for name in ("algorithm", "best"):
        for step in Checkpointer(folder := root / "train" / name).steps():
            state = torch.load(checkpoint_path(folder, step) / "model.pt")["state"]["algorithm"]
            parts[f"{name} {step}"] = list(enumerate(state["lives"][:step].tolist(), 1))
            if root == RUN and (name == "algorithm" or step == Checkpointer(folder).steps()[-1]):
                conf = conf_file(root, step if name == "algorithm" else name).read_text()
                parts[f"conf of {name} {step}"] = [(step, int(re.search(r"num_eval_episodes = (\d+)", conf)[1]))]
    return parts


def check_one_history():
    parts, saved = offered(), max(Checkpointer(RUN / "train/algorithm").steps(), default=0)
    told = {each for part in parts.values() for each in part}
    assert len(told) == len(dict(told)), parts
    for log in ("metrics", "episodes", "trajectories", "events"):
        iterations = [iteration for iteration, _ in parts[log]]
        assert iterations == list(range(1, len(iterations) + 1)) and len(iterations) >= saved, (log, parts)
    return parts


def check_resuming(before):
    live(9, 1)
    after, lines = check_one_history(), metrics_of()
    assert after["metrics"] == after["episodes"] == after["trajectories"] == after["events"]
    best = max(lines, key=lambda line: line["extra/score"])["iteration"]
    assert Checkpointer(RUN / "train/best").steps()[-1] == best and after["metrics"][-1][1] == 9
    kept = [after, *map(offered, RUN.glob("set-aside/*"))]
    for name in before:
        if name in ("metrics", "episodes", "trajectories", "events") or name.startswith("algorithm"):
            assert set(before[name]) <= {each for parts in kept for each in parts.get(name, ())}, name
    assert not (RUN / "set-aside/.partial").exists()


def damage(step):
    (RUN / f"train/algorithm/ckpt-{step}/optimizer.pt").write_bytes(b"ruined")


def eventful_states():
    states = states_during(lambda: live(1, 1)) + states_during(lambda: live(2, 5)) + states_during(lambda: live(3, 3))
    damage(6), damage(4)
    return states + states_during(lambda: live(4, 2))


@pytest.mark.parametrize("count", [3, pytest.param(None, marks=pytest.mark.slow)])
def test_after_a_kill_at_any_point_the_folder_holds_one_history_before_and_after_resuming(count):
    states = eventful_states()
    assert len(states) > 100 and any(RUN / "set-aside/.partial" in path.parents for each in states for path in each)
    for state in random.Random(0).sample(states, count or len(states)):
        restore(state)
        check_resuming(check_one_history())


@pytest.mark.parametrize("count", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_a_disk_that_fills_at_any_point_is_named_and_the_run_resumes(count):
    def fill():
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    live(1, 3)
    start, operations = files(), []
    with before_each_change(lambda: operations.append(len(operations))):
        live(2, 2)
    for number in random.Random(0).sample(operations, count):
        restore(start)
        allowed = iter(range(number))
        with pytest.raises((OSError, alf_lite.UserError), match="No space left"), before_each_change(fill):
            live(2, 2)
        check_resuming(check_one_history())


def test_a_checkpoint_that_is_being_replaced_is_there_at_every_moment():
    def save(value):
        torch.nn.init.constant_(net.weight, value)
        checkpointer.save(1)

    checkpointer = Checkpointer(RUN, net=(net := torch.nn.Linear(1, 1)))
    save(1)
    for state in states_during(lambda: save(2)):
        restore(state)
        assert checkpointer.load() == 1 and net.weight.item() in (1, 2)
        checkpointer.remove(1)
        assert not os.listdir(RUN)


def test_what_follows_a_damaged_checkpoint_is_set_aside_whole_and_still_plays():
    def weights(*where):
        return alf_lite.load(*where).algorithm.state_dict()

    options = {"save_trajectories": True, "num_checkpoints": 2, "evaluate": True, "eval_interval": 1}
    quickly(env="tests.worlds:Counter", num_iterations=4, unroll_length=2, num_eval_episodes=1, **options)
    before, newest, ruined = files(), weights("run"), Path("train/algorithm/ckpt-4/optimizer.pt")
    damage(4)
    policy = alf_lite.train(None, root_dir="run", num_iterations=3)
    assert Checkpointer("run/train/algorithm").steps() == [2, 3] and metrics_of()[-1]["iteration"] == 3
    torch.testing.assert_close(weights("run"), policy.algorithm.state_dict(), rtol=0, atol=0)
    (RUN / "set-aside/1" / ruined).write_bytes(before[RUN / ruined])
    torch.testing.assert_close(weights("run/set-aside/1"), newest, rtol=0, atol=0)
    assert set(before.values()) <= set(files().values())
    assert len(list(RUN.glob("trajectories/*"))) == len((RUN / "episodes.csv").read_text().splitlines()) - 1


@pytest.mark.parametrize("part", ["model", "optimizer"])
def test_the_checkpoint_before_a_damaged_one_plays_with_its_own_conf(part):
    first = quickly(num_checkpoints=1, params={"EncodingNetwork.activation": "tanh"}).algorithm
    quickly(None, num_iterations=3, params={"EncodingNetwork.activation": "relu"})
    (RUN / f"train/algorithm/ckpt-3/{part}.pt").write_bytes(b"ruined")
    assert alf_lite.load("run").algorithm.value(torch.arange(3))[0].equal(first.value(torch.arange(3))[0])


def test_each_checkpoint_keeps_the_specs_that_it_was_trained_on():
    def train(iterations, high):
        space = gym.spaces.Box(0, high, (1,))
        quickly(env="tests.worlds:Counter", num_iterations=iterations, params={"Counter.action_space": space})

    def high_of(checkpoint):
        return StoredSpecs.parse(specs_file(RUN, checkpoint).read_text(), "").action.maximum

    train(2, 1), train(3, 50)
    assert (high_of(2), high_of("latest")) == (1, 50)
    damage(3), damage(2), train(2, 7)
    assert (high_of(1), high_of(2)) == (1, 7)


def test_damaged_best_weights_are_named_with_the_way_on():
    live(1, 2)
    next(RUN.glob("train/best/ckpt-*/model.pt")).write_bytes(b"ruined")
    with pytest.raises(alf_lite.UserError, match=r"model\.pt is damaged .* remove .*train/best"):
        live(2, 1)
    shutil.rmtree(RUN / "train/best")
    live(2, 1)


def test_a_run_that_ended_in_good_order_sets_nothing_aside():
    for iterations in (2, 4, 4):
        quickly(num_iterations=iterations, keep_best=True, evaluate=True, save_trajectories=True, summary_interval=1)
    assert not (RUN / "set-aside").exists()
