"""The batched searches, against one tree or one Gaussian worked out with plain loops."""

import math

import pytest
import torch
from torch.testing import assert_close

from alf_lite.algorithms.model_based.latent import TwoHot
from alf_lite.algorithms.model_based.muzero import GumbelSearch, Node
from alf_lite.algorithms.model_based.tdmpc2 import Plan, mppi
from alf_lite.ops.distributions import MASKED_LOGIT

ACTIONS, STATES = 4, 50


class Plain:
    """A node of the paper's search, which holds the visits and the summed returns of each action."""

    def __init__(self, node):
        self.node, self.children, self.visits, self.returns = node, {}, torch.zeros(ACTIONS), torch.zeros(ACTIONS)

    def completed(self):
        prior, seen = self.node.logits.double().softmax(0), list(self.children)
        q = {action: self.returns[action] / self.visits[action] for action in seen}
        average = sum(prior[each] * q[each] for each in seen) / sum(prior[each] for each in seen) if seen else 0
        mixed = (self.node.value + self.visits.sum() * average) / (1 + self.visits.sum())
        return torch.tensor([float(q.get(action, mixed)) for action in range(ACTIONS)])

    def improved(self):
        q = self.completed()
        return self.node.logits + 0.1 * (50 + self.visits.max()) * (q - q.min()) / max(q.max() - q.min(), 1e-6)

    def simulate(self, expand, action=None):
        if action is None:
            action = int((self.improved().softmax(0) - self.visits / (1 + self.visits.sum())).argmax())
        if action in self.children:
            value = self.children[action].simulate(expand)
        else:
            self.children[action] = Plain(expand(self.node.latent, action))
            value = self.children[action].node.value
        total = self.children[action].node.reward + self.children[action].node.discount * value
        self.visits[action] += 1
        self.returns[action] += total
        return total


# For each number of actions that take part in 12 simulations: how many are left in each round of one visit each.
ROUNDS = {1: [1] * 12, 2: [2] * 6, 3: [3, 3, 2, 2, 2], 4: [4, 2, 2, 2, 2]}


def test_the_actions_are_halved_in_phases_of_equal_length():
    assert GumbelSearch(24, 8).schedule[:, 8].tolist() == [0] * 8 + [1] * 4 + [2] * 4 + [3, 3, 4, 4, 5, 5, 6, 6]


@pytest.mark.parametrize(("considered", "spread"), [(2, 3.0), (2, 0.5), (4, 3.0)])
def test_each_tree_of_a_batch_grows_as_it_would_alone(considered, spread):
    tables = spread * torch.randn(STATES, ACTIONS), torch.randn(STATES), torch.randn(STATES)
    tables += (0.9 * torch.randint(-1, 2, (STATES,)),)
    following = torch.randint(STATES, (STATES, ACTIONS))

    def node(state):
        return Node(state[..., None].float(), *(table[state] for table in tables))

    def expand(latent, action):
        return node(following[latent[..., 0].long(), action])

    allowed, gumbel = torch.arange(ACTIONS) <= (torch.arange(16) % 4)[:, None], torch.randn(16, ACTIONS)
    roots = node(torch.arange(16))
    roots = roots._replace(logits=roots.logits.masked_fill(~allowed.flip(1), MASKED_LOGIT))
    found = GumbelSearch(12, considered)(roots, expand, gumbel)
    for index in range(16):
        root = Plain(Node(*(each[index] for each in roots)))
        left = allowed.flip(1)[index].nonzero()[:, 0].tolist()
        for count in ROUNDS[min(len(left), considered)]:
            waiting, left = left, []
            for _ in range(count):
                left.append(max(waiting, key=lambda each: (gumbel[index] + root.improved())[each]))
                waiting.remove(left[-1])
                root.simulate(expand, left[-1])
        assert found.action[index] == max(left, key=lambda each: (gumbel[index] + root.improved())[each])
        assert_close(found.logits[index], root.improved(), atol=1e-3, rtol=1e-4)
        assert_close(found.value[index], root.improved().softmax(0) @ root.completed(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("shift", [0, -3, 3])
def test_mppi_fits_a_gaussian_to_the_best_sequences_of_each_environment(shift):
    goals, start, proposals, noise = (
        torch.rand(3, 2, 1, 1),
        torch.rand(3, 2, 1),
        torch.rand(3, 2, 2, 1),
        torch.randn(2, 3, 2, 9, 1),
    )
    goals, noise = goals + shift, noise + shift
    found = mppi(lambda actions: -(actions - goals).abs().sum((0, 3)), start, proposals, noise, 4, 2.0)
    for b in range(2):
        mean, std = start[:, b, 0], 2.0
        for draws in noise[:, :, b, :, 0]:
            candidates = [*proposals[:, b, :, 0].T, *((mean + std * each).clamp(-1, 1) for each in draws.T)]
            scored = [(-float((each - goals[:, b, 0, 0]).abs().sum()), each) for each in candidates]
            best = [(math.exp(2 * score), each) for score, each in sorted(scored, key=lambda pair: -pair[0])[:4]]
            total = sum(weight for weight, _ in best)
            mean = sum(weight * each for weight, each in best) / total
            std = (sum(weight * (each - mean) ** 2 for weight, each in best) / total).sqrt().clamp(min=0.05)
        assert_close([each[:, b, 0] for each in found[:2]], [mean, std])
        assert_close(found.elites[:, b, :, 0].T, torch.stack([each for _, each in best]))
        assert found.logits[b].exp().tolist() == pytest.approx([weight for weight, _ in best], rel=1e-4)


def test_each_environment_draws_a_whole_elite_by_its_weight():
    weights, count = torch.tensor([0.6, 0.3, 0.1]), 4000
    elites = torch.arange(3.0)[:, None].expand(2, count, 3, 2)
    drawn = Plan((), (), elites, (5 + weights.log()).expand(count, 3)).drawn_elite()
    assert drawn.shape == (2, count, 2) and (drawn == drawn[:1, :, :1]).all()
    assert_close(drawn[0, :, 0].long().bincount() / count, weights, atol=0.03, rtol=0)


@pytest.mark.parametrize(("target", "learned"), [(-37.5, -37.5), (0.0, 0.0), (0.3, 0.3), (1e9, math.expm1(10))])
def test_the_best_logits_for_a_number_give_that_number_back(target, learned):
    numbers, logits = TwoHot(31), torch.zeros(31, requires_grad=True)
    numbers.loss(logits, torch.tensor(target)).backward()
    best = (1 / 31 - logits.grad).clamp(min=1e-12).log()
    assert numbers.number(best).item() == pytest.approx(learned, rel=1e-4, abs=1e-4)
