import csv
import functools
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from alf_lite import Checkpointer, RLTrainer, UserError, algorithms, common, optimizers, play, schedules, summary
from alf_lite.storage import run_folder
from alf_lite.trainer.checkpointing import resume
from alf_lite.training.loop import loop_of
from alf_lite.transformers import ObservationNormalizer
from tests.building import REPLAY, OffPolicySpy, Spy, first_prediction, metrics_of, trainer_for, with_adam, world

PPO = with_adam(algorithms.PPOAlgorithm)


def counter(**kwargs):
    return lambda: world("Counter", 1, kwargs)


def checkpoints():
    return Checkpointer("run/train/algorithm").steps()


def episodes():
    return list(csv.DictReader(Path("run/episodes.csv").read_text().splitlines()))


def scalars(folder):
    events = EventAccumulator(folder).Reload()
    return {tag: [each.value for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


class Stopping(Spy):
    """Sends its own process a signal in the given iteration."""

    def __init__(self, iteration, number, **kwargs):
        super().__init__(**kwargs)
        self.plan = iteration, number

    def after_train_iter(self, experience, train_info=None):
        if summary.get_global_counter() + 1 == self.plan[0]:
            os.kill(os.getpid(), self.plan[1])


def test_progress_runs_to_one_and_is_a_half_when_the_limit_doubles():
    trainer = trainer_for(counter(), Spy, num_iterations=20, num_checkpoints=4)
    assert (RLTrainer.progress(), os.listdir()) == (0, [])
    trainer.train()
    assert (RLTrainer.progress(), checkpoints()) == (1, [5, 10, 15, 20])
    longer = trainer_for(counter(), Spy, num_iterations=40)
    resume(loop_of(longer.algorithm))
    assert RLTrainer.progress() == 0.5
    longer.train()
    assert (RLTrainer.progress(), summary.get_global_counter()) == (1, 40)


@pytest.mark.parametrize(
    ("limits", "iterations"), [({"num_env_steps": 12, "num_iterations": 9}, 2), ({"max_seconds": 1e-9}, 1), ({}, 1000)]
)
def test_the_first_limit_ends_the_run(limits, iterations):
    trainer_for(counter(), Spy, **{"unroll_length": 8 if limits else 1, **limits}).train()
    assert metrics_of()[-1]["iteration"] == checkpoints()[-1] == iterations


def test_three_episodes_a_resume_and_three_more_are_all_logged():
    for iterations in (3, 6):
        trainer_for(counter(), Spy, num_iterations=iterations, unroll_length=4, summary_interval=1).train()
    assert [(row["env_steps"], row["return"], row["length"]) for row in episodes()] == [
        (str(3 * n), "3.0", "3") for n in range(1, 7)
    ]
    rows = metrics_of()
    assert [row["iteration"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert [row["seconds"] for row in rows] == sorted(row["seconds"] for row in rows)
    assert scalars("run/train")["metrics/return"] == [3] * 6


def test_what_a_crash_logged_after_its_checkpoint_is_dropped():
    options = {"num_iterations": 4, "unroll_length": 4, "summary_interval": 1, "num_checkpoints": 2}
    trainer_for(counter(), Spy, **options).train()
    shutil.rmtree("run/train/algorithm/ckpt-4")
    with open("run/metrics.jsonl", "a") as log:
        log.write('{"iteration": 5, "env_st')
    trainer_for(counter(), Spy, **options).train()
    assert [row["iteration"] for row in metrics_of()] == [1, 2, 3, 4]
    assert [row["env_steps"] for row in episodes()] == ["3", "6", "9", "12"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_schedules_resume_where_they_stopped(number):
    options = {"num_env_steps": 1000, "unroll_length": 100, "num_checkpoints": 1}
    with pytest.raises(KeyboardInterrupt, match="saved at iteration 6"):
        trainer_for(counter(length=5000), functools.partial(Stopping, 6, number), **options).train()
    resume(loop_of(trainer_for(counter(length=5000), Spy, **options).algorithm))
    assert schedules.LinearScheduler("env_steps", [(0, 1), (1000, 0)])() == pytest.approx(0.4)
    assert schedules.LinearScheduler("percent", [(0, 1), (1, 0)])() == pytest.approx(0.4)


def test_a_resumed_run_takes_its_learning_rate_from_the_conf():
    class Descending(Spy):
        def __init__(self, lr, **kwargs):
            super().__init__(**kwargs)
            self.default_optimizer = optimizers.Adam(lr)

    for iterations, lr in ((1, 0.001), (2, 0.002)):
        trainer = trainer_for(counter(), functools.partial(Descending, lr), num_iterations=iterations)
        trainer.train()
    assert trainer.algorithm.weight.item() == pytest.approx(-0.003)


def test_nan_stops_the_run_by_environment_step_and_field_and_the_checkpoint_is_clean():
    def make():
        return world("Counter", 2, [{"length": 99}, {"length": 99, "fault": ("nan", 7)}])

    with pytest.raises(UserError, match="environment 1 returned NaN in observation at step 7"):
        trainer_for(make, PPO, num_iterations=10, unroll_length=2, data_transformer_ctor=ObservationNormalizer).train()
    state = torch.load("run/train/algorithm/ckpt-3/model.pt", weights_only=True)["state"]["algorithm"]
    assert checkpoints()[-1] == 3 and all(value.isfinite().all() for value in state.values())


def test_a_checkpoint_acts_as_it_did_whatever_the_statistics_did_later():
    env = world("Counter", 1, {"action_space": spaces.Box(-1, 1, (1,))})
    algorithm = trainer_for(lambda: env, PPO, data_transformer_ctor=ObservationNormalizer).algorithm
    algorithm.train_iter()
    Checkpointer("saved", algorithm=algorithm).save(1)
    before = first_prediction(algorithm).output
    env._local._envs[0].unwrapped.increment = 100.0
    algorithm.train_iter()
    assert not first_prediction(algorithm).output.equal(before)
    Checkpointer("saved", algorithm=algorithm).load()
    assert first_prediction(algorithm).output.equal(before)


def test_evaluation_and_play_change_neither_statistics_nor_training():
    def run(root_dir, **config):
        trainer = trainer_for(
            lambda: world("Aim", 2),
            PPO,
            root_dir,
            num_iterations=4,
            data_transformer_ctor=ObservationNormalizer,
            **config,
        )
        trainer.train()
        return trainer.algorithm

    plain, evaluated = run("plain"), run("run", evaluate=True, eval_interval=2, epsilon_greedy=1.0)
    assert [row["iteration"] for row in metrics_of() if "eval_return" in row] == [2, 4]
    assert len(scalars("run/eval")["metrics/return"]) == 2
    play("run", world("Aim"), evaluated, render=False)
    assert_close(evaluated.state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_vector_rewards_info_values_and_summaries_are_logged():
    switches = dict.fromkeys(["debug_summaries", "summarize_grads_and_vars", "summarize_action_distributions"], True)
    trainer_for(
        lambda: world("TwoRewards", 1, {"terminates": True}, info_keys=["is_success"]),
        PPO,
        num_iterations=1,
        **switches,
    ).train()
    assert (metrics_of()[-1]["return"], metrics_of()[-1]["is_success"]) == ([3, 6], 1)
    assert [float(episodes()[0][key]) for key in ("return", "return_1", "is_success")] == [9, 6, 1]
    assert {"metrics/return/1", "loss/loss", "extra/value_loss", "gradient_norms/value.value.weight"} <= scalars(
        "run/train"
    ).keys()
    assert "actions/action/0" in EventAccumulator("run/train").Reload().Tags()["histograms"]


def test_play_never_reads_replay_and_only_the_newest_checkpoints_keep_it():
    trainer = trainer_for(counter(), OffPolicySpy, num_iterations=4, **REPLAY)
    trainer.train()
    files = sorted(Path("run/train/algorithm").glob("*/replay.pt"))
    assert [file.parent.name for file in files] == ["ckpt-3", "ckpt-4"]
    files[-1].write_bytes(b"ruined")
    assert play("run", world("Counter"), trainer.algorithm, render=False)["checkpoint_step"] == 4


def test_a_trainer_can_live_inside_anothers_iteration():
    seen = []

    class Outer(Spy):
        def after_train_iter(self, experience, train_info=None):
            trainer_for(counter(), Spy, f"inner{len(seen)}", num_iterations=7).train(show_progress=False)
            seen.append((RLTrainer.progress(), summary.get_global_counter(), common.get_env() is self.env))

    trainer_for(counter(), Outer, num_iterations=2).train()
    assert seen == [(0, 0, True), (0.5, 1, True)]


def test_a_second_trainer_on_a_folder_is_refused():
    with run_folder.locked("run"), pytest.raises(UserError, match="another trainer"):
        trainer_for(counter(), Spy).train()


def test_time_between_iterations_of_ones_own_loop_is_not_training_time(monkeypatch):
    trainer, clock = trainer_for(counter(), Spy, max_seconds=1000), time.monotonic
    with trainer.started():
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 2000)
        trainer.train_iter()
        assert 0 < trainer.progress() < 1


def test_another_task_for_evaluation_is_refused_at_the_start():
    names = iter(["Counter", "Aim"])
    with pytest.raises(UserError, match="but evaluation has"):
        trainer_for(lambda: world(next(names)), Spy, evaluate=True)
