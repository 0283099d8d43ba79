"""Dropout and batch statistics are on in an update and nowhere else, while noisy layers explore."""

import functools
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from torch import nn

import alf_lite
from alf_lite import Collectors, TrainerConfig, algorithms, check_algorithm
from alf_lite.playback.onnx import export_onnx
from alf_lite.training.evaluation import run_episodes
from alf_lite.training.loop import loop_of
from tests.building import REPLAY, build, collected, mean_return, trained, trainer_for, with_adam, world


class FunctionalDropout(nn.Module):
    def forward(self, values):
        return nn.functional.dropout(values, 0.5, self.training)


class OwnNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout()

    def forward(self, values):
        return self.dropout(values) + self.training * torch.randn_like(values)


def network(middle, outputs=2, inputs=1):
    return nn.Sequential(nn.Linear(inputs, 16), middle, nn.Linear(16, outputs))


def still(count=1, **kwargs):
    """Every observation is 0."""
    return world("Counter", count, {"step": 0.0, **kwargs})


def spread(algorithm):
    """Of the logits that one observation gets while collecting."""
    logits = collected(algorithm, 20, False).experience.rollout_info.action_distribution.logits
    return logits.std(0).max().item()


@pytest.mark.parametrize("kind", [algorithms.PPOAlgorithm, algorithms.ActorCriticAlgorithm, algorithms.TrpoAlgorithm])
@pytest.mark.parametrize("middle", [nn.Dropout(), FunctionalDropout(), nn.BatchNorm1d(16), nn.RReLU()], ids=str)
def test_one_observation_gets_one_policy_while_collecting_with_one_environment(kind, middle):
    ctor = with_adam(kind, actor_network_ctor=network(middle))
    version = None if kind is algorithms.PPOAlgorithm else 2  # A new on-policy run refuses these layers.
    assert spread(trained(ctor, still(), 2, model_version=version)) < 1e-6
    config = TrainerConfig(None, model_version=version)
    assert check_algorithm(ctor, world("Counter"), config) == [] or kind is algorithms.TrpoAlgorithm


def test_noisy_layers_still_explore_and_play_has_no_noise():
    assert spread(trained(with_adam(algorithms.PPOAlgorithm, actor_network_ctor=network(OwnNoise())), still(), 1)) > 0.1
    dqn = trained(with_adam(algorithms.DqnAlgorithm, 0.0, noisy=True, epsilon=0.0), world("Counter"), 1, **REPLAY)
    dqn.q.values.weight.data.zero_(), dqn.q.values.bias.data.zero_()
    assert collected(dqn, 40, False).experience.action.unique().tolist() == [0, 1]
    played = set()
    run_episodes(dqn.env, dqn, 0.0, 10, observer=lambda row, _: played.add(row.policy_step.output.item()))
    assert played == {0}


@pytest.mark.parametrize("kind", [algorithms.DqnAlgorithm, algorithms.Td3Algorithm])
def test_only_the_online_networks_are_regularised_and_only_in_an_update(kind):
    calls = set()
    middle = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout())
    options = {"q_network_ctor": network(middle)}
    if kind is algorithms.Td3Algorithm:
        options = {"actor_network_ctor": nn.Sequential(network(middle, 1), nn.Tanh())}
    env = world("Counter", 1, {"action_space": None if "q_network_ctor" in options else spaces.Box(-1, 1, (1,))})
    algorithm = build(with_adam(kind, **options), env, **REPLAY)
    for name, module in algorithm.named_modules():
        if isinstance(module, nn.Dropout | nn.BatchNorm1d):
            is_target = name.startswith("target")
            module.register_forward_hook(
                lambda each, given, _, t=is_target: calls.add((t, len(given[0]), each.training))
            )
    for _ in range(2):
        algorithm.train().train_iter()
        mean_return(algorithm, 1)
    assert calls == {(False, 1, False), (False, 64, True), (True, 64, False)}


def test_a_module_that_the_user_froze_stays_frozen_through_updates_and_evaluation():
    ctor = with_adam(algorithms.PPOAlgorithm, actor_network_ctor=network(nn.BatchNorm1d(16).eval()))
    algorithm = trained(ctor, world("Counter", 2), 1)
    mean_return(algorithm, 1)
    algorithm.train_iter()
    assert [each.num_batches_tracked for each in algorithm.modules() if isinstance(each, nn.BatchNorm1d)] == [0]


def test_a_trust_region_is_measured_without_dropout():
    inner = functools.partial(algorithms.PPOAlgorithm, actor_network_ctor=network(nn.Dropout()))
    algorithm = build(
        with_adam(algorithms.TracAlgorithm, 1e-4, ac_algorithm_cls=inner), still(), num_updates_per_train_iter=1
    )
    bias = algorithm.inner.actor.module[2].bias
    before = bias.clone()
    algorithm.train_iter()
    assert (bias - before).abs().tolist() == pytest.approx([1e-4] * 2, rel=0.01)  # All of Adam's first step is kept.


def test_a_policy_and_an_export_have_no_dropout():
    algorithm = trained(with_adam(algorithms.PPOAlgorithm, actor_network_ctor=network(nn.Dropout(0.9))), still(), 1)
    policy = alf_lite.Policy(algorithm)
    assert len({int(policy([3.0])) for _ in range(30)}) == 1 and algorithm.training
    assert export_onnx(algorithm, still(), Path("policy.onnx")) == 0


@pytest.mark.slow
def test_a_collector_has_no_dropout():
    ctor = with_adam(algorithms.PPOAlgorithm, 0.0, actor_network_ctor=network(nn.Dropout()))
    trainer = trainer_for(still, ctor, None, collectors=Collectors(1))
    with trainer.started():
        trainer.train_iter()
        assert loop_of(trainer.algorithm).source.unroll.raw.rollout_info.action_distribution.logits.std(0).max() < 1e-6
