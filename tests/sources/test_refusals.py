"""Settings that a source would ignore, and replay that cannot be had."""

import contextlib
import functools
import resource
import sys
from pathlib import Path

import pytest

import alf_lite
from alf_lite import UserError, algorithms, networks
from alf_lite.replay import ReplayBuffer
from alf_lite.sources.choosing import share_replay_settings
from alf_lite.training.loop import loop_of
from tests.building import REPLAY, OffPolicySpy, build, quickly, rows_of, trained, with_adam, world


@pytest.mark.parametrize("setting", [{"replay_buffer_length": 5000}, {"replay_device": "cpu"}, {"max_replay_ratio": 2}])
def test_a_setting_of_replay_is_refused_without_replay_unless_an_older_run_has_it(setting):
    trained(OffPolicySpy, world("Counter"), 1, **setting, **REPLAY)
    trained(OffPolicySpy, world("Counter"), 1, **setting, model_version=2)
    with pytest.raises(UserError, match=f"{next(iter(setting))} needs batches from 'replay'.*batch_source = 'replay'"):
        trained(OffPolicySpy, world("Counter"), 1, **setting)


@pytest.mark.parametrize("option", ["mini_batch_size", "mini_batch_length", "num_updates_per_train_iter"])
def test_an_argument_for_minibatches_is_refused_where_the_unroll_is_the_batch(option):
    with pytest.raises(UserError, match=f"{option} needs batches from 'epochs'.*so leave {option} out"):
        quickly("a2c", **{option: 2})


def test_a_confs_line_is_refused_too_unless_a_later_choice_has_made_it_idle():
    Path("own.gin").write_text("include 'a2c.gin'\nTrainerConfig.mini_batch_size = 7\n")
    with pytest.raises(UserError, match="leave mini_batch_size out"):
        quickly("own.gin")
    Path("own.gin").write_text("include 'ppo.gin'\nTrainerConfig.mini_batch_size = 7\n")
    quickly(["own.gin", "a2c"], num_updates_per_train_iter=1)
    assert loop_of(alf_lite.train(None, root_dir="run", num_iterations=3).algorithm).run.iteration == 3


def test_a_dataset_refuses_the_length_of_replay_as_an_argument_but_not_as_its_confs_line():
    quickly(root_dir="teacher", save_trajectories=True)
    offline = functools.partial(quickly, "dqn", dataset="teacher/trajectories")
    with pytest.raises(UserError, match=r"Set TrainerConfig\.dataset_buffer_length"):
        offline(replay_buffer_length=50, root_dir="refused")
    assert offline().algorithm.config.replay_buffer_length > 1024


def test_replay_follows_a_new_batch_size_and_refuses_a_new_length():
    spy = trained(OffPolicySpy, world("Counter"), 1, **REPLAY)
    spy.config.mini_batch_size = 5
    spy.train_iter()
    assert [spy.batches[index].valid.shape[1] for index in (0, -1)] == [64, 5]
    spy.config.mini_batch_length = 2
    with pytest.raises(UserError, match="replay fixes mini_batch_length"):
        spy.train_iter()


def test_mixed_policies_leave_the_settings_of_replay_to_those_that_have_it():
    def lengths(*configs):
        policies = [build(OffPolicySpy, world("Counter"), replay_buffer_length=50, **each) for each in configs]
        share_replay_settings(policies)
        return [each.config.replay_buffer_length for each in policies]

    assert lengths(REPLAY, {}) == [50, 1024] and lengths({}, {}) == [50, 50]


def test_a_recurrent_network_is_refused_sequences_of_one_step():
    ctor = with_adam(algorithms.DqnAlgorithm, q_network_ctor=functools.partial(networks.QNetwork, lstm_hidden_size=2))
    trained(ctor, world("Bandit"), 1, **REPLAY | {"mini_batch_length": 2, "num_updates_per_train_iter": 1})
    with pytest.raises(UserError, match=r"recurrent state.*Raise TrainerConfig.mini_batch_length"):
        trained(ctor, world("Bandit"), 1, **REPLAY)


@pytest.mark.parametrize("exponent", [None, 0.6])
@pytest.mark.parametrize("length", [0, 2])
def test_sampling_from_too_few_steps_is_refused(exponent, length):
    buffer = ReplayBuffer(1, 10, 3, priority_exponent=exponent)
    if length:
        buffer.add(rows_of([1] * length))
    with pytest.raises(UserError, match=f"has {length} steps, but one sample needs 3"):
        buffer.sample(4)


@contextlib.contextmanager
def little_address_space():
    """Leave this process 0.5 GB."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 500_000_000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
def test_too_large_a_replay_is_refused_under_an_address_space_limit():
    algorithm = build(OffPolicySpy, world("Counter"), replay_buffer_length=50_000_000, **REPLAY)
    with little_address_space(), pytest.raises(UserError, match=r"needs 1.0 GB.*has 0.5 GB. Lower Trainer"):
        algorithm.train_iter()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
def test_an_allocation_that_fails_all_the_same_names_the_remedy(monkeypatch):
    monkeypatch.setattr("alf_lite.system.machine.memory_of", lambda device: 10**12)
    with little_address_space(), pytest.raises(UserError, match=r"more than this process can get on cpu. Lower"):
        ReplayBuffer(1, 600_000_000, 2).add(rows_of([0, 1]))
