"""Users' own modules in each role, and the keys of the observation that each network reads."""

import functools
import logging
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.testing import assert_close

from alf_lite import Policy, TensorSpec, UserError, algorithms, networks, specs, transformers
from alf_lite.algorithms import DqnAlgorithm, PPOAlgorithm, SacAlgorithm, Td3Algorithm
from alf_lite.playback.onnx import export_onnx
from tests.building import REPLAY, build, mean_return, trained, with_adam, world

OFF_POLICY = {**REPLAY, "initial_collect_steps": 50, "unroll_length": 2, "num_updates_per_train_iter": 2}
OFF_POLICY |= {"mini_batch_length": 2}
LSTM = functools.partial(networks.EncodingNetwork, fc_layer_params=(8,), lstm_hidden_size=8)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))


class Table(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.rows = nn.Embedding.from_pretrained(torch.zeros(3, width), freeze=False)

    def forward(self, arm):
        return self.rows(arm)


class Choice(Table):
    def forward(self, arm):
        return Categorical(logits=self.rows(arm))


class Gaussian(nn.Module):
    def __init__(self, observation_spec, action_spec):
        super().__init__()
        self.mean = mlp(observation_spec.numel, action_spec.numel)

    def forward(self, observation):
        return Normal(15 + self.mean(observation), 1.0)


class Steer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(1, 1)

    def forward(self, observation):
        return 15 + 5 * self.layers(observation).tanh()


class Critic(nn.Module):
    def __init__(self, observation_spec, action_spec):
        super().__init__()
        self.layers = mlp(observation_spec.numel + action_spec.numel, 1)

    def forward(self, observation, action):
        return self.layers(torch.cat([observation, (action - 15) / 5], -1))


class Recurrent(nn.Module):
    state_spec = TensorSpec((16,))

    def __init__(self, spec):
        super().__init__()
        self.cell = nn.GRUCell(spec.numel, 16)

    def forward(self, inputs, state):
        state = self.cell(inputs, state)
        return state, state


class BothKinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.aim, self.gear = mlp(1, 1), mlp(1, 3)

    def forward(self, observation):
        return {"gear": self.gear(observation), "aim": self.aim(observation)}


@pytest.mark.parametrize(
    ("kind", "task", "good", "parts"),
    [
        (PPOAlgorithm, "Bandit", 1, {"actor_network_ctor": Table, "value_network_ctor": lambda: Table(1)}),
        (PPOAlgorithm, "Bandit", 1, {"actor_network_ctor": Choice()}),
        (PPOAlgorithm, "Bandit", 1, {"encoder_ctor": nn.Embedding(3, 8)}),
        (PPOAlgorithm, "Aim", -0.15, {"actor_network_ctor": Gaussian, "value_network_ctor": mlp(1, 1)}),
        (PPOAlgorithm, "Mixed", 1.8, {"actor_network_ctor": BothKinds}),
        (DqnAlgorithm, "Bandit", 1, {"q_network_ctor": Table}),
        (DqnAlgorithm, "Bandit", 1, {"q_network_ctor": Table(15), "num_atoms": 5, "value_range": (0, 1)}),
        (DqnAlgorithm, "Bandit", 1, {"encoder_ctor": nn.Embedding(3, 8)}),
        (SacAlgorithm, "Aim", -0.15, {"actor_network_ctor": mlp(1, 1), "critic_network_ctor": Critic}),
        (Td3Algorithm, "Aim", -0.15, {"actor_network_ctor": Steer, "critic_network_ctor": Critic}),
    ],
)
def test_an_ordinary_module_learns_in_each_role_and_exports(kind, task, good, parts):
    config = {} if kind is PPOAlgorithm else OFF_POLICY
    if kind is Td3Algorithm:
        parts = {**parts, "exploration_noise": 0.3, "actor_optimizer": torch.optim.Adam}
    if kind is SacAlgorithm:
        parts = {**parts, "initial_log_alpha": -3.0}
    algorithm = trained(with_adam(kind, **parts), world(task, 16), 300 if task == "Aim" and config else 40, **config)
    assert mean_return(algorithm) >= good
    if parts.get("actor_network_ctor") in (Gaussian, BothKinds):
        assert export_onnx(algorithm, world(task), Path("policy.onnx")) <= 1e-5


def test_a_module_with_recurrent_state_learns_what_needs_it():
    ctor = with_adam(PPOAlgorithm, encoder_ctor=Recurrent, actor_observation_keys="cue", critic_observation_keys="cue")
    assert mean_return(trained(ctor, world("Recall", 32), 30)) == 1


def test_a_critic_of_one_input_gets_the_observation_and_the_action_joined():
    critic = networks.build_network(nn.Linear(3, 1), "critic", TensorSpec((2,)), TensorSpec((1,)))
    value, _ = critic((torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0]])))
    assert_close(value, critic.module(torch.tensor([1.0, 2.0, 3.0])))


def test_a_given_module_is_copied_and_the_trial_leaves_its_statistics_alone():
    given = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 4))
    algorithm = build(with_adam(PPOAlgorithm, encoder_ctor=given), world("Aim"))
    assert_close(algorithm.encoder.module.state_dict(), given.state_dict())
    assert algorithm.encoder.module[0].training and algorithm.encoder.module is not given


@pytest.mark.parametrize("encoder", [None, networks.EncodingNetwork])
def test_the_mask_applies_to_the_logits_of_an_ordinary_actor(encoder):
    parts = {"actor_network_ctor": lambda spec: mlp(spec.numel, 5), "encoder_ctor": encoder}
    ctor = with_adam(PPOAlgorithm, actor_observation_keys="noise", critic_observation_keys="noise", **parts)
    assert mean_return(trained(ctor, world("Masked", 4), 5), epsilon=1.0) > 0


