"""The whole loss, the step, the priorities and the targets of each replay algorithm, against its equations."""

import functools
import math

import gin
import pytest
import torch
import torch.distributions as td
from gymnasium import spaces

from alf_lite import UserError, algorithms, networks
from alf_lite.networks.layers import BatchRenorm
from tests.algorithms.by_hand import (
    BOX,
    CENTER,
    GAMMA,
    HIGH,
    LOW,
    NOISE,
    RADIUS,
    ROWS,
    TD,
    check,
    check_replayed,
    mean,
    n_step,
    prepared,
    ready,
    steps,
)
from tests.building import build, collected, with_adam, world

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


@pytest.mark.parametrize(("n", "entropy_reward"), [(1, True), (3, True), (2, True), (1, False), (3, False)])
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
        reward, factor, at = n_step(rows, t, b, n, entropy_reward * bonus)
        gear = rows.action["gear"][t, b] - 1 if "gear" in kinds else 0
        own = [each[t, b, gear] - reward - factor * later[at] for each in q]
        squares[t, b], errors[t, b] = sum(error**2 / 2 for error in own), own[0]
    losses = {
        "critic": (squares, sac.critics),
        "actor": (-expected_q(sac.critics) - bonus, sac.actor),
        "alpha": (sum(sac.log_alpha[i] * (entropy[i].detach() - wanted[i]) for i in range(2)), sac.log_alpha),
    }
    check_replayed(sac, rows, n, losses, errors, {sac.target_critics: sac.critics})


@pytest.mark.parametrize(("version", "steps_paid"), [(3, [1, 2, 3]), (2, [3])])
def test_sacs_target_holds_the_entropy_of_each_of_its_steps_unless_the_run_is_old(version, steps_paid):
    ctor = with_adam(algorithms.SacAlgorithm, n_step=3, gamma=0.5)
    sac = build(ctor, world("Counter", 1, {"rewards": (0.0,)}), model_version=version)
    for parameter in sac.parameters():  # Then the policy is uniform, the values are 0 and the temperature is 1.
        parameter.data.zero_()
    rows = collected(sac, 3, False, bootstrap=True).experience
    rows = rows._replace(step_type=torch.ones_like(rows.step_type), discount=torch.ones(4, 1))
    entropy = math.log(sac.action_spec.maximum + 1)
    state = sac.get_initial_train_state(1)
    assert sac.train_sequence(rows, state).target.item() == pytest.approx(sum(0.5**k * entropy for k in steps_paid))
    lost_life = rows._replace(discount=torch.tensor([[1.0], [1], [0], [1]]))
    assert sac.train_sequence(lost_life, state).target.item() == pytest.approx(0.5 * entropy * (version == 3))


def squashed_sample(algorithm, rows):
    """The action that the fixed noise gives, and its entropy in units of half the range."""
    policy = algorithm.actor(rows.observation)[0]
    normal = td.Normal(policy.loc.double(), policy.scale.double())
    raw = normal.loc + normal.scale * NOISE
    return CENTER + RADIUS * raw.tanh().float(), -(normal.log_prob(raw) + 2 * raw.cosh().log()).sum(-1).float()


def policy_losses(algorithm, value, entropy):
    actor = -value - algorithm.log_alpha[0].detach().exp() * entropy
    return {
        "actor": (actor, algorithm.actor),
        "alpha": (algorithm.log_alpha[0] * (entropy.detach() + 2), algorithm.log_alpha),
    }


@any_n
def test_tqc(n, fixed_noise):
    gin.parse_config("NormalProjectionNetwork.init_std = 0.1")
    options = {"n_step": n, "num_quantiles": 3, "dropped_quantiles": 1, "initial_log_alpha": -1.0, **TD}
    tqc, rows = prepared(algorithms.TqcAlgorithm, BOX, drift=0.1, **options)
    fixed_noise()
    action, entropy = squashed_sample(tqc, rows)

    def quantiles(critics, action):
        return [each((rows.observation, action))[0] for each in critics.members]

    later, q = torch.cat(quantiles(tqc.target_critics.network, action), -1), quantiles(tqc.critics, rows.action)
    terms, errors, sizes = {}, {}, []
    for t, b in steps(rows, n):
        reward, factor, at = n_step(rows, t, b, n, tqc.log_alpha[0].exp() * entropy)
        bonus = tqc.log_alpha[0].exp() * entropy[at]
        atoms = [(reward + factor * (atom + bonus)).detach() for atom in sorted(later[at])[:4]]
        pairs = [
            (tau, atom - own[t, b, i]) for own in q for i, tau in enumerate((1 / 6, 1 / 2, 5 / 6)) for atom in atoms
        ]
        terms[t, b] = mean(abs(tau - float(u < 0)) * (u**2 / 2 if abs(u) < 1 else abs(u) - 0.5) for tau, u in pairs)
        errors[t, b], sizes = q[0][t, b].mean() - mean(atoms), [*sizes, *(u for _, u in pairs)]
    assert min(sizes) < 0 and max(sizes) > 1 > min(map(abs, sizes))
    losses = policy_losses(tqc, torch.cat(quantiles(tqc.critics, action), -1).mean(-1), entropy)
    check_replayed(tqc, rows, n, {"critic": (terms, tqc.critics), **losses}, errors, {tqc.target_critics: tqc.critics})


