"""The first signal saves, even if an environment never answers."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import pytest

from alf_lite import Checkpointer, Collectors
from tests import worlds
from tests.building import quickly


class Hangs(worlds.Counter):
    """At its fifth step. Native code lets none of Python's signal handlers run."""

    def __init__(self, natively=False):
        super().__init__()
        self.natively, self.calls = natively, 0

    def step(self, action):
        self.calls += 1
        if self.calls == 5:
            Path("hanging").touch()
            if self.natively:  # Taking a held mutex waits through any signal, until another thread releases it.
                LIBC.pthread_mutex_lock(MUTEX)
            time.sleep(120)
        return super().step(action)


LIBC, MUTEX = ctypes.CDLL(None), ctypes.create_string_buffer(64)


def saved_steps():
    return Checkpointer("run/train/algorithm").steps()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def interrupted_while_hanging(awaits_the_save=True, workers=0, natively=False, **options):
    """The checkpoints that there were before the second signal."""

    def send_signals():
        LIBC.pthread_mutex_init(MUTEX, None), LIBC.pthread_mutex_lock(MUTEX)
        wait_for(Path("hanging").exists)
        os.kill(os.getpid(), signal.SIGTERM)
        wait_for(saved_steps) if awaits_the_save else time.sleep(0.2)
        seen.extend(saved_steps())
        LIBC.pthread_mutex_unlock(MUTEX), time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGTERM)

    seen, sender = [], threading.Thread(target=send_signals)
    params = {"num_workers": workers, "num_parallel_environments": 1, "env_kwargs": {"natively": natively}}
    params = {f"create_environment.{name}": value for name, value in params.items()}
    sender.start()
    with pytest.raises(KeyboardInterrupt):
        quickly(env=Hangs, params=params, **{"unroll_length": 2, "num_iterations": 99, "num_checkpoints": 1, **options})
    sender.join()
    return seen


@pytest.mark.parametrize(
    ("where", "iteration"),
    [
        ({"workers": 1}, 2),
        ({"natively": True}, 2),
        ({"evaluate": True, "eval_interval": 1}, 1),
        pytest.param({"collectors": Collectors(1)}, 2, marks=pytest.mark.slow),
    ],
    ids=["worker", "native code", "evaluation", "collector"],
)
def test_the_first_signal_saves_while_an_environment_hangs(where, iteration, monkeypatch):
    monkeypatch.setattr("alf_lite.trainer.signals.GRACE_SECONDS", 0.05)
    monkeypatch.setattr("alf_lite.system.worker.EXIT_SECONDS", 0.1)
    assert interrupted_while_hanging(**where) == [iteration] == saved_steps()


def test_a_second_signal_that_comes_sooner_saves_on_its_way_out(monkeypatch):
    monkeypatch.setattr("alf_lite.trainer.signals.GRACE_SECONDS", 60)
    assert interrupted_while_hanging(awaits_the_save=False) == [] and saved_steps() == [2]
