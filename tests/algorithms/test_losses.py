"""Each algorithm's whole loss, and the step that it takes, against its paper's equations written out as plain loops.

The batch crosses terminations and truncations. The references take only the networks' raw outputs from the package.
"""

import functools
import math

import gin
import pytest
import torch
import torch.distributions as td
from gymnasium import spaces
from torch.testing import assert_close

from alf_lite import algorithms, optimizers
from alf_lite.algorithms.algorithm import engine_of
from alf_lite.data.steps import BatchInfo
from alf_lite.ops.losses import reduce_losses
from tests.building import build, collected, world

GAMMA, LAMBDA, RATE, ROWS = 0.9, 0.8, 0.1, 9
# Half its range is 2 and 0.5.
LOW, HIGH = torch.tensor([1.0, -0.5]), torch.tensor([5.0, 0.5])
CENTER, RADIUS = (LOW + HIGH) / 2, (HIGH - LOW) / 2
BOX = spaces.Box(LOW.numpy(), HIGH.numpy())
NOISE, WEIGHTS = torch.tensor([0.7, -3.0]), torch.tensor([0.25, 1.0])
CLOSE = {"atol": 2e-5, "rtol": 2e-4}


@pytest.fixture(autouse=True)
def _small_networks():
    gin.parse_config("EncodingNetwork.fc_layer_params = (5,)\nCriticNetwork.joint_fc_layer_params = (5,)")
    gin.parse_config("EncodingNetwork.activation = 'tanh'\nCriticNetwork.activation = 'tanh'")


@pytest.fixture
def fixed_noise(monkeypatch):
    def fix():
        monkeypatch.setattr(torch, "randn", lambda shape, **_: NOISE.expand(shape))
        monkeypatch.setattr(torch, "randn_like", lambda like: NOISE.expand_as(like))

    return fix


def shake(algorithm, size):
    for parameter in algorithm.parameters():
        parameter.data += size * torch.randn(parameter.shape)


def prepared(kind, action_space=None, drift=0.3, config=None, **options):
    """An algorithm and its batch. The weights have moved since it acted, and differ from those of any target."""
    env = world("Track", 2, [{"action_space": action_space, "ended": ended} for ended in (0, 1)])
    algorithm = build(functools.partial(kind, optimizer=optimizers.SGD(RATE), **options), env, **config or {})
    shake(algorithm, 0.5)
    rows = collected(algorithm, ROWS - 1, False, bootstrap=True).experience
    assert set(rows.discount[rows.is_last()].tolist()) == {0, 1} and rows.valid[-2].any()
    shake(algorithm, drift)
    return algorithm, rows


def steps(rows, bootstrap=1):
    return [(t, b) for t in range(ROWS - bootstrap) for b in range(2) if rows.step_type[t, b] != 2]


def to_the_end(rows, t, b):
    """The rows from ``t`` on whose actions were taken in the same episode, within the batch."""
    while t < ROWS - 1 and rows.step_type[t, b] != 2:
        yield t
        t += 1


def mean(terms):
    terms = list(terms)
    return sum(terms) / len(terms)


def standardised(values):
    center = mean(values.values())
    deviation = mean((value - center) ** 2 for value in values.values()) ** 0.5
    return {at: (value - center) / deviation for at, value in values.items()}


def policy_at(policy, at):
    """torch's own distribution with the same parameters."""
    if hasattr(policy, "logits"):
        return td.Categorical(logits=policy.logits[at])
    return td.Independent(td.Normal(policy.loc[at], policy.scale[at]), 1)


def td_error(rows, value, t, b):
    return (rows.reward[t + 1, b] + GAMMA * rows.discount[t + 1, b] * value[t + 1, b] - value[t, b]).detach()


def gae(rows, value):
    return {
        (t, b): sum((GAMMA * LAMBDA) ** (k - t) * td_error(rows, value, k, b) for k in to_the_end(rows, t, b))
        for t, b in steps(rows)
    }


