"""A policy and its algorithm are ordinary values: their copies act alike."""

import copy
import io
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import alf_lite
from alf_lite import Policy, UserError, transformers
from alf_lite.schedules import StepScheduler
from tests.algorithms.test_conformance import counter_for, those
from tests.building import Spy, build, quickly, run_python, trained, world
from tests.worlds import Party, SteeredRecall

CUE = {"cue": [1.0], "secret": [1.0]}
SLOPED = """
include 'ppo.gin'
import torch.nn.functional
slope = 5.0
EncodingNetwork.activation = @steep/torch.nn.functional.leaky_relu
steep/torch.nn.functional.leaky_relu.negative_slope = %slope
"""


def saved_by_torch(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


COPIERS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), saved_by_torch]


def episode(policy, observation=CUE):
    return [policy(observation, reward=1.0).tolist() for _ in range(3)]


def test_copies_go_on_with_the_episode_and_share_nothing():
    class Locked(alf_lite.Callback):
        lock = threading.Lock()

    chain = [transformers.ObservationNormalizer, transformers.FrameStacker, transformers.PreviousStepInputs]
    params = {"EncodingNetwork.lstm_hidden_size": 8, "EncodingNetwork.activation": lambda each: each.sin()}
    options = {"callbacks": [Locked()], "data_transformer_ctor": chain, "mini_batch_length": 4}
    fresh = quickly(env=lambda: SteeredRecall(), params=params, **options)
    for policy in (fresh, alf_lite.load("run", params=params)):
        from_the_start = episode(policy)
        copies = [copier(policy) for copier in COPIERS]
        algorithms = [copier(policy.algorithm) for copier in COPIERS]
        going_on = episode(policy)
        for each in policy.algorithm.parameters():
            each.data.zero_()
        assert going_on != from_the_start
        assert [episode(each) for each in copies] == [going_on] * 3
        assert [episode(Policy(each)) for each in algorithms] == [from_the_start] * 3
        assert {each.root_dir for each in copies} == {policy.root_dir}


def test_a_copy_reads_schedules_where_the_run_left_them_and_leaves_the_run_alone():
    class Scheduled(Spy):
        def predict_step(self, time_step, state, epsilon_greedy):
            return alf_lite.AlgStep(time_step.observation * StepScheduler("iterations", [(1, 11), (2, 12), (3, 13)])())

    algorithm = build(Scheduled, world("Aim"), num_iterations=9)
    algorithm.train_iter()
    algorithm.batches.clear()
    twin = copy.deepcopy(algorithm)
    algorithm.train_iter()
    assert (Policy(twin)([1.0]), Policy(algorithm)([1.0])) == (12, 13) and alf_lite.common.get_env() is algorithm.env
    with pytest.raises(UserError, match="no environment"):
        twin.train_iter()


def test_torch_places_the_tensors_of_a_saved_algorithm():
    assert {each.device.type for each in saved_by_torch(quickly().algorithm, map_location="meta").parameters()} == {
        "meta"
    }


def test_a_function_keeps_its_bindings_in_a_policy():
    Path("sloped.gin").write_text(SLOPED)
    policy = quickly("sloped.gin", "Pendulum-v1")
    by_hand = {"EncodingNetwork.activation": lambda each: torch.nn.functional.leaky_relu(each, 5.0)}
    wanted = episode(alf_lite.load("run", params=by_hand), [1.0, 0.0, 2.0])
    for each in (policy, alf_lite.load("run"), *(copier(policy) for copier in COPIERS)):
        assert episode(each, [1.0, 0.0, 2.0]) == wanted


@pytest.mark.slow
def test_a_pickle_acts_alike_in_another_process():
    Path("sloped.gin").write_text(SLOPED + "EncodingNetwork.lstm_hidden_size = 8")
    episode(policy := quickly("sloped.gin", SteeredRecall, mini_batch_length=4))
    Path("policy.pickle").write_bytes(pickle.dumps(policy))
    program = f"import pickle; print(pickle.load(open('policy.pickle', 'rb'))({CUE}, 1.0).tolist())"
    assert run_python("-c", program).strip() == str(episode(policy)[0])


@those()
def test_every_algorithm_can_be_copied(each):
    algorithm = trained(each.made(), counter_for(each), 8, **each.config)
    actions = []
    for twin in (algorithm, *(copier(algorithm) for copier in COPIERS[:2])):
        assert_close(twin.state_dict(), algorithm.state_dict(), rtol=0, atol=0)
        torch.manual_seed(0)
        actions.append(Policy(twin)(torch.rand(5, 1), sample=True))
    assert_close(actions[1:], actions[:1] * 2, rtol=0, atol=0)


def test_a_policy_of_agents_and_one_of_self_play_can_be_copied():
    agents = quickly("ppo_simple_spread", Party, params={"MultiAgentAlgorithm.agent_to_policy": lambda name: "team"})
    player = quickly("muzero_tictactoe", None, root_dir="game", num_iterations=1, unroll_length=2, evaluate=False)
    board = {"observation": np.eye(3)[..., None].repeat(2, 2), "action_mask": np.arange(9) % 4 > 0}
    for policy, observation in ((agents, {"early": [1.0], "late": [1.0]}), (player, board)):
        policy(observation)
        assert [copier(policy)(observation) for copier in COPIERS] == [policy(observation)] * 3
