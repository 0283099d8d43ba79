"""Training on a dataset: with no environment, from disk, and on into an environment."""

import collections
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import alf_lite
from alf_lite import UserError
from alf_lite.analysis.runs import grouped, steps_axis
from alf_lite.bin import play, train
from alf_lite.environments import wrappers
from alf_lite.metrics import metric_in
from alf_lite.replay import TrajectoryWriter
from alf_lite.training.loop import loop_of
from alf_lite.transformers import ObservationNormalizer
from tests.building import OffPolicySpy, metrics_of, quickly, trained, world
from tests.worlds import Aim, Bandit

SMALL = {"num_iterations": 2, "num_updates_per_train_iter": 2, "mini_batch_size": 8, "num_eval_episodes": 1, "seed": 0}


def numbered(episodes=20):
    """Episode ``e`` observes ``10 * e`` to ``10 * e + 4``."""
    writer = TrajectoryWriter("data")
    for episode in range(episodes):
        arrays = {
            "observation": 10.0 * episode + np.arange(5)[:, None],
            "action": np.zeros(4, int),
            "reward": np.ones(4),
        }
        writer.write({**arrays, "terminated": episode % 2 == 0})


def on_data(iterations, **config):
    config = {"mini_batch_length": 1, "mini_batch_size": 16, "num_updates_per_train_iter": 2, **config}
    return trained(OffPolicySpy, world("Counter"), iterations, dataset="data", **config)


def test_a_dataset_that_does_not_fit_streams_through_and_each_transition_is_trained_on_about_as_often():
    numbered()
    spy = on_data(300, dataset_buffer_length=12)
    counts = collections.Counter(spy.transitions())
    assert set(counts) == {(10 * e + t, 10 * e + t + 1, float(t < 3 or e % 2)) for e in range(20) for t in range(4)}
    assert max(counts.values()) < 3 * min(counts.values())
    (store,) = loop_of(spy).source.stores
    assert len(store.buffer.stored.reward) == 12 and store.buffer.position == 12 + 300 * 8


def test_by_default_it_streams_when_it_would_fill_much_of_the_memory(monkeypatch):
    numbered()
    sizes = []
    for memory in (10**9, 8 * 36 * 30):
        monkeypatch.setattr("alf_lite.sources.stores.memory_of", lambda device, memory=memory: memory)
        sizes += [store.buffer.capacity for store in loop_of(on_data(1)).source.stores]
    assert sizes == [100, 30]


@pytest.mark.parametrize("limit", [0, 12])
def test_normalisers_fit_all_of_it_before_the_first_update(limit):
    numbered()
    spy = on_data(1, dataset_buffer_length=limit, data_transformer_ctor=ObservationNormalizer)
    everything = (10.0 * torch.arange(20)[:, None] + torch.arange(5)).flatten()
    raw = spy.batches[0].observation * everything.std(correction=0) + everything.mean()
    assert_close(raw, raw.round(), atol=1e-3, rtol=0)


def test_a_bad_episode_of_a_streamed_dataset_is_refused_at_the_start_by_file_and_field():
    numbered()
    with pytest.raises(UserError, match="dataset_buffer_length is 1, but one sample spans 2"):
        on_data(1, dataset_buffer_length=1)
    TrajectoryWriter("data").write({"observation": np.zeros((2, 1)), "action": np.zeros(1, int), "terminated": True})
    with pytest.raises(UserError, match=r"episode-000020.npz lacks 'reward'\."):
        on_data(1, dataset_buffer_length=12)


