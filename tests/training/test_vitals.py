import functools
import logging
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from alf_lite import Algorithm, AlgStep, Callback, LossInfo, Probe, optimizers
from alf_lite.algorithms import PPOAlgorithm
from alf_lite.training import vitals
from tests.building import metrics_of, quickly, trainer_for, world


def signs_of(line):
    return {name.removeprefix("vitals/"): value for name, value in line.items() if name.startswith("vitals/")}


class Known(Algorithm):
    """Its logits are its weights, which SGD moves by a known gradient. Its value is the observation less 5."""

    def __init__(self, observation_spec, action_spec, **kwargs):
        super().__init__(observation_spec, action_spec, optimizer=optimizers.SGD(0.5, gradient_clipping=1.0), **kwargs)
        self.weights = torch.nn.Parameter(torch.full((64,), 0.5))

    def rollout_step(self, time_step, state):
        policy = Categorical(logits=self.weights[:2].expand(len(time_step.reward), 2))
        return AlgStep(policy.sample(), state, policy)

    def probe_step(self, experience):
        seen = experience.observation
        torch.relu(torch.cat([seen, seen, seen, -1 - seen], 1))
        return Probe(self.rollout_step(experience, ()).info, seen[:, 0] - 5, gamma=0.5, clip_range=0.25)

    def calc_loss(self, experience, policy):
        return LossInfo(3 * self.weights[0] * torch.ones_like(experience.reward))


@pytest.mark.parametrize(("terminates", "returns"), [(True, [1.5, 1]), (False, [1.5 - 3 / 4, 1 - 3 / 2])])
def test_each_sign_has_the_value_that_is_worked_out_by_hand(terminates, returns):
    env = functools.partial(world, "Counter", 32, {"length": 2, "terminates": terminates})
    trainer_for(env, Known, num_iterations=1, unroll_length=11).train()
    signs, before, after = signs_of(metrics_of()[-1]), torch.zeros(2), torch.tensor([-0.5, 0])
    expected = {
        "kl": float(kl_divergence(Categorical(logits=before), Categorical(logits=after))),
        "entropy": math.log(2),
        "exploration": 0.5,
        "gamma": 0.5,
        "predicted_return": -4.5,
        "realized_return": np.mean(returns),
        "explained_variance": 1 - np.var(np.subtract(returns, [-5, -4])) / np.var(returns),
        "largest_reward": 1,
        "dormant_units": 1 / 4,
        "gradient_norm": 3,  # It is clipped to 1.
        "learning_rate": 0.5,
        "weight_change": 0.5 / 4,
        "clip_fraction": 0,  # The ratios are 1 ± 0.245.
    }
    assert signs == pytest.approx(expected, abs=1e-5)


def test_the_clip_fraction_is_the_share_of_taken_actions_whose_ratio_has_left_the_range():
    class Narrow(Known):
        def rollout_step(self, time_step, state):
            step = super().rollout_step(time_step, state)
            return step._replace(output=(torch.arange(len(step.output)) % 4 == 0).long())

        def probe_step(self, experience):
            logits = (self.weights[:2] + torch.tensor([2.0, 0])).expand(len(experience.reward), 2)
            return Probe(Categorical(logits=logits), clip_range=0.25)  # The ratios are 0.93 and 1.53.

    trainer_for(functools.partial(world, "Counter", 8, {"length": 99}), Narrow, num_iterations=1).train()
    assert signs_of(metrics_of()[-1])["clip_fraction"] == 0.25


def test_a_gaussians_deviation_and_its_actions_at_the_bounds_are_in_the_actions_own_range():
    params = {"NormalProjectionNetwork.init_std": 1.0, "create_environment.num_parallel_environments": 64}
    quickly("ppo", "tests.worlds:Aim", num_iterations=1, params=params)
    signs = signs_of(metrics_of()[-1])
    assert signs["policy_std"] == pytest.approx(5) and signs["actions_at_bounds"] == pytest.approx(0.32, abs=0.08)
    assert signs["exploration"] == pytest.approx(0.72, abs=0.08)  # That of a unit Gaussian, clipped to ±1.


def test_with_replay_the_realised_return_runs_on_through_the_newest_steps():
    params = {"create_environment.env_kwargs": {"length": 1000}, "DqnAlgorithm.gamma": 0.9}
    options = {"initial_collect_steps": 3000, "num_env_steps": 3100, "data_transformer_ctor": None}
    quickly("dqn", "tests.worlds:Counter", num_iterations=0, params=params, **options)
    assert signs_of(metrics_of()[-1])["realized_return"] == pytest.approx(10, abs=1e-3)


@pytest.mark.parametrize(("conf", "env"), [("ppo", "Pendulum-v1"), ("rainbow", "CartPole-v1"), ("auto", "Pendulum-v1")])
def test_measuring_changes_nothing(conf, env, monkeypatch):
    options = {"num_iterations": 6, "summary_interval": 1} | ({} if conf == "ppo" else {"initial_collect_steps": 64})
    watched = quickly(conf, env, **options).algorithm.state_dict()
    assert "vitals/dormant_units" in metrics_of()[-2]
    monkeypatch.setattr(vitals.VitalSigns, "before_updates", lambda *_: False)
    torch.testing.assert_close(
        quickly(conf, env, root_dir="plain", **options).algorithm.state_dict(), watched, rtol=0, atol=0
    )


def test_lines_that_come_quickly_are_not_all_measured_but_the_first_and_the_last_are():
    quickly("a2c", "CartPole-v1", num_iterations=12, summary_interval=1)
    assert ["vitals/kl" in line for line in metrics_of()] == [True] * 8 + [False] * 3 + [True]


def test_a_run_that_is_stopped_ends_with_its_last_signs():
    class Stop(Callback):
        def on_iteration(self, trainer):
            if trainer.progress() >= 0.3:
                trainer.stop()

    quickly("a2c", "CartPole-v1", num_iterations=10, summary_interval=2, callbacks=[Stop()])
    second, third = metrics_of()
    assert signs_of(third) == signs_of(second) != {}


def test_each_policy_of_a_game_has_its_own():
    quickly("multi_agent", "mpe2.simple_spread_v4:parallel_env")
    assert {"vitals/agent_0/kl", "vitals/agent_2/explained_variance"} <= metrics_of()[-1].keys()


def test_a_step_hook_that_takes_only_its_own_batch_still_trains(caplog):
    class Rigid(PPOAlgorithm):
        def predict_step(self, time_step, state, epsilon_greedy):
            assert len(time_step.reward) == self.env.batch_size

    with caplog.at_level(logging.WARNING):
        quickly(Rigid, "CartPole-v1", summary_interval=1)
    assert caplog.text.count("Rigid.probe_step failed") == 1 and "vitals/gradient_norm" in metrics_of()[-1]


def test_a_module_of_the_users_does_not_see_the_probes_as_training():
    class Counting(torch.nn.Linear):
        def forward(self, inputs):
            sizes.add((len(inputs), self.training))
            return super().forward(inputs)

    sizes = set()
    quickly("a2c", gym.make("CartPole-v1"), params={"ActorCriticAlgorithm.encoder_ctor": Counting(4, 8)})
    assert {training for size, training in sizes if size > 100} == {False} and (32, True) in sizes
