import functools
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from alf_lite import AlgStep, UserError, algorithms, networks, play, transformers
from alf_lite.bin import export
from alf_lite.environments import create_environment
from alf_lite.playback.export import export_onnx
from tests.building import REPLAY, ROOT, Spy, build, trained, trainer_for, with_adam, world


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
        previous, *following = session.run(None, {**given, **state})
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
    ],
)
def test_other_policies_export(ctor, name):
    assert export_onnx(trained(ctor, world(name), 1, **REPLAY), world(name), Path("policy.onnx")) <= 1e-5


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
