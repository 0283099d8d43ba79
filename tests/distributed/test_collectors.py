import csv
import functools
import math
import threading
from pathlib import Path

import gin
import numpy as np
import pytest
import torch

from alf_lite import Collectors, TrainerConfig, UserError, algorithms, schedules
from alf_lite.bin import train
from alf_lite.config.portable_call import PortableCall
from alf_lite.distributed.ray import Placement
from alf_lite.distributed.worker import CollectorProcess
from alf_lite.system.learners import Share
from alf_lite.system.worker import Worker, WorkerEnd
from alf_lite.training.loop import loop_of
from alf_lite.transformers import ObservationNormalizer
from tests.building import REPLAY, Spy, build, metrics_of, quickly, trainer_for, with_adam, world


def collector_for(ctor, share=(0, 1), for_replay=True, **config):
    config = {**REPLAY, "environment_ctor": lambda seed: world("Counter", 2, seed=seed), **config}
    return CollectorProcess(
        TrainerConfig(None, algorithm_ctor=ctor, device="cpu", **config), Share(*share), 0, for_replay
    )


def counters(env_steps=0):
    return {"iteration": 0, "env_steps": env_steps, "seconds": 0.0}


def test_apex_gives_each_collector_its_epsilon():
    epsilons = []
    for rank in range(3):
        with collector_for(Spy, (rank, 3)).loop.run.active():
            epsilons.append(schedules.CollectorScheduler(0.4, 7)())
    assert epsilons == pytest.approx([0.4, 0.016, 0.00066], rel=0.02)


def test_a_collector_follows_the_learners_clock_weights_and_statistics():
    falling, seen = schedules.LinearScheduler("percent", [(0, 1), (1, 0)]), []
    ctor = with_adam(algorithms.DqnAlgorithm, epsilon=lambda: seen.append(falling()) or 0.0)
    options = {"data_transformer_ctor": ObservationNormalizer, "num_env_steps": 1000}
    learner = build(ctor, world("Counter", 2), **REPLAY, **options)
    learner.data_transformer.stages[0].moments[0].update(torch.tensor([[-3.0], [-1.0]]))
    learner.q.values.bias.data = torch.tensor([0.0, 99.0])
    unroll, counts, _ = collector_for(ctor, (1, 2), **options).collect(learner.state_dict(), counters(600))
    assert seen == pytest.approx([0.4] * 8)
    assert unroll.experience.observation[:3, 0, 0].tolist() == [2, 3, 4] and (unroll.raw.action == 1).all()
    assert counts.steps == 12 and {episode.env_id for episode in counts.episodes} == {2, 3}


def test_initial_priorities_are_the_errors_of_the_sequences_that_they_land_on():
    options = {"priority_replay": True, "priority_replay_alpha": 1.0, "unroll_length": 5}
    ctor = with_adam(algorithms.DqnAlgorithm, n_step=3, gamma=0.5)
    learner, collector = build(ctor, world("Counter", 2), **REPLAY, **options), collector_for(ctor, **options)
    for parameter in learner.parameters():
        parameter.data.zero_()
    buffer = loop_of(learner).source.shards.buffer
    for _ in range(2):
        unroll, _, priorities = collector.collect(learner.state_dict(), counters())
        buffer.add(unroll.raw, priorities)
    # All values are 0, so an error is the discounted rest of an episode of three steps; LAST has none.
    expected = [1.75, 1.5, 1, 0, 1.75, 1.5, 1, 0]
    assert buffer.priorities.weights[:16].view(8, 2).T.tolist() == [pytest.approx(expected, abs=1e-5)] * 2


def test_bindings_that_gin_cannot_write_reach_other_processes():
    gin.bind_parameter("Counter.length", math.inf)
    call = PortableCall(functools.partial(gin.query_parameter, "Counter.length"))
    gin.clear_config()
    assert call() == math.inf


