"""From the same weights and steps, our update moves each parameter as Stable-Baselines3's or sb3-contrib's does.

Both sides use plain SGD, because Adam would hide a wrong scale. Each difference that is meant is stated where it shows.
"""

import functools
import math

import gin
import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from torch import nn
from torch.testing import assert_close

from alf_lite import Experience, algorithms, optimizers
from alf_lite.environments import create_environment
from alf_lite.sources import Unroll
from alf_lite.training.loop import loop_of
from tests.building import build
from tests.worlds import Track

STEPS, RATE = 14, 0.05
SGD = {"optimizer_class": torch.optim.SGD, "activation_fn": nn.Tanh}
PEER = {"gamma": 0.9, "learning_rate": RATE, "seed": 0, "device": "cpu"}


@pytest.fixture(autouse=True)
def _small_networks():
    gin.parse_config("EncodingNetwork.fc_layer_params = (5,)\nCriticNetwork.joint_fc_layer_params = (5,)")
    gin.parse_config("EncodingNetwork.activation = 'tanh'\nCriticNetwork.activation = 'tanh'")


class Recorded(gym.Wrapper):
    """Keeps the peer's steps as our rows: step type, reward, discount and observation."""

    def __init__(self, env):
        super().__init__(env)
        self.rows, self.actions = [], []

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        self.rows.append((0, 0.0, 1.0, observation))
        return observation, info

    def step(self, action):
        observation, reward, terminated, truncated, _ = result = self.env.step(action)
        self.rows.append((1 + (terminated or truncated), reward, float(not terminated), observation))
        self.actions.append(action)
        return result

    def action_masks(self):
        return mask_of(self.rows[-1][3])

    def experience(self, actions):
        step_type, *fields = (torch.tensor(np.array(column))[:, None] for column in zip(*self.rows, strict=True))
        valid = step_type != 2
        valid[-1] = False
        actions = torch.tensor(np.array(actions)).reshape(STEPS, *self.action_space.shape)
        action = actions[(valid.cumsum(0) - 1)]
        action = action.long() if isinstance(self.action_space, spaces.Discrete) else action
        assert valid.sum() == STEPS and set(fields[1][step_type == 2].tolist()) == {0, 1}
        return Experience(step_type.int(), *(each.float() for each in fields), action=action, valid=valid)


def mask_of(observation):
    return observation > observation.min(-1, keepdims=True)


def matched(*pairs):
    """Ours and theirs, parameter by parameter, set to the same random values."""
    found = {}
    for ours, theirs in pairs:
        lists = [
            [p for part in side for p in getattr(part, "parameters", lambda q=part: [q])()] for side in (ours, theirs)
        ]
        for own, other in zip(*lists, strict=True):
            own.data.copy_(other.data.normal_(0, 0.4))
            found[own] = other, own.detach().clone()
    return found


def changes(parameters):
    ours, theirs = (
        [(own - start, other - start)[side].flatten() for own, (other, start) in parameters.items()] for side in (0, 1)
    )
    return torch.cat(ours).detach(), torch.cat(theirs).detach()


def assert_same_change(parameters):
    ours, theirs = changes(parameters)
    assert theirs.abs().max() > 1e-3
    assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


def actor_and_value(ours, policy):
    head = ours.actor.projections[0]
    heads = (
        ([head.mean, head.log_std], [policy.action_net, policy.log_std])
        if hasattr(head, "mean")
        else ([head], [policy.action_net])
    )
    memory = [[getattr(policy, name)] if hasattr(policy, name) else [] for name in ("lstm_actor", "lstm_critic")]
    actor = matched(([ours.actor.memory, ours.actor.layers], [*memory[0], policy.mlp_extractor.policy_net]), heads)
    value = ours.value.memory, ours.value.layers, ours.value.value
    return actor, matched((value, [*memory[1], policy.mlp_extractor.value_net, policy.value_net]))


def on_policy_pair(
    kind, peer_kind, action_space, options, peer_options, epochs=1, policy="MlpPolicy", **policy_options
):
    """Both have trained on the peer's first rollout. Ours standardises a whole unroll, so that is off on both sides."""
    env, shared = Recorded(Track(action_space)), {"normalize_advantage": False, "gae_lambda": 0.8, "n_steps": STEPS}
    peer = peer_kind(
        policy, env, policy_kwargs={"net_arch": [5], **SGD, **policy_options}, **shared, **PEER, **peer_options
    )
    ctor = functools.partial(kind, gamma=0.9, td_lambda=0.8, normalize_advantages=False, **options)
    ours = build(ctor, create_environment(Track(action_space)), num_updates_per_train_iter=epochs, unroll_length=99)
    parameters = actor_and_value(ours, peer.policy)
    peer.learn(STEPS)
    rows = env.experience(peer.rollout_buffer.actions)
    if peer_kind is sb3_contrib.MaskablePPO:
        head = ours.actor.projections[0]
        ours.actor.head = lambda features, seen: head(features, mask=torch.tensor(mask_of(seen.numpy())))[0]
    with torch.no_grad():
        rows = rows._replace(rollout_info=ours.evaluate_unroll(rows))
    ours.train_on(Unroll(rows, rows, len(rows.valid) - 1))
    return parameters


