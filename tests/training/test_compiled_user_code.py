"""Which of a user's code is compiled, with a declaration and without one."""

import functools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import alf_lite
from alf_lite import AlgStep, LossInfo, algorithms, check_algorithm, networks, optimizers, schedules
from alf_lite.compile import backends
from alf_lite.compile.snapshot import Snapshot
from alf_lite.training.loop import loop_of
from tests.algorithms.test_conformance import case, counter_for
from tests.building import build, world
from tests.training.test_compiled import CASES, after, functions_of, smoothly, task_for


@pytest.fixture
def uncompiled():
    with backends.without_compiler():
        yield


class Greedy(alf_lite.Algorithm):
    traceable = True

    def __init__(self, observation_spec, action_spec, **kwargs):
        super().__init__(observation_spec, action_spec, **{"optimizer": optimizers.Adam(1e-2, eps=1e-2), **kwargs})
        self.actor = networks.ActorDistributionNetwork(observation_spec, action_spec)
        self.calls, self.seen, self.hidden = 0, [], iter(range(10**6))

    def rollout_step(self, time_step, state):
        policy, state = self.actor(time_step.observation, state)
        return AlgStep(policy.sample(), state, policy)

    def calc_loss(self, experience, policy):
        loss = -policy.log_prob(experience.action)[:-1] * experience.reward[1:]
        return LossInfo(self.weighted(loss), extra={"constant": 2.5})

    def weighted(self, loss):
        return loss


def greedy_with(weighted, traceable=True):
    return type("Mine", (Greedy,), {"weighted": weighted, **({"traceable": True} if traceable else {})})


def reseeded(mine, compile):
    """A compiled update runs the policy again, which draws more numbers."""
    torch.manual_seed(0)
    algorithm = build(smoothly(mine), task_for(mine), compile=compile, **mine.config)
    for iteration in range(12):
        torch.manual_seed(iteration)
        algorithm.train_iter()
    return algorithm


def counts(self, loss):
    self.calls += 1
    return loss * (self.calls < 500)


def test_one_declaration_compiles_a_users_algorithm(uncompiled):
    mine = case(Greedy, "discrete")
    compiled = after(mine, 8, compile=True)
    assert [each.runs > 3 for each in functions_of(compiled)] == [True, True]
    assert loop_of(compiled).statistics()["extra/constant"] == 2.5
    assert check_algorithm(Greedy, world("Bandit", 4)) == []


@pytest.mark.parametrize(
    ("weighted", "message"),
    [
        (counts, "Mine.calls keeps changing"),
        (lambda self, loss: (self.seen.append(1), loss)[1], "what Mine holds keeps changing"),
        (lambda self, loss: loss * (1 + next(self.hidden)), "something else at each call"),
        (
            lambda self, loss: loss if loss.sum() > 0 else 2 * loss,
            r"reads a tensor's values, in <lambda> (test_compiled_user_code.py",
        ),
        (lambda self, loss: loss * len(loss.tolist()), "reads a tensor's values"),
        (lambda self, loss: loss + loss[loss > 0].sum(), "reads a tensor's values"),
        (lambda self, loss: loss * (next(self.hidden) < 6), "compiled and eager training differ"),
    ],
)
def test_the_check_refuses_a_false_declaration(weighted, message):
    (problem,) = check_algorithm(greedy_with(weighted), world("Bandit", 4))
    assert problem.startswith("Mine is declared traceable, but") and message in problem


def test_a_false_declaration_that_shows_trains_eagerly(uncompiled):
    mine = case(greedy_with(counts), "discrete")
    compiled = after(mine, 30, compile="auto")
    assert compiled.calls == 30 and "Mine.calls keeps changing" in functions_of(compiled)[1].refusal


def test_the_check_refuses_an_info_that_cannot_be_computed_again():
    class Sampled(Greedy):
        traceable = True

        def rollout_step(self, time_step, state):
            action, state, policy = super().rollout_step(time_step, state)
            return AlgStep(action, state, action.float() * policy.logits[:, 0])

        def calc_loss(self, experience, info):
            return LossInfo(info)

    (problem,) = check_algorithm(Sampled, world("Bandit", 4))
    assert "does not give the rollout's info again" in problem


