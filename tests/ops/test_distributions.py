import pytest
import torch
import torch.distributions as td
from torch.testing import assert_close

from alf_lite.ops import distributions, tensors
from alf_lite.ops.distributions import Categorical, DiagonalNormal, SquashedNormal


def test_a_saturated_squashed_gaussian_has_an_exact_log_probability_and_finite_gradients():
    loc = torch.tensor([[20.0]], requires_grad=True)
    log_prob = SquashedNormal(loc, torch.ones(1), torch.zeros(1), torch.ones(1)).raw_log_prob(loc + 0)
    log_prob.backward()
    assert log_prob.item() == pytest.approx(37.695, abs=1e-3)
    assert loc.grad.item() == pytest.approx(2)


def test_a_squashed_gaussian_matches_torchs_transformed_one():
    loc, scale, center, radius = (
        torch.randn(5, 2) / 2,
        torch.rand(5, 2) / 2 + 0.1,
        torch.tensor([15.0, 0]),
        torch.tensor([5.0, 2]),
    )
    action, log_prob = distributions.rsample_with_log_prob(SquashedNormal(loc, scale, center, radius), 1)
    theirs = td.TransformedDistribution(td.Normal(loc, scale), [td.TanhTransform(), td.AffineTransform(center, radius)])
    assert_close(log_prob, theirs.log_prob(action).sum(-1), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: DiagonalNormal(x, x.exp()), lambda x: td.Independent(td.Normal(x, x.exp()), 1)),
        (Categorical, lambda x: td.Categorical(logits=x)),
    ],
)
def test_our_distributions_match_torchs(ours, theirs):
    first, second = torch.randn(2, 4, 3)
    value = theirs(first).sample()
    assert_close(ours(first).log_prob(value), theirs(first).log_prob(value))
    assert_close(ours(first).entropy(), theirs(first).entropy())
    assert_close(td.kl_divergence(ours(first), ours(second)), td.kl_divergence(theirs(first), theirs(second)))


def test_a_categorical_samples_at_its_probabilities():
    draws = Categorical(torch.tensor([0.1, 0.6, 0.3]).log(), lowest=5).sample((20_000,))
    assert (draws.bincount()[5:] / 20_000).tolist() == pytest.approx([0.1, 0.6, 0.3], abs=0.015)


def test_epsilon_is_the_chance_of_sampling():
    actions = distributions.epsilon_greedy(DiagonalNormal(torch.zeros(4000, 1), torch.ones(1)), 0.25)
    assert (actions != 0).float().mean().item() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: td.Beta(x.exp(), x.exp() + 1),
        lambda x: td.Bernoulli(probs=x.sigmoid()),
        lambda x: td.Independent(td.Normal(x, 1.0), 1),
        lambda x: td.MultivariateNormal(x, torch.eye(3)),
        lambda x: td.Dirichlet(x.exp()),
        lambda x: td.OneHotCategorical(logits=x),
        lambda x: td.RelaxedOneHotCategorical(torch.tensor(2.0), logits=x),
        lambda x: td.MixtureSameFamily(td.Categorical(logits=x), td.Normal(x, 1.0)),
        lambda x: td.TransformedDistribution(td.Normal(x, 1.0), [td.AffineTransform(x, torch.tensor([1.0, 2, 3]))]),
        lambda x: SquashedNormal(x / 3, torch.ones(3) / 3, torch.zeros(3), torch.ones(3)),
    ],
)
def test_any_distribution_stacks_over_time_with_its_gradient(make):
    inputs = torch.randn(2, 3, 3, requires_grad=True)
    steps = [make(row) for row in inputs]
    values = torch.stack([step.sample() for step in steps])
    ours = tensors.stack([{"policy": step} for step in steps])["policy"].log_prob(values)
    expected = torch.stack([step.log_prob(value) for step, value in zip(steps, values, strict=True)])
    assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(each.sum(), inputs, retain_graph=True)[0] for each in (ours, expected)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
