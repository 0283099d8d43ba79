"""The whole loss and the step of each algorithm that learns from its own unrolls, against its equations."""

import functools
import math

import pytest
import torch
import torch.distributions as td
from torch.testing import assert_close

from alf_lite import algorithms, optimizers
from alf_lite.sources import BatchSource
from alf_lite.training.loop import loop_of
from tests.algorithms.by_hand import (
    BOX,
    CENTER,
    CLOSE,
    GAMMA,
    LAMBDA,
    RADIUS,
    RATE,
    check,
    flat,
    gae,
    mean,
    policy_at,
    prepared,
    ready,
    shake,
    standardised,
    steps,
    td_error,
    to_the_end,
)
from tests.building import build, collected, world

ACTOR_CRITIC = {"gamma": GAMMA, "td_lambda": LAMBDA, "td_loss_weight": 0.7, "entropy_regularization": 0.2}
either_action = pytest.mark.parametrize("action_space", [None, BOX], ids=["discrete", "continuous"])


def actor_critic_loss(algorithm, rows, policy_loss, target):
    policy, value = algorithm.actor(rows.observation)[0], algorithm.value(rows.observation)[0]
    return mean(
        policy_loss(policy_at(policy, at), at)
        + 0.7 * (value[at] - target[at]) ** 2
        - 0.2 * policy_at(policy, at).entropy()
        for at in steps(rows)
    )


def a2c_loss(a2c, rows, normalize=False):
    value = a2c.value(rows.observation)[0].detach()
    advantage = gae(rows, value)
    weight = standardised(advantage) if normalize else advantage
    target = {at: value[at] + advantage[at] for at in advantage}
    return actor_critic_loss(a2c, rows, lambda policy, at: -weight[at] * policy.log_prob(rows.action[at]), target)


@either_action
@pytest.mark.parametrize("normalize", [False, True])
def test_actor_critic(action_space, normalize):
    a2c, rows = prepared(algorithms.ActorCriticAlgorithm, action_space, normalize_advantages=normalize, **ACTOR_CRITIC)
    check(a2c, ready(a2c, rows), {"loss": (a2c_loss(a2c, rows, normalize), a2c)})


def ppo_loss(ppo, rows, old, advantage, target, clip=0.2, penalty=0.0):
    ratios = []

    def policy_loss(policy, at):
        ratio = (policy.log_prob(rows.action[at]) - policy_at(old, at).log_prob(rows.action[at])).exp()
        ratios.append(float(ratio.detach()))
        gain = min(ratio * advantage[at], min(max(ratio, 1 - clip), 1 + clip) * advantage[at])
        return -gain + penalty * td.kl_divergence(policy_at(old, at), policy)

    loss = actor_critic_loss(ppo, rows, policy_loss, target)
    assert min(ratios) < 0.8 and max(ratios) > 1.2
    return loss


@either_action
@pytest.mark.parametrize(("clip", "penalty"), [(0.2, 0.0), (None, 0.4)])
def test_ppo(action_space, clip, penalty):
    options = {"importance_ratio_clipping": clip, "kl_penalty": penalty, **ACTOR_CRITIC}
    ppo, rows = prepared(algorithms.PPOAlgorithm, action_space, drift=0, **options)
    old, value, batch = rows.rollout_info.action_distribution, ppo.value(rows.observation)[0].detach(), ready(ppo, rows)
    advantage = gae(rows, value)
    target = {at: value[at] + advantage[at] for at in advantage}
    shake(ppo, 0.2)
    ppo.kl_scale.fill_(0.5)
    loss = ppo_loss(ppo, rows, old, standardised(advantage), target, clip or math.inf, penalty / 2)
    check(ppo, batch, {"loss": (loss, ppo)})


@torch.no_grad()
def vtrace(algorithm, rows, normalize):
    """The weighted advantages and the targets, by equation 1 of Espeholt et al., with clips of 1.3 and 0.9."""
    policy, value = algorithm.actor(rows.observation)[0], algorithm.value(rows.observation)[0]
    behaviour = rows.rollout_info.action_distribution
    ratio = {
        at: (policy_at(policy, at).log_prob(rows.action[at]) - policy_at(behaviour, at).log_prob(rows.action[at])).exp()
        for at in steps(rows)
    }
    assert min(ratio.values()) < 0.9 and max(ratio.values()) > 1.3
    target = value.clone()
    for t, b in steps(rows):
        for k in to_the_end(rows, t, b):
            trace = math.prod(GAMMA * LAMBDA * min(ratio[i, b], 0.9) for i in range(t, k))
            target[t, b] += trace * min(ratio[k, b], 1.3) * td_error(rows, value, k, b)
    later = LAMBDA * target + (1 - LAMBDA) * value
    advantage = {
        (t, b): rows.reward[t + 1, b] + GAMMA * rows.discount[t + 1, b] * later[t + 1, b] - value[t, b]
        for t, b in steps(rows)
    }
    advantage = standardised(advantage) if normalize else advantage
    return policy, {at: min(ratio[at], 1.3) * advantage[at] for at in ratio}, target


