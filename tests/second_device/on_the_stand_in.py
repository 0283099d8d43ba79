"""These tests add a device to their process, so test_second_device.py runs them in one of their own."""

import collections
import functools

import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import alf_lite
from alf_lite import Collectors, UserError, algorithms, networks, optimizers, schedules
from alf_lite.environments import create_environment
from alf_lite.ops import devices
from alf_lite.replay import ReplayBuffer
from alf_lite.training.loop import loop_of
from alf_lite.transformers import ObservationNormalizer, RewardNormalizer
from tests.algorithms.test_conformance import ALGORITHMS, OFF_POLICY, case, counter_for
from tests.building import build, mean_return, metrics_of, quickly, rows_of, trained, trainer_for, world
from tests.second_device import stand_in
from tests.simulators import Ramp

DEVICE = str(stand_in.DEVICE)
ON_DEVICE = {"device": DEVICE, "data_transformer_ctor": [ObservationNormalizer, RewardNormalizer]}
LSTM = functools.partial(networks.ActorDistributionNetwork, lstm_hidden_size=8)
GRU = functools.partial(networks.QNetwork, lstm_hidden_size=8, rnn_cell="gru")
CASES = {
    **ALGORITHMS,
    "lstm": case(
        algorithms.PPOAlgorithm, "discrete", actor_network_ctor=LSTM, kl_target=0.01, adaptive_lr=True, kl_penalty=1.0
    ),
    "gru": case(algorithms.DqnAlgorithm, "discrete", {**OFF_POLICY, "mini_batch_length": 2}, q_network_ctor=GRU),
}
# Each operation on the stand-in is slow, so these runs are as short as reaches every part of an iteration.
SHORT = {"unroll_length": 2, "num_updates_per_train_iter": 1, "initial_collect_steps": 8}
every_case = pytest.mark.parametrize("each", CASES.values(), ids=CASES)


def simulator_for(each, mode="NextStep"):
    space = None if "discrete" in each.actions else spaces.Box(-1, 1, (1,))
    return create_environment(Ramp, 4, env_kwargs={"mode": mode, "device": DEVICE, "action_space": space})


def short(each):
    return {**ON_DEVICE, **each.config, **SHORT}


def waits_in(algorithm, iterations, after=12):
    for _ in range(after):
        algorithm.train_iter()
    with stand_in.counting() as waits:
        for _ in range(iterations):
            algorithm.train_iter()
    return {kind: dict(collections.Counter(places)) for kind, places in waits.items()}


def test_the_stand_in_refuses_two_devices_and_counts_waits():
    own = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="two devices"):
        own + torch.ones(3)
    with stand_in.counting() as waits:
        assert (own.sum().item(), own[own > 0].tolist(), torch.ones(2).to(DEVICE).shape) == (3, [1, 1, 1], (2,))
    assert {kind: len(places) for kind, places in waits.items()} == {"read": 2, "to_host": 1, "to_device": 1}


@every_case
def test_it_trains_saves_resumes_and_plays(each):
    def train(iterations):
        config = {"num_iterations": iterations, "num_checkpoints": 1, **short(each)}
        trainer = trainer_for(lambda: counter_for(each), each.made(), **config)
        trainer.train(show_progress=False)
        return trainer.algorithm

    train(3)
    resumed, last = train(4), metrics_of()[-1]
    assert last["iteration"] == 4 and any(name.startswith("loss/") for name in last)
    assert all(each.device == stand_in.DEVICE for each in resumed.parameters())
    for device in (DEVICE, "cpu"):
        played = build(each.made(), counter_for(each), **{**ON_DEVICE, "device": device}, **each.config)
        assert alf_lite.play("run", counter_for(each, 1), played, num_episodes=2, render=False)["returns"] == [3, 3]
        assert_close(played.state_dict(), resumed.state_dict(), check_device=False)


@every_case
@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_with_a_simulator_on_the_device_the_host_waits_once_an_iteration_for_its_episodes(each, compile):
    if each.config.get("complete_episodes"):
        return pytest.skip("it must see whether each episode has ended")
    algorithm = build(each.made(), simulator_for(each), compile=compile, **short(each))
    assert waits_in(algorithm, 2, after=7 if compile else 3) == {"to_host": {"devices.py:moved": 2}}
    loop = loop_of(algorithm)
    assert loop.learner.last
    assert not compile or (loop.learner.compiled.runs and loop.rollout.compiled.runs)


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
@pytest.mark.parametrize("name", ["lstm", "sac"])
def test_a_simulator_that_pauses_on_the_device_is_trained_on_and_compiled(name, mode):
    each = CASES[name]
    algorithm = trained(each.made(), simulator_for(each, mode), 7, compile=True, **short(each))
    loop = loop_of(algorithm)
    assert loop.learner.compiled.runs and loop.rollout.compiled.runs


@pytest.mark.parametrize("name", ["ppo", "sac", "rainbow"])
@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_with_a_simulator_on_the_host_a_step_takes_one_copy_each_way(name, compile):
    each = CASES[name]
    env = world("Mixed", 4) if "mixed" in each.actions else counter_for(each)
    algorithm = build(each.made(), env, compile=compile, **{**short(each), "unroll_length": 5})
    assert waits_in(algorithm, 2) == {"to_host": {"devices.py:moved": 10}, "to_device": {"devices.py:moved": 10}}


