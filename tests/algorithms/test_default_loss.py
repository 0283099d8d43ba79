"""The default agent's whole loss, against one that is worked out step by step from its weights in NumPy."""

import math

import numpy as np
import pytest
import torch

from alf_lite import BoundedTensorSpec, Experience, TensorSpec, nest
from alf_lite.algorithms import DefaultAgent
from alf_lite.algorithms.default.agent import StepInfo

GAMMA, SCALE, ALPHA, GAP_SHARE, NOISE, ATOMS = 0.9, 2.5, 0.3, 0.6, 0.7, np.linspace(-5, 5, 11)
CHOICE, SPEED = BoundedTensorSpec((), "int64", 1, 3), BoundedTensorSpec((1,), "float32", 0, 4)
# A column for each case: three whole steps, a termination, a truncation, and a random choice in the second or third.
STEP_TYPES = [[1, 1, 1, 1, 1, 0], [1, 2, 1, 1, 1, 1], [1, 0, 2, 1, 1, 1], [1, 1, 0, 1, 1, 1]]
TERMINATIONS, RANDOM_CHOICES = [(1, 1)], [(1, 3), (2, 4), (0, 5)]
CELLS = [[-1, 0, 1, -1, -1, 2], [0, -1, -1, 1, 2, -1], [2, 2, -1, -1, 0, 1], [-1, 1, 0, 0, -1, -1]]
COUNTS = [1.0, 4.0, 25.0]


def agent_and_batch(action_spec):
    masked = {"action_mask": BoundedTensorSpec((3,), "int64")} if "choice" in action_spec else {}
    options = {"gamma": GAMMA, "advantage_learning": GAP_SHARE, "initial_temperature": ALPHA, "novelty": 0.8}
    agent = DefaultAgent(
        {"x": TensorSpec((2,)), **masked}, action_spec, fc_layer_params=(6, 5), num_atoms=11, memory=True, **options
    )
    for name, weights in agent.named_parameters():
        weights.data = (
            weights.data
            if name == "log_alpha"
            else (0.2 if "s.output" in name or "k.output" in name else 0.6) * torch.randn_like(weights)
        )
    (
        agent.returns.scale.fill_(SCALE),
        agent.returns.flatness.fill_(0.75),
        agent.visits.counts[:3].add_(torch.tensor(COUNTS)),
    )
    shape, step_type = (4, 6), torch.tensor(STEP_TYPES)
    discount, deviates = torch.ones(shape), torch.zeros(shape, dtype=torch.bool)
    discount[(*zip(*TERMINATIONS, strict=True),)], deviates[(*zip(*RANDOM_CHOICES, strict=True),)] = 0, True
    action = {key: spec.sample(shape) for key, spec in action_spec.items()}
    observation = {"x": torch.randn(*shape, 2)}
    if masked:  # The choice after the one that was taken is ruled out.
        observation["action_mask"] = (torch.arange(3) != action["choice"][..., None] % 3).long()
    info = StepInfo(torch.randn(*shape, agent.memory.size).half() / 4, torch.tensor(CELLS), deviates, ())
    valid = torch.arange(4)[:, None].expand(shape) == 0
    return agent, Experience(step_type, 3 * torch.randn(shape), discount, observation, (), (), action, info, (), valid)


