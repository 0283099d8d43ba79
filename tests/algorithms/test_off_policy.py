import functools
import math

import gin
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from alf_lite import UserError, algorithms, optimizers
from alf_lite.environments import create_environment
from alf_lite.training.loop import loop_of
from tests.building import REPLAY, build, first_prediction, mean_return, trained, with_adam, world


class Table(nn.Module):
    """A network that ignores its input."""

    def __init__(self, values, *specs, **options):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values))

    def forward(self, inputs, state=()):
        rows = len(inputs[0] if isinstance(inputs, tuple) else inputs)
        return self.values.expand(rows, *self.values.shape), state


def first_target(algorithm):
    rows = algorithm.unroll(2)
    return algorithm.train_sequence(rows, algorithm.get_initial_train_state(1)).target.item()


@pytest.mark.parametrize(("double", "target"), [(True, 1 + 0.5 * 10), (False, 1 + 0.5 * 20)])
def test_double_dqn_lets_the_online_network_choose(double, target):
    dqn = build(
        with_adam(
            algorithms.DqnAlgorithm, q_network_ctor=functools.partial(Table, [10.0, 20.0]), gamma=0.5, double=double
        ),
        world("Counter"),
    )
    dqn.q.values.data = torch.tensor([2.0, 1.0])
    assert first_target(dqn) == target


def test_td3_takes_the_smaller_critic_and_moves_its_actor_every_second_update():
    values = iter([6.0, 4.0])
    env = world("Counter", 1, {"action_space": spaces.Box(-1, 1, (1,))})
    assert (
        first_target(
            build(
                with_adam(algorithms.Td3Algorithm, critic_network_ctor=lambda spec: Table(next(values)), gamma=0.5), env
            )
        )
        == 3
    )
    td3 = trained(with_adam(algorithms.Td3Algorithm), env, 1, num_updates_per_train_iter=6, **REPLAY)
    steps = {name.partition(".")[0]: moments["step"].item() for name, moments in td3._ownership.state_dict().items()}
    assert steps == {"actor": 3, "critics": 6}


def test_discrete_sac_bootstraps_from_the_soft_value():
    ctor = with_adam(
        algorithms.SacAlgorithm,
        critic_network_ctor=functools.partial(Table, [2.0, 6.0]),
        gamma=0.5,
        initial_log_alpha=math.log(3),
    )
    sac = build(ctor, world("Counter"))
    nn.init.zeros_(sac.actor.projections[0].logits.weight)
    assert first_target(sac) == pytest.approx(1 + 0.5 * (4 + 3 * math.log(2)))


@pytest.mark.parametrize(
    ("name", "options", "entropy"),
    [("Bandit", {"target_entropy_share": 0.6}, 0.6 * math.log(3)), ("Aim", {"target_entropy": 0.0}, math.log(5))],
)
def test_sac_tunes_its_temperature_to_the_target_entropy(name, options, entropy):
    gin.parse_config("CriticNetwork.joint_fc_layer_params = (32, 32)")
    ctor = with_adam(algorithms.SacAlgorithm, 5e-3, alpha_optimizer=optimizers.SGD(0.1), **options)
    policy = first_prediction(trained(ctor, world(name, 16), 90, unroll_length=2, **REPLAY)).info["action_distribution"]
    assert -policy.log_prob(policy.sample((300,))).mean().item() == pytest.approx(entropy, abs=0.15)


@pytest.mark.parametrize("algorithm_class", [algorithms.SacAlgorithm, algorithms.Td3Algorithm])
@pytest.mark.parametrize("bound", [np.inf, np.finfo(np.float32).max])
def test_an_unbounded_action_is_refused_by_dimension(algorithm_class, bound):
    env = world("Counter", 1, {"action_space": spaces.Box(-1, np.array([1, bound], np.float32))})
    with pytest.raises(UserError, match="dimension 1"):
        build(with_adam(algorithm_class), env)


@pytest.mark.parametrize("algorithm_class", [algorithms.SacAlgorithm, algorithms.Td3Algorithm])
def test_replay_holds_one_action_scale_through_warm_up_and_after(algorithm_class):
    algorithm = trained(
        with_adam(algorithm_class, 0.0), world("Aim"), 4, unroll_length=50, initial_collect_steps=50, **REPLAY
    )
    actions = loop_of(algorithm).source.shards.buffer.everything().action
    assert 10 <= actions.min() < 11 and 19 < actions[:100].max() <= actions.max() <= 20
    assert actions[100:].mean().item() == pytest.approx(15, abs=0.7)


@pytest.mark.parametrize("algorithm_class", [algorithms.SacAlgorithm, algorithms.DqnAlgorithm])
def test_a_recurrent_learner_recalls_a_cue_from_stored_state(algorithm_class):
    gin.parse_config(
        """EncodingNetwork.fc_layer_params = ()
EncodingNetwork.lstm_hidden_size = 16
CriticNetwork.lstm_hidden_size = 16
CriticNetwork.joint_fc_layer_params = ()"""
    )
    env = create_environment("alf_lite/Recall-v0", 16, env_kwargs={"delay": 1}, seed=0)
    config = {**REPLAY, "mini_batch_length": 4, "burn_in_length": 1, "unroll_length": 2, "initial_collect_steps": 200}
    assert mean_return(trained(with_adam(algorithm_class, 0.02, n_step=2), env, 50, **config)) == 1
