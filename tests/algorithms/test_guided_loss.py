"""The guided agent's whole loss, against one that is worked out step by step from its weights in NumPy."""

import math

import numpy as np
import pytest
import torch

from alf_lite import BoundedTensorSpec, Experience, TensorSpec, TimeStep
from alf_lite.algorithms import GuidedAgent, ReturnTracker
from alf_lite.algorithms.default.agent import StepInfo
from alf_lite.algorithms.default.leeway import Leeway
from alf_lite.data_structures import BatchInfo

GAMMA, SCALE, ALPHA, NOISE, ATOMS, KNOWN, LEEWAY = 0.9, 2.5, 0.3, 0.7, np.linspace(-5, 5, 11), 0.8, 0.5
CHOICE, SPEED = BoundedTensorSpec((), "int64", 0, 2), BoundedTensorSpec((1,), "float32", -1, 1)
# Recorded steps, the run's own, and one of its successes.
KINDS = [-1, 0, -1, -2, -1, 3]


def agent_and_batch(action_spec):
    options = {"gamma": GAMMA, "advantage_learning": 0, "initial_temperature": ALPHA, "n_step": 2, "components": 2}
    agent = GuidedAgent(TensorSpec((2,)), action_spec, fc_layer_params=(6,), num_atoms=11, **options)
    for name, weights in agent.named_parameters():
        if name != "log_alpha":
            weights.data = (0.2 if "critics" in name and "output" in name else 0.7) * torch.randn_like(weights)
    agent.returns.scale.fill_(SCALE), agent.recorded_deviation.fill_(KNOWN), agent.leeway.log_factor.fill_(LEEWAY)
    agent.has_acted.fill_(True), agent.variety.fill_(0.5)
    shape = 3, len(KINDS)
    action = {key: spec.sample(shape) for key, spec in action_spec.items()}
    info = StepInfo((), torch.full(shape, -1), torch.zeros(shape, dtype=torch.bool), ())
    steps = torch.ones(shape).int(), torch.randn(shape), torch.ones(shape), torch.randn(*shape, 2), (), ()
    valid = torch.arange(3)[:, None].expand(shape) == 0
    batch = Experience(*steps, action, info, (), valid, BatchInfo(torch.tensor(KINDS), ()))
    return agent, agent.preprocess_experience(batch)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


