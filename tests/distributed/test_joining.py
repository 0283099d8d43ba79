"""Collectors that join a learner on this machine's loopback address."""

import contextlib
import csv
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

from alf_lite import Collectors, Conf, RLTrainer, TrainerConfig, UserError
from alf_lite.bin import collect
from alf_lite.distributed.ray import Placement
from alf_lite.environments.remote.wire import Listener
from tests.building import metrics_of, start_python
from tests.distributed.test_collectors import InThisProcess

PARAMS = [
    "create_environment.env_name = 'tests.worlds:Bandit'",
    "create_environment.num_parallel_environments = 8",
    "Collectors.listen = '127.0.0.1:0'",
    "TrainerConfig.unroll_length = 16",
    "TrainerConfig.summary_interval = 1",
    "TrainerConfig.random_seed = 0",
]


@contextlib.contextmanager
def learner(conf, count, *params):
    with Conf([conf, "joinable"], [*PARAMS, f"Collectors.count = {count}", *params]).applied():
        trainer = RLTrainer(TrainerConfig("run"))
    with trainer.started(), contextlib.ExitStack() as stack:

        def join(*flags):
            address = f"--address={trainer.env.collectors.server.address}"
            process = stack.enter_context(start_python("-m", "alf_lite.bin.collect", "--root_dir=run", address, *flags))
            stack.callback(process.kill)
            return process

        yield trainer, join


def outcome(process):
    output, _ = process.communicate(timeout=120)
    return process.returncode, output


def episodes():
    return [*csv.DictReader(Path("run/episodes.csv").read_text().splitlines())]


def test_a_collector_joins_with_the_newest_policy_and_leaves_and_the_run_goes_on(monkeypatch):
    monkeypatch.setattr(Placement, "start", lambda self, name: InThisProcess(name))
    with learner("ppo", 1, "TrainerConfig.save_trajectories = True") as (trainer, join):
        for _ in range(15):
            trainer.train_iter()
        client = join("--max_unrolls=2")
        assert "joined as collector 1" in client.stdout.readline()
        while trainer.metrics()["joined_collectors"]:
            trainer.train_iter()
        trainer.train_iter()
        assert outcome(client) == (0, "Left after 2 unrolls.\n")
    theirs = [float(row["return"]) for row in episodes() if int(row["env_id"]) >= 8]
    assert len(theirs) == 2 * 8 * 8 and np.mean(theirs) > 0.9
    assert len([*Path("run/trajectories").iterdir()]) == len(episodes())
    assert {line["policy_lag"] for line in metrics_of()} == {0}
    assert max(line["joined_collectors"] for line in metrics_of()) == 1 and not metrics_of()[-1]["joined_collectors"]


def test_joined_collectors_alone_fill_replay_and_the_wrong_ones_are_refused(monkeypatch, capsys):
    monkeypatch.setenv("ALF_LITE_TOKEN", "right")
    params = "create_environment.env_name = 'tests.worlds:Counter'", "TrainerConfig.initial_collect_steps = 0"
    with learner("apex", 0, *params, "TrainerConfig.max_replay_ratio = 8") as (trainer, join):
        Path("token").write_text("wrong")
        for param, reason in [
            ("RemoteOptions.token_file='token'", "the token is wrong or missing"),
            ("DqnAlgorithm.n_step=2", "another conf. DqnAlgorithm.n_step is 2, and the run's is 3."),
        ]:
            address = f"--address={trainer.env.collectors.server.address}"
            assert collect.main(["--root_dir=run", address, f"--conf_param={param}"]) == 2
            assert reason in capsys.readouterr().err

        trainer.env.set_attr("length", 5)
        for ending in (signal.SIGKILL, None):
            client, steps = join("--conf_param=TrainerConfig.num_threads=3"), trainer.metrics()["env_steps"]
            assert "joined as collector" in client.stdout.readline()
            while trainer.metrics()["env_steps"] < steps + 600:
                trainer.train_iter()
            assert trainer.env.get_attr("length") == [5] * 8
            with pytest.raises(UserError, match="Did you mean 'length'"):
                trainer.env.get_attr("lenght")
            if ending:
                client.send_signal(ending)
        assert trainer.metrics()["replay_ratio"] > 0 and trainer.metrics()["return"] == 5
        trainer.env.collectors.close()
        status, output = outcome(client)
        assert status == 0 and "Left after" in output
    assert {int(row["env_id"]) // 8 for row in episodes()} == {0, 1}


def test_a_learner_that_waits_for_collectors_can_be_stopped(caplog):
    with caplog.at_level("INFO", "alf_lite"), learner("ppo", 0) as (trainer, _):
        threading.Timer(0.3, trainer.stop).start()
        trainer.train_iter()
    assert "waiting for a collector to join at 127.0.0.1:" in caplog.text and trainer.progress() == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"count": 0}, "at least 1"),
        ({"listen": "50061"}, "HOST:PORT"),
        ({"listen": "localhost:70000"}, "HOST:PORT"),
        ({"ray_gpus": 1}, "only Ray actors"),
        ({"ray_gpus": 1.5, "on_ray": True}, "whole ones"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(UserError, match=cause):
        Collectors(**options)


def test_listening_beyond_this_machine_needs_a_token(monkeypatch):
    monkeypatch.delenv("ALF_LITE_TOKEN", raising=False)
    monkeypatch.setattr(Listener, "_bind", lambda *_: pytest.fail("it went on to listen"))
    with pytest.raises(UserError, match="needs a token"), learner("ppo", 0, "Collectors.listen = '0.0.0.0:0'"):
        pass