@pytest.mark.parametrize(("n", "updates_before"), [(1, 0), (1, 2), (3, 2)])
def test_crossq(n, updates_before, fixed_noise):
    gin.parse_config("NormalProjectionNetwork.init_std = 0.1")
    crossq, rows = prepared(algorithms.CrossQAlgorithm, BOX, drift=0.1, n_step=n, gamma=GAMMA, initial_log_alpha=-1.0)
    crossq.set_extra_state(torch.tensor(updates_before))
    fixed_noise()
    action, entropy = squashed_sample(crossq, rows)
    # Both halves hold every row of the batch, the invalid ones too, which bootstrap from the row after them.
    places = [(t, b) for t in range(ROWS - n) for b in range(2)]
    ahead = [next((k for k in range(t + 1, t + n) if rows.step_type[k, b] == 2), t + n) for t, b in places]
    now, later = tuple(torch.tensor(places).T), (torch.tensor(ahead), torch.tensor(places)[:, 1])
    observations = torch.cat([rows.observation[now], rows.observation[later]])
    inputs = torch.cat([observations, (torch.cat([rows.action[now], action[later].detach()]) - CENTER) / RADIUS], 1)
    own = torch.cat([rows.observation, (action - CENTER) / RADIUS], -1)
    q, policy_q = [], []
    for critic in crossq.critics.members:
        batch, acting = inputs, own
        for layer in critic.joint.blocks:
            if isinstance(layer, BatchRenorm):
                center, variance = batch.mean(0), batch.var(0, correction=0)
                usual = (0.99 * layer.mean + 0.01 * center).detach(), (0.99 * layer.variance + 0.01 * variance).detach()
                batch = layer.weight * (batch - center) / (variance + 1e-3).sqrt() + layer.bias
                acting = layer.weight * (acting - usual[0]) / (usual[1] + 1e-3).sqrt() + layer.bias
            else:
                batch, acting = layer(batch), layer(acting)
        q.append(critic.value(batch).view(2, ROWS - n, 2)), policy_q.append(critic.value(acting)[..., 0])
    squares, errors = {}, {}
    for t, b in steps(rows, n):
        reward, factor, at = n_step(rows, t, b, n, crossq.log_alpha[0].exp() * entropy)
        value = min(each[1, t, b] for each in q) + crossq.log_alpha[0].exp() * entropy[at]
        differences = [each[0, t, b] - (reward + factor * value).detach() for each in q]
        squares[t, b], errors[t, b] = sum(each**2 / 2 for each in differences), differences[0]
    losses = policy_losses(crossq, torch.minimum(*policy_q), entropy) if updates_before == 2 else {}
    check_replayed(crossq, rows, n, {"critic": (squares, crossq.critics), **losses}, errors, {})
    assert crossq.get_extra_state() == updates_before + 1


def test_pqn():
    pqn, rows = prepared(algorithms.PqnAlgorithm, spaces.Discrete(3, start=-1), gamma=GAMMA, td_lambda=0.6, epsilon=1.0)
    q = pqn.q(rows.observation)[0]

    def target(t, b):
        best = q[t + 1, b].max().detach()
        goes_on = t + 1 < ROWS - 1 and rows.step_type[t + 1, b] != 2
        later = 0.6 * target(t + 1, b) + 0.4 * best if goes_on else best
        return rows.reward[t + 1, b] + GAMMA * rows.discount[t + 1, b] * later

    loss = mean((q[t, b, rows.action[t, b] + 1] - target(t, b)) ** 2 / 2 for t, b in steps(rows))
    check(pqn, ready(pqn, rows), {"loss": (loss, pqn.q)})


@pytest.mark.parametrize(
    ("kind", "task", "options", "message"),
    [
        ("Tqc", "Aim", {"num_quantiles": 3, "dropped_quantiles": 3}, "must be below num_quantiles"),
        (
            "CrossQ",
            "Aim",
            {"critic_network_ctor": functools.partial(networks.CriticNetwork, lstm_hidden_size=4)},
            "recurrent state",
        ),
        ("Pqn", "Bandit", {"n_step": 2}, "takes no num_atoms or n_step"),
        ("Pqn", "Bandit", {"num_atoms": 2}, "takes no num_atoms or n_step"),
    ],
)
def test_settings_that_an_algorithm_cannot_follow_are_refused(kind, task, options, message):
    with pytest.raises(UserError, match=message):
        build(with_adam(getattr(algorithms, f"{kind}Algorithm"), **options), world(task))