def test_a_two_hook_algorithm_sees_every_transition_once_from_a_collector_in_another_process():
    options = {"collectors": Collectors(1), "num_iterations": 3, "unroll_length": 3}
    trainer = trainer_for(lambda: world("Counter", 2), Spy, **options)
    trainer.train(show_progress=False)
    assert sorted(trainer.algorithm.transitions()) == [(0, 1, 1)] * 6 + [(1, 2, 1)] * 4 + [(2, 3, 1)] * 4
    assert metrics_of()[-1]["env_steps"] == 14 and metrics_of()[-1]["policy_lag"] == 0


@pytest.mark.slow
def test_apex_replaces_a_killed_collector_and_learns(capsys):
    Path("doom").touch()
    params = [
        "Collectors.count = 2",
        "create_environment.info_keys = ['seed']",
        "TrainerConfig.num_env_steps = 3000",
        "TrainerConfig.initial_collect_steps = 200",
        "TrainerConfig.mini_batch_size = 32",
        "TrainerConfig.num_updates_per_train_iter = 2",
        "TrainerConfig.max_replay_ratio = 1",
        "Collectors.max_unrolls = 15",
        "TrainerConfig.data_transformer_ctor = None",  # Sixty updates cannot reach the values of the conf's scale.
    ]
    flags = ["--conf=apex", "--env=tests.worlds:Located", "--root_dir=run"]
    assert train.main([*flags, *(f"--conf_param={param}" for param in params)]) == 0
    assert "was killed by SIGKILL. A new one takes its place" in capsys.readouterr().err
    last, episodes = metrics_of()[-1], list(csv.DictReader(Path("run/episodes.csv").read_text().splitlines()))
    assert last["replaced_collectors"] == 1 and 0 < last["replay_ratio"] <= 1
    assert sum(float(each["return"]) for each in episodes[-400:]) / 400 > 0.6
    assert len(episodes) == last["env_steps"] == 2 * 15 * 8 * 8
    assert len({row["env_id"] for row in episodes}) == 16 and len({row["seed"] for row in episodes}) == 24


def test_what_collectors_cannot_do_is_refused_before_they_start():
    with pytest.raises(UserError, match=r"@Collectors\(\)"):
        trainer_for(lambda: world("Counter"), Spy, collectors=4)
    with pytest.raises(UserError, match="its own directions"):
        trainer_for(lambda: world("Aim", 2), algorithms.ArsAlgorithm, collectors=Collectors(), complete_episodes=True)


class InThisProcess(Worker):
    """Spares starting an interpreter. The workers take turns, since a process has one current run."""

    turn = threading.Lock()

    def __init__(self, name):
        super().__init__(name)
        self.end = WorkerEnd()
        self.close = self.end.close

    def _send(self, method, packed):
        self.call_made = method, packed

    def _answer(self):
        with self.turn:
            return self.end.answer(*self.call_made)


def uneven(seed, share=(0, 1)):
    return world("Counter", 1, {"length": 2 + 3 * share[0], "terminates": True}, seed=seed)


@pytest.mark.parametrize("config", [{}, {**REPLAY, "mini_batch_size": 400}])
def test_complete_episodes_of_different_lengths_are_trained_on_and_saved(config, monkeypatch):
    monkeypatch.setattr(Placement, "start", lambda self, name: InThisProcess(name))
    options = {"collectors": Collectors(2), "complete_episodes": True, "save_trajectories": True, "unroll_length": 1}
    ctor, statistics = (
        functools.partial(Spy, on_policy=not config),
        functools.partial(ObservationNormalizer, clipping=0),
    )
    spy = quickly(ctor, None, environment_ctor=uneven, data_transformer_ctor=statistics, **options, **config).algorithm
    assert spy.data_transformer.stages[0].moments[0].count.item() == 2 * (3 + 6)
    if config:
        assert [buffer.position for buffer in loop_of(spy).source.shards.buffers] == [6, 12]
    else:
        assert spy.batches[0].valid.T.int().tolist() == [[1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 0]]
        assert spy.batches[0].reward.sum(0).tolist() == [2, 5]
    saved = [np.load(file) for file in sorted(Path("run/trajectories").iterdir())]
    assert [(len(each["reward"]), each["iteration"]) for each in saved] == [(2, 1), (5, 1), (2, 2), (5, 2)]
    assert metrics_of()[-1]["env_steps"] == 14
