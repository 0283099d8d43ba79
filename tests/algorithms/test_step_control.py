"""How PPO, TRAC and TRPO limit their steps, with the divergences that they measure set by the test."""

import functools

import pytest
import torch

from alf_lite import LossInfo, algorithms, optimizers
from alf_lite.ops import distributions
from alf_lite.training.loop import loop_of
from tests.building import build, collected, trained, with_adam, world


def bandit(kind, **options):
    algorithm = build(with_adam(kind, **options), world("Bandit", 4))
    return algorithm, collected(algorithm, 4, False, bootstrap=True).experience


@pytest.mark.parametrize(
    ("share", "penalty", "rate"),
    [(0.6, 0.5, 1.2), (0.69, 1, 1.2), (0.8, 1, 1), (1.25, 1, 1), (1.4, 1, 1 / 1.2), (1.6, 2, 1 / 1.2)],
)
def test_ppo_adapts_outside_a_band_around_its_target_and_within_limits(share, penalty, rate, monkeypatch):
    ppo, rows = bandit(algorithms.PPOAlgorithm, kl_penalty=3.0, kl_target=0.01, adaptive_lr=True)
    monkeypatch.setattr(distributions, "kl_divergence", lambda *_: torch.full((5, 4), 0.01 * share))
    monkeypatch.setattr("alf_lite.summary.scalar", (reported := {}).__setitem__)
    ppo.after_train_iter(rows)
    assert [float(reported[f"ppo/{name}"]) for name in ("kl_penalty", "lr_scale")] == pytest.approx([3 * penalty, rate])
    for _ in range(30):
        ppo.after_train_iter(rows)
    assert 0.99e-4 < ppo.kl_scale <= 1e4 and 0.0099 < ppo.lr_scale <= 10


def test_ppos_actor_follows_its_own_optimizer_and_a_huge_ratio_stays_finite():
    ctor = with_adam(algorithms.PPOAlgorithm, actor_optimizer=optimizers.SGD(0.0))
    before, after = (torch.manual_seed(0) and trained(ctor, world("Bandit", 4), count) for count in (0, 1))
    assert [
        torch.equal(*(next(getattr(each, part).parameters()) for each in (before, after)))
        for part in ("actor", "value")
    ] == [True, False]
    ppo, rows = bandit(algorithms.PPOAlgorithm, importance_ratio_clipping=None)
    batch = ppo.preprocess_experience(rows)
    batch = batch._replace(rollout_info=batch.rollout_info._replace(log_prob=torch.full((5, 4), -200.0)))
    loss = ppo.calc_loss(batch, ppo.evaluate_unroll(batch)).extra["policy_loss"]
    assert torch.allclose(loss, -torch.tensor(20.0).exp() * batch.rollout_info.advantage)


@pytest.mark.parametrize(
    ("divergences", "shares"),
    [
        ([0.1], [1]),
        # Each guess is 0.9 of the share at which a square would reach the limit.
        ([4, 0.6], [1, 0.45]),
        ([4, 0.4, 0.6], [1, 0.45, 0.9 * 0.45 / 0.4**0.5]),
        # A guess beyond what is known to be too far gives way to the middle.
        ([4, 0.01, 0.6], [1, 0.45, 0.725]),
        ([4, 0, 0.6], [1, 0.45, 0.725]),
        ([4, 4, 0.01, 0.6], [1, 0.45, 0.45**2, (0.45 + 0.45**2) / 2]),
        ([4] * 8, [*(0.45**tries for tries in range(8)), 0]),
    ],
)
@pytest.mark.parametrize("can_read", [True, False])
def test_trac_searches_until_the_divergence_is_between_half_its_limit_and_the_limit(
    divergences, shares, can_read, monkeypatch
):
    monkeypatch.setattr("alf_lite.ops.devices.is_free_to_read", lambda tensor: can_read)
    inner = functools.partial(algorithms.ActorCriticAlgorithm, optimizer=optimizers.SGD(1.0))
    trac, rows = bandit(algorithms.TracAlgorithm, ac_algorithm_cls=inner, max_kl=1.0)
    bias, tried, scripted = trac.inner.value.value.bias, [], iter(divergences)

    def divergence(*policies):
        tried.append(bias.item())
        return torch.full((5, 4), float(next(scripted, divergences[-1])))

    monkeypatch.setattr(distributions, "kl_divergence", divergence)
    trac.update(rows, (), LossInfo(scalar_loss=-bias.sum()))
    expected = shares[: len(divergences)] + shares[-1:] * (0 if can_read else 8 - len(divergences))
    assert tried == pytest.approx(expected, rel=1e-5) and bias.item() == pytest.approx(shares[-1])


