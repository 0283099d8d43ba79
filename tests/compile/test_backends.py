import itertools
import pickle
import subprocess
import types

import pytest
import torch
from torch.testing import assert_close

from alf_lite.compile import backends
from alf_lite.compile.tracer import trace_call
from alf_lite.errors import WorkerError
from alf_lite.ops.devices import HOST


@pytest.mark.parametrize("sizes", [*itertools.product((1, 3, 20), repeat=3), (2, 300, 300)], ids=str)
def test_a_product_of_any_shape_is_the_librarys_with_its_layout(sizes):
    left, right, bias = torch.randn(sizes[:2]), torch.randn(sizes[2], sizes[1]).T, torch.randn(sizes[2])
    found = backends.product_plus(bias, left, right, beta=2, alpha=3)
    assert_close(found, torch.addmm(bias, left, right, beta=2, alpha=3), atol=1e-3, rtol=1e-4)
    assert backends.product(left, right).is_contiguous()


def test_tanh_is_exact_to_rounding_keeps_its_bounds_and_passes_nan_on():
    values = torch.cat([torch.linspace(-12, 12, 100_001), torch.tensor([1e-20, torch.inf, -torch.inf, torch.nan])])
    found = backends.tanh(values)
    assert_close(found, values.double().tanh().float(), atol=0, rtol=5e-7, equal_nan=True)
    assert found[:-1].abs().max() <= 1


def test_the_compiler_is_sent_a_memory_format_by_name_and_not_as_a_member_of_the_users_script(monkeypatch):
    def run(command, input, **_):
        sent.append(input)
        return subprocess.CompletedProcess(command, 1, b"", b"")

    sent = []
    _, trace = trace_call(
        lambda given: torch.zeros_like(given[0], memory_format=torch.preserve_format), [torch.ones(2)], HOST
    )
    monkeypatch.setattr(backends, "subprocess", types.SimpleNamespace(run=run))
    with pytest.raises(WorkerError):
        backends.compile_library(trace)
    loaded = [argument for *_, (_, keywords) in pickle.loads(sent[0])[0] for argument in keywords.values()]
    assert backends._Node("torch.preserve_format") in loaded and torch.preserve_format not in loaded
