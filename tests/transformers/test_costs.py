"""``TrainerConfig.cost_limits``."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch

import alf_lite
from alf_lite import Experience, UserError, context
from alf_lite.data_structures import RECORDED
from alf_lite.metrics import Episode, EpisodeAccumulator
from alf_lite.transformers.costs import CostPenalty
from tests.building import REPLAY, OffPolicySpy, Spy, metrics_of, quickly, trained


class Motors(gym.Env):
    """Five steps that pay the sum of two throttles, each of which has its square as a cost in a unit of its own."""

    observation_space, action_space = gym.spaces.Box(0, 5, (1,)), gym.spaces.Box(0, 1, (2,))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {"heat": 1e9}

    def step(self, action):
        self.steps += 1
        info = {"heat": 1000 * action[0] ** 2, "wear": action[1] ** 2 / 1000}
        return np.full(1, self.steps, np.float32), action.sum(), self.steps == 5, False, info


def episode(cost):
    return Episode(0, 0, np.zeros(()), 1, {"cost_sum": cost})


def observed(penalty, progress, monkeypatch):
    """A first step, and two with rewards of size 3 and costs of 0 and 2."""
    monkeypatch.setattr(context.Run, "progress", progress)
    info = {"cost": torch.tensor([[9.0], [math.nan], [2.0]])}
    steps = Experience(torch.tensor([[0], [1], [2]]), torch.tensor([[0.0], [4.0], [-2.0]]), env_info=info)
    penalty.observe(steps)
    return penalty.transform(steps).reward.flatten().tolist()


@pytest.mark.parametrize(
    ("costs", "evaluated", "progress", "exponent"),
    [
        ([], [], 0.1, 0),
        ([14, 14], [], 0.1, 1.25 * 0.5),  # The aim is 9.
        ([4, 8], [], 0.1, 1.25 * (6 - 10 + 2 * 2 / 2**0.5) / 10),
        ([500], [], 0.1, 1.25 * 3),
        ([4, 4], [14], 0.1, 1.25 * 0.5),
        ([14, 14], [4], 0.1, 1.25 * 0.5),
        ([4, 4], [], 0.9, 0.25 * -0.5),
    ],
)
def test_the_weight_is_a_usual_reward_for_a_usual_cost_times_the_multiplier(
    costs, evaluated, progress, exponent, monkeypatch
):
    penalty = CostPenalty((), {"cost": 10})
    [penalty.observe_episode(episode(each)) for each in costs], penalty.observe_evaluation([*map(episode, evaluated)])
    assert observed(penalty, progress, monkeypatch) == pytest.approx([0, 4, -2 - 3 * math.exp(exponent)], rel=1e-5)


def test_a_sum_leaves_out_the_reset_absent_values_and_steps_that_only_waited():
    sums, ended = EpisodeAccumulator(["cost"]), []
    for kind, cost, waited in [(0, 9, 0), (1, 2, 0), (1, 2, 1), (1, math.nan, 0), (2, 3, 0), (0, 9, 0), (2, 1, 0)]:
        ended += sums.add(np.array([kind]), np.zeros(1), {"cost": torch.tensor([float(cost)])})
        sums.leave_out(np.array([bool(waited)]))
    assert [each.info["cost_sum"] for each in ended] == [5, 1]


@pytest.mark.parametrize(("ctor", "config"), [(Spy, {}), (OffPolicySpy, REPLAY)])
def test_a_learner_trains_on_the_reward_less_the_present_penalty(ctor, config):
    env = alf_lite.environments.create_environment(Motors, 2, info_keys=["wear"], seed=0)
    spy = trained(ctor, env, 2, cost_limits={"wear": 1e-4}, **config)
    weight = spy.data_transformer.stages[-1].weights.item()
    spy.train_iter()
    throttles = spy.batches[-1].prev_action[1:]
    torch.testing.assert_close(spy.batches[-1].reward[1:], throttles.sum(-1) - weight * throttles[..., 1] ** 2 / 1000)
    assert weight > 1000


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(("conf", "steps", "length"), [("ppo", 40_000, 16), ("auto", 12_000, 8)])
def test_two_limits_in_very_different_units_hold_and_are_used(conf, steps, length):
    limits = {"heat": 5000 * 0.7**2, "wear": 0.005 * 0.4**2}
    policy = quickly(conf, Motors, cost_limits=limits, num_iterations=0, num_env_steps=steps, unroll_length=length)
    result = alf_lite.evaluate(policy, Motors, 1)
    assert all(0.4 * limit < result.sums[key][0] <= limit for key, limit in limits.items()), result.sums
    assert metrics_of()[-1]["eval_heat_sum"] == pytest.approx(result.sums["heat"][0], rel=1e-3)


class Shifted(alf_lite.Callback):
    def __init__(self, shift):
        self.shift = shift

    def on_iteration(self, trainer):
        if 0.7 < trainer.progress() < 1:
            for name, weights in trainer.algorithm.actor.named_parameters():
                weights.data.add_(self.shift * name.endswith("mean.bias"))


@pytest.mark.parametrize(("shift", "fault"), [(5, "may exceed"), (-5, "earn less")])
def test_a_run_that_ends_over_its_limit_or_worse_goes_back_to_the_best_weights_within_it(shift, fault, caplog):
    options = {
        "num_iterations": 5,
        "callbacks": [Shifted(shift)],
        "num_updates_per_train_iter": 1,
        "keep_best": "eval_return",
    }
    quickly("ppo", Motors, cost_limits={"heat": 3000}, evaluate=True, **options)
    costs, returns = ([line[f"eval_{name}"] for line in metrics_of()] for name in ("heat_sum", "return"))
    best = int(np.argmax(returns[:-1]))
    assert returns[-1] == pytest.approx(returns[best]) and fault in caplog.text
    assert f"ends with those of iteration {best + 1}" in caplog.text
    assert (
        alf_lite.evaluate("run", Motors, 1).sums["heat"][0] == pytest.approx(costs[-1], rel=1e-3) and costs[-1] < 3000
    )


def test_a_limit_that_never_held_is_reported_and_no_weights_are_the_best(caplog):
    quickly("ppo", Motors, cost_limits={"heat": 1}, keep_best=True, summary_interval=1)
    assert "the limit of 'heat' is not held" in caplog.text
    with pytest.raises(UserError):
        alf_lite.load("run", "best")


def test_a_plain_run_can_start_from_one_with_limits_and_the_other_way_round():
    quickly("ppo", Motors, cost_limits={"heat": 3000})
    plain = quickly("ppo", Motors, root_dir="plain", init_from="run", params={"Adam.lr": 0})
    limited = quickly(
        "ppo", Motors, root_dir="again", init_from="plain", cost_limits={"wear": 1}, params={"Adam.lr": 0}
    )
    torch.testing.assert_close(*(each.algorithm.actor.state_dict() for each in (plain, limited)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost_limits": {"hate": 1}}, "cost_limits names 'hate'"),
        ({"cost_limits": {"heat": math.nan}}, "a dict of info keys and their limits"),
        ({"cost_limits": 25}, "a dict of info keys and their limits"),
    ],
)
def test_what_cannot_be_held_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        quickly("sac", Motors, initial_collect_steps=0, **options)


def test_demonstrations_lose_the_penalty_for_their_own_recorded_costs():
    alf_lite.record(lambda seen: np.array([0.5, seen[0] / 5]), Motors, "demos", 1)
    env = alf_lite.environments.create_environment(Motors, 2, info_keys=["wear"], seed=0)
    spy = trained(OffPolicySpy, env, 2, cost_limits={"wear": 1e-4}, demonstrations="demos", **REPLAY)
    weight = spy.data_transformer.stages[-1].weights.item()
    spy.train_iter()
    batch = spy.batches[-1]
    shown = (batch.batch_info.env_ids == RECORDED) & batch.valid[0]
    throttle = batch.observation[0, shown, 0] / 5
    assert len(throttle.unique()) > 2 and weight > 1000
    torch.testing.assert_close(batch.reward[1, shown], 0.5 + throttle - weight * throttle**2 / 1000)


@pytest.mark.parametrize(
    ("heat", "source", "message"),
    [
        (None, "demonstrations", "episode-000000.npz lacks 'env_info.heat'"),
        (np.zeros(5), "demonstrations", "must hold 6 numbers"),
        (np.array(["hot"] * 6), "demonstrations", "must hold 6 numbers"),
        (np.full(6, 1e300), "demonstrations", "too large for float32"),
        (np.zeros(6), "dataset", "a run on a dataset takes no steps"),
    ],
)
def test_recorded_episodes_that_cannot_serve_a_limit_are_refused(heat, source, message):
    alf_lite.record(lambda seen: np.zeros(2), Motors, "demos", 1)
    arrays = {**np.load("demos/episode-000000.npz"), "env_info.heat": heat}
    np.savez("demos/episode-000000.npz", **{name: each for name, each in arrays.items() if each is not None})
    with pytest.raises(UserError, match=message):
        quickly("auto", Motors, cost_limits={"heat": 1}, **{source: "demos"})


@pytest.mark.slow
@pytest.mark.compiles
def test_a_copy_of_a_controller_that_exceeds_the_limit_comes_to_hold_it():
    shown = alf_lite.record(lambda seen: np.full(2, 0.8), Motors, "demos", 10)
    options = {"demonstrations": "demos", "demonstration_updates": 500, "num_iterations": 0, "num_env_steps": 10_000}
    options["num_updates_per_train_iter"] = 16
    result = alf_lite.evaluate(quickly("auto", Motors, cost_limits={"heat": 2400}, **options), Motors, 1)
    assert shown.sums["heat"][0] == pytest.approx(3200) and 1200 < result.sums["heat"][0] <= 2400, result.sums
    assert result.mean > 6.5


class Unpaid(Motors):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 0.0, *rest


@pytest.mark.parametrize(("limit", "is_curious"), [(1, False), (1e6, True)])
def test_the_default_agent_seeks_novelty_only_within_its_limits(limit, is_curious):
    quickly("auto", Unpaid, cost_limits={"heat": limit}, num_iterations=6, summary_interval=1)
    assert (metrics_of()[1]["novelty"] > 0) == is_curious