def test_many_agents_take_one_copy_each_way_and_are_compiled():
    ctor = functools.partial(algorithms.MultiAgentAlgorithm, policies=CASES["ppo"].made())
    env = create_environment("mpe2.simple_spread_v4:parallel_env", 2)
    algorithm = build(ctor, env, compile=True, unroll_length=3, num_updates_per_train_iter=1, **ON_DEVICE)
    assert waits_in(algorithm, 2, after=7) == {"to_host": {"devices.py:moved": 6}, "to_device": {"devices.py:moved": 6}}
    assert loop_of(algorithm).rollout.compiled.runs
    assert all(loop_of(policy).learner.compiled.runs for policy in algorithm.policies.values())


def test_replay_on_the_host_takes_one_copy_an_unroll_and_one_a_batch():
    each = CASES["dqn"]
    algorithm = build(each.made(), simulator_for(each), replay_device="cpu", compile=True, **ON_DEVICE, **each.config)
    assert waits_in(algorithm, 2) == {"to_host": {"devices.py:moved": 4}, "to_device": {"devices.py:moved": 4}}
    assert loop_of(algorithm).learner.compiled.runs


def test_nan_on_the_device_is_refused_before_it_is_trained_on():
    algorithm = build(CASES["ppo"].made(), simulator_for(CASES["ppo"]), **ON_DEVICE)
    algorithm.train_iter()
    algorithm.env.set_attr("gain", float("nan"))
    with pytest.raises(UserError, match="returned NaN in reward at step 9"):
        algorithm.train_iter()
    assert all(each.isfinite().all() for each in algorithm.parameters())


def test_a_priority_that_is_not_finite_is_refused_at_the_next_report():
    each = CASES["rainbow"]
    source = loop_of(trained(each.made(), simulator_for(each), 3, **short(each))).source
    source.shards.update_priorities(source.sample().batch_info, torch.full((64,), torch.nan, device=DEVICE))
    with pytest.raises(UserError, match="priority is not finite"):
        source.statistics()


def test_saving_replay_makes_no_second_copy_on_the_device():
    buffer = ReplayBuffer(1, 20, 2, device=DEVICE)
    buffer.add(rows_of([1] * 19))
    assert {leaf.device.type for leaf in buffer.state_dict()["leaves"]} == {"cpu"}


def test_collectors_bring_a_squashed_policys_bounds_along():
    params = {"NormalProjectionNetwork.squash": True}
    quickly("ppo", "tests.worlds:Aim", params=params, device=DEVICE, collectors=Collectors(1, synchronous=True))
    assert metrics_of()[-1]["iteration"] == 2


def test_normalisers_and_priorities_need_no_float64(monkeypatch):
    each = CASES["rainbow"]
    quickly("rainbow", root_dir="on_cpu", data_transformer_ctor=ObservationNormalizer, initial_collect_steps=0)
    monkeypatch.setattr(stand_in, "lacks_float64", True)
    devices.widest_float.cache_clear()
    try:
        assert mean_return(trained(each.made(), counter_for(each), 4, **short(each)), 2) == 3
        resumed = {"root_dir": "on_cpu", "num_iterations": 3, "initial_collect_steps": 0}
        quickly("rainbow", device=DEVICE, data_transformer_ctor=ObservationNormalizer, **resumed)
        assert metrics_of("on_cpu")[-1]["iteration"] == 3
    finally:
        devices.widest_float.cache_clear()


@pytest.mark.parametrize("kind", [optimizers.RMSprop, optimizers.SGD, optimizers.AdamW])
def test_each_optimizer_is_compiled_with_its_schedule(kind):
    lr = schedules.StepScheduler("iterations", [(6, 0.01), (7, 0.0)])
    ctor = functools.partial(algorithms.PPOAlgorithm, optimizer=kind(lr))
    algorithm = trained(ctor, simulator_for(CASES["ppo"]), 6, compile=True, device=DEVICE)
    before, update = [each.clone() for each in algorithm.parameters()], loop_of(algorithm).learner.compiled
    runs = update.runs
    algorithm.train_iter()
    assert update.runs == runs + 4 > 4 and all(map(torch.equal, before, algorithm.parameters()))


def test_cloning_from_a_dataset_and_a_policy_run_on_it():
    quickly(root_dir="teacher", save_trajectories=True)
    quickly("bc", dataset="teacher/trajectories", device=DEVICE, demonstrations=None, num_iterations=4, compile=True)
    assert alf_lite.load("run", device=DEVICE)(1) in range(3)


@pytest.mark.parametrize("conf", ["ppo_connect_four", "muzero_tictactoe"])
def test_self_play_runs_on_it(conf):
    params = {"create_environment.num_parallel_environments": 2, "SelfPlayAlgorithm.snapshot_interval": 1}
    params |= {"MuZeroAlgorithm.num_simulations": 2} if "muzero" in conf else {}
    options = {"initial_collect_steps": 0, "num_updates_per_train_iter": 1, "unroll_length": 6, "num_iterations": 4}
    quickly(conf, "pettingzoo.classic.tictactoe.tictactoe:raw_env", params=params, device=DEVICE, **options)
    assert {"loss/loss", "rating/past_0"} <= metrics_of()[-1].keys()


def test_a_student_and_its_teacher_and_a_streamed_dataset_run_on_it():
    quickly(root_dir="teacher", save_trajectories=True)
    student = functools.partial(alf_lite.DistillationAlgorithm, teacher="teacher", optimizer=optimizers.Adam())
    assert 0 <= mean_return(trained(student, world("Bandit", 4), 2, **ON_DEVICE)) <= 1
    streamed = {"dataset": "teacher/trajectories", "dataset_buffer_length": 9, "num_updates_per_train_iter": 2}
    quickly("cql", device=DEVICE, **streamed)
    assert metrics_of()[-1]["env_steps"] == 0