either_action = pytest.mark.parametrize("action_space", [None, spaces.Box(-1, 1, (2,))], ids=["discrete", "continuous"])
WEIGHTS = {
    "entropy_regularization": 0.1,
    "td_loss_weight": 0.7,
    "optimizer": optimizers.SGD(RATE, gradient_clipping=0.5),
}
PEER_WEIGHTS = {"ent_coef": 0.1, "vf_coef": 0.7, "max_grad_norm": 0.5}
PPO = (
    {**WEIGHTS, "importance_ratio_clipping": 0.015},
    {**PEER_WEIGHTS, "clip_range": 0.015, "batch_size": STEPS, "n_epochs": 4},
)


@either_action
def test_a2c(action_space):
    peer_options = {**PEER_WEIGHTS, "use_rms_prop": False}
    actor, value = on_policy_pair(algorithms.ActorCriticAlgorithm, sb3.A2C, action_space, WEIGHTS, peer_options)
    assert_same_change(actor | value)


@either_action
def test_ppo(action_space):
    actor, value = on_policy_pair(algorithms.PPOAlgorithm, sb3.PPO, action_space, *PPO, epochs=4)
    assert_same_change(actor | value)


def test_ppo_with_masks():
    actor, value = on_policy_pair(algorithms.PPOAlgorithm, sb3_contrib.MaskablePPO, None, *PPO, epochs=4)
    assert_same_change(actor | value)


def test_recurrent_ppo(monkeypatch):
    # The peer shuffles by cutting its rollout at a random step, through which no gradient passes.
    monkeypatch.setattr(np.random, "randint", lambda *_, **__: 0)
    gin.parse_config("EncodingNetwork.fc_layer_params = ()\nEncodingNetwork.lstm_hidden_size = 4")
    policy = {"policy": "MlpLstmPolicy", "net_arch": [], "lstm_hidden_size": 4}
    actor, value = on_policy_pair(algorithms.PPOAlgorithm, sb3_contrib.RecurrentPPO, None, *PPO, epochs=4, **policy)
    assert_same_change(actor | value)


@either_action
def test_trpo(action_space):
    options = {"optimizer": optimizers.SGD(RATE), "cg_iterations": 50, "value_steps": 3}
    peer_options = {"cg_max_steps": 50, "n_critic_updates": 3, "batch_size": STEPS}
    if action_space:  # The peer averages a Gaussian's divergence over the action's entries, where the paper sums.
        peer_options |= {"target_kl": 0.01 / 2, "cg_damping": 0.1 / 2}
    actor, value = on_policy_pair(algorithms.TrpoAlgorithm, sb3_contrib.TRPO, action_space, options, peer_options)
    assert_same_change(value)
    # We bound KL(old || new), as the paper does, and the peer KL(new || old). So one may cut its step once more.
    ours, theirs = changes(actor)
    assert any(torch.allclose(ours, share * theirs, atol=2e-4) for share in (0.8, 1, 1.25))


def off_policy_pair(kind, peer_kind, action_space, options, peer_options, **policy_options):
    """Ours with a batch of the peer's transitions, and the peer, whose every sample is all of those."""
    env = Recorded(Track(action_space))
    peer = peer_kind(
        "MlpPolicy",
        env,
        policy_kwargs={"net_arch": [5], **SGD, **policy_options},
        buffer_size=99,
        train_freq=1,
        **PEER,
        **peer_options,
    )
    peer.learn(STEPS).set_logger(Logger(None, []))
    peer.replay_buffer.sample = lambda *_, **__: peer.replay_buffer._get_samples(np.arange(STEPS))
    options = options if kind is algorithms.CrossQAlgorithm else {"target_update_tau": 0.3, **options}
    ctor = functools.partial(kind, gamma=0.9, optimizer=optimizers.SGD(RATE), **options)
    ours = build(ctor, create_environment(Track(action_space)))
    loop_of(ours).build()
    rows = env.experience(env.actions)
    starts = rows.valid[:, 0].nonzero()[:, 0]
    pairs = torch.stack([starts, starts + 1])
    return ours, peer, Experience(*(each[pairs, 0] if torch.is_tensor(each) else each for each in rows))


def test_dqn():
    ours, peer, batch = off_policy_pair(algorithms.DqnAlgorithm, sb3.DQN, None, {"double": False}, {"tau": 0.3})
    parameters = matched(([ours.q], [peer.q_net]), ([ours.target_q], [peer.q_net_target]))
    peer.train(3, STEPS)
    for _ in range(3):
        loop_of(ours).learner.learn(batch)
    assert_same_change(parameters)


