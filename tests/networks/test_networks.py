import functools
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from alf_lite import BoundedTensorSpec, TensorSpec, UserError, nest, networks, specs
from alf_lite.context import Run
from alf_lite.environments import MirrorMap
from alf_lite.ops.sequences import scan

VECTOR, ACTION = TensorSpec((3,)), BoundedTensorSpec((2,), "float32", -1, 1)
MIRROR = MirrorMap([1, 0, 2], [1, 1, -1], [1, 0], [-1, -1])


def mirrored(vector):
    return torch.stack([vector[..., 1], vector[..., 0], -vector[..., 2]], -1)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_a_sequence_in_one_call_equals_its_steps_with_resets(cell, symmetric):
    make = functools.partial(networks.ValueNetwork, lstm_hidden_size=(5, 4), rnn_cell=cell)
    network = networks.MirrorSymmetric(VECTOR, None, make, MIRROR) if symmetric else make(VECTOR)
    inputs, first = torch.randn(9, 4, 3), torch.rand(9, 4) < 0.3
    first[0] = torch.tensor([True, False, False, True])
    state = nest.map_structure(lambda spec: spec.randn((4,)), network.state_spec)
    assert_close(networks.run_sequence(network, inputs, state, first), scan(network, inputs, state, first))


def test_an_encoder_takes_a_nest_of_images_integers_and_scalars():
    spec = {
        "image": TensorSpec((40, 40, 3), "uint8"),
        "cell": BoundedTensorSpec((), "int64", 2, 5),
        "x": TensorSpec(()),
    }
    features, _ = networks.EncodingNetwork(spec, fc_layer_params=())(specs.zeros(spec, (2, 7)))
    assert features.shape == (2, 7, 64 + 4 + 1)


def test_a_symmetric_actor_mirrors_its_action_and_a_symmetric_value_stays():
    actor = networks.MirrorSymmetric(VECTOR, ACTION, networks.ActorDistributionNetwork, MIRROR)
    value = networks.MirrorSymmetric(VECTOR, None, networks.ValueNetwork, MIRROR)
    torch.nn.init.normal_(actor.network.projections[0].log_std)
    inputs = torch.randn(6, 3)
    plain, image = actor(inputs)[0], actor(mirrored(inputs))[0]
    assert_close(image.mean, -plain.mean.flip(-1))
    assert_close(image.stddev, plain.stddev.flip(-1))
    assert_close(value(inputs)[0], (value.network(inputs)[0] + value.network(mirrored(inputs))[0]) / 2)


def test_a_symmetric_network_takes_the_map_that_the_environment_declares():
    with Run(env=SimpleNamespace(mirror_map=MIRROR)).active(stays=False):
        value, inputs = networks.MirrorSymmetric(VECTOR, None, networks.ValueNetwork), torch.randn(6, 3)
    assert_close(value(inputs)[0], value(mirrored(inputs))[0])


def test_a_symmetric_discrete_actor_swaps_its_probabilities():
    choice = BoundedTensorSpec((), "int64", 0, 1)
    actor = networks.MirrorSymmetric(
        VECTOR, choice, networks.ActorDistributionNetwork, MIRROR._replace(action_signs=())
    )
    inputs = 50 * torch.randn(6, 3)
    assert_close(actor(mirrored(inputs))[0].probs, actor(inputs)[0].probs.flip(-1))


def test_masks_reach_the_right_part_of_a_nested_action():
    action = {
        "force": ACTION,
        "tool": BoundedTensorSpec((), "int64", 0, 2),
        "arm": BoundedTensorSpec((), "int64", 0, 2),
    }
    spec = {"x": VECTOR, "action_mask": {"tool": BoundedTensorSpec((3,), "int64")}}
    policy, _ = networks.ActorDistributionNetwork(spec, action)(
        {"x": torch.zeros(1, 3), "action_mask": {"tool": torch.tensor([[0, 1, 0]])}}
    )
    assert policy["tool"].probs.tolist() == [[0, 1, 0]]
    assert policy["arm"].probs.min() > 0.3


def test_dueling_values_average_to_the_state_value_and_noise_is_for_training_only():
    network = networks.QNetwork(
        VECTOR, BoundedTensorSpec((), "int64", 0, 3), dueling=True, noisy=True, fc_layer_params=()
    )
    inputs = torch.randn(5, 3)
    assert not network(inputs)[0].equal(network(inputs)[0])
    assert_close(network.eval()(inputs)[0].mean(-1), inputs @ network.values.weight[0] + network.values.bias[0])


def test_a_target_moves_its_share_once_a_period():
    source = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(source.weight)
    target = networks.TargetNetwork(source, tau=0.25, period=2)
    torch.nn.init.ones_(source.weight)
    seen = [(target.soft_update(), target.network.weight.item())[1] for _ in range(4)]
    assert seen == [0, 0.25, 0.25, 0.4375]


@pytest.mark.parametrize("sizes", [(0,), (10**6, 10**6), "64"])
def test_absurd_layer_sizes_are_refused(sizes):
    with pytest.raises(UserError, match="fc_layer_params"):
        networks.EncodingNetwork(VECTOR, fc_layer_params=sizes)


def test_the_deviation_stays_above_its_floor_as_that_moves():
    floors = iter([0.8, 0.1])
    head = networks.NormalProjectionNetwork(2, BoundedTensorSpec((1,), minimum=0, maximum=4), min_std=floors.__next__)
    assert [head(torch.zeros(1, 2))[0].scale.item() for _ in range(2)] == pytest.approx([1.6, 1.0])
