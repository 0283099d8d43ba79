import functools
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from alf_lite import AlgStep, Checkpointer, UserError, algorithms, networks, play, transformers
from alf_lite.bin import export
from alf_lite.environments import create_environment
from alf_lite.playback.onnx import export_onnx
from tests.building import REPLAY, ROOT, Spy, build, quickly, trained, trainer_for, with_adam, world
from tests.networks.test_beta_head import BETA_ACTOR
from tests.worlds import Echo


def replayed(model, episode):
    """The actions that the file gives for a recorded episode, fed as docs/play.md says."""
    session = onnxruntime.InferenceSession(model)
    state = {
        each.name: np.ones((1, *each.shape[1:]), np.float32)
        for each in session.get_inputs()
        if each.name.startswith("state_")
    }
    actions, previous, rewards = [], np.zeros_like(episode["action"][:1]), np.append(np.float32(0), episode["reward"])
    for step in range(len(episode["action"])):
        given = {
            "is_first": np.array([step == 0]),
            "observation": episode["observation"][step][None],
            "prev_action": previous,
            "reward": rewards[step][None],
        }
        previous, *following = session.run(
            None, {each.name: (given | state)[each.name] for each in session.get_inputs()}
        )
        state = dict(zip(state, following, strict=True))
        actions.append(previous[0])
    return actions


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_recurrent_policy_with_transformers_matches_play(cell):
    def make():
        return create_environment("Pendulum-v1", seed=0, max_episode_steps=10)

    actor = functools.partial(networks.ActorDistributionNetwork, lstm_hidden_size=8, rnn_cell=cell)
    chain = [transformers.ObservationNormalizer, transformers.FrameStacker, transformers.PreviousStepInputs]
    trainer = trainer_for(
        make,
        with_adam(algorithms.PPOAlgorithm, actor_network_ctor=actor),
        num_iterations=3,
        data_transformer_ctor=chain,
    )
    trainer.train()
    play("run", make(), trainer.algorithm, num_episodes=1, render=False, out="episodes")
    export_onnx(trainer.algorithm, make(), Path("policy.onnx"))
    episode = np.load("episodes/episode-000000.npz")
    np.testing.assert_allclose(replayed("policy.onnx", episode), episode["action"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("ctor", "name"),
    [
        (with_adam(algorithms.DqnAlgorithm, noisy=True, dueling=True, num_atoms=5), "Masked"),
        (with_adam(algorithms.SacAlgorithm), "Mixed"),
        (with_adam(algorithms.Td3Algorithm), "Aim"),
        (with_adam(algorithms.SacAlgorithm, actor_network_ctor=BETA_ACTOR), "Aim"),
    ],
)
def test_other_policies_export(ctor, name):
    assert export_onnx(trained(ctor, world(name), 1, **REPLAY), world(name), Path("policy.onnx")) <= 1e-5


class Leaning(Spy):
    """Leaves the bounds of ±0.1, and comes back within them by what it remembers of that."""

    def rollout_step(self, time_step, state):
        return AlgStep(0.107 - 0.5 * time_step.prev_action + 0 * time_step.observation + time_step.reward[:, None] / 99)


@pytest.mark.parametrize("dtype", [pytest.param(np.float32, marks=pytest.mark.slow), np.float64])
def test_the_file_gives_the_actions_that_the_environment_gets(dtype):
    space = spaces.Box(-0.1, 0.1, (1,), dtype)
    env = create_environment(functools.partial(Echo, space), seed=0)
    algorithm = build(Leaning, env)
    export_onnx(algorithm, env, Path("policy.onnx"))
    Checkpointer("run/train/algorithm", algorithm=algorithm).save(0)
    play("run", env, algorithm, num_episodes=1, render=False, out="episodes")
    episode = np.load("episodes/episode-000000.npz")
    actions, executed = replayed("policy.onnx", episode), episode["observation"][1:]
    np.testing.assert_allclose(actions, executed, atol=1e-7, rtol=0)
    np.testing.assert_allclose(executed[:2, 0], [0.1, 0.107 - 0.107 / 2 + 1 / 99], atol=1e-7)
    assert all(space.contains(each.astype(dtype)) for each in actions)


@pytest.mark.slow
def test_the_check_notices_a_file_that_does_not_clip(monkeypatch):
    monkeypatch.setattr("alf_lite.playback.onnx._Step._clipped", lambda self, action: action)
    env = create_environment(functools.partial(Echo, spaces.Box(-0.1, 0.1, (1,))), seed=0)
    Path("policy.onnx").write_text("precious")
    with pytest.raises(UserError, match=r"differ from play's by 0\.007"):
        export_onnx(build(Leaning, env), env, Path("policy.onnx"))
    assert Path("policy.onnx").read_text() == "precious"


def test_a_policy_exports_itself_with_a_module_that_has_no_name():
    encoder = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.0), torch.nn.Tanh())
    policy = quickly(env="Pendulum-v1", params={"PPOAlgorithm.encoder_ctor": encoder})
    policy.algorithm.train()
    stream = torch.get_rng_state()
    policy.export("out/policy.onnx")
    assert policy.algorithm.training and torch.get_rng_state().equal(stream)
    observation, session = np.random.default_rng(0).normal(size=(5, 3)), onnxruntime.InferenceSession("out/policy.onnx")
    (action,) = session.run(None, {"observation": observation.astype(np.float32)})
    assert json.loads(session.get_modelmeta().custom_metadata_map["spaces"]) == {
        "observation": {"shape": [3], "dtype": "float32", "low": [-1, -1, -8], "high": [1, 1, 8]},
        "action": {"shape": [1], "dtype": "float32", "low": -2, "high": 2},
    }
    np.testing.assert_allclose(action, policy(observation), atol=1e-6)


@pytest.mark.slow
def test_a_policy_that_branches_on_values_is_refused_in_one_line(capfd):
    class Branching(Spy):
        def rollout_step(self, time_step, state):
            return AlgStep(time_step.observation + (15 if time_step.observation.sum() > 0 else 12))

    with pytest.raises(UserError, match=r"^Branching.predict_step cannot be exported .*pickle the policy\.$"):
        export_onnx(build(Branching, world("Aim")), world("Aim"), Path("policy.onnx"))
    assert capfd.readouterr() == ("", "")


def test_the_command_exports_the_pretrained_humanoid():
    assert export.main([f"--root_dir={ROOT}/pretrained/ppo_humanoid", "--out=humanoid.onnx"]) == 0
    assert [each.shape[1:] for each in onnxruntime.InferenceSession("humanoid.onnx").get_outputs()] == [[17]]


def test_a_policy_that_always_samples_is_refused():
    class Noisy(Spy):
        def rollout_step(self, time_step, state):
            return AlgStep(15 + torch.randn_like(time_step.observation))

    with pytest.raises(UserError, match="deterministic"):
        export_onnx(build(Noisy, world("Aim")), world("Aim"), Path("policy.onnx"))
    assert not Path("policy.onnx").exists()
