"""The whole loss of TD-MPC2 and of MuZero, against their equations; and what their searches are given."""

import math

import pytest
import torch
import torch.distributions as td
from gymnasium import spaces
from torch import nn
from torch.testing import assert_close

from alf_lite import UserError, algorithms, networks
from alf_lite.algorithms.model_based.muzero import MuZeroTargets
from alf_lite.algorithms.model_based.tdmpc2 import Plan, TdMpc2Info
from tests.algorithms.by_hand import (
    BOX,
    CENTER,
    CLOSE,
    GAMMA,
    NOISE,
    RADIUS,
    TD,
    check_replayed,
    mean,
    prepared,
    steps,
    to_the_end,
)
from tests.building import REPLAY, build, first_prediction, with_adam, world

SMALL = {"horizon": 2, "latent_size": 16, "hidden_layers": (5,), "num_bins": 21, "config": REPLAY}
PLANNER = {"num_samples": 6, "num_policy_samples": 2, "num_elites": 3, "num_planning_iterations": 2}


def number(logits):
    """The bins are at -10, -9, ... 10 in symlog."""
    place = sum(share * (index - 10) for index, share in enumerate(logits.softmax(-1)))
    return place.exp() - 1 if place > 0 else 1 - (-place).exp()


def two_hot_loss(logits, target):
    place = math.copysign(math.log(1 + abs(float(target))), float(target)) + 10
    below, log_p = math.floor(place), logits.log_softmax(-1)
    return -(below + 1 - place) * log_p[below] - (place - below) * log_p[below + 1]


def standard(features):
    return (features - features.mean()) / (features.var(correction=0) + 1e-5).sqrt()


def embedded(algorithm, observation):
    return standard(algorithm.embedding(algorithm.encoder(observation[None])[0][0]))


def sim_norm(features):
    return torch.cat([group.softmax(0) for group in features.split(8)])


def policy_of(tdmpc, latent):
    loc, raw = tdmpc.actor(latent)
    return td.Normal(loc, (-4 + 6 * raw.tanh()).exp())


def q_of(critics, latent, action):
    return [number(each.heads(latent, action)[0]) for each in critics.members]


@pytest.mark.parametrize("version", [2, 3])
def test_tdmpc2(version, fixed_noise):
    options = {"step_decay": 0.7, "entropy_regularization": 0.2, **SMALL, **PLANNER, **TD}
    options["config"] = {**REPLAY, "model_version": version}
    tdmpc, rows = prepared(algorithms.TdMpc2Algorithm, BOX, drift=0.1, **options)
    tdmpc.actor.output.weight.data[2:] *= 0.1
    tdmpc.scale.fill_(2)
    fixed_noise()
    model, actor, errors = {}, {}, {}
    for t, b in steps(rows, 2):
        latent, model[t, b], actor[t, b], errors[t, b] = sim_norm(embedded(tdmpc, rows.observation[t, b])), 0, 0, 0
        for k in range(3):
            if rows.step_type[t + k, b] == 2:
                break
            policy = policy_of(tdmpc, latent.detach())
            raw = policy.loc + policy.scale * NOISE
            after_tanh = -(policy.log_prob(raw) - (1 - raw.tanh() ** 2).log()).sum()
            entropy = -2 * policy.log_prob(raw).sum() if version == 3 else after_tanh
            actor[t, b] -= 0.7**k * (mean(q_of(tdmpc.critics, latent.detach(), raw.tanh())) / 2 + 0.2 * entropy) / 3
            if k == 2:
                break
            action, after = (rows.action[t + k, b] - CENTER) / RADIUS, (t + k + 1, b)
            with torch.no_grad():
                seen = sim_norm(embedded(tdmpc, rows.observation[after]))
                own = (policy_of(tdmpc, seen).loc + policy_of(tdmpc, seen).scale * NOISE).tanh()
                target = rows.reward[after] + GAMMA * rows.discount[after] * min(
                    q_of(tdmpc.target_critics.network, seen, own)
                )
            value = 0.1 * mean(two_hot_loss(each.heads(latent, action)[0], target) for each in tdmpc.critics.members)
            reward, goes_on = tdmpc.outcome(latent, action)
            latent = sim_norm(standard(tdmpc.dynamics(latent, action)[0]))
            ending = -td.Bernoulli(logits=goes_on[0]).log_prob(rows.discount[after])
            total = 20 * mean((latent - seen) ** 2) + 0.1 * two_hot_loss(reward, rows.reward[after]) + value + ending
            model[t, b], errors[t, b] = model[t, b] + 0.7**k * total / 2, errors[t, b] + 0.7**k * value / 2
    parts = nn.ModuleList([tdmpc.encoder, tdmpc.embedding, tdmpc.dynamics, tdmpc.outcome, tdmpc.critics])
    losses = {"loss": (model, parts), "actor": (actor, tdmpc.actor)}
    rates = dict.fromkeys(parts[:2].parameters(), 0.3 if version == 3 else 1)
    check_replayed(tdmpc, rows, 2, losses, errors, {tdmpc.target_critics: tdmpc.critics}, rates)


