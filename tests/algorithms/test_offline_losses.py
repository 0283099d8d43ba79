"""The whole loss of each offline algorithm, against its equations."""

import pytest
import torch
import torch.distributions as td
from gymnasium import spaces

from alf_lite import UserError, algorithms, networks
from tests.algorithms.by_hand import BOX, HIGH, LOW, RADIUS, TD, check_replayed, mean, n_step, prepared, steps
from tests.building import build, collected, first_prediction, with_adam, world

any_n = pytest.mark.parametrize("n", [1, 3])


@pytest.mark.parametrize(("n", "normalizes"), [(1, False), (3, False), (1, True)])
def test_iql(n, normalizes):
    options = {"expectile": 0.8, "inverse_temperature": 2, "max_weight": 1.2, "normalize_advantages": normalizes}
    iql, rows = prepared(algorithms.IqlAlgorithm, BOX, n_step=n, **options, **TD)
    gaps = iql.target_critics((rows.observation, rows.action))[0].amin(-1) - iql.value(rows.observation)[0]
    iql.value.value.bias.data += mean(gaps[at].item() for at in steps(rows, n))  # Now they have both signs.
    value, policy = iql.value(rows.observation)[0], iql.actor(rows.observation)[0]
    q, slow = (
        [each((rows.observation, rows.action))[0] for each in own.members]
        for own in (iql.critics, iql.target_critics.network)
    )
    critic, expectile, actor, errors, weights = {}, {}, {}, {}, []
    unit = mean((min(each[at] for each in slow) - value[at]) ** 2 for at in steps(rows, n)) ** 0.5 if normalizes else 1
    for t, b in steps(rows, n):
        reward, factor, at = n_step(rows, t, b, n)
        target = reward + factor * value[at].detach()
        critic[t, b], errors[t, b] = sum((each[t, b] - target) ** 2 for each in q), q[0][t, b] - target
        gap = min(each[t, b] for each in slow) - value[t, b]
        expectile[t, b] = abs(0.8 - float(gap < 0)) * gap**2
        weights.append(min((2 * gap / unit).exp().item(), 1.2))
        actor[t, b] = -weights[-1] * td.Normal(policy.loc[t, b], policy.scale[t, b]).log_prob(rows.action[t, b]).sum()
    assert min(weights) < 1 and max(weights) == 1.2
    losses = {"critic": (critic, iql.critics), "value": (expectile, iql.value), "actor": (actor, iql.actor)}
    check_replayed(iql, rows, n, losses, errors, {iql.target_critics: iql.critics})


def test_iql_acts_within_its_bounds_and_refuses_recurrent_state():
    iql = build(with_adam(algorithms.IqlAlgorithm), world("Track", 4, {"action_space": BOX}))
    iql.actor.projections[0].mean.bias.data += torch.tensor([9.0, -9.0])
    for action in (collected(iql, 1, False).experience.action[0], first_prediction(iql).output):
        assert action.tolist() == [[HIGH[0], LOW[1]]] * 4
    with pytest.raises(UserError, match="without recurrent state"):
        build(
            with_adam(
                algorithms.IqlAlgorithm, encoder_ctor=lambda spec: networks.EncodingNetwork(spec, lstm_hidden_size=4)
            ),
            world("Aim"),
        )


@any_n
def test_td3_bc(n):
    td3, rows = prepared(algorithms.Td3BcAlgorithm, BOX, n_step=n, q_weight=1.5, policy_delay=1, target_noise=0, **TD)
    seen, own = rows.observation, td3.actor(rows.observation)[0]
    later = [each((seen, td3.target_actor(seen)[0]))[0] for each in td3.target_critics.network.members]
    q, own_q = [each((seen, rows.action))[0] for each in td3.critics.members], td3.critics.members[0]((seen, own))[0]
    weight, critic, actor, errors = 1.5 / mean(abs(own_q[at].item()) for at in steps(rows, n)), {}, {}, {}
    for t, b in steps(rows, n):
        reward, factor, at = n_step(rows, t, b, n)
        target = reward + factor * min(each[at] for each in later)
        critic[t, b], errors[t, b] = sum((each[t, b] - target) ** 2 for each in q), q[0][t, b] - target
        actor[t, b] = -weight * own_q[t, b] + mean(((own[t, b] - rows.action[t, b]) / RADIUS) ** 2)
    followed = {td3.target_actor: td3.actor, td3.target_critics: td3.critics}
    check_replayed(td3, rows, n, {"critic": (critic, td3.critics), "actor": (actor, td3.actor)}, errors, followed)


@any_n
def test_cql(n):
    options = {"n_step": n, "conservatism": 0.6, "target_update_period": 1, **TD}
    cql, rows = prepared(algorithms.CqlAlgorithm, spaces.Discrete(3, start=2), **options)
    q, later, losses, errors = cql.q(rows.observation)[0], cql.target_q(rows.observation)[0], {}, {}
    for t, b in steps(rows, n):
        reward, factor, at = n_step(rows, t, b, n)
        taken = q[t, b, rows.action[t, b] - 2]
        error = errors[t, b] = taken - reward - factor * later[at][q[at].argmax()]
        losses[t, b] = (error**2 / 2 if abs(error) < 1 else abs(error) - 0.5) + 0.6 * (
            q[t, b].exp().sum().log() - taken
        )
    check_replayed(cql, rows, n, {"loss": (losses, cql.q)}, errors, {cql.target_q: cql.q})


def test_cql_does_not_count_actions_that_are_masked():
    cql = build(with_adam(algorithms.CqlAlgorithm), world("Masked", 4))
    for parameter in cql.q.parameters():
        parameter.data.zero_()
    rows = collected(cql, 1, False, bootstrap=True).experience
    allowed = rows.observation["action_mask"][:1].sum(-1)
    torch.testing.assert_close(cql.train_sequence(rows, ())[1], allowed.log())
    assert allowed.max() < cql.action_spec.maximum + 1
