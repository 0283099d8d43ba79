"""``load`` and ``Policy``."""

import functools
import shutil

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import alf_lite
from alf_lite import Policy, UserError, networks, transformers
from alf_lite.algorithms import PPOAlgorithm
from alf_lite.training.evaluation import run_episodes
from tests.building import quickly, trained, with_adam, world
from tests.worlds import Counter, Echo, Recall, SteeredRecall

SPACES = [
    spaces.Discrete(3, start=5),
    spaces.Box(2, 3, (2, 2), np.float64),
    spaces.MultiDiscrete([2, 4]),
    spaces.MultiBinary(3),
    spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, ())]),
    spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Dict({"b": spaces.Box(0, 0.1, (1,))}))]),
]
CUE = {"cue": [1.0], "secret": [1.0]}


@pytest.fixture
def recurrent():
    lstm = functools.partial(networks.EncodingNetwork, fc_layer_params=(8,), lstm_hidden_size=8)
    chain = [transformers.ObservationNormalizer, transformers.FrameStacker, transformers.PreviousStepInputs]
    ctor = with_adam(PPOAlgorithm, encoder_ctor=lstm)
    return trained(ctor, world("SteeredRecall", 4), 3, data_transformer_ctor=chain)


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_actions_are_members_of_the_space_one_or_a_batch(space):
    from gymnasium.vector.utils import batch_space

    quickly(env=functools.partial(Echo, space))
    policy, many = alf_lite.load("run"), batch_space(space, 4)
    for sample in (False, True):
        assert space.contains(policy(space.sample(), sample=sample))
        assert many.contains(policy(many.sample(), sample=sample))


def test_a_policy_acts_as_evaluation_does_with_state_transformers_and_previous_step(recurrent):
    steps, policy = [], Policy(recurrent)
    run_episodes(world("SteeredRecall", 3), recurrent, 0.0, 9, observer=lambda step, playing: steps.append(step))
    for step in steps:
        policy.reset(step.raw.is_first())
        action = policy(step.raw.observation, step.raw.reward)
        assert_close(action, step.policy_step.output.clamp(-1, 1))
    assert len(steps) > 8


def test_a_mask_resets_only_its_own_episodes(recurrent):
    policy, pair = Policy(recurrent), {key: np.ones((2, 1)) for key in CUE}
    first, second = policy(pair), policy(pair)
    policy.reset()
    policy(pair)
    policy.reset([True, False])
    assert first[0] != second[0] and policy(pair).tolist() == [first[0].tolist(), second[1].tolist()]
    with pytest.raises(UserError, match=r"Call reset\(\) first"):
        policy(CUE)


def test_sampling_varies_and_acting_moves_no_statistic():
    policy = quickly(env=SteeredRecall)
    before = {name: value.clone() for name, value in policy.algorithm.state_dict().items()}
    assert len({policy(CUE).item() for _ in range(5)}) == 1 < len({policy(CUE, sample=True).item() for _ in range(5)})
    assert_close(policy.algorithm.state_dict(), before, rtol=0, atol=0)


def test_load_makes_no_environment_and_leaves_the_random_streams_alone(monkeypatch):
    quickly(env=Counter)
    monkeypatch.setattr(Counter, "__init__", None)
    state = torch.get_rng_state()
    assert alf_lite.load("run")([0.0]) in (0, 1) and torch.get_rng_state().equal(state)


def test_load_takes_an_iteration_and_a_moved_folder():
    early = quickly(num_iterations=1, params={"Adam.lr": 0.01})
    alf_lite.train(None, root_dir="run", num_iterations=2)
    shutil.move("run", "my run")
    assert_close(alf_lite.load("my run", 1).algorithm.state_dict(), early.algorithm.state_dict(), rtol=0, atol=0)
    with pytest.raises(AssertionError):
        assert_close(alf_lite.load("my run").algorithm.state_dict(), early.algorithm.state_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rum"], "rum holds no run.*Did you mean 'run'"),
        (["run", "lastest"], "Did you mean 'latest'"),
        (["run", "best"], "no best checkpoint.*keep_best"),
        (["run", 7], r"7.*1, 2"),
        (["run", "latest", "gpu"], "gpu"),
    ],
)
def test_load_names_the_nearest_choice(arguments, message):
    quickly()
    with pytest.raises(UserError, match=message):
        alf_lite.load(*arguments)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({**CUE, "cue": [1.0, 2.0]}, r"observation.cue has shape \(2,\)\. It must be \(1,\), or \(N, 1\)"),
        ({**CUE, "cue": [[1.0], [2.0]]}, r"observation.secret has shape \(1,\)"),
        ({"cues": [1.0], "secret": [1.0]}, "observation.cue is missing.*'cues'"),
        ((CUE, {}), "without the info"),
        ({**CUE, "cue": [np.nan]}, "finite"),
        ({**CUE, "cue": ["one"]}, "must be numbers"),
    ],
)
def test_a_wrong_observation_is_named(observation, message):
    with pytest.raises(UserError, match=message):
        quickly(env=Recall)(observation)


def test_a_discrete_observation_outside_its_space_is_named():
    with pytest.raises(UserError, match="observation"):
        quickly()(3)
