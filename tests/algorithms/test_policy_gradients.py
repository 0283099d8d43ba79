import functools

import pytest
import torch.distributions as td
from torch import nn

from alf_lite import algorithms, networks, optimizers
from alf_lite.environments import create_environment
from tests.building import build, collected, first_prediction, mean_return, trained, with_adam, world


@pytest.mark.parametrize("encoder", [None, networks.EncodingNetwork])
def test_a_cut_off_unroll_bootstraps_from_the_value_of_its_last_step(encoder):
    env = world("Counter", 1, {"length": 4, "rewards": (1.0, 1.0, 1.0, 1.0)})
    ppo = build(with_adam(algorithms.PPOAlgorithm, gamma=1.0, td_lambda=1.0, encoder_ctor=encoder), env)
    unroll = collected(ppo, 2, False, bootstrap=True).experience
    last = ppo.evaluate_unroll(unroll).value[2].item()
    targets = ppo.preprocess_experience(unroll).rollout_info.value_target[:2, 0]
    assert targets.tolist() == pytest.approx([2 + last, 1 + last], abs=1e-5) and abs(last) > 1e-4


def test_a_reward_on_the_edge_of_an_unroll_reaches_all_four_targets():
    env = world("Counter", 1, {"length": 4, "terminates": True, "rewards": (0.0, 0.0, 0.0, 1.0)})
    ppo = build(with_adam(algorithms.PPOAlgorithm, gamma=1.0, td_lambda=1.0), env)
    batch = ppo.preprocess_experience(collected(ppo, 4, False, bootstrap=True).experience)
    assert batch.rollout_info.value_target[batch.valid].tolist() == pytest.approx([1, 1, 1, 1], abs=1e-5)


@pytest.mark.parametrize(("target", "penalty", "lr_scale"), [(1e-9, 8.0, 1.2**-3), (10.0, 0.125, 1.2**3)])
def test_the_kl_penalty_and_the_learning_rate_adapt_to_the_target(target, penalty, lr_scale):
    ppo = trained(
        with_adam(algorithms.PPOAlgorithm, kl_penalty=1.0, kl_target=target, adaptive_lr=True), world("Aim", 8), 3
    )
    assert (ppo.kl_scale.item(), ppo.lr_scale.item()) == pytest.approx((penalty, lr_scale))


def kl_of_each_iteration(ctor, **config):
    algorithm, divergences = build(ctor, world("Aim", 32), **config), []
    for _ in range(5):
        before = first_prediction(algorithm).info.action_distribution
        algorithm.train_iter()
        divergences.append(td.kl_divergence(before, first_prediction(algorithm).info.action_distribution)[0].item())
    return divergences


def test_a_kl_penalty_holds_the_policy_back():
    free, held = (
        kl_of_each_iteration(
            with_adam(algorithms.PPOAlgorithm, 1e-3, importance_ratio_clipping=None, kl_penalty=weight),
            num_updates_per_train_iter=20,
        )
        for weight in (0.0, 20.0)
    )
    assert held[0] < free[0] / 10


@pytest.mark.parametrize("algorithm_class", [algorithms.TrpoAlgorithm, algorithms.TracAlgorithm])
def test_a_trust_region_is_used_but_never_left(algorithm_class):
    divergences = kl_of_each_iteration(with_adam(algorithm_class, lr=0.1, max_kl=0.004))
    assert 0.001 < min(divergences) <= max(divergences) <= 0.004 * 1.001


def test_reinforce_weights_each_step_by_its_standardised_return():
    pg = build(
        with_adam(algorithms.PolicyGradientAlgorithm, gamma=0.5), world("Counter", 1, {"length": 3, "terminates": True})
    )
    unroll = collected(pg, 3, True, bootstrap=True)
    loss = pg.calc_loss(unroll.experience, unroll.train_info).loss
    log_prob = unroll.train_info.action_distribution.log_prob(unroll.experience.action)[:-1]
    # The returns 1.75, 1.5 and 1 have mean 1.4167 and deviation 0.3118.
    assert (-loss / log_prob).flatten().tolist() == pytest.approx([1.069, 0.267, -1.336], abs=1e-3)


def test_ars_takes_the_papers_step():
    ctor = functools.partial(algorithms.ArsAlgorithm, optimizer=optimizers.SGD(lr=0.1), noise=0.01)
    ars = build(ctor, world("Aim", 2), complete_episodes=True, unroll_length=1)
    unroll = collected(ars, 1, True, complete_episodes=True)
    direction = ars._directions.item()
    ars.train_on(unroll)
    # With one pair, (r+ - r-) / std(r) is 2 with the sign of the better side; the aim lies above the centre.
    assert ars.weights.item() == pytest.approx(0.1 * 2 * abs(direction), rel=1e-4)


def test_a_users_own_modules_and_distribution_train():
    class BetaActor(nn.Module):
        def __init__(self, observation_spec, action_spec):
            super().__init__()
            self.layer = nn.Linear(1, 2)

        def forward(self, observation, state=()):
            assert observation.ndim == 2
            first, second = (1 + self.layer(observation).exp()).chunk(2, -1)
            return td.TransformedDistribution(td.Beta(first, second), [td.AffineTransform(10.0, 10.0)]), state

    ppo = trained(
        with_adam(algorithms.PPOAlgorithm, 0.03, actor_network_ctor=BetaActor, entropy_regularization=0.01),
        world("Aim", 32),
        25,
    )
    assert mean_return(ppo) > -0.1


def test_a_vector_reward_is_learned_as_its_sum():
    a2c = trained(
        with_adam(algorithms.ActorCriticAlgorithm, 0.03), world("TwoRewards", 2, {"length": 1, "terminates": True}), 100
    )
    assert first_prediction(a2c).info.value[0].item() == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize(
    ("algorithm_class", "iterations"), [(algorithms.ActorCriticAlgorithm, 100), (algorithms.PPOAlgorithm, 30)]
)
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_recurrent_policy_recalls_a_cue(algorithm_class, iterations, cell):
    encoder = functools.partial(networks.EncodingNetwork, fc_layer_params=(), lstm_hidden_size=16, rnn_cell=cell)
    env = create_environment("alf_lite/Recall-v0", 32, env_kwargs={"delay": 1}, seed=0)
    assert (
        mean_return(
            trained(with_adam(algorithm_class, encoder_ctor=encoder, entropy_regularization=0.02), env, iterations)
        )
        == 1
    )


@pytest.mark.parametrize("module", [algorithms.RNDAlgorithm, algorithms.ICMAlgorithm])
def test_curiosity_pays_more_for_what_is_new(module):
    ctor = with_adam(algorithms.Agent, 3e-3, rl_algorithm_cls=algorithms.PPOAlgorithm, intrinsic_reward_module=module)
    agent = trained(ctor, world("Counter", 4), 30)
    familiar = agent.unroll(8)
    novel = familiar._replace(observation=-2 * familiar.observation)
    rewards = [agent.intrinsic_reward_module.preprocess_experience(rows).reward for rows in (familiar, novel)]
    assert rewards[1].sum() > 5 * rewards[0].sum() > 0
    assert (rewards[0][familiar.is_first()] == 0).all()