class ByHand:
    def __init__(self, agent, batch):
        self.weights = {name: each.double().numpy(force=True) for name, each in agent.named_parameters()}
        self.batch, self.has_speed, self.has_choice = batch, "speed" in batch.action, "choice" in batch.action

    def network(self, name, at, speed=None, member=0):
        def weights(layer):
            return self.weights[f"{name}.{layer}"][member]

        hidden = self.batch.observation[at].numpy() @ weights("body.features.weight") + weights("body.features.bias")[0]
        hidden = hidden if speed is None else hidden + speed * weights("body.action.weight")[0]
        hidden = np.maximum((hidden - hidden.mean()) / math.sqrt(hidden.var() + 1e-5), 0)
        return (4 if "critics" in name else 1) * hidden @ weights("output.weight") + weights("output.bias")[0]

    def mixture(self, at):
        logits, means, spreads = self.network("mixture", at)[:6].reshape(3, 2)
        return softmax(logits), means.clip(-1, 1), 0.1 + np.log1p(np.exp(spreads - 1))

    def log_density(self, at, speed):
        weights, means, scales = self.mixture(at)
        return math.log((weights / scales * np.exp(-(((speed - means) / scales) ** 2) / 2)).sum())

    def likeliest(self, at):
        weights, means, _ = self.mixture(at)
        return means[weights.argmax()]

    def corrected(self, at):
        """Before the tanh."""
        proposed = self.likeliest(at).clip(-0.99, 0.99)
        return math.atanh(proposed) + self.network("actor", at, proposed)[0]

    def chances(self, name, at, speed):
        """``[critics, choices, atoms]``, and the best trusted choice."""
        members = range(1 + self.has_speed)
        outputs = np.array([self.network(name, at, speed, each).reshape(-1, 11) for each in members])
        if not self.has_choice:
            return softmax(outputs), 0
        chances, logits = softmax(outputs[:, :1] + outputs[:, 1:]), self.network("mixture", at)[-3:]
        excess = np.minimum(logits.max() - logits, 4) - LEEWAY
        values = (chances @ ATOMS).mean(0) - 0.01 * excess.clip(0)
        return chances, max(np.flatnonzero(excess <= 1.2), key=values.__getitem__)

    def critic_loss(self, column):
        now, is_recorded, action = (0, column), KINDS[column] == -1, self.batch.action
        speed = action["speed"][now].item() if self.has_speed else None
        taken = action["choice"][now].item() if self.has_choice else 0
        steps = 1 if is_recorded and self.has_choice else 2
        total = sum(GAMMA**k * self.batch.reward[k + 1, column].item() / SCALE for k in range(steps))
        later, next_speed = (steps, column), None
        if self.has_speed:
            mean = self.corrected(later)
            next_speed = math.tanh(mean + NOISE * min(0.15 / (1 - math.tanh(mean) ** 2), 1))
        ahead, best = self.chances("target_critics.network", later, next_speed)
        target = np.zeros(11)
        for atom, chance in zip(ATOMS, min(ahead[:, best], key=lambda each: each @ ATOMS), strict=True):
            target += chance * np.maximum(1 - abs(ATOMS - np.clip(total + GAMMA**steps * atom, -5, 5)), 0)
        cloning = -self.log_density(now, speed) if self.has_speed else 0
        cloning -= math.log(softmax(self.network("mixture", now)[-3:])[taken]) if self.has_choice else 0
        return -(target * np.log(self.chances("critics", now, speed)[0][:, taken])).sum() + is_recorded * cloning

    def allowed(self):
        recorded = [(0, column) for column, kind in enumerate(KINDS) if kind == -1]
        speeds = self.batch.action["speed"]
        found = [self.log_density(at, self.likeliest(at)) - self.log_density(at, speeds[at].item()) for at in recorded]
        return (0.4 * (0.99 * KNOWN + 0.01 * np.mean(found)) + 0.01) * math.exp(LEEWAY)

    def actor_loss(self, column):
        speed = math.tanh(self.corrected(at := (0, column)))
        deviation = self.log_density(at, self.likeliest(at).clip(-0.99, 0.99)) - self.log_density(at, speed)
        chances, best = self.chances("critics", at, speed)
        return math.log(ALPHA) * (self.allowed() - deviation) - (chances[:, best] @ ATOMS).min() + ALPHA * deviation


@pytest.mark.parametrize("action_spec", [{"choice": CHOICE}, {"speed": SPEED}, {"choice": CHOICE, "speed": SPEED}])
def test_the_whole_loss(action_spec, monkeypatch):
    agent, batch = agent_and_batch(action_spec)
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, NOISE))
    losses, by_hand = agent.calc_loss(batch, agent.train_sequence(batch, ())).loss, ByHand(agent, batch)
    assert losses["critic"][0].tolist() == pytest.approx([*map(by_hand.critic_loss, range(6))], abs=1e-3)
    assert ("actor" in losses) == by_hand.has_speed
    if by_hand.has_speed:
        assert losses["actor"].mean().item() == pytest.approx(np.mean([*map(by_hand.actor_loss, range(3))]), abs=1e-3)


@pytest.mark.parametrize(("totals", "variety"), [([3, 3], 0.1), ([0, 0], 0.1), ([-2, -6], 0.5), ([0, 0, 9], 1)])
def test_before_it_has_acted_it_strays_less_from_episodes_that_went_alike(totals, variety):
    agent, batch = agent_and_batch({"speed": SPEED})
    kinds, seen = torch.tensor([[0], [2]]), torch.zeros(2, 1, 2)
    agent.observe_recorded(Experience(kinds, each * kinds / 2, torch.ones(2, 1), seen) for each in totals)

    def allowed():
        return agent.calc_loss(batch, agent.train_sequence(batch, ())).extra["allowed_deviation"].item()

    assert allowed() == pytest.approx(0.4 * variety * agent.recorded_deviation.item() + 0.0003)
    agent.has_acted.fill_(True)
    assert allowed() == pytest.approx(0.4 * agent.recorded_deviation.item() + 0.01)