@either_action
@pytest.mark.parametrize("normalize", [False, True])
def test_impala(action_space, normalize):
    options = {"rho_clip": 1.3, "c_clip": 0.9, "normalize_advantages": normalize, **ACTOR_CRITIC}
    impala, rows = prepared(algorithms.ImpalaAlgorithm, action_space, **options)
    _, advantage, target = vtrace(impala, rows, normalize)
    loss = actor_critic_loss(impala, rows, lambda policy, at: -advantage[at] * policy.log_prob(rows.action[at]), target)
    check(impala, ready(impala, rows), {"loss": (loss, impala)})


def test_asynchronous_ppo():
    appo, rows = prepared(algorithms.AsyncPPOAlgorithm, rho_clip=1.3, c_clip=0.9, **ACTOR_CRITIC)
    (start, advantage, target), batch = vtrace(appo, rows, True), ready(appo, rows)
    shake(appo, 0.3)
    check(appo, batch, {"loss": (ppo_loss(appo, rows, start, advantage, target), appo)})


@either_action
def test_policy_gradient(action_space):
    options = {"gamma": GAMMA, "entropy_regularization": 0.2, "config": {"complete_episodes": True}}
    pg, rows = prepared(algorithms.PolicyGradientAlgorithm, action_space, **options)
    returns = {
        (t, b): sum(GAMMA ** (k - t) * rows.reward[k + 1, b] for k in to_the_end(rows, t, b)) for t, b in steps(rows)
    }
    policies = {at: policy_at(pg.actor(rows.observation)[0], at) for at in returns}
    weights = standardised(returns)
    loss = mean(-weights[at] * each.log_prob(rows.action[at]) - 0.2 * each.entropy() for at, each in policies.items())
    check(pg, ready(pg, rows), {"loss": (loss, pg)})


@either_action
def test_behaviour_cloning(action_space, monkeypatch):
    monkeypatch.setattr("alf_lite.training.loop.source_for", BatchSource)  # The batch here stands for the file's.
    bc, rows = prepared(algorithms.BehaviorCloningAlgorithm, action_space, config={"dataset": "unread"})
    policy = bc.actor(rows.observation)[0]
    loop_of(bc).build()
    check(bc, rows, {"loss": (mean(-policy_at(policy, at).log_prob(rows.action[at]) for at in steps(rows)), bc)})


@pytest.mark.parametrize("max_kl", [0.01, 3.0])
def test_trpo(max_kl):
    options = {**ACTOR_CRITIC, "max_kl": max_kl, "cg_iterations": 50, "cg_damping": 0.03, "value_steps": 1}
    del options["td_loss_weight"]
    trpo, rows = prepared(algorithms.TrpoAlgorithm, BOX, drift=0, **options)
    own, value = list(trpo.actor.parameters()), trpo.value(rows.observation)[0]
    old, advantage = rows.rollout_info.action_distribution, gae(rows, value)

    def gain_and_kl(vector):
        parts = zip(trpo.actor.named_parameters(), vector.split([each.numel() for each in own]), strict=True)
        weights = {name: part.view_as(each) for (name, each), part in parts}
        policy, _ = torch.func.functional_call(trpo.actor, weights, rows.observation)
        pairs = {at: (policy_at(old, at), policy_at(policy, at)) for at in advantage}
        gain = mean(
            (new.log_prob(rows.action[at]) - before.log_prob(rows.action[at])).exp() * weight + 0.2 * new.entropy()
            for (at, (before, new)), weight in zip(pairs.items(), standardised(advantage).values(), strict=True)
        )
        return gain, mean(td.kl_divergence(*pair) for pair in pairs.values())

    start = flat(own).detach()
    curvature = torch.autograd.functional.hessian(lambda x: gain_and_kl(x)[1], start, vectorize=True)
    curvature += 0.03 * torch.eye(len(start))
    direction = torch.linalg.solve(curvature, torch.autograd.functional.jacobian(lambda x: gain_and_kl(x)[0], start))
    step = direction * (2 * max_kl / (direction @ curvature @ direction)).sqrt()
    while not ((found := gain_and_kl(start + step))[0] > gain_and_kl(start)[0] and found[1] <= max_kl):
        step *= 0.8
    value_loss = mean((value[at] - value[at].detach() - advantage[at]) ** 2 for at in advantage)
    values = list(trpo.value.parameters())
    expected = flat(values) - RATE * flat(torch.autograd.grad(value_loss, values))
    loop_of(trpo).build()
    loop_of(trpo).learner.learn(rows)
    assert_close(flat(own) - start, step, atol=0.01 * step.abs().max().item(), rtol=0)
    assert_close(flat(values), expected, **CLOSE)