@pytest.mark.parametrize(("conf", "task"), [("iql", "Aim"), ("td3_bc", "Aim"), ("cql", "Bandit")])
def test_it_trains_with_no_environment_and_goes_on_in_one(conf, task):
    env = f"tests.worlds:{task}"
    quickly(env=env, root_dir="teacher", num_iterations=1)
    assert play.main(["--root_dir=teacher", "--norender", "--out=data", "--epsilon_greedy=1"]) == 0
    short = [f"--conf_param=TrainerConfig.{name}=2" for name in ("num_iterations", "num_updates_per_train_iter")]
    assert train.main([f"--conf={conf}", "--dataset=data", "--root_dir=run", *short]) == 0
    assert metrics_of()[-1]["env_steps"] == 0 and "eval_return" not in metrics_of()[-1]
    offline, own = alf_lite.load("run"), alf_lite.environments.resolve.find_spec(env)()
    assert offline(own.reset()[0]) in own.action_space
    assert [play.main(["--root_dir=run", "--norender", *flag]) for flag in ([], [f"--env={env}"])] == [2, 0]

    options = {"init_from": "run", "demonstrations": "data", "params": {"Adam.lr": 0.0}, "root_dir": "online"}
    online = alf_lite.train([conf, "online"], env, **SMALL, **options).algorithm
    assert metrics_of("online")[-1]["env_steps"] == 10 and "eval_return" in metrics_of("online")[-1]
    assert loop_of(online).source.sample().batch_info.env_ids.tolist() == [0] * 4 + [-1] * 4
    pairs = zip(online.parameters(), offline.algorithm.parameters(), strict=True)
    assert all(now.equal(before) for now, before in pairs if now.requires_grad)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_gives_the_spaces_that_no_environment_does(monkeypatch, tmp_path):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    ending = {"terminations": [True], "truncations": [False]}
    episodes = [
        EpisodeBuffer(observations=np.array([cue, cue]), actions=np.array([arm]), rewards=[float(arm == cue)], **ending)
        for cue in range(3)
        for arm in range(3)
    ]
    spaces = {"observation_space": Bandit.observation_space, "action_space": Bandit.action_space}
    minari.create_dataset_from_buffers("every-arm-v0", episodes, **spaces)
    policy = alf_lite.train("cql", dataset="every-arm-v0", root_dir="run", num_iterations=1, seed=0, compile=False)
    assert [policy(cue) for cue in range(3)] == [0, 1, 2] and metrics_of()[-1]["env_steps"] == 0


def test_datasets_that_cannot_serve_are_refused_by_name():
    def refused(message, conf="iql", env=None, dataset="data"):
        with pytest.raises(UserError, match=message):
            alf_lite.train(conf, env, dataset=dataset, root_dir="refused", **SMALL)

    refused("names data, which does not exist")
    refused("names no task", dataset=None)
    quickly(env="tests.worlds:Aim", save_trajectories=True)
    shutil.copytree("run/trajectories", "data")
    refused(r"episode-000000.npz does not fit this environment: observation is", env="Pendulum-v1")
    rescaled = lambda: wrappers.RescaleAction(Aim())  # noqa: E731
    refused(
        r"0.npz does not fit this environment: its action runs from 10.0 to 20.0, not from -1.0 to 1.0", env=rescaled
    )
    refused("learns from .* but TrainerConfig asks for 'dataset'", "a2c", "tests.worlds:Aim")
    shutil.rmtree("data")
    numbered()
    refused("data holds no episode that says which spaces")
    Path("empty").mkdir()
    refused("empty holds no episodes", env="Pendulum-v1", dataset="empty")


def test_its_curves_run_along_iterations_and_it_has_no_training_return_to_tune_for():
    numbered()
    quickly("cql", "tests.worlds:Counter", dataset="data", summary_interval=1, num_updates_per_train_iter=1)
    axis = steps_axis(groups := grouped(["run"]))
    assert axis == "iteration" and groups["run"][0].curve(axis, "loss/loss")[:, 0].tolist() == [1, 2]
    assert {"vitals/predicted_return", "vitals/gradient_norm"} <= metrics_of()[-1].keys()
    assert metric_in(metrics_of()[-1], "loss/loss", "Sweep.metric") > 0
    with pytest.raises(UserError, match=r"Sweep.metric names 'return', which is not among.*loss/loss"):
        metric_in(metrics_of()[-1], "return", "Sweep.metric")
