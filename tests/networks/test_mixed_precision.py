import pytest
import torch
from torch.testing import assert_close

from alf_lite import TrainerConfig, algorithms
from alf_lite.compile.backends import without_compiler
from alf_lite.context import Run
from alf_lite.networks import EncodingNetwork
from alf_lite.ops import devices
from alf_lite.specs import TensorSpec
from tests.building import build, mean_return, trained, with_adam, world

PPO = with_adam(algorithms.PPOAlgorithm)


def products_in(algorithm):
    """The dtypes that a hidden layer and the head return, and the value."""
    seen, network = [], algorithm.value
    for layer in (network.layers[1], network.value):
        layer.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    return seen, network(torch.arange(3))[0]


def test_hidden_layers_multiply_in_bfloat16_while_heads_weights_and_play_stay_float32(monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    algorithm = build(PPO, world("Bandit", 4), mixed_precision=True)
    seen, mixed = products_in(algorithm)
    assert seen == [torch.bfloat16, torch.float32] and {each.dtype for each in algorithm.parameters()} == {
        torch.float32
    }
    seen, exact = products_in(algorithm.eval())
    assert seen == [torch.float32] * 2 and not mixed.equal(exact)
    assert_close(mixed, exact, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("flags", "has"), [({"avx2": True}, False), ({"avx512_bf16": True}, True), ({"bf16": True}, True)]
)
def test_a_processor_has_it_by_its_own_account(flags, has, monkeypatch):
    assert {"avx512_bf16", "bf16"} & torch.cpu.get_capabilities().keys()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert devices.has_bfloat16.__wrapped__(torch.device("cpu")) is has


@pytest.mark.parametrize("compile", [False, True])
def test_it_learns_in_mixed_precision(compile, monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    with without_compiler():
        assert mean_return(trained(PPO, world("Bandit", 16), 15, mixed_precision=True, compile=compile)) == 1


@pytest.mark.parametrize(("is_quick", "wanted"), [(True, [0, 1, 0, 0]), (False, [0, 0, 0, 0])])
def test_auto_takes_only_wide_layers_after_the_first_and_is_never_refused(is_quick, wanted, monkeypatch):
    monkeypatch.setattr(devices, "has_quick_bfloat16", lambda: is_quick)
    with Run(TrainerConfig(None, mixed_precision="auto")).active(stays=False):
        network, seen = EncodingNetwork(TensorSpec((256,)), fc_layer_params=(256, 256, 64, 256)), []
    for layer in network.layers:
        layer.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype == torch.bfloat16))
    assert network(torch.ones(2, 256))[0].dtype == torch.float32 and seen == wanted
    network.eval()(torch.ones(2, 256))
    assert not any(seen[4:])
