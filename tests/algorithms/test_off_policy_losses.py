"""The whole loss, the step, the priorities and the targets of each replay algorithm, against its equations."""

import math

import gin
import pytest
import torch
import torch.distributions as td
from gymnasium import spaces
from torch.testing import assert_close

from alf_lite import algorithms
from alf_lite.data.steps import BatchInfo
from tests.algorithms.by_hand import (
    BOX,
    CENTER,
    CLOSE,
    GAMMA,
    HIGH,
    LOW,
    NOISE,
    RADIUS,
    ROWS,
    WEIGHTS,
    check,
    flat,
    mean,
    prepared,
    ready,
    steps,
    to_the_end,
)


@pytest.fixture
def fixed_noise(monkeypatch):
    def fix():
        monkeypatch.setattr(torch, "randn", lambda shape, **_: NOISE.expand(shape))
        monkeypatch.setattr(torch, "randn_like", lambda like: NOISE.expand_as(like))

    return fix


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