@pytest.mark.parametrize(("deviation", "has_acted", "copies"), [(0.01, 0, True), (0.01, 1, False), (0.5, 0, False)])
def test_a_precise_controller_is_copied_exactly_until_it_has_acted(deviation, has_acted, copies):
    agent, _ = agent_and_batch({"speed": SPEED})
    agent.recorded_deviation.fill_(deviation), agent.has_acted.fill_(has_acted)
    inputs = agent._inputs(torch.randn(8, 2), ())
    proposed = inputs.guide.likeliest().clamp(-0.99, 0.99)
    assert torch.allclose(agent._gaussian(inputs)[0].tanh(), proposed, atol=1e-5) == copies


@pytest.mark.parametrize(("factor", "noise"), [(1, 0.015), (4, 0.06), (50, 0.15)])
def test_the_noise_of_acting_grows_with_the_leeway(factor, noise):
    agent = GuidedAgent(TensorSpec((2,)), SPEED)
    agent.leeway.log_factor.fill_(math.log(factor))
    loc, scale = agent._gaussian(agent._inputs(torch.randn(8, 2), ()))
    assert (scale * (1 - loc.tanh().square())).median().item() == pytest.approx(noise, rel=1e-3)


def test_the_leeway_waits_for_a_baseline_then_grows_and_is_halved_by_worse_episodes():
    leeway, returns, factors = Leeway(), ReturnTracker(), []
    for index, mean in enumerate([4, 5, 6, 5, 4.9, 7, 4.7, 0, 0, 4.1]):
        returns.episodes += 24
        returns.recent[:24] = mean + torch.tensor([-1.0, 1.0] * 12)  # The standard error is 0.21.
        leeway.follow(returns, 100 * index), leeway.follow(returns, 100 * index)
        factors.append(leeway.log_factor.exp().item())
    assert factors == pytest.approx([1, 1, 1, 1.5, 2.25, 3.375, 1.6875, 1, 1, 1.5])


def test_the_leeway_grows_despite_worse_episodes_while_they_exceed_a_limit():
    leeway, returns, factors = Leeway(), ReturnTracker(), []
    for index, (mean, exceeds) in enumerate([(5, True)] * 4 + [(0, True), (0, False)]):
        returns.episodes += 24
        returns.recent[:24] = mean
        leeway.follow(returns, 100 * index, exceeds)
        factors.append(leeway.log_factor.exp().item())
    assert factors == pytest.approx([1, 1, 1, 1.5, 2.25, 1.125])


def test_episodes_are_compared_by_the_task_s_own_reward_and_scaled_by_the_penalised_one():
    raw, before = TimeStep(torch.tensor([1]), torch.tensor([3.0])), torch.tensor([[4.0, 1, 1, 1, 0]])
    sums = ReturnTracker()(raw._replace(untransformed=raw), torch.tensor([-2.0]), 0.5, before)
    assert sums.tolist() == [[0.5 * 4 - 2, 1 + 0.5 * 3, 1 + 3, 2, 0]]


@pytest.mark.parametrize(("length", "discount", "horizon"), [(5, 0, 20), (150, 1, 100), (150, 0, 150), (900, 0, 300)])
def test_recorded_episodes_set_the_horizon_and_the_scale(length, discount, horizon):
    step_type, returns = torch.tensor([0] + [1] * (length - 1) + [2])[:, None], ReturnTracker()
    episode = Experience(step_type, 2.0 * (step_type > 0), torch.where(step_type == 2, discount, 1))
    returns.observe_recorded(episode, lambda: 1 - 1 / returns.horizon)
    peak = 2 * horizon * (1 if discount else 1 - (1 - 1 / horizon) ** length)
    assert (returns.horizon.item(), returns.scale.item()) == pytest.approx((horizon, peak / 4), rel=1e-3)