class Body(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def forward(self, inputs, state=()):
        return self.layer(inputs)[..., 0], state


def hooked(**kwargs):
    algorithm = algorithms.PPOAlgorithm(**kwargs)
    algorithm.value.register_forward_hook(lambda *_: None)
    return algorithm


class Noisy(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def forward(self, inputs, state=()):
        return self.layer(inputs)[..., 0] * (random.random() < 0.999), state


def printing(self, loss):
    print(end="")
    return loss


def undeclared(weighted):
    return greedy_with(weighted, traceable=False)


SETTINGS, WEIGHTS = {"weights": [1.0, 2.0]}, np.ones(2)


def ppo_with(value_network_ctor, kind=algorithms.PPOAlgorithm):
    return functools.partial(kind, value_network_ctor=value_network_ctor)


@pytest.mark.parametrize(
    ("ctor", "refusal"),
    [
        (undeclared(lambda self, loss: math.pi * torch.relu(loss) * SETTINGS["weights"][0]), None),
        (undeclared(torch.no_grad()(lambda self, loss: len(loss) * self.calls)), None),
        (undeclared(lambda self, loss: loss * WEIGHTS[0]), "Mine uses WEIGHTS, and does not declare traceable = True"),
        (undeclared(torch.no_grad()(lambda self, loss: np.random.rand())), "uses np"),
        (undeclared(lambda self, loss: loss * self.hidden.__next__()), "uses hidden"),
        (undeclared(lambda self, loss: loss * self.env.gravity), "uses env"),
        (undeclared(lambda self, loss, seen=[]: loss * len(seen)), "a default that can change"),
        (undeclared(lambda self, loss: printing(self, loss)), "uses print"),
        (type("OnlyNew", (greedy_with(printing),), {}), None),
        (ppo_with(Body), None),
        (ppo_with(Noisy), "Noisy uses random"),
        (ppo_with(type("Own", (Noisy,), {"traceable": True})), None),
        (ppo_with(Noisy, type("P", (algorithms.PPOAlgorithm,), {"traceable": True})), None),
        (functools.partial(algorithms.Agent, rl_algorithm_cls=undeclared(printing)), "Mine uses print"),
        (hooked, "has a hook"),
    ],
)
def test_what_needs_a_declaration(ctor, refusal, uncompiled):
    algorithm = build(functools.partial(ctor, optimizer=optimizers.Adam()), counter_for(CASES["ppo"]), compile="auto")
    found = loop_of(algorithm)._compiler.refusal
    assert found is None if refusal is None else refusal in found


def sampled_info(self, time_step, state):
    policy, state = self.actor(time_step.observation, state)
    return AlgStep(
        action := policy.sample(),
        state,
        torch.distributions.Categorical(logits=policy.logits + 0 * action[:, None], validate_args=False),
    )


def counting_steps(self, time_step, state):
    self.actor.get_parameter(sorted(dict(self.actor.named_parameters()))[0]).detach().mul_(1)
    return Greedy.rollout_step(self, time_step, state)


LATE = schedules.StepScheduler("iterations", [(0, 1.0), (8, 0.0)])


@pytest.mark.parametrize(
    ("methods", "refusal"),
    [
        ({"weighted": lambda self, loss: 2 * loss}, None),
        ({"weighted": lambda self, loss: loss * schedules.value_of(LATE)}, None),
        ({"weighted": lambda self, loss: loss * LATE()}, "reads the run's progress"),
        ({"weighted": lambda self, loss: loss * (alf_lite.summary.get_global_counter() < 8)}, "the run's progress"),
        ({"rollout_step": sampled_info}, "does not give the rollout's info again"),
        ({"rollout_step": counting_steps}, "does not give the rollout's info again"),
    ],
)
def test_plain_code_is_compiled_with_no_declaration_only_where_that_changes_nothing(methods, refusal, uncompiled):
    mine = case(type("Mine", (Greedy,), methods), "discrete")
    compiled, eager = (reseeded(mine, each) for each in ("auto", False))
    assert_close(compiled.state_dict(), eager.state_dict())
    update = functions_of(compiled)[1]
    assert update.runs > 5 if refusal is None else refusal in update.refusal


def test_a_global_that_only_a_special_method_reads_is_watched(monkeypatch):
    class Weighted(nn.Module):
        def __call__(self, loss):
            return loss * SETTINGS["weights"][0]

    snapshot = Snapshot([Weighted()])
    assert snapshot.is_current()
    monkeypatch.setitem(SETTINGS, "weights", [3.0])
    assert not snapshot.is_current()


def test_what_cannot_be_traced_runs_eagerly_under_compile_true_and_says_why_once(uncompiled, caplog):
    mine = case(undeclared(printing), "discrete")
    forced, eager = after(mine, 4, compile=True), after(mine, 4)
    assert_close(forced.state_dict(), eager.state_dict(), atol=0, rtol=0)
    assert not any(each.runs for each in functions_of(forced))
    assert caplog.messages == ["nothing is compiled, because Mine uses print, and does not declare traceable = True."]


class Remembering(Greedy):
    """It has the default ``train_sequence``."""

    def __init__(self, observation_spec, action_spec, **kwargs):
        super().__init__(observation_spec, action_spec, **kwargs)
        self.actor = networks.ActorDistributionNetwork(observation_spec, action_spec, lstm_hidden_size=8)
        self.train_state_spec = self.actor.state_spec


def test_the_trace_of_a_users_recurrent_algorithm_does_not_grow_with_the_unroll(uncompiled):
    def size_at(length):
        mine = case(Remembering, "discrete", {"unroll_length": length})
        assert_close((compiled := reseeded(mine, True)).state_dict(), reseeded(mine, False).state_dict())
        assert functions_of(compiled)[1].runs > 5
        return max(each._as_written for known in functions_of(compiled)[1]._variants.values() for each in known)

    assert size_at(10) == size_at(30)
