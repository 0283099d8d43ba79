"""What docs/migrating.md says of this package is true."""

import ast
import collections
import dataclasses
import functools
import inspect
import math
import re

import gin
import pytest
import torch
from torch.testing import assert_close

from alf_lite import TrainerConfig, UserError, algorithms, nest, networks, optimizers, transformers
from alf_lite.environments import create_environment
from alf_lite.ops import returns
from alf_lite.specs import BoundedTensorSpec, TensorSpec
from tests.building import REPLAY, ROOT, build, rows_of, trained, with_adam, world

PAGE = (ROOT / "docs/migrating.md").read_text()
VECTOR = TensorSpec((1,))


def test_each_default_is_the_one_stated():
    stated = re.findall(r"`(\w+)\.(\w+) = ([^`]+)`", PAGE)
    for name, parameter, value in stated:
        owner = optimizers.Optimizer if name == "Optimizer" else gin.get_configurable(name)
        assert inspect.signature(owner).parameters[parameter].default == ast.literal_eval(value), (name, parameter)
    assert len(stated) > 20


def test_the_fields_that_are_said_to_be_missing_are():
    (row,) = re.findall(r"^\| `TrainerConfig`'s (.*) \| none \|$", PAGE, re.MULTILINE)
    assert not set(re.findall(r"\w+", row)) & {each.name for each in dataclasses.fields(TrainerConfig)}


def test_advantages_at_a_lambda_of_one_give_the_bootstrapped_return_and_stop_at_last():
    rows, value = rows_of([0, 1, 2, 0, 1], rewards=[0.0, 1.0, 2.0, 0.0, 4.0]), torch.full((5, 1), 8.0)
    advantage = returns.generalized_advantages(rows.reward, rows.discount, rows.is_last(), value, 0.5, 1.0)
    assert (advantage + value[:-1]).flatten().tolist() == [1 + (2 + 8 / 2) / 2, 2 + 8 / 2, 8, 4 + 8 / 2]


def test_a_namedtuple_keeps_its_order_and_a_dict_is_sorted():
    assert nest.flatten(collections.namedtuple("Pair", "b a")(1, 2)) == nest.flatten({"b": 2, "a": 1}) == [1, 2]


def test_an_ensembles_members_differ_and_lie_along_the_last_dimension():
    output, _ = networks.Ensemble(lambda: networks.EncodingNetwork(VECTOR, fc_layer_params=(4,)), 2)(torch.ones(3, 1))
    assert output.shape == (3, 4, 2) and not output[..., 0].equal(output[..., 1])


def test_the_encoders_bindings_do_not_reach_the_critic():
    def shapes():
        return [each.shape for each in networks.CriticNetwork((VECTOR, VECTOR)).parameters()]

    plain = shapes()
    gin.parse_config("EncodingNetwork.block = 'batch_norm'\nEncodingNetwork.fc_layer_params = (3,)")
    assert shapes() == plain
    gin.parse_config("CriticNetwork.block = 'batch_norm'")
    assert shapes() != plain


def test_a_gaussian_starts_at_a_share_of_half_the_range_and_its_mean_is_unbounded():
    head = networks.NormalProjectionNetwork(1, BoundedTensorSpec((1,), minimum=10, maximum=20))
    policy, _ = head(torch.tensor([[1e6], [-1e6]]))
    assert policy.stddev.flatten().tolist() == pytest.approx([2.5, 2.5]) and policy.mean.max() > 20
    assert world("Aim").action_spec().maximum == 20


def test_rewards_are_divided_and_not_centred():
    normalizer, rows = transformers.RewardNormalizer(gamma=0.5), rows_of([0, 1, 1, 1], rewards=[0.0, 4.0, 4.0, 4.0])
    normalizer.observe(rows)
    deviation = torch.tensor([0.0, 4, 6, 7]).std(correction=0)
    assert_close(normalizer.transform(rows).reward, rows.reward / deviation, atol=1e-4, rtol=0)


def test_a_frame_stack_starts_with_the_first_frame_repeated():
    stacker, step = transformers.FrameStacker(VECTOR, 3), rows_of([0], [7]).time_step()
    state = nest.map_structure(lambda spec: spec.zeros((1,)), stacker.state_spec)
    seen, _ = stacker.transform_timestep(nest.map_structure(lambda leaf: leaf[0], step), state)
    assert seen.observation.tolist() == [[7, 7, 7]]


def test_train_iter_returns_environment_steps_and_the_step_metrics_are_averages():
    env = create_environment("Pendulum-v1", 2, seed=0)
    algorithm = build(with_adam(algorithms.PPOAlgorithm), env, unroll_length=5, num_updates_per_train_iter=3)
    assert algorithm.train_iter() == 10
    assert [each.name for each in algorithm.get_step_metrics()] == ["return", "episode_length"]


def test_sac_keeps_its_temperature_at_a_rate_of_zero_and_aims_at_minus_one_for_each_dimension():
    ctor = with_adam(algorithms.SacAlgorithm, initial_log_alpha=math.log(0.2), alpha_optimizer=optimizers.Adam(lr=0))
    sac = trained(ctor, world("Aim", 4), 3, **REPLAY)
    assert sac.log_alpha.exp()[0].item() == pytest.approx(0.2) and sac.target_entropy == -1
    assert "td_lambda" not in inspect.signature(algorithms.TemporalDifferenceAlgorithm).parameters


def test_trac_refuses_sac():
    ctor = functools.partial(algorithms.TracAlgorithm, ac_algorithm_cls=with_adam(algorithms.SacAlgorithm))
    with pytest.raises(UserError, match="action_distribution"):
        trained(ctor, world("Aim", 4), 3, **REPLAY)
