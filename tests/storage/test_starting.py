"""``init_from`` takes what fits from a run of another algorithm."""

import pytest
from torch.testing import assert_close

import alf_lite
from alf_lite import UserError
from tests.api.test_record import balance
from tests.building import metrics_of, quickly


class Start(alf_lite.Callback):
    def on_start(self, trainer):
        self.weights = {name: each.clone() for name, each in trainer.algorithm.state_dict().items()}


def part(weights, prefix):
    found = {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}
    assert found
    return found


def test_ppo_starts_from_a_clone_acts_like_it_and_stays_good(caplog):
    alf_lite.record(balance, "CartPole-v1", "demos", 10, max_episode_steps=100)
    clone = quickly("bc", None, dataset="demos", root_dir="clone", num_iterations=60)
    limit = {"create_environment.max_episode_steps": 100}
    options = {"num_iterations": 4, "unroll_length": 128, "summary_interval": 1, "params": limit, "compile": False}
    quickly("ppo", "CartPole-v1", init_from="clone", callbacks=[start := Start()], **options)
    for prefix in "actor.", "data_transformer.stages.0.":
        assert_close(part(start.weights, prefix), part(clone.algorithm.state_dict(), prefix), rtol=0, atol=0)
    assert "took observation statistics, actor from" in caplog.text and "start afresh: value." in caplog.text
    assert min(line["return"] for line in metrics_of()) > 90


def test_critics_come_with_their_targets_and_an_actor_of_another_kind_is_left(caplog):
    first = quickly("sac", "Pendulum-v1", root_dir="sac", initial_collect_steps=4).algorithm.state_dict()
    quickly("td3", "Pendulum-v1", init_from="sac/train/algorithm/ckpt-2", callbacks=[start := Start()], seed=1)
    for prefix in "critics.", "target_critics.network.":
        assert_close(part(start.weights, prefix), part(first, "critics."), rtol=0, atol=0)
    assert "start afresh: actor (actor." in caplog.text


def test_the_algorithm_inside_a_wrapper_takes_the_same_parts():
    first = quickly("ppo_base", "CartPole-v1", root_dir="ppo").algorithm.state_dict()
    quickly(
        "curiosity",
        "CartPole-v1",
        init_from="ppo",
        callbacks=[start := Start()],
        params={"EncodingNetwork.block": "plain", "EncodingNetwork.fc_layer_params": (64, 64)},
    )
    assert_close(part(start.weights, "inner.actor."), part(first, "actor."), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"EncodingNetwork.activation": "relu"}, "Set EncodingNetwork.activation = 'tanh'"),
        ({"TrainerConfig.data_transformer_ctor": None}, "read other inputs"),
        ({"PPOAlgorithm.encoder_ctor": alf_lite.networks.EncodingNetwork}, "no network of .* fits"),
    ],
)
def test_weights_that_would_mean_something_else_are_refused(params, cause):
    quickly("a2c", "Pendulum-v1", root_dir="a2c")
    with pytest.raises(UserError, match=cause):
        quickly("ppo_base", "Pendulum-v1", init_from="a2c", params=params)
