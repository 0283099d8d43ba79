import functools
import inspect

import pytest
import torch
from torch.testing import assert_close

from alf_lite import Checkpointer, UserError, algorithms, optimizers
from alf_lite.optimizers.base import minimize
from alf_lite.optimizers.from_torch import TorchGroup, as_optimizer
from tests.building import trained, world

CLASSES = [
    each
    for each in vars(torch.optim).values()
    if inspect.isclass(each) and issubclass(each, torch.optim.Optimizer) and each is not torch.optim.Optimizer
]


def ppo(optimizer, iterations):
    ctor = functools.partial(algorithms.PPOAlgorithm, optimizer=optimizer)
    return trained(ctor, world("Aim", 4), iterations, unroll_length=4, num_updates_per_train_iter=2)


def fit(group, steps):
    for _ in range(steps):
        minimize([group], {"loss": sum((each - 1).pow(4).sum() for each in group.parameters)})


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_every_class_of_torch_trains_and_goes_on_from_a_checkpoint_as_if_it_had_not_stopped(kind):
    first, restored = ppo(kind, 2), ppo(kind, 0)
    assert not any(a.equal(b) for a, b in zip(first.parameters(), restored.parameters(), strict=True))
    Checkpointer("run", algorithm=first).save(2)
    Checkpointer("run", algorithm=restored).load()
    for algorithm in (first, restored):
        fit(algorithm._ownership.groups[0], 2)
    assert_close(restored.state_dict(), first.state_dict(), atol=0, rtol=0, equal_nan=False)


def test_a_schedule_clipping_and_options_reach_the_class():
    rates, weight = [0.5, 0.25], torch.nn.Parameter(torch.zeros(()))
    optimizer = optimizers.TorchOptimizer("SGD", lambda: rates.pop(0), {"momentum": 0.5}, gradient_clipping=2.0)
    group = TorchGroup(optimizer.scaled(lambda: 2.0), [weight], None)
    for _ in range(2):
        minimize([group], {"loss": 10 * weight})
    assert weight.item() == pytest.approx(-1.0 * 2 - 0.5 * 3)


def test_an_option_that_is_changed_later_reaches_the_class():
    optimizer, weight = optimizers.TorchOptimizer("SGD", 1.0), torch.nn.Parameter(torch.ones(()))
    group = TorchGroup(optimizer.scaled(lambda: 1.0), [weight], None)
    minimize([group], {"loss": 0 * weight})
    optimizer.lr, optimizer.options["weight_decay"] = 0.5, 0.5
    minimize([group], {"loss": 0 * weight})
    assert weight.item() == 0.75
    optimizer.options["decay"] = 1
    with pytest.raises(UserError, match="has no option 'decay'"):
        minimize([group], {"loss": 0 * weight})


@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_muons_weight_decay_holds_for_the_parameters_that_are_no_matrices(decay):
    matrix, bias = torch.nn.Parameter(torch.ones(2, 2)), torch.nn.Parameter(torch.ones(2))
    group = TorchGroup(optimizers.TorchOptimizer("Muon", 0.5, {"weight_decay": decay}), [matrix, bias], None)
    minimize([group], {"loss": 0 * (matrix + bias).sum()})
    assert bias.tolist() == [1 - 0.5 * decay] * 2


def test_a_factor_scales_the_rate_that_a_partial_set():
    weight = torch.nn.Parameter(torch.zeros(()))
    group = TorchGroup(as_optimizer(functools.partial(torch.optim.SGD, lr=0.5)).scaled(lambda: 0.1), [weight], None)
    for _ in range(2):
        minimize([group], {"loss": weight * 1})
    assert weight.item() == pytest.approx(-0.1)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (optimizers.Adam(), torch.optim.Adamax),
        (torch.optim.Adamax, optimizers.Adam()),
        (torch.optim.Adam, torch.optim.SGD),
    ],
)
def test_a_run_resumes_under_another_optimizer(before, after):
    Checkpointer("run", algorithm=ppo(before, 1)).save(1)
    resumed, fresh = ppo(after, 0), ppo(after, 0)
    Checkpointer("run", algorithm=resumed).load()
    fresh.load_state_dict(resumed.state_dict())
    for algorithm in (resumed, fresh):
        fit(algorithm._ownership.groups[0], 2)
    assert_close(resumed.state_dict(), fresh.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda: torch.optim.Adam([torch.zeros(1)]), "without parameters"),
        (lambda: optimizers.Adam, r"write @Adam\(\)"),
        (lambda: optimizers.TorchOptimizer("RAdm"), "Did you mean 'RAdam'"),
        (lambda: optimizers.TorchOptimizer("Adam", options={"beta": 1}), "could not be made.*beta"),
        (lambda: functools.partial(torch.optim.LBFGS, line_search_fn="strong_wolfe"), "compute the loss again"),
        (lambda: functools.partial(torch.optim.LBFGS, max_iter=5), "Leave max_iter out"),
        (lambda: optimizers.TorchOptimizer("SGD", 0.1, {"lr": 0.2}), "both lr and"),
        (lambda: len, "made a int"),
    ],
)
def test_what_cannot_serve_is_refused(optimizer, message):
    with pytest.raises(UserError, match=message):
        ppo(optimizer(), 1)
