"""The private names of torch and gin stay in two modules, and still do what those rely on."""

import re

import gin
import pytest
import torch
from torch.testing import assert_close

from alf_lite.ops import torch_private
from alf_lite.settings import gin_state
from tests.building import ROOT


def test_no_other_module_uses_one():
    private = r"\b(torch|gin|gin_config|Distribution|td|nn)(\.\w+)*\._[a-zA-Z]|\._(version|buffers|parameters|param)\b"
    users = {path.name for path in (ROOT / "alf_lite").rglob("*.py") if re.search(private, path.read_text())}
    assert users == {"torch_private.py", "gin_state.py"}


def test_the_kernels_for_lists_of_tensors():
    values = [torch.tensor([3.0, 4.0]), torch.tensor([1.0])]
    assert [each.item() for each in torch_private.norm_of_each(values)] == [5, 1]
    torch_private.multiply_each(values, torch.tensor(2.0))
    torch_private.add_to_each(values, [torch.ones(()), torch.ones(())])
    torch_private.lerp_each(values, [torch.ones(2), torch.ones(1)], 0.25)
    assert [each.tolist() for each in values] == [[5.5, 7], [2.5]]


@pytest.mark.parametrize(("kernel", "public"), [("fused_adam", torch.optim.Adam), ("fused_adamw", torch.optim.AdamW)])
def test_the_fused_kernels_take_the_public_optimizers_step(kernel, public):
    ours, theirs = torch.ones(3), torch.nn.Parameter(torch.ones(3))
    theirs.grad = torch.tensor([1.0, -2.0, -0.1])
    public([theirs], lr=0.1, weight_decay=0.5).step()
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.5, "eps": 1e-8}
    state = [torch.zeros(3)], [torch.zeros(3)], [], [torch.ones(())]
    getattr(torch_private, kernel)([ours], [theirs.grad], *state, amsgrad=False, maximize=False, **settings)
    assert_close(ours, theirs.data)


def test_operations_are_watched_with_what_they_write():
    class Watcher(torch_private.OperationWatcher):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            written.extend(map(id, torch_private.written_by(operation, arguments, keywords or {})))
            return operation(*arguments, **keywords or {})

    first, second, written = torch.zeros(2), torch.ones(2), []
    with Watcher():
        torch_private.copy_each([first], [second])
        torch.add(first, first + 1, out=second)
    assert written == [id(first), id(second)] and second.tolist() == [3, 3]


def test_hooks_validation_and_tracing_settings_can_be_read():
    layers = [torch.nn.Linear(1, 1) for _ in range(3)]
    layers[1].register_forward_pre_hook(print), layers[2].bias.register_hook(print)
    assert [*map(torch_private.has_hooks, layers)] == [False, True, True]
    count = torch_private.hooks_registered()
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert torch_private.has_hooks(layers[0]) and torch_private.hooks_registered() > count
    assert [list(each) for each in torch_private.members_of(layers[0])] == [[], ["weight", "bias"]]
    for validates in (False, True):
        torch.distributions.Distribution.set_default_validate_args(validates)
        assert torch_private.validates_arguments() is validates
    with torch_private.tracing_options(recompile_limit=3, trace_autograd_ops=True):
        assert torch._dynamo.config.recompile_limit == 3


def test_a_categorical_that_is_given_its_logits_equals_one_that_was_built():
    built = torch.distributions.Categorical(logits=torch.randn(2, 3), validate_args=False)
    torch_private.set_logits(given := object.__new__(type(built)), built.logits)
    assert vars(given).keys() == vars(built).keys() and given.param_shape == built.param_shape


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
