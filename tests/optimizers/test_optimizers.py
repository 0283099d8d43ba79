import pytest
import torch
from torch.testing import assert_close

from alf_lite import optimizers
from alf_lite.optimizers.groups import ParameterGroup, minimize


@pytest.mark.parametrize(
    ("name", "options"), [("Adam", {"weight_decay": 0.1}), ("AdamW", {}), ("RMSprop", {}), ("SGD", {"momentum": 0.9})]
)
def test_each_rule_matches_torchs_optimizer(name, options):
    ours, theirs = (torch.nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(2))
    group = ParameterGroup(getattr(optimizers, name)(lr=lambda: 0.05, **options), [ours], None)
    reference = getattr(torch.optim, name)([theirs], lr=0.05, **options)
    for _ in range(5):
        minimize([group], {"loss": ours.pow(4).sum()})
        reference.zero_grad()
        theirs.pow(4).sum().backward()
        reference.step()
    assert_close(ours, theirs)


@pytest.mark.parametrize(("together", "expected"), [(True, [-0.6, -0.8]), (False, [-1, -1])])
def test_gradients_are_clipped_together_or_apart(together, expected):
    a, b = (torch.nn.Parameter(torch.zeros(())) for _ in range(2))
    minimize(
        [ParameterGroup(optimizers.SGD(1.0, gradient_clipping=1.0, clip_by_global_norm=together), [a, b], None)],
        {"loss": 3 * a + 4 * b},
    )
    assert [a.item(), b.item()] == pytest.approx(expected, abs=1e-5)


def test_a_tied_loss_moves_only_its_own_parameters():
    actor, critic = (torch.nn.Parameter(torch.ones(())) for _ in range(2))
    groups = [
        ParameterGroup(optimizers.SGD(1.0), [actor], "actor"),
        ParameterGroup(optimizers.SGD(1.0), [critic], None),
    ]
    minimize(groups, {"actor": 10 * actor * critic, "critic": 3 * actor * critic})
    assert (actor.item(), critic.item()) == (-9, -2)