@pytest.mark.parametrize(("unit", "spread"), [(1.0, 89.0), (0.001, 1.0)])
def test_tdmpc2_scales_values_by_their_middle_nine_tenths_and_never_up(unit, spread):
    tdmpc, rows = prepared(algorithms.TdMpc2Algorithm, BOX, **SMALL, **PLANNER)
    values = unit * torch.stack([torch.randperm(100).view(50, 2), torch.zeros(50, 2)])
    tdmpc.after_update(rows, TdMpc2Info({}, values, ()))
    assert tdmpc.scale.item() == pytest.approx(0.99 + 0.01 * spread)


@torch.no_grad()
def test_tdmpc2_plans_on_its_models_return_from_the_rest_of_its_last_plan():
    tdmpc, rows = prepared(algorithms.TdMpc2Algorithm, BOX, drift=0.1, **SMALL, **PLANNER, **TD)
    given, (plan, worse, center, before) = {}, torch.rand(4, 2, 2, 2)
    found = Plan(center, center / 10, torch.stack([plan, worse], 2), torch.tensor([[1.0, 0.0]] * 2))
    tdmpc._planner = lambda *arguments: (given.update(enumerate(arguments)), found)[1]
    step = tdmpc.predict_step(
        rows._replace(step_type=rows.step_type[0], observation=rows.observation[0]).time_step(), before, 0
    )
    score, start, proposals, noise = given.values()
    assert_close(start, torch.stack([before[:, 1], torch.zeros(2, 2)]))
    assert_close((step.output, step.state), (CENTER + RADIUS * plan[0], center.transpose(0, 1)))
    assert_close(step.info["plan"]["actions"], CENTER + RADIUS * plan.transpose(0, 1))
    assert noise.shape == (2, 2, 1, 6, 2)
    first = latent = sim_norm(embedded(tdmpc, rows.observation[0, 1]))
    total, factor = 0, 1
    for k in range(2):
        policy = policy_of(tdmpc, latent)
        action = (policy.loc + policy.scale * tdmpc.steady_noise[0, k, 0, 1]).tanh()
        assert_close(proposals[k, 1, 1], action, **CLOSE)
        reward, goes_on = tdmpc.outcome(latent, action)
        total, factor = total + factor * number(reward), factor * GAMMA * goes_on[0].sigmoid()
        latent = sim_norm(standard(tdmpc.dynamics(latent, action)[0]))
    total += factor * mean(q_of(tdmpc.critics, latent, policy_of(tdmpc, latent).loc.tanh()))
    assert_close(score(proposals)[1, 1], total, **CLOSE)
    assert_close(step.info["plan"]["rewards"][1, 0], number(tdmpc.outcome(first, plan[0, 1])[0]), **CLOSE)
    assert_close(step.info["value"][1], mean(q_of(tdmpc.critics, first, plan[0, 1])), **CLOSE)


@pytest.mark.parametrize(("version", "greedy", "exploring"), [(3, 0.2, 0.65), (2, 0.1, 0.45)])
def test_tdmpc2_explores_around_a_drawn_elite_with_its_plans_deviation(version, greedy, exploring, fixed_noise):
    options = {**SMALL, **PLANNER, "config": {**REPLAY, "model_version": version}}
    tdmpc, rows = prepared(algorithms.TdMpc2Algorithm, BOX, **options)
    center, std, *elites = (torch.tensor([first, 0.9])[:, None, None].expand(2, 2, 2) for first in (0.1, 0.5, 0.2, 0.3))
    tdmpc._planner = lambda *_: Plan(center, std, torch.stack(elites, 2), torch.tensor([[-99.0, 0.0]] * 2))
    fixed_noise()
    step = rows._replace(step_type=rows.step_type[0], observation=rows.observation[0]).time_step(), torch.zeros(2, 2, 2)
    for action in (tdmpc.rollout_step(*step).output, tdmpc.predict_step(*step, 1.0).output):
        assert_close(action[0], CENTER + RADIUS * torch.tensor([exploring, -1]))
    assert_close(tdmpc.predict_step(*step, 0.0).output[0], CENTER + RADIUS * greedy)


def muzero_step(muzero, latent, action):
    change, reward, discount = muzero.dynamics(latent, 4 * torch.eye(3)[action])
    return standard(latent + change), reward, discount