def test_trac_undoes_a_step_that_is_not_finite():
    trac, rows = bandit(algorithms.TracAlgorithm)
    bias = trac.inner.actor.projections[0].logits.bias
    trac.update(rows, (), LossInfo(scalar_loss=bias.sum() * torch.nan))
    assert bias.tolist() == [0, 0, 0]


def actor_after(rows_change=lambda rows: rows, **options):
    trpo, rows = bandit(algorithms.TrpoAlgorithm, **options)
    before = torch.nn.utils.parameters_to_vector(trpo.actor.parameters())
    loop_of(trpo).build()
    loop_of(trpo).learner.learn(rows_change(rows))
    return torch.nn.utils.parameters_to_vector(trpo.actor.parameters()) - before, trpo


@pytest.mark.parametrize("fault", ["too far", "no gradient", "not finite"])
def test_trpo_stays_where_it_is_if_no_step_is_good(fault, monkeypatch):
    def change(rows):
        reward = rows.reward * (torch.nan if fault == "not finite" else 1)
        return rows._replace(reward=reward, valid=rows.valid & (fault != "no gradient"))

    if fault == "too far":  # The line search runs without gradients.
        real = distributions.kl_divergence
        monkeypatch.setattr(distributions, "kl_divergence", lambda *both: real(*both) + (not torch.is_grad_enabled()))
    step, trpo = actor_after(change)
    assert not step.any() and not any(name.startswith("actor") for name in trpo._ownership.state_dict())
    assert [
        group.optimizer for group in trpo._ownership.groups if next(trpo.actor.parameters()) in set(group.parameters)
    ] == [None]


def test_trpo_tries_only_finite_steps_when_there_is_no_gradient(monkeypatch):
    seen, real = [], distributions.kl_divergence
    monkeypatch.setattr(distributions, "kl_divergence", lambda old, new: seen.append(new.logits) or real(old, new))
    actor_after(lambda rows: rows._replace(valid=rows.valid & False))
    assert len(seen) > 2 and torch.stack(seen).isfinite().all()


def test_trpo_averages_each_gradient_over_the_learners_once(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "alf_lite.algorithms.on_policy.trpo.mean_over_learners", lambda own: calls.append(own.requires_grad) or own
    )
    actor_after(cg_iterations=1)
    assert calls == [False] * 3


def test_trpos_line_search_weighs_advantages_by_the_ratio(monkeypatch):
    means, mean = [], algorithms.on_policy.trpo.batch_mean
    monkeypatch.setattr(
        algorithms.on_policy.trpo, "batch_mean", lambda values, valid: means.append(values) or mean(values, valid)
    )
    actor_after()
    assert means[0].abs().max() > 0.5  # The ratio starts at 1, where its log would be 0.


@pytest.mark.parametrize("can_read", [True, False])
def test_trpo_reports_the_divergence_of_the_step_that_it_kept(can_read, monkeypatch):
    scripted, real = iter([9.0, 0.007, *[0.002] * 20]), distributions.kl_divergence

    def divergence(*both):
        return real(*both) if torch.is_grad_enabled() else torch.full((5, 4), next(scripted))

    monkeypatch.setattr(distributions, "kl_divergence", divergence)
    monkeypatch.setattr("alf_lite.ops.devices.is_free_to_read", lambda tensor: can_read)
    monkeypatch.setattr("alf_lite.summary.scalar", (reported := {}).__setitem__)
    actor_after()
    assert reported["trpo/kl"].item() == pytest.approx(0.007)