@pytest.mark.parametrize("max_kl", [1e-5, 1e-3, 10.0])
def test_trac_keeps_a_part_of_the_inner_step(max_kl):
    inner = functools.partial(algorithms.ActorCriticAlgorithm, **ACTOR_CRITIC)
    trac, rows = prepared(algorithms.TracAlgorithm, BOX, ac_algorithm_cls=inner, max_kl=max_kl)
    own, old = list(trac.parameters()), trac.inner.actor(rows.observation)[0]
    start, whole = flat(own).detach(), -RATE * flat(torch.autograd.grad(a2c_loss(trac.inner, rows), own))
    batch = ready(trac, rows)
    loop_of(trac).learner.learn(batch)
    share, new = (flat(own) - start) @ whole / (whole @ whole), trac.inner.actor(rows.observation)[0]
    kl = mean(td.kl_divergence(policy_at(old, at), policy_at(new, at)) for at in steps(rows))
    assert_close(flat(own) - start, share * whole, **CLOSE)
    assert (
        share.item() == pytest.approx(1, abs=1e-4)
        if max_kl == 10
        else 0 < share < 1 and max_kl / 2.1 < kl < 1.05 * max_kl
    )


def features(part, inputs):
    return part.output(part.encoder(inputs)[0])


@pytest.mark.parametrize("kind", [algorithms.RNDAlgorithm, algorithms.ICMAlgorithm])
@pytest.mark.parametrize("mean_before", [0.0, 0.5])
def test_an_agent_with_curiosity(kind, mean_before):
    options = {"rl_algorithm_cls": functools.partial(algorithms.ActorCriticAlgorithm, **ACTOR_CRITIC)}
    options |= {"intrinsic_reward_coef": 0.3, "extrinsic_reward_coef": 2.0}
    small = functools.partial(kind, feature_size=3, **{"hidden_size": 4} if kind is algorithms.ICMAlgorithm else {})
    agent, rows = prepared(algorithms.Agent, BOX, intrinsic_reward_module=small, **options)
    module, now, following = agent.intrinsic_reward_module, rows.observation[:-1], rows.observation[1:]
    if kind is algorithms.RNDAlgorithm:
        loss = surprise = (
            (features(module.predictor, following) - features(module.target, following).detach()).square().mean(-1)
        )
    else:
        now, following = features(module.features, now), features(module.features, following)
        change = features(module.forward_model, (now.detach(), (rows.action[:-1] - CENTER) / RADIUS))
        surprise = (now.detach() + change - following.detach()).square().mean(-1)
        guess = policy_at(module.inverse_model((now, following - now))[0], ...)
        loss = 0.2 * surprise - 0.8 * guess.log_prob(rows.action[:-1])
    module.mean_surprise.fill_(mean_before)
    scale = mean(surprise[at] for at in steps(rows)).detach()
    scale = 0.95 * mean_before + 0.05 * scale if mean_before else scale
    reward = 2 * rows.reward
    for t, b in steps(rows):
        reward[t + 1, b] += 0.3 * surprise[t, b].detach() / scale
    expected = {
        "loss": (a2c_loss(agent.inner, rows._replace(reward=reward)), agent.inner),
        "intrinsic_reward_module": (mean(loss[at] for at in steps(rows)), module),
    }
    batch = ready(agent, rows)
    assert_close(batch.reward, reward, **CLOSE)
    check(agent, batch, expected)


def test_ars():
    options = {"noise": 0.25, "top_share": 0.6}
    env = world("Track", 6, [{"action_space": BOX, "ended": index} for index in range(6)])
    ars = build(
        functools.partial(algorithms.ArsAlgorithm, optimizer=optimizers.SGD(RATE), **options),
        env,
        complete_episodes=True,
    )
    shake(ars, 0.5)
    rows, start = collected(ars, 1, False, complete_episodes=True).experience, ars.weights.detach().clone()
    directions = ars._directions
    tried = [*(start + 0.25 * directions), *(start - 0.25 * directions)]
    assert_close(
        rows.action[0],
        torch.stack([CENTER + RADIUS * (x @ w) for x, w in zip(rows.observation[0], tried, strict=True)]),
    )
    returns = [sum(rows.reward[1 : 3 + b % 2, b].tolist()) for b in range(6)]
    best = sorted(range(3), key=lambda k: -max(returns[k], returns[k + 3]))[:2]
    used = [returns[k + side] for k in best for side in (0, 3)]
    deviation = mean((each - mean(used)) ** 2 for each in used) ** 0.5
    loop_of(ars).build()
    loop_of(ars).learner.learn(rows, ())
    assert_close(
        ars.weights, start + RATE / (2 * deviation) * sum((returns[k] - returns[k + 3]) * directions[k] for k in best)
    )


@pytest.mark.parametrize(("space", "standardises"), [(BOX, False), (None, True)])
def test_advantages_can_be_standardised_for_discrete_actions_alone(space, standardises):
    ppo, rows = prepared(algorithms.PPOAlgorithm, space, normalize_advantages="discrete")
    advantage = ready(ppo, rows).rollout_info.advantage[rows.valid]
    assert (abs(advantage.mean()) < 1e-5) == standardises