@pytest.mark.parametrize("n", [0, 1, 3])
def test_muzero(n):
    options = {"n_step": n, "value_weight": 0.3, "consistency_weight": 2, "reanalyse_share": 0, "gamma": GAMMA, **SMALL}
    muzero, rows = prepared(algorithms.MuZeroAlgorithm, spaces.Discrete(3, start=2), num_simulations=2, **options)
    found = MuZeroTargets(torch.randn(9, 2, 3), 3 * torch.randn(9, 2))
    rows = rows._replace(rollout_info=found, discount=rows.discount * torch.tensor([1, -1]))
    losses, errors = {}, {}
    for t, b in steps(rows, 2 + n):
        latent, losses[t, b], errors[t, b] = embedded(muzero, rows.observation[t, b]), 0, 0
        for row in [*to_the_end(rows, t, b), 8][:3]:
            if rows.step_type[t : row + 1, b].max() == 2:
                break
            target = found.value[row, b]
            if n:
                taken = list(to_the_end(rows, row, b))[:n]
                target = found.value[taken[-1] + 1, b]
                for k in reversed(taken):
                    target = rows.reward[k + 1, b] + GAMMA * rows.discount[k + 1, b] * target
            logits, value = muzero.prediction(latent)
            errors[t, b] += 0.3 * two_hot_loss(value, target) / 3
            losses[t, b] -= (found.logits[row, b].softmax(0) * logits.log_softmax(0)).sum() / 3
            if row < t + 2:
                latent, reward, discount = muzero_step(muzero, latent, rows.action[row, b] - 2)
                distance = mean((latent - embedded(muzero, rows.observation[row + 1, b]).detach()) ** 2)
                ending = -discount.log_softmax(0)[int(rows.discount[row + 1, b]) + 1]
                losses[t, b] += (two_hot_loss(reward, rows.reward[row + 1, b]) + ending + 2 * distance) / 2
                latent = 0.5 * latent + 0.5 * latent.detach()
        losses[t, b] += errors[t, b]
    check_replayed(muzero, rows, 2 + n, {"loss": (losses, muzero)}, errors, {})


@torch.no_grad()
def test_muzero_searches_its_model_from_a_prior_that_is_partly_uniform():
    muzero, rows = prepared(algorithms.MuZeroAlgorithm, uniform_share=0.3, gamma=GAMMA, **SMALL)
    given = []
    muzero.tree_search.register_forward_pre_hook(lambda _, arguments: given.append(arguments))
    muzero.search(rows.observation[0], 2, 0.0)
    muzero.search(rows.observation[0, :1].expand(4000, 3), 4000, 1.0)
    (root, expand, calm), (_, _, gumbel) = given
    assert not calm.any() and (gumbel.mean(), gumbel.std()) == pytest.approx((0.577, 1.283), abs=0.05)
    latent = embedded(muzero, rows.observation[0, 1])
    logits, value = muzero.prediction(latent)
    assert_close((root.logits[1].exp(), root.value[1]), (0.7 * logits.softmax(0) + 0.1, number(value)), **CLOSE)
    latent, reward, discount = muzero_step(muzero, latent, 2)
    (logits, value), (back, _, on) = muzero.prediction(latent), discount.softmax(0)
    expected = [latent, logits, number(value), number(reward), GAMMA * (on - back)]
    assert_close([each[1] for each in expand(root.latent, torch.tensor([0, 2]))], expected, **CLOSE)


def test_muzero_reanalyses_its_share_of_a_batch_with_the_present_model():
    muzero, rows = prepared(algorithms.MuZeroAlgorithm, reanalyse_share=0.5, num_simulations=4, **SMALL)
    targets, fresh = muzero.preprocess_experience(rows).rollout_info, muzero.search(rows.observation[:, 0], 9, 0.0)
    for new, old, searched in zip(targets, rows.rollout_info, fresh[1:], strict=True):
        assert_close((new[:, 0], new[:, 1]), (searched, old[:, 1]))
        assert not torch.allclose(new[:, 0], old[:, 0])


def test_muzero_plays_in_the_actions_own_numbers():
    muzero, _ = prepared(algorithms.MuZeroAlgorithm, spaces.Discrete(3, start=2), num_simulations=3, **SMALL)
    step = first_prediction(muzero)
    assert step.output.equal(step.info["action_distribution"].logits.argmax(-1) + 2)


@pytest.mark.parametrize(
    ("kind", "task", "options", "config", "message"),
    [
        ("TdMpc2", "Aim", {"latent_size": 12}, {}, "8 divides"),
        ("TdMpc2", "Aim", {"num_elites": 73}, {}, "no more elites"),
        (
            "TdMpc2",
            "Aim",
            {"encoder_ctor": lambda spec: networks.EncodingNetwork(spec, lstm_hidden_size=4)},
            {},
            "recurrent state",
        ),
        ("MuZero", "Bandit", {"reanalyse_share": 0.5}, {"dataset": "data"}, "must be 1"),
        ("MuZero", "Bandit", {"reanalyse_share": 0.5}, {"demonstrations": "data"}, "must be 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(kind, task, options, config, message):
    with pytest.raises(UserError, match=message):
        build(with_adam(getattr(algorithms, f"{kind}Algorithm"), **options), world(task), **config).train_iter()
