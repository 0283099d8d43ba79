import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.testing import assert_close

from alf_lite.compile.scanning import scan
from alf_lite.compile.tracer import size_of, trace_call
from alf_lite.ops import devices
from tests.compile.test_cpp import check, traced

pytestmark = pytest.mark.compiles


class Model(nn.Module):
    """Its state has a count, and a part that needs a gradient only from the second step on. It draws noise."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.unused = nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 1)
        self.register_buffer("calls", torch.zeros(()))

    def step(self, x, state):
        hidden, delayed, count = state
        new = self.norm(self.layer(x * hidden + delayed)).tanh() + 0.1 * torch.randn_like(x)
        self.calls.add_(1)
        return (Normal(new, 1 + new.square(), validate_args=False), count, self.unused(new)), (new, hidden, count + 1)

    def loss(self, x, is_first):
        """The layer also makes the inputs."""
        self.calls.zero_()
        state = torch.ones(4, 16), torch.zeros(4, 16), torch.zeros(4, dtype=torch.int64)
        policy, count, _ = scan(self.step, self.layer(x), state, is_first)
        return (policy.log_prob(x).mean(2) * count).mean()

    def with_gradients(self, x, is_first):
        loss = self.loss(x := x.detach().requires_grad_(), is_first)
        *gradients, unused, _ = torch.autograd.grad(loss, [x, *self.parameters()], allow_unused=True)
        assert unused is None
        return loss.detach(), gradients, self.calls.clone()


def make(length=12):
    return [torch.randn(length, 4, 16), torch.rand(length, 4) < 0.2]


def traced_and_eager(function):
    given = make()
    torch.manual_seed(0)
    found, trace = trace_call(lambda each: function(*each), given, devices.HOST)
    torch.manual_seed(0)
    assert_close(found, function(*given))
    return trace


def test_a_step_of_your_own_has_torchs_values_and_gradients_in_a_trace_that_does_not_grow():
    function = Model().with_gradients
    check(function, make, left_to_torch=["randn_like"])
    traced_and_eager(function)
    assert len({size_of(traced(function, make(length)).graph, as_run=False) for length in (10, 60)}) == 1


def test_it_needs_no_gradient():
    function = torch.no_grad()(Model().loss)
    check(function, make, left_to_torch=["randn_like"])
    assert len({size_of(traced(function, make(length)).graph, as_run=False) for length in (10, 60)}) == 1


def test_a_step_that_reads_an_earlier_result_is_written_out():
    weight = nn.Parameter(torch.randn(16))

    def function(x, is_first):
        gain = weight.sigmoid()
        outputs = scan(lambda one, state: ((state * gain + one * weight).tanh(),) * 2, x, x[0], is_first)
        return torch.autograd.grad(outputs.sum(), [gain, weight])

    check(function, make)


def test_a_second_derivative_is_right_and_stays_eager():
    model = Model()

    def function(x, is_first):
        weights = [*model.layer.parameters()]
        gradients = torch.autograd.grad(model.loss(x, is_first), weights, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in gradients), weights)

    assert "second derivative" in traced_and_eager(function).refusal


def test_a_function_that_keeps_a_tensor_from_autograd_is_right_and_stays_eager():
    class Squared(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.twice = 2 * x
            return x * x

        @staticmethod
        def backward(context, gradient):
            return context.twice * gradient

    weight = nn.Parameter(torch.randn(16))

    def function(x, is_first):
        outputs = scan(lambda one, state: (Squared.apply(state * weight + one).tanh(),) * 2, x, x[0], is_first)
        return torch.autograd.grad(outputs.sum(), weight)

    assert "cannot follow" in traced_and_eager(function).refusal