class ByHand:
    def __init__(self, agent, batch):
        self.weights = {name: each.double().numpy(force=True) for name, each in agent.named_parameters()}
        self.batch, self.has_speed, self.has_choice = batch, "speed" in batch.action, "choice" in batch.action
        self.critics = range(1 + self.has_speed)

    def network(self, name, member, at, speed=None):
        def weights(layer, kind="weight"):
            return self.weights[f"{name}.{layer}.{kind}"][member]

        def activated(values):
            return np.maximum((values - values.mean()) / math.sqrt(values.var() + 1e-5), 0)

        seen = np.concatenate([self.batch.observation[key][at] for key in ("x", "action_mask")[: 1 + self.has_choice]])
        hidden = seen @ weights("body.features") + weights("body.features", "bias")[0]
        hidden = hidden + self.batch.rollout_info.memory[at].double().numpy() @ weights("body.memory")
        hidden = activated(hidden if speed is None else hidden + speed * weights("body.action")[0])
        hidden = activated(hidden @ weights("body.layers.0") + weights("body.layers.0", "bias")[0])
        return (1 if name == "actor" else 4) * hidden @ weights("output") + weights("output", "bias")[0]

    def own_speed(self, at):
        """Within ±1, and minus its log-density."""
        if not self.has_speed:
            return None, 0.0
        mean, spread = self.network("actor", 0, at)
        log_deviation = 3 * math.tanh(spread + 0.5) - 2
        speed = math.tanh(mean + math.exp(log_deviation) * NOISE)
        return speed, NOISE**2 / 2 + log_deviation + math.log(2 * math.pi) / 2 + math.log(1 - speed**2)

    def chances(self, name, at, speed):
        """``[critics, choices, atoms]``, and the best allowed choice."""
        outputs = np.array([self.network(name, member, at, speed) for member in self.critics]).reshape(
            len(self.critics), -1, 11
        )
        weights = np.exp(outputs[:, :1] + outputs[:, 1:] if self.has_choice else outputs)
        chances = weights / weights.sum(-1, keepdims=True)
        allowed = np.flatnonzero(self.batch.observation["action_mask"][at]) if self.has_choice else [0]
        return chances, max(allowed, key=lambda choice: (chances[:, choice] @ ATOMS).mean())

    def rewards(self, column):
        """Their discounted sum, the discount after them, and the step that they lead to."""
        bonuses = np.array([[0 if cell < 0 else COUNTS[cell] ** -0.5 for cell in row] for row in CELLS])
        total, factor = 0.0, 1.0
        for time in (1, 2, 3):
            bonus = (1 - GAMMA) * 0.8 * (2 * 0.75 - 1) * bonuses[time, column] / bonuses.mean()
            total += factor * (self.batch.reward[time, column].item() / SCALE + bonus)
            factor *= GAMMA * ((time, column) not in TERMINATIONS)
            if STEP_TYPES[time][column] == 2 or (time, column) in RANDOM_CHOICES:
                break
        return total, factor, (time, column)

    def critic_loss(self, column):
        now, action = (0, column), self.batch.action
        chances, best = self.chances("critics", now, action["speed"][now].item() / 2 - 1 if self.has_speed else None)
        taken = action["choice"][now].item() - 1 if self.has_choice else 0
        gap = min(((chances[:, best] - chances[:, taken]) @ ATOMS).mean(), 1)
        total, factor, later = self.rewards(column)
        speed, entropy = self.own_speed(later)
        ahead, best = self.chances("target_critics.network", later, speed)
        target = np.zeros(11)
        for atom, chance in zip(ATOMS, min(ahead[:, best], key=lambda each: each @ ATOMS), strict=True):
            value = np.clip(total + factor * (atom + ALPHA * entropy) - GAP_SHARE * gap, -5, 5)
            target += chance * np.maximum(1 - abs(ATOMS - value), 0)
        return -(target * np.log(chances[:, taken])).sum()

    def actor_loss(self, column):
        speed, entropy = self.own_speed((0, column))
        chances, best = self.chances("critics", (0, column), speed)
        return math.log(ALPHA) * (entropy + 0.5) - (chances[:, best] @ ATOMS).min() - ALPHA * entropy


@pytest.mark.parametrize("action_spec", [{"choice": CHOICE}, {"speed": SPEED}, {"choice": CHOICE, "speed": SPEED}])
def test_the_whole_loss(action_spec, monkeypatch):
    agent, batch = agent_and_batch(action_spec)
    monkeypatch.setattr(torch, "randn", lambda shape, **_: torch.full(shape, NOISE))
    losses, by_hand = agent.calc_loss(batch, agent.train_sequence(batch, ())).loss, ByHand(agent, batch)
    assert losses["critic"][0].tolist() == pytest.approx([*map(by_hand.critic_loss, range(6))], abs=1e-4)
    assert ("actor" in losses) == by_hand.has_speed
    if by_hand.has_speed:
        assert losses["actor"].mean().item() == pytest.approx(np.mean([*map(by_hand.actor_loss, range(3))]), abs=1e-4)
        slope = torch.autograd.grad(losses["actor"].mean(), agent.log_alpha)[0].item()
        assert slope == pytest.approx(np.mean([by_hand.own_speed((0, each))[1] + 0.5 for each in range(3)]), abs=1e-4)


@pytest.mark.parametrize(("horizon", "steps"), [(50, 1), (100, 1), (200, 2), (800, 3)])
def test_targets_take_more_steps_as_the_horizon_grows(horizon, steps):
    def target(**options):
        torch.manual_seed(0)
        agent = DefaultAgent(
            {"x": TensorSpec((2,))}, {"speed": SPEED}, gamma=1 - 1 / horizon, memory=False, novelty=0, **options
        )
        rows = 1 + agent.bootstrap_rows
        own = batch._replace(rollout_info=batch.rollout_info._replace(memory=()))
        return agent.train_sequence(nest.map_structure(lambda leaf: leaf[:rows], own), ()).target

    _, batch = agent_and_batch({"speed": SPEED})
    torch.testing.assert_close(target(n_step=1, max_n_step=3), target(n_step=steps))
