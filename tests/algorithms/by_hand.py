"""What the tests of whole losses share: a batch that crosses terminations and truncations, and the comparison.

The references are the papers' equations as plain loops. They take only the networks' raw outputs from the package.
"""

import functools

import gin
import torch
import torch.distributions as td
from gymnasium import spaces
from torch.testing import assert_close

from alf_lite import optimizers
from alf_lite.data_structures import BatchInfo
from alf_lite.ops.losses import reduce_losses
from alf_lite.training.loop import loop_of
from tests.building import build, collected, world

GAMMA, LAMBDA, RATE, ROWS = 0.9, 0.8, 0.1, 9
# Half its range is 2 and 0.5.
LOW, HIGH = torch.tensor([1.0, -0.5]), torch.tensor([5.0, 0.5])
CENTER, RADIUS = (LOW + HIGH) / 2, (HIGH - LOW) / 2
BOX = spaces.Box(LOW.numpy(), HIGH.numpy())
NOISE, WEIGHTS = torch.tensor([0.7, -3.0]), torch.tensor([0.25, 1.0])
CLOSE = {"atol": 2e-5, "rtol": 2e-4}


def shake(algorithm, size):
    for parameter in algorithm.parameters():
        parameter.data += size * torch.randn(parameter.shape)


def prepared(kind, action_space=None, drift=0.3, config=None, **options):
    """An algorithm and its batch. The weights have moved since it acted, and differ from those of any target."""
    gin.parse_config("EncodingNetwork.fc_layer_params = (5,)\nCriticNetwork.joint_fc_layer_params = (5,)")
    gin.parse_config("EncodingNetwork.activation = 'tanh'\nCriticNetwork.activation = 'tanh'")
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


def check(algorithm, batch, expected, rates=None):
    """``expected`` has, for each loss's name, its value and the module that it should move.

    ``rates`` has the share of the learning rate for each parameter that does not get all of it.
    """
    moved = {}
    for loss, module in expected.values():
        own = [each for each in getattr(module, "parameters", lambda m=module: [m])() if each.requires_grad]
        gradients = torch.autograd.grad(loss, own, retain_graph=True, materialize_grads=True)
        for each, gradient in zip(own, gradients, strict=True):
            moved[each] = each.detach() - RATE * (rates or {}).get(each, 1) * gradient
    still = {each: each.clone() for each in algorithm.parameters() if each.requires_grad and each not in moved}
    _, loss_info = loop_of(algorithm).learner.learn(batch)
    found = {name: loss for name, loss in reduce_losses(batch, loss_info, algorithm.bootstrap_rows).items() if loss}
    assert_close(found, {name: loss for name, (loss, _) in expected.items()}, **CLOSE)
    assert_close([*moved, *still], [*moved.values(), *still.values()], **CLOSE)
    return loss_info


def ready(algorithm, rows):
    loop_of(algorithm).build()
    return algorithm.preprocess_experience(rows)


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors])


def n_step(rows, t, b, n, bonus=None):
    """The discounted rewards, the factor of the value that follows them, and that value's row.

    Each state that lies between the two rows also pays its ``bonus``.
    """
    taken = list(to_the_end(rows, t, b))[:n]
    after = taken[-1] + 1
    reward = sum(GAMMA ** (k - t) * rows.reward[k + 1, b] for k in taken)
    if bonus is not None:
        reward = reward + sum(GAMMA ** (k - t) * bonus[k, b].detach() for k in taken[1:])
    return reward, GAMMA ** len(taken) * rows.discount[after, b], (after, b)


def check_replayed(algorithm, rows, n, losses, errors, followed, rates=None):
    """``losses`` holds each one's term by step. ``followed`` pairs each target with its source, if it should move."""
    batch = ready(algorithm, rows)._replace(batch_info=BatchInfo(importance_weights=WEIGHTS))
    before = {target: flat(target.parameters()) for target in followed}
    weighted = {
        name: (mean(WEIGHTS[b] * terms[t, b] for t, b in steps(rows, n)), module)
        for name, (terms, module) in losses.items()
    }
    priority = check(algorithm, batch, weighted, rates).priority
    expected = [mean(abs(error) for (_, b), error in errors.items() if b == column) for column in range(2)]
    assert_close(priority, torch.stack(expected), **CLOSE)
    for target, source in followed.items():
        moved = before[target] if source is None else 0.7 * before[target] + 0.3 * flat(source.parameters())
        assert_close(flat(target.parameters()), moved, **CLOSE)


TD = {"gamma": GAMMA, "target_update_tau": 0.3}
