import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import alf_lite
from alf_lite import BoundedTensorSpec, TensorSpec, UserError
from alf_lite.networks import EmbeddingPreprocessor, EncodingNetwork, NestConcat, NestSum
from tests.building import ROOT, quickly

SPEC = {"card": BoundedTensorSpec((), "int64", 0, 4), "place": TensorSpec((3,))}
INPUTS = {"card": torch.tensor([[0, 4], [2, 4]]), "place": torch.arange(12.0).view(2, 2, 3)}


def test_combiners_join_add_and_average():
    parts = {"b": torch.tensor([[-5.0, 2]]), "a": torch.tensor([[1.0, 4]])}
    assert NestConcat()(parts).tolist() == [[1, 4, -5, 2]] and NestConcat(0)(parts).shape == (2, 2)
    assert NestSum()(parts).tolist() == [[-4, 6]] and NestSum(True, "relu")(parts).tolist() == [[0, 3]]


def test_a_field_goes_through_a_copy_of_its_preprocessor_and_the_others_as_usual():
    given = EmbeddingPreprocessor(SPEC["card"], 3)
    network = EncodingNetwork(SPEC, None, (), input_preprocessors={"card": given}, preprocessing_combiner=NestSum())
    table = given.embedding.weight.T + given.embedding.bias
    assert_close(network(INPUTS)[0], table[INPUTS["card"]] + INPUTS["place"])
    assert len([*network.parameters()]) == 2 and not {*network.parameters()} & {*given.parameters()}


def test_a_class_gets_its_fields_spec_and_a_plain_module_serves_too():
    own = {
        "card": functools.partial(EmbeddingPreprocessor, embedding_dim=2, last_activation="relu"),
        "place": nn.Tanh(),
    }
    features, _ = EncodingNetwork(SPEC, None, (), input_preprocessors=own)(INPUTS)
    assert features.shape == (2, 2, 5) and features[..., :2].min() == 0
    assert_close(features[..., 2:], INPUTS["place"].tanh())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_preprocessors": {"cards": nn.Tanh()}}, "Did you mean 'card'"),
        ({"input_preprocessors": [None, None]}, "shaped like the input"),
        (
            {"input_preprocessors": {"place": functools.partial(EncodingNetwork, lstm_hidden_size=2)}},
            "no recurrent state",
        ),
        ({"preprocessing_combiner": NestSum()}, "'card': 5, 'place': 3"),
        ({"preprocessing_combiner": NestSum}, "with the parentheses"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(UserError, match=cause):
        EncodingNetwork(SPEC, **options)


def test_the_example_learns_blackjack_and_loads():
    alf_lite.train(ROOT / "examples/embeddings.gin", root_dir="run", seed=0, num_env_steps=8000)
    policy = alf_lite.load("run")
    assert [policy((total, 10, 0)) for total in (8, 20)] == [1, 0]


def test_a_critic_preprocesses_only_its_observation():
    params = {"EncodingNetwork.input_preprocessors": EmbeddingPreprocessor}
    critic = quickly("sac", "tests.worlds:Aim", params=params, initial_collect_steps=4).algorithm.critics.members[0]
    assert critic.encoder.feature_size == 32 and not [*critic.joint.parts.parameters()]
