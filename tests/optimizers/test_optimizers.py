import functools

import pytest
import torch
from torch.testing import assert_close

from alf_lite import UserError, algorithms, optimizers
from alf_lite.ops import devices
from alf_lite.optimizers.base import ParameterGroup, minimize
from tests.building import build, with_adam, world


@pytest.mark.parametrize(
    ("name", "options"), [("Adam", {"weight_decay": 5.0}), ("AdamW", {}), ("RMSprop", {}), ("SGD", {"momentum": 0.9})]
)
@pytest.mark.parametrize("fused", [True, False])
def test_each_optimizer_matches_torchs(name, options, fused, monkeypatch):
    monkeypatch.setattr(devices, "adam_step", functools.partial(devices.adam_step, fused=fused))
    ours, theirs = (
        [torch.nn.Parameter(torch.tensor([1.0, -2.0], dtype=dtype)) for dtype in (torch.float32, torch.float64)]
        for _ in range(2)
    )
    group = ParameterGroup(getattr(optimizers, name)(lr=lambda: 0.05, **options), ours, None)
    reference = getattr(torch.optim, name)(theirs, lr=0.05, **options)
    for _ in range(5):
        minimize([group], {"loss": torch.cat(ours).pow(4).sum()})
        reference.zero_grad()
        torch.cat(theirs).pow(4).sum().backward()
        reference.step()
    assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("limit", "together", "expected"), [(1, True, [-0.6, -0.8]), (1, False, [-1, -1]), (6, True, [-3, -4])]
)
@pytest.mark.parametrize("is_free_to_read", [False, True])
def test_gradients_are_clipped_together_or_apart(limit, together, expected, is_free_to_read, monkeypatch):
    monkeypatch.setattr(devices, "is_free_to_read", lambda tensor: is_free_to_read)
    a, b = (torch.nn.Parameter(torch.zeros(())) for _ in range(2))
    minimize(
        [ParameterGroup(optimizers.SGD(1.0, gradient_clipping=limit, clip_by_global_norm=together), [a, b], None)],
        {"loss": 3 * a + 4 * b},
    )
    assert [a.item(), b.item()] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (optimizers.Adam(), "learning_rate"),
        (optimizers.SGD(), "betas"),
        (optimizers.TorchOptimizer("SGD"), "weight_decay"),
    ],
)
def test_a_setting_that_an_optimizer_lacks_cannot_be_set(optimizer, name):
    with pytest.raises(UserError, match=f"has no setting '{name}'. It has .*lr"):
        setattr(optimizer, name, 0.1)


def test_an_optimizer_that_would_move_nothing_is_refused():
    sac = build(with_adam(algorithms.SacAlgorithm), world("Aim"))
    sac.add_optimizer(optimizers.SGD(), [sac.actor])
    with pytest.raises(UserError, match="all have an optimizer already"):
        sac.train_iter()


def test_a_tied_loss_moves_only_its_own_parameters():
    actor, critic = (torch.nn.Parameter(torch.ones(())) for _ in range(2))
    groups = [
        ParameterGroup(optimizers.SGD(1.0), [actor], "actor"),
        ParameterGroup(optimizers.SGD(1.0), [critic], None),
    ]
    minimize(groups, {"actor": 10 * actor * critic, "critic": 3 * actor * critic})
    assert (actor.item(), critic.item()) == (-9, -2)


@pytest.mark.parametrize("shape", [(6, 9), (9, 6)], ids=str)
def test_muon_matches_torchs_on_a_matrix_and_is_adamw_on_a_vector(shape):
    starts, targets = ([torch.randn(shape), torch.randn(4)] for _ in range(2))
    ours, theirs = ([torch.nn.Parameter(each.clone()) for each in starts] for _ in range(2))
    group = ParameterGroup(optimizers.Muon(lr=0.1, weight_decay=0.3), ours, None)
    references = [
        torch.optim.Muon(theirs[:1], lr=0.1, weight_decay=0.3, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1:], lr=0.1, weight_decay=0.3),
    ]

    def loss(weights):
        return sum((each - target).pow(4).sum() for each, target in zip(weights, targets, strict=True))

    for _ in range(4):
        minimize([group], {"loss": loss(ours)})
        for each, gradient in zip(theirs, torch.autograd.grad(loss(theirs), theirs), strict=True):
            each.grad = gradient
        for reference in references:
            reference.step()
    assert_close(ours, theirs, atol=0.005, rtol=0)  # Torch's iteration is in bfloat16.
