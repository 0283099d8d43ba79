"""Tiny runs under model version 2, through names that its release offers.

With that release's package first on the path, ``python tests/stored_runs.py FOLDER`` writes what ``fixtures/v2`` keeps.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import alf_lite
from alf_lite import nest
from alf_lite.bin import play, train

#: The name, in the working directory, of the episode that the offline run reads.
EPISODE = "episode-000000.npz"
SMALL = {
    "TrainerConfig.random_seed": 3,
    "TrainerConfig.device": "cpu",
    "TrainerConfig.compile": False,
    "TrainerConfig.num_iterations": 4,
    "TrainerConfig.num_checkpoints": 1,
    "TrainerConfig.unroll_length": 12,
    "TrainerConfig.mini_batch_size": 12,
    "TrainerConfig.num_updates_per_train_iter": 2,
    "create_environment.num_parallel_environments": 2,
    "create_environment.num_workers": 0,
    "create_environment.max_episode_steps": 20,
    "EncodingNetwork.fc_layer_params": (6,),
}
REPLAY = ["TrainerConfig.initial_collect_steps = 0", "TrainerConfig.replay_buffer_length = 40"]
PENDULUM = ["create_environment.env_name = 'Pendulum-v1'", "CriticNetwork.joint_fc_layer_params = (6,)"]
CARTPOLE = "create_environment.env_name = 'CartPole-v1'"
RUNS = {
    "ppo": ("ppo", CARTPOLE),
    "ppo_integers": (
        "ppo",
        "create_environment.env_name = 'alf_lite/Catch-v0'",
        "create_environment.env_kwargs = {'size': 20}",
    ),
    "ppo_image": (
        "ppo",
        "create_environment.env_name = 'alf_lite/Catch-v0'",
        "create_environment.render_mode = 'rgb_array'",
        "create_environment.gym_env_wrappers = [@RenderObservation, @ResizeImage]",
        "ResizeImage.height = 8",
        "ResizeImage.width = 8",
        "EncodingNetwork.conv_layer_params = [(2, 3, 2)]",
    ),
    "sac": ("sac", *PENDULUM, *REPLAY),
    # MuJoCo's observations are float64.
    "crossq_mujoco": ("crossq", *PENDULUM, *REPLAY, "create_environment.env_name = 'InvertedPendulum-v5'"),
    "ddpg": ("ddpg", *PENDULUM, *REPLAY),
    "dqn": ("dqn", CARTPOLE, *REPLAY),
    "iql": ("iql", *PENDULUM, f"TrainerConfig.dataset = {EPISODE!r}"),
    "tdmpc2": (
        "tdmpc2",
        PENDULUM[0],
        *REPLAY,
        "TdMpc2Algorithm.latent_size = 8",
        "TdMpc2Algorithm.hidden_layers = (6,)",
        "TdMpc2Algorithm.num_samples = 16",
        "TdMpc2Algorithm.num_elites = 4",
        "TdMpc2Algorithm.num_policy_samples = 2",
    ),
}


def actions_of(folder):
    """What its policy answers to a few fixed observations."""
    policy, generator = alf_lite.load(folder), np.random.RandomState(0)

    def draw(spec):
        low, high = (-2, 2) if spec.is_continuous else (spec.minimum, spec.maximum)
        values = generator.uniform(low, high, (16, *spec.shape))
        return values if spec.is_continuous else values.astype(int)

    observations = nest.map_structure(draw, policy.algorithm.env.observation_spec())
    torch.manual_seed(0)
    return policy(observations).flatten().tolist()


def returns_of(folder):
    assert play.main([f"--root_dir={folder}", "--norender", "--num_episodes=2", "--result_file=played.json"]) == 0
    return json.loads(Path("played.json").read_text())["returns"]


def resumed(folder):
    """The size of each tensor after two more iterations."""
    assert train.main([f"--root_dir={folder}", "--conf_param=TrainerConfig.num_iterations=6"]) == 0
    saved = torch.load(f"{folder}/train/algorithm/ckpt-6/model.pt", weights_only=True)["state"]["algorithm"]
    return {name: value.double().norm().item() for name, value in saved.items()}


if __name__ == "__main__":
    target, pinned = Path(sys.argv[1]).absolute(), {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copy(target.parent / "v1" / EPISODE, EPISODE)
        for name, (conf, *own) in RUNS.items():
            flags = [f"--conf_param={each}" for each in (*(f"{key} = {value!r}" for key, value in SMALL.items()), *own)]
            assert train.main([f"--conf={conf}", f"--root_dir={name}", *flags]) == 0
            shutil.copytree(name, target / name, ignore=shutil.ignore_patterns("events*"))
            settings = target / name / "settings.json"
            settings.write_text(settings.read_text().replace(scratch, "runs"))
            pinned[name] = {"actions": actions_of(name), "returns": returns_of(name), "resumed": resumed(name)}
    lines = (f"{json.dumps(name)}: {json.dumps(numbers)}" for name, numbers in pinned.items())
    (target / "numbers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