class Wide(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layer = nn.Linear(1, 2)

    def forward(self, inputs, state=()):
        return self.layer(inputs), state


@pytest.mark.parametrize(
    ("kind", "task", "parts", "message"),
    [
        (PPOAlgorithm, "Aim", {"value_network_ctor": mlp(1, 2)}, r"value network, returned shape \(3, 2\).* be \(3,\)"),
        (PPOAlgorithm, "Aim", {"value_network_ctor": Wide}, r"Wide, as the value network, returned output of shape"),
        (PPOAlgorithm, "Aim", {"actor_network_ctor": mlp(4, 1)}, r"failed on the input torch.float32\[3, 1\]"),
        (PPOAlgorithm, "Aim", {"actor_network_ctor": Wide}, "no distribution"),
        (PPOAlgorithm, "Aim", {"encoder_ctor": nn.LSTM(1, 4)}, "something other than features"),
        (PPOAlgorithm, "Aim", {"encoder_ctor": lambda spec: 3}, "made a int"),
        (PPOAlgorithm, "Bandit", {"actor_network_ctor": Table(4)}, r"must be \(3, 3\)"),
        (Td3Algorithm, "Aim", {"actor_network_ctor": mlp(1, 1)}, "an action outside"),
        (Td3Algorithm, "SteeredRecall", {"actor_network_ctor": mlp(1, 1), "actor_observation_keys": "cue"}, "outside"),
        (Td3Algorithm, "Aim", {"critic_network_ctor": mlp(2, 1)}, "never disagree"),
        (DqnAlgorithm, "Bandit", {"q_network_ctor": Table, "dueling": True}, "dueling is set"),
        (PPOAlgorithm, "Recall", {"actor_observation_keys": ["cues"]}, "no key 'cues'.*Did you mean 'cue'"),
        (PPOAlgorithm, "Recall", {"actor_observation_keys": []}, "a name or a list of names"),
        (PPOAlgorithm, "Aim", {"critic_observation_keys": "cue"}, "need a Dict"),
        (DqnAlgorithm, "Recall", {"actor_observation_keys": "cue", "critic_observation_keys": "secret"}, "differ"),
    ],
)
def test_a_broken_contract_is_refused_at_the_start(kind, task, parts, message):
    with pytest.raises(UserError, match=message):
        build(with_adam(kind, **parts), world(task))


def test_only_a_subclass_with_a_hook_of_its_own_may_read_its_network_in_its_own_way(caplog):
    class Renamed(PPOAlgorithm):
        pass

    class TwoValues(PPOAlgorithm):
        def calc_loss(self, experience, train_info):
            return super().calc_loss(experience, train_info._replace(value=train_info.value[..., 0]))

    with caplog.at_level(logging.WARNING):
        assert type(build(with_adam(TwoValues, value_network_ctor=Wide), world("Aim")).value) is Wide
    assert "output of shape (3, 2)" in caplog.text
    with pytest.raises(UserError, match=r"output of shape \(3, 2\)"):
        build(with_adam(Renamed, value_network_ctor=Wide), world("Aim"))


WITH_CRITICS = [
    (algorithms.ActorCriticAlgorithm, "Recall", {}),
    (PPOAlgorithm, "Recall", {}),
    (algorithms.TrpoAlgorithm, "Recall", {}),
    (algorithms.ImpalaAlgorithm, "Recall", {}),
    (algorithms.AsyncPPOAlgorithm, "Recall", {}),
    (SacAlgorithm, "Recall", OFF_POLICY),
    (SacAlgorithm, "SteeredRecall", OFF_POLICY),
    (algorithms.DdpgAlgorithm, "SteeredRecall", OFF_POLICY),
    (Td3Algorithm, "SteeredRecall", OFF_POLICY),
]


@pytest.mark.parametrize(("kind", "task", "config"), WITH_CRITICS)
@pytest.mark.parametrize("encoder", [None, LSTM])
def test_each_network_reads_its_own_keys_and_no_others(kind, task, config, encoder):
    ctor = with_adam(kind, actor_observation_keys=["cue"], critic_observation_keys="secret", encoder_ctor=encoder)
    algorithm = trained(ctor, world(task, 4), 10, **config)
    step = algorithm.env.reset()

    def gradients(read):
        observation = {key: value.clone().requires_grad_() for key, value in step.observation.items()}
        read(observation).sum().backward()
        return {key for key, value in observation.items() if value.grad is not None}

    def output_of(network, inputs):
        return network(inputs, specs.zeros(network.state_spec, (4,)))[0]

    def action(observation):
        output = output_of(algorithm.actor, observation)
        return output if isinstance(output, torch.Tensor) else output.log_prob(output.sample())

    def value(observation):
        if not config:
            return output_of(algorithm.value, observation)
        return output_of(algorithm.critics, (observation, () if task == "Recall" else torch.zeros(4, 1)))

    assert (gradients(action), gradients(value)) == ({"cue"}, {"secret"})


def test_a_policy_and_its_export_need_only_the_actors_keys():
    import onnxruntime

    ctor = with_adam(PPOAlgorithm, actor_observation_keys=["cue", "prev_action"], encoder_ctor=LSTM)
    chain = [transformers.ObservationNormalizer, transformers.PreviousStepInputs]
    algorithm = trained(ctor, world("Recall", 32), 40, data_transformer_ctor=chain)
    for cue in (0, 1):
        policy = Policy(algorithm)
        assert [policy({"cue": [each]}) for each in (2.0 * cue - 1, 0.0, 0.0)][-1] == cue
    export_onnx(algorithm, world("Recall"), Path("policy.onnx"))
    names = [each.name for each in onnxruntime.InferenceSession("policy.onnx").get_inputs()]
    assert "observation.cue" in names and "observation.secret" not in names