def check(algorithm, batch, expected):
    """``expected`` has, for each loss's name, its value and the module that it should move."""
    moved = {}
    for loss, module in expected.values():
        own = [each for each in getattr(module, "parameters", lambda m=module: [m])() if each.requires_grad]
        gradients = torch.autograd.grad(loss, own, retain_graph=True, materialize_grads=True)
        moved |= {each: each.detach() - RATE * gradient for each, gradient in zip(own, gradients, strict=True)}
    still = {each: each.clone() for each in algorithm.parameters() if each.requires_grad and each not in moved}
    loss_info = engine_of(algorithm).learner.update(batch)
    found = {name: loss for name, loss in reduce_losses(batch, loss_info, algorithm.bootstrap_rows).items() if loss}
    assert_close(found, {name: loss for name, (loss, _) in expected.items()}, **CLOSE)
    assert_close([*moved, *still], [*moved.values(), *still.values()], **CLOSE)
    return loss_info


def ready(algorithm, rows):
    engine_of(algorithm).build()
    return algorithm.preprocess_experience(rows)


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
    pg, rows = prepared(algorithms.PolicyGradientAlgorithm, action_space, gamma=GAMMA, entropy_regularization=0.2)
    returns = {
        (t, b): sum(GAMMA ** (k - t) * rows.reward[k + 1, b] for k in to_the_end(rows, t, b)) for t, b in steps(rows)
    }
    policies = {at: policy_at(pg.actor(rows.observation)[0], at) for at in returns}
    weights = standardised(returns)
    loss = mean(-weights[at] * each.log_prob(rows.action[at]) - 0.2 * each.entropy() for at, each in policies.items())
    check(pg, ready(pg, rows), {"loss": (loss, pg)})


@either_action
def test_behaviour_cloning(action_space, monkeypatch):
    monkeypatch.setattr("alf_lite.engine.loop.source_for", lambda *_: None)  # The batch here stands for the file's.
    bc, rows = prepared(algorithms.BehaviorCloningAlgorithm, action_space, config={"dataset": "unread"})
    policy = bc.actor(rows.observation)[0]
    engine_of(bc).build()
    check(bc, rows, {"loss": (mean(-policy_at(policy, at).log_prob(rows.action[at]) for at in steps(rows)), bc)})


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors])


@pytest.mark.parametrize("max_kl", [0.01, 3.0])
def test_trpo(max_kl):
    options = {**ACTOR_CRITIC, "max_kl": max_kl, "cg_iterations": 50, "cg_damping": 0.03, "value_steps": 1}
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
    engine_of(trpo).build()
    engine_of(trpo).learner.update(rows)
    assert_close(flat(own) - start, step, atol=0.01 * step.abs().max().item(), rtol=0)
    assert_close(flat(values), expected, **CLOSE)


@pytest.mark.parametrize("max_kl", [1e-5, 1e-3, 10.0])
def test_trac_keeps_a_part_of_the_inner_step(max_kl):
    inner = functools.partial(algorithms.ActorCriticAlgorithm, **ACTOR_CRITIC)
    trac, rows = prepared(algorithms.TracAlgorithm, BOX, ac_algorithm_cls=inner, max_kl=max_kl)
    own, old = list(trac.parameters()), trac.inner.actor(rows.observation)[0]
    start, whole = flat(own).detach(), -RATE * flat(torch.autograd.grad(a2c_loss(trac.inner, rows), own))
    batch = ready(trac, rows)
    engine_of(trac).learner.update(batch)
    share, new = (flat(own) - start) @ whole / (whole @ whole), trac.inner.actor(rows.observation)[0]
    kl = mean(td.kl_divergence(policy_at(old, at), policy_at(new, at)) for at in steps(rows))
    assert_close(flat(own) - start, share * whole, **CLOSE)
    assert (
        share.item() == pytest.approx(1, abs=1e-4)
        if max_kl == 10
        else 0 < share < 1 and max_kl / 2.1 < kl < 1.05 * max_kl
    )


def n_step(rows, t, b, n):
    """The discounted rewards, the factor of the value that follows them, and that value's row."""
    taken = list(to_the_end(rows, t, b))[:n]
    after = taken[-1] + 1
    reward = sum(GAMMA ** (k - t) * rows.reward[k + 1, b] for k in taken)
    return reward, GAMMA ** len(taken) * rows.discount[after, b], (after, b)


