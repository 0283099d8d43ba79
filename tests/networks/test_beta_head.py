"""The Beta head and its distribution, against worked values and torch's own Beta."""

import functools
import math

import pytest
import torch
import torch.distributions as td
from torch.testing import assert_close

from alf_lite import UserError, algorithms, networks
from alf_lite.compile import backends
from alf_lite.data_structures import MirrorMap
from alf_lite.ops import distributions, tensors
from alf_lite.ops.distributions import ScaledBeta
from alf_lite.specs import BoundedTensorSpec, TensorSpec
from alf_lite.training.loop import loop_of
from tests.building import REPLAY, first_prediction, trained, with_adam, world

CENTER, RADIUS = torch.tensor([15.0, 0.0]), torch.tensor([5.0, 0.25])
BETA_ACTOR = functools.partial(
    networks.ActorDistributionNetwork,
    continuous_projection_net_ctor=networks.BetaProjectionNetwork,
    fc_layer_params=(8,),
)


def beta(a, b):
    a, b = torch.as_tensor(a), torch.as_tensor(b)
    return ScaledBeta((a - b) / (a + b - 2), a + b - 2, CENTER, RADIUS)


def test_worked_values_in_the_actions_own_units():
    # The densities over 0 to 1 are 12 x^2 (1 - x) and 2 (1 - x). The widths are 10 and 0.5.
    policy = beta([3.0, 1.0], [2.0, 2.0])
    assert policy.log_prob(torch.tensor([15, -0.125])).exp().item() == pytest.approx(1.5 / 10 * 1.5 / 0.5)
    assert policy.entropy().item() == pytest.approx((9 / 4 - math.log(12)) + (1 / 2 - math.log(2)) + math.log(5))
    assert distributions.mode(policy).tolist() == pytest.approx([10 + 20 / 3, -0.25])
    assert policy.mean.tolist() == pytest.approx([16, -0.25 + 0.5 / 3])
    assert policy.variance.tolist() == pytest.approx([100 / 25, 0.25 / 18])
    uniform = ScaledBeta(torch.zeros(2), torch.zeros(2), CENTER, RADIUS)
    assert td.kl_divergence(policy, uniform).item() == pytest.approx(math.log(5) - policy.entropy().item())


@pytest.mark.parametrize("size", [3, 1e5])
def test_it_agrees_with_torchs_beta_even_when_it_is_narrow(size):
    shapes = 1 + size * (1 + torch.rand(2, 4, 3, 2))
    near = shapes * (1 + torch.rand(shapes.shape) / size**0.5)
    ours, theirs = beta(*shapes), td.Beta(*shapes.double())
    action = ours.sample()
    expected = theirs.log_prob((action.double() - CENTER + RADIUS) / (2 * RADIUS)).sum(-1) - math.log(5)
    close = functools.partial(assert_close, atol=3e-4, rtol=1e-4, check_dtype=False)
    close(ours.log_prob(action), expected)
    close(ours.entropy(), theirs.entropy().sum(-1) + math.log(5))
    close(td.kl_divergence(ours, beta(*near)), td.kl_divergence(theirs, td.Beta(*near.double())).sum(-1))


def test_samples_have_its_moments_and_carry_the_gradient_of_its_mean():
    loc = torch.tensor([0.5, -1.0], requires_grad=True)
    policy = ScaledBeta(loc, torch.tensor([6.0, 2.0]), CENTER, RADIUS)
    samples = policy.rsample((20000,))
    assert policy.support.check(samples).all()
    assert_close((samples.mean(0), samples.var(0)), (policy.mean, policy.variance), rtol=0.04, atol=0)
    assert torch.autograd.grad(samples.mean(0).sum(), loc)[0].tolist() == pytest.approx([3.75, 0.125], rel=0.04)


def test_all_is_finite_at_the_bounds_and_for_huge_features():
    head = networks.BetaProjectionNetwork(1, BoundedTensorSpec((2,), minimum=[10, 3], maximum=[20, 3]), output_gain=1)
    policy, _ = head(torch.tensor([[1e6], [0.0], [-1e6]]))
    values = [policy.log_prob(torch.tensor([end, 3.0])) for end in (9, 10, 20)]
    values += [policy.entropy(), td.kl_divergence(policy, tensors.map_tensors(lambda each: each.flip(0), policy))]
    total = sum(values).sum() + distributions.rsample_with_log_prob(policy, 1)[1].sum()
    assert total.isfinite() and all(each.isfinite().all() for each in torch.autograd.grad(total, [*head.parameters()]))


@pytest.mark.parametrize("shape", [(), (2,), (2, 3)])
def test_it_starts_centred_and_is_stacked_and_tempered_in_any_shape(shape):
    head = networks.BetaProjectionNetwork(4, BoundedTensorSpec(shape, minimum=10, maximum=20), 6, output_gain=0)
    policy = tensors.stack([head(torch.randn(3, 4))[0] for _ in range(2)])
    assert (policy.batch_shape, policy.event_shape, policy.log_prob(policy.sample()).shape) == ((2, 3), shape, (2, 3))
    assert_close((policy.mode, policy.stddev), tuple(torch.full((2, 3, *shape), each) for each in (15.0, 5 / 3)))
    assert_close(distributions.tempered(policy, 0.5).concentration, torch.full((2, 3, *shape), 24.0))


def test_a_mirrored_observation_gives_the_mirrored_policy():
    spec, mirror = BoundedTensorSpec((1,), minimum=-2, maximum=2), MirrorMap([0], [-1], [0], [-1])
    policy, _ = networks.MirrorSymmetric(TensorSpec((1,)), spec, BETA_ACTOR, mirror)(torch.tensor([[9.0], [-9.0]]))
    assert_close(*policy.log_prob(torch.tensor([[1.5], [-1.5]])))


@pytest.mark.parametrize("spec", [TensorSpec((1,)), BoundedTensorSpec((2,), minimum=0, maximum=[1, math.inf])])
def test_an_action_without_bounds_is_refused(spec):
    with pytest.raises(UserError, match="BetaProjectionNetwork needs a continuous action with finite bounds"):
        networks.BetaProjectionNetwork(4, spec)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "options", "config"),
    [
        ("PPO", {"kl_penalty": 0.1}, {}),
        pytest.param("Trpo", {"cg_iterations": 1, "value_steps": 1}, {}, marks=pytest.mark.slow),
        ("Sac", {}, REPLAY),
    ],
)
def test_traced_training_is_eager_training(name, options, config):
    def after(compile):
        torch.manual_seed(0)
        ctor = with_adam(getattr(algorithms, f"{name}Algorithm"), 1e-3, actor_network_ctor=BETA_ACTOR, **options)
        return trained(ctor, world("Aim", 8), 6, unroll_length=4, compile=compile, **config)

    with backends.without_compiler():
        traced, eager = after(True), after(False)
    assert loop_of(traced).rollout.compiled.runs and loop_of(traced).learner.compiled.runs
    assert_close(traced.actor.state_dict(), eager.actor.state_dict(), atol=2e-4, rtol=1e-3)
    assert isinstance(distributions.policy_in(first_prediction(eager)), ScaledBeta)
