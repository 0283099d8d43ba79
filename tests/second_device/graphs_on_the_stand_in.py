"""The rules of CUDA's graphs and fused kernels, which the stand-in enforces. test_second_device.py runs these."""

import functools
import gc

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from torch import nn
from torch.testing import assert_close

from alf_lite import AlgStep, algorithms, networks, optimizers
from alf_lite.environments import create_environment
from alf_lite.training.loop import loop_of
from tests.building import trained, world
from tests.second_device import stand_in
from tests.training.test_compiled_user_code import Greedy

ADAM = optimizers.Adam(1e-2, eps=1e-2)


def after(ctor, make_env, compile="auto", iterations=6):
    torch.manual_seed(0)
    config = {"device": str(stand_in.DEVICE), "unroll_length": 2, "num_updates_per_train_iter": 1}
    return trained(ctor, make_env(), iterations, compile=compile, **config)


def ppo(**network):
    actor = functools.partial(networks.ActorDistributionNetwork, fc_layer_params=(4,), **network)
    value = functools.partial(networks.ValueNetwork, fc_layer_params=())
    return functools.partial(
        algorithms.PPOAlgorithm, optimizer=ADAM, actor_network_ctor=actor, value_network_ctor=value
    )


def bandit():
    return world("Bandit", 2)


def graph_replays_in_an_iteration(algorithm):
    before = stand_in.Graph.replays
    algorithm.train_iter()
    return stand_in.Graph.replays - before


def assert_captured_as_eager(ctor, make_env, graphs=5):
    """An iteration has three rollout steps, its targets and one update."""
    captured = after(ctor, make_env)
    assert graph_replays_in_an_iteration(captured) == graphs
    assert_close(captured.state_dict(), after(ctor, make_env, False, 7).state_dict(), atol=1e-5, rtol=1e-4)
    return captured


def test_the_stand_in_refuses_a_gradient_with_other_strides():
    weight, mean, square = (torch.zeros(2, 3, device=stand_in.DEVICE) for _ in range(3))
    gradient, step = torch.ones(3, 2, device=stand_in.DEVICE).T, torch.ones((), device=stand_in.DEVICE)
    settings = {"lr": 1, "beta1": 0, "beta2": 0, "weight_decay": 0, "eps": 1, "amsgrad": False, "maximize": False}
    with pytest.raises(RuntimeError, match="same dtype, device, and layout"):
        torch._fused_adam_([weight], [gradient], [mean], [square], [], [step], **settings)


def test_a_convolution_on_colour_frames_is_captured():
    def frames():
        space, frame = spaces.Box(0, 255, (3, 8, 8), "uint8"), np.arange(192, dtype="uint8").reshape(3, 8, 8)
        return world("Bandit", 2, gym_env_wrappers=[lambda env: TransformObservation(env, lambda _: frame, space)])

    assert_captured_as_eager(ppo(conv_layer_params=((2, 3, 1), (2, 3, 1))), frames)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_recurrent_layer_whose_weights_share_a_storage_is_captured(cell):
    captured = assert_captured_as_eager(ppo(lstm_hidden_size=3, rnn_cell=cell), bandit)
    (layer,) = (each for each in captured.modules() if isinstance(each, nn.RNNBase))
    assert len({each.untyped_storage().data_ptr() for each in layer.parameters()}) == 1


def test_an_earlier_runs_graphs_are_not_freed_during_a_capture():
    first = after(ppo(), bandit)
    second = after(ppo(), bandit, iterations=1)
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # A collection that came before the captures would leave nothing to show.
    del first
    try:
        replays = [graph_replays_in_an_iteration(second) for _ in range(5)]
    finally:
        gc.set_threshold(*thresholds)
    assert replays[-1] == 5 and gc.isenabled()


class Sampling(Greedy):
    traceable = True

    def rollout_step(self, time_step, state):
        policy, state = self.actor(time_step.observation, state)
        noise = torch.distributions.Normal(policy.logits, policy.probs, validate_args=False).sample()
        return AlgStep(noise.argmax(-1), state, policy)

    def preprocess_experience(self, experience):
        return experience._replace(reward=2 * experience.reward)

    def train_step(self, experience, state):
        return AlgStep((), state, self.actor(experience.observation, state)[0])


def test_a_function_whose_capture_fails_goes_on_without_a_graph(caplog):
    assert_captured_as_eager(Sampling, bandit, graphs=2)
    assert caplog.text.count("could not be captured") == 1 and len(stand_in.streams) == 1


def test_a_weight_that_is_given_new_memory_is_still_trained():
    algorithm = after(ppo(), bandit)
    bias = algorithm.value.value.bias
    bias.data = torch.zeros_like(bias)
    algorithm.train_iter()
    assert bias.item() != 0 and graph_replays_in_an_iteration(algorithm) == 5


def test_a_tensor_task_moves_to_the_device_and_is_captured_with_the_rollout_step():
    def lake():
        return create_environment("alf_lite/TensorFrozenLake-v0", 2, seed=0, max_episode_steps=5)

    rollout = loop_of(assert_captured_as_eager(ppo(), lake, graphs=3)).rollout
    assert rollout.holds_env and rollout._env.task.is_hole.device.type != "cpu"
