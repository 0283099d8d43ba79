"""The private names of torch and gin stay in a few modules, and still do what those rely on."""

import re

import gin
import pytest
import torch
from torch.testing import assert_close

from alf_lite.compile import snapshot, tracer
from alf_lite.config import gin_state
from alf_lite.ops import devices, distributions
from tests.building import ROOT, run_python


def test_no_other_module_uses_one():
    private = r"\b(torch|gin|gin_config|Distribution|td|nn)(\.\w+)*\._[a-zA-Z]|\._(version|buffers|parameters|param)\b"
    users = {path.name for path in (ROOT / "alf_lite").rglob("*.py") if re.search(private, path.read_text())}
    assert users == {"tracer.py", "gin_state.py", "distributions.py", "onnx.py", "model_changes.py"}


def test_the_kernels_for_lists_of_tensors():
    values = [torch.tensor([3.0, 4.0]), torch.tensor([1.0])]
    assert [each.item() for each in devices.norm_of_each(values)] == [5, 1]
    devices.multiply_each(values, torch.tensor(2.0))
    devices.add_to_each(values, [torch.ones(()), torch.ones(())])
    devices.lerp_each(values, [torch.ones(2), torch.ones(1)], 0.25)
    assert [each.tolist() for each in values] == [[5.5, 7], [2.5]]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("public", [torch.optim.Adam, torch.optim.AdamW])
def test_adams_step_is_the_public_optimizers(public, fused):
    ours, theirs = torch.ones(3), torch.nn.Parameter(torch.ones(3))
    theirs.grad = torch.tensor([1.0, -2.0, -0.1])
    public([theirs], lr=0.1, weight_decay=0.5).step()
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.5, "eps": 1e-8}
    state = [torch.zeros(3)], [torch.zeros(3)], [torch.ones(())]
    devices.adam_step(public is torch.optim.AdamW, [ours], [theirs.grad], *state, fused=fused, **settings)
    assert_close(ours, theirs.data)


WITHOUT_THEM = """
import sys, torch
for name in [*(each for each in dir(torch) if each.startswith("_foreach_")), "_fused_adam_"] * int(sys.argv[1]):
    delattr(torch, name)
import alf_lite
policy = alf_lite.train("td3", "Pendulum-v1", seed=0, compile=False, num_env_steps=20, initial_collect_steps=10)
assert "alf_lite.compile.tracer" not in sys.modules
print(sum(each.abs().sum() for each in policy.algorithm.parameters()).item())
"""


@pytest.mark.slow
def test_eager_training_needs_none_of_torchs():
    found = [float(run_python("-c", WITHOUT_THEM, gone).split()[-1]) for gone in (0, 1)]
    assert found[1] == pytest.approx(found[0], rel=1e-4)


def test_operations_are_traced_with_what_they_write():
    weights = [torch.zeros(2)]
    for target, refusal in (weights, None), (None, "it writes into its arguments"):
        _, trace = tracer.trace_call(
            lambda given, target=target: (devices.copy_each(target or given, [torch.ones(2)]), ())[1],
            [torch.zeros(2)],
            devices.HOST,
        )
        assert trace.refusal == refusal
    assert weights[0].tolist() == [1, 1]


def test_autograd_numbers_its_nodes_in_order():
    before = torch.ones(1, requires_grad=True) * 2
    is_older = tracer.Tracer([], devices.HOST).older_than_now()
    assert is_older(before.grad_fn) and not is_older((before * 2).grad_fn)


def test_hooks_can_be_found():
    layers = [torch.nn.Linear(1, 1) for _ in range(3)]
    layers[1].register_forward_pre_hook(print), layers[2].bias.register_hook(print)
    assert [*map(snapshot.has_hooks, layers)] == [False, True, True]
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert snapshot.has_hooks(layers[0])


def test_our_categorical_has_the_attributes_of_torchs():
    built = torch.distributions.Categorical(logits=torch.randn(2, 3), validate_args=False)
    ours = distributions.Categorical(built.logits)
    assert vars(ours).keys() == {*vars(built), "lowest"} and ours.param_shape == built.param_shape


def test_gins_tables_hold_what_is_registered_bound_imported_and_read():
    @gin.configurable(module="probing")
    def probe(size=1, other=2):
        return size

    gin.parse_config("import json\nscope/probe.size = %macro\nmacro = 3")
    assert (
        gin_state.BOUND["macro", gin_state.MACRO] == {"value": 3}
        and "size" in gin_state.BOUND["scope", "probing.probe"]
    )
    with gin.config_scope("scope"):
        assert probe() == 3 and gin_state.READ["scope", "probing.probe"]["other"] == 2
    assert [each.module for each in gin_state.IMPORTS] == ["json"] and gin_state.REGISTRY[
        "probing.probe"
    ].wrapper is probe
    assert gin_state.is_wrapper(probe) and not gin_state.is_wrapper(probe.__wrapped__)
    assert gin_state.is_writable([1]) and not gin_state.is_writable(object())
    assert gin_state.is_constant("REQUIRED") and not gin_state.is_constant("macro")