def with_equal_noise(monkeypatch, scale):
    noise = scale * torch.randn(STEPS, 2)
    monkeypatch.setattr(torch, "randn", lambda shape, **_: noise.view(shape))
    monkeypatch.setattr(torch, "randn_like", noise.view_as)
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, **__: noise)
    monkeypatch.setattr(torch.Tensor, "normal_", lambda self, mean, std: self.copy_(std * noise))


def actor_critic_pair(kind, peer_kind, held, peer_options, **policy_options):
    """The peer's actor sees critics that have already moved, and ours those before. So one of them is held still."""
    gin.parse_config("NormalProjectionNetwork.init_std = 1.0")
    options = {f"{held}_optimizer": optimizers.SGD(0.0)}
    if issubclass(kind, algorithms.SacAlgorithm):
        options["alpha_optimizer"] = optimizers.Adam(RATE)
    ours, peer, batch = off_policy_pair(
        kind, peer_kind, spaces.Box(1, 5, (2,)), options, peer_options, **policy_options
    )
    getattr(peer, held).optimizer.step = lambda: None
    return ours, peer, batch


def assert_same_updates(ours, peer, batch, parameters, count):
    peer.train(count, STEPS)
    for _ in range(count):
        loop_of(ours).learner.learn(batch)
    assert_same_change(parameters)
    if isinstance(ours, algorithms.SacAlgorithm):
        assert ours.log_alpha[0].item() == pytest.approx(peer.log_ent_coef.item(), abs=1e-5)


either_held = pytest.mark.parametrize("held", ["actor", "critic"])


@either_held
@pytest.mark.parametrize("peer_kind", [sb3.DDPG, sb3.TD3, sb3.SAC, sb3_contrib.TQC])
def test_actors_and_critics(peer_kind, held, monkeypatch):
    kind = getattr(algorithms, f"{peer_kind.__name__.capitalize()}Algorithm")
    ours, peer, batch = actor_critic_pair(kind, peer_kind, held, {"tau": 0.3})
    pairs = [
        ([ours.actor], [peer.actor]),
        ([ours.critics], [peer.critic]),
        ([ours.target_critics], [peer.critic_target]),
    ]
    is_soft = isinstance(ours, algorithms.SacAlgorithm)
    parameters = matched(*pairs, *[] if is_soft else [([ours.target_actor], [peer.actor_target])])
    with_equal_noise(monkeypatch, 0.5 if is_soft else 2)
    assert_same_updates(ours, peer, batch, parameters, 2)


@either_held
def test_crossq(held, monkeypatch):
    """The peer normalises in its actor too, and divides a batch's variance by n - 1. Both are switched off."""
    ours, peer, batch = actor_critic_pair(algorithms.CrossQAlgorithm, sb3_contrib.CrossQ, held, {})
    peer.actor.latent_pi = nn.Sequential(*(each for each in peer.actor.latent_pi if not hasattr(each, "ra_var")))
    monkeypatch.setattr(torch.Tensor, "var", lambda self, dim: torch.var(self, dim, correction=0))
    parameters = matched(([ours.actor], [peer.actor]), ([ours.critics], [peer.critic]))
    with_equal_noise(monkeypatch, 0.5)
    assert_same_updates(ours, peer, batch, parameters, 6)
    statistics = (
        [each for each in side.buffers() if each.ndim] for side in (ours.critics.members[0].joint, peer.critic.qf0)
    )
    assert_close(*statistics, atol=1e-5, rtol=1e-3)


class Drift(gym.Env):
    observation_space, action_space = spaces.Box(-9, 9, (3,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        self.place, self.count = np.float32([0.5, -0.3, 0.2]), 0
        return self.place, {}

    def step(self, action):
        self.place, self.count = self.place + np.float32([*action, action.sum()]) / 2, self.count + 1
        return self.place, -float(abs(self.place - 1).sum()), self.count == 3, False, {}


def test_ars(monkeypatch):
    """We divide by the returns' deviation over n, as the paper's code does, and the peer by that over n - 1."""
    directions = torch.randn(4, 3, 2)
    peer = sb3_contrib.ARS("LinearPolicy", Drift(), n_delta=4, n_top=2, delta_std=0.1, learning_rate=RATE)
    ctor = functools.partial(algorithms.ArsAlgorithm, noise=0.1, optimizer=optimizers.SGD(RATE * math.sqrt(3 / 4)))
    ours = build(ctor, create_environment(Drift, 8), complete_episodes=True, unroll_length=1)
    monkeypatch.setattr(torch, "randn", lambda *_, **__: directions)
    monkeypatch.setattr(torch, "normal", lambda **_: directions.transpose(1, 2).flatten(1))
    peer.learn(1)
    ours.train_iter()
    assert ours.weights.abs().max() > 1e-3
    assert_close(ours.weights.T.flatten(), peer.weights, atol=1e-5, rtol=1e-3)