def check_replayed(algorithm, rows, n, losses, errors, followed):
    """``losses`` holds each one's term by step. ``followed`` pairs each target with its source, if it should move."""
    batch = ready(algorithm, rows)._replace(batch_info=BatchInfo(importance_weights=WEIGHTS))
    before = {target: flat(target.parameters()) for target in followed}
    weighted = {
        name: (mean(WEIGHTS[b] * terms[t, b] for t, b in steps(rows, n)), module)
        for name, (terms, module) in losses.items()
    }
    priority = check(algorithm, batch, weighted).priority
    expected = [mean(abs(error) for (_, b), error in errors.items() if b == column) for column in range(2)]
    assert_close(priority, torch.stack(expected), **CLOSE)
    for target, source in followed.items():
        moved = before[target] if source is None else 0.7 * before[target] + 0.3 * flat(source.parameters())
        assert_close(flat(target.parameters()), moved, **CLOSE)


TD = {"gamma": GAMMA, "target_update_tau": 0.3}
any_n = pytest.mark.parametrize("n", [1, 3])


@any_n
@pytest.mark.parametrize("double", [False, True])
def test_dqn(n, double):
    options = {"n_step": n, "double": double, "target_update_period": 1, "epsilon": 1.0, **TD}
    dqn, rows = prepared(algorithms.DqnAlgorithm, spaces.Discrete(3, start=-1), **options)
    q, later = dqn.q(rows.observation)[0], dqn.target_q(rows.observation)[0]
    errors = {}
    for t, b in steps(rows, n):
        reward, factor, at = n_step(rows, t, b, n)
        errors[t, b] = (
            q[t, b, rows.action[t, b] + 1] - reward - factor * later[at][(q if double else later)[at].argmax()]
        )
    huber = {at: error**2 / 2 if abs(error) < 1 else abs(error) - 0.5 for at, error in errors.items()}
    assert min(huber.values()) < 0.5 < max(huber.values())
    check_replayed(dqn, rows, n, {"loss": (huber, dqn.q)}, errors, {dqn.target_q: dqn.q})


@any_n
def test_categorical_dqn(n):
    options = {"n_step": n, "num_atoms": 5, "value_range": (-1, 1.5), "target_update_period": 2, "dueling": True, **TD}
    dqn, rows = prepared(algorithms.DqnAlgorithm, epsilon=1.0, **options)
    atoms = torch.tensor([-1, -0.375, 0.25, 0.875, 1.5])
    online, later = (network(rows.observation)[0].softmax(-1) for network in (dqn.q, dqn.target_q))
    divergences = {}
    for t, b in steps(rows, n):
        reward, factor, at = n_step(rows, t, b, n)
        chances, moved = later[at][(online[at] @ atoms).argmax()], (reward + factor * atoms).clamp(-1, 1.5)
        # Equation 7 of Bellemare et al.
        target = [((1 - (moved - atom).abs() / 0.625).clamp(0, 1) * chances).sum() for atom in atoms]
        pairs = zip(target, online[t, b, rows.action[t, b]], strict=True)
        divergences[t, b] = sum(p * (p / q).log() for p, q in pairs if p > 0)
    check_replayed(dqn, rows, n, {"loss": (divergences, dqn.q)}, divergences, {dqn.target_q: None})


