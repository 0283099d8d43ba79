"""What a trace accepts, and how it names what it does not."""

import _thread
import threading

import pytest
import torch

from alf_lite.compile import markers
from alf_lite.compile.tracer import trace_call

CPU = torch.device("cpu")


@pytest.mark.parametrize(("second", "is_refused"), [(slice(3, 6), False), (slice(2, 5), True), (slice(0, 3), True)])
def test_views_of_one_storage_may_be_written_unless_they_overlap(second, is_refused):
    whole = torch.zeros(6)
    views = whole[:3], whole[second]
    _, trace = trace_call(lambda _: [each.add_(1) for each in views], [], CPU)
    assert bool(trace.refusal) == is_refused


def test_a_tensor_that_is_made_from_a_storage_is_refused():
    storage = torch.zeros(2).untyped_storage()
    assert "from a storage" in trace_call(lambda _: torch.empty(0).set_(storage), [], CPU)[1].refusal


def test_a_refusal_from_a_thread_with_no_caller_names_the_backward_pass():
    def in_such_a_thread(_):
        _thread.start_new_thread(markers.tracer.refuse, ("it waits",))
        for _ in range(1000):
            if not markers.tracer._trace.refusal:
                threading.Event().wait(0.01)

    assert trace_call(in_such_a_thread, [], CPU)[1].refusal == "it waits, in the backward pass"
