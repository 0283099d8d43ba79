"""A layer or a setting that would do nothing is refused before training."""

import pytest
from torch import nn

from alf_lite import UserError, algorithms
from alf_lite.ops import devices
from examples.greedy import Greedy
from tests.building import Spy, trained, with_adam, world


def a2c_with(layer, **config):
    actor = nn.Sequential(nn.Linear(1, 4), layer, nn.Linear(4, 2))
    return trained(with_adam(algorithms.ActorCriticAlgorithm, actor_network_ctor=actor), world("Counter"), 1, **config)


@pytest.mark.parametrize("kind", [nn.Dropout, lambda: nn.BatchNorm1d(4)])
def test_an_on_policy_algorithm_refuses_a_layer_that_it_would_switch_off(kind):
    with pytest.raises(UserError, match=rf"on-policy, so it cannot train with {type(kind()).__name__}.*\.eval\(\)"):
        a2c_with(kind())
    a2c_with(kind().eval())
    a2c_with(kind(), model_version=2)


def test_such_a_layer_is_refused_when_it_is_added_later():
    algorithm = a2c_with(nn.Tanh())
    algorithm.value.value = nn.Sequential(nn.Dropout(), algorithm.value.value)
    with pytest.raises(UserError, match="on-policy"):
        algorithm.train_iter()


def test_mixed_precision_needs_the_hardware_and_a_built_in_network(monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: False)
    with pytest.raises(UserError, match=r"no bfloat16 products.*mixed_precision = False"):
        trained(Greedy, world("Bandit"), 1, mixed_precision=True)
    trained(Greedy, world("Bandit"), 1, mixed_precision=True, model_version=2)
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    with pytest.raises(UserError, match="Spy has no built-in network"):
        trained(Spy, world("Bandit"), 1, mixed_precision=True)