@any_n
@pytest.mark.parametrize(("kind", "updates_before"), [("Ddpg", 0), ("Td3", 0), ("Td3", 1)])
def test_ddpg_and_td3(n, kind, updates_before, fixed_noise):
    algorithm, rows = prepared(getattr(algorithms, f"{kind}Algorithm"), BOX, drift=0.8, n_step=n, **TD)
    targets = {algorithm.target_actor: algorithm.actor, algorithm.target_critics: algorithm.critics}
    for target in targets:
        target.set_extra_state(updates_before)
    fixed_noise()
    # TD3's noise is 0.2 times the draw, and at most 0.5, of half the range.
    noise = RADIUS * torch.tensor([0.14, -0.5]) * (kind == "Td3")
    action = torch.clamp(algorithm.target_actor(rows.observation)[0] + noise, LOW, HIGH)
    later = [each((rows.observation, action))[0] for each in algorithm.target_critics.network.members]
    q = [each((rows.observation, rows.action))[0] for each in algorithm.critics.members]
    assert len(q) == 1 + (kind == "Td3")
    squares, errors = {}, {}
    for t, b in steps(rows, n):
        reward, factor, at = n_step(rows, t, b, n)
        target = reward + factor * min(each[at] for each in later)
        squares[t, b], errors[t, b] = sum((each[t, b] - target) ** 2 for each in q), q[0][t, b] - target
    losses = {"critic": (squares, algorithm.critics)}
    if kind == "Ddpg" or updates_before:
        own = algorithm.critics.members[0]((rows.observation, algorithm.actor(rows.observation)[0]))[0]
        losses["actor"] = -own, algorithm.actor
    check_replayed(algorithm, rows, n, losses, errors, targets if "actor" in losses else dict.fromkeys(targets))


@pytest.mark.parametrize(("n", "entropy_reward"), [(1, True), (3, True), (1, False)])
@pytest.mark.parametrize("kinds", ["aim", "gear", "aim gear"])
def test_sac(n, entropy_reward, kinds, fixed_noise):
    gin.parse_config("NormalProjectionNetwork.init_std = 0.1")
    parts = {"aim": BOX, "gear": spaces.Discrete(3, start=1)}
    space = spaces.Dict({name: parts[name] for name in kinds.split()})
    options = {"n_step": n, "use_entropy_reward": entropy_reward, "initial_log_alpha": -1.0, **TD}
    sac, rows = prepared(algorithms.SacAlgorithm, space, drift=0.1, **options)
    fixed_noise()
    policy, alpha = sac.actor(rows.observation)[0], sac.log_alpha.detach().exp()
    aim, chances, entropy, wanted = (), torch.ones(ROWS, 2, 1), [torch.zeros(ROWS, 2)] * 2, [0, 0]
    if "aim" in kinds:
        normal = td.Normal(policy["aim"].loc.double(), policy["aim"].scale.double())
        unit = (raw := normal.loc + normal.scale * NOISE).tanh()
        aim, wanted[0] = CENTER + RADIUS * unit.float(), -2
        entropy[0] = -(normal.log_prob(raw) + 2 * raw.cosh().log()).sum(-1).float()
    if "gear" in kinds:
        chances, wanted[1] = policy["gear"].logits.softmax(-1), 0.3 * math.log(3)
        entropy[1] = -(chances * chances.log()).sum(-1)

    def values(critics, action):
        return [each((rows.observation, action))[0].reshape(ROWS, 2, -1) for each in critics.members]

    def expected_q(critics):
        return (chances * torch.minimum(*values(critics, aim))).sum(-1)

    bonus = alpha[0] * entropy[0] + alpha[1] * entropy[1]
    later, q = (
        (expected_q(sac.target_critics.network) + entropy_reward * bonus).detach(),
        values(sac.critics, rows.action.get("aim", ())),
    )
    squares, errors = {}, {}
    for t, b in steps(rows, n):
        reward, factor, at = n_step(rows, t, b, n)
        gear = rows.action["gear"][t, b] - 1 if "gear" in kinds else 0
        own = [each[t, b, gear] - reward - factor * later[at] for each in q]
        squares[t, b], errors[t, b] = sum(error**2 / 2 for error in own), own[0]
    losses = {
        "critic": (squares, sac.critics),
        "actor": (-expected_q(sac.critics) - bonus, sac.actor),
        "alpha": (sum(sac.log_alpha[i] * (entropy[i].detach() - wanted[i]) for i in range(2)), sac.log_alpha),
    }
    check_replayed(sac, rows, n, losses, errors, {sac.target_critics: sac.critics})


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
    engine_of(ars).build()
    engine_of(ars).learner.update(rows, ())
    assert_close(
        ars.weights, start + RATE / (2 * deviation) * sum((returns[k] - returns[k + 3]) * directions[k] for k in best)
    )
