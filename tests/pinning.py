"""Short seeded runs of each algorithm family, through names that every release offers.

With the release's package first on the path, ``python -m tests.pinning FOLDER`` writes what ``fixtures/v1`` keeps.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from alf_lite import Algorithm, Conf, RLTrainer, TrainerConfig
from alf_lite.bin import play, train

EPISODE = Path(__file__).parent / "fixtures/v1/episode-000000.npz"
#: The confs of that release, each with all that it includes.
CONFS = Path(__file__).parent / "fixtures/v1/confs"
SMALL = {
    "TrainerConfig.random_seed": 3,
    "TrainerConfig.device": "cpu",
    "TrainerConfig.num_iterations": 4,
    "TrainerConfig.unroll_length": 12,
    "TrainerConfig.mini_batch_size": 12,
    "TrainerConfig.num_updates_per_train_iter": 2,
    "TrainerConfig.initial_collect_steps": 0,
    "TrainerConfig.replay_buffer_length": 40,
    "create_environment.num_parallel_environments": 2,
    "create_environment.num_workers": 0,
    "create_environment.max_episode_steps": 15,
    "EncodingNetwork.fc_layer_params": (8,),
    "CriticNetwork.joint_fc_layer_params": (8,),
}
SHOWN = f"TrainerConfig.demonstrations = {str(EPISODE)!r}"
IN_STEP = ["Collectors.count = 2", "Collectors.synchronous = True", "Collectors.max_policy_lag = None"]
# The release measured SAC's entropy in the action's units, which is right only for bounds of ±1.
UNIT = "create_environment.gym_env_wrappers = [@RescaleAction]"
FAMILIES = {
    **{name: (name, []) for name in ("a2c", "ars", "ddpg", "dqn", "pg", "ppo", "rainbow", "td3")},
    "sac": ("sac", [UNIT]),
    **{name: (name, []) for name in ("trac", "trpo", "ppo_icm_mountain_car", "ppo_rnd_mountain_car")},
    "recurrent ppo": ("ppo_lstm_cartpole_no_velocity", ["EncodingNetwork.lstm_hidden_size = 4"]),
    "recurrent sac": ("sac_recall", ["EncodingNetwork.lstm_hidden_size = 4"]),
    "ppo after a warm-up": ("ppo", ["TrainerConfig.initial_collect_steps = 60"]),
    "whole buffer": (
        "dqn",
        [f"TrainerConfig.{each}" for each in ("whole_replay_buffer_training=1", "clear_replay_buffer=0")],
    ),
    "stacked frames": ("dqn", ["TrainerConfig.data_transformer_ctor = [@FrameStacker, @ObservationNormalizer]"]),
    "demonstrations": ("sac", [SHOWN, UNIT, "TrainerConfig.priority_replay = True"]),
    "cloning": ("bc", [SHOWN, "create_environment.env_name = 'Pendulum-v1'"]),
    "hindsight": (
        "dqn",
        ["create_environment.env_name = 'tests.worlds:Walk'", "TrainerConfig.hindsight = @Hindsight()"],
    ),
    "many agents on-policy": ("ppo_simple_spread", []),
    "many agents off-policy": ("td3_simple_spread", []),
    "impala": ("impala", IN_STEP),
    "appo": ("appo", IN_STEP),
    "apex with one shard": ("apex", [*IN_STEP, "Collectors.count = 1"]),
}
SENSES = [
    "create_environment.env_name = 'tests.worlds:Senses'",
    "TrainerConfig.data_transformer_ctor = @FrameStacker",
    "FrameStacker.stack_size = 2",
    "EncodingNetwork.conv_layer_params = [(2, 3, 2)]",
]
OWN_HEAD = "ActorDistributionNetwork.continuous_projection_net_ctor = @plain/NormalProjectionNetwork"
#: The runs that keep a folder. Later releases have corrected the updates of the last two.
KEPT = {
    **FAMILIES,
    "senses": ("ppo", SENSES),
    "apex": ("apex", IN_STEP),
    "senses sac": ("sac", [*SENSES, OWN_HEAD]),
}
FOLDERS = {"recurrent ppo": "recurrent_ppo", "many agents off-policy": "many_agents"}
FOLDERS |= {family: family.replace(" ", "_") for family in KEPT if family not in FAMILIES}


def params_of(family):
    return [*(f"{key} = {value!r}" for key, value in SMALL.items()), *KEPT[family][1]]


def numbers_of(family, *params):
    """The sum of each update's losses over its valid steps; then the size of each tensor in the last checkpoint."""
    losses, update = [], Algorithm.update

    def watched(self, experience, train_info, loss_info):
        parts = loss_info.loss.values() if isinstance(loss_info.loss, dict) else [loss_info.loss]
        terms = [part[experience.valid[: len(part)]] for part in parts if torch.is_tensor(part)]
        losses.append(
            sum(term.detach().sum().item() for term in [*terms, loss_info.scalar_loss] if torch.is_tensor(term))
        )
        update(self, experience, train_info, loss_info)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Algorithm, "update", watched):
        with Conf(CONFS / f"{FAMILIES[family][0]}.gin", [*params_of(family), *params]).applied():
            RLTrainer(TrainerConfig(folder)).train(show_progress=False)
        saved = torch.load(f"{folder}/train/algorithm/ckpt-4/model.pt", weights_only=True)["state"]["algorithm"]
    return {"losses": losses, "norms": {name: value.double().norm().item() for name, value in saved.items()}}


def returns_of(folder, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        flags += f"--root_dir={folder}", "--norender", "--num_episodes=3", f"--result_file={scratch}/r"
        assert play.main(flags) == 0
        return json.loads(Path(scratch, "r").read_text())["returns"]


def resumed(folder, *flags):
    """The size of each tensor after two more iterations."""
    assert train.main([f"--root_dir={folder}", "--conf_param=TrainerConfig.num_iterations=6", *flags]) == 0
    saved = torch.load(f"{folder}/train/algorithm/ckpt-6/model.pt", weights_only=True)["state"]["algorithm"]
    return [value.double().norm().item() for value in saved.values()]


if __name__ == "__main__":
    import shutil

    target = Path(sys.argv[1])
    pinned = {family: numbers_of(family) for family in FAMILIES}
    for family, name in FOLDERS.items():
        flags = [f"--conf_param={each}" for each in (*params_of(family), "TrainerConfig.num_checkpoints = 1")]
        assert train.main([f"--conf={CONFS / KEPT[family][0]}.gin", f"--root_dir={target / name}", *flags]) == 0
        for events in (target / name).glob("train/events*"):
            events.unlink()
        with tempfile.TemporaryDirectory() as scratch:
            pinned.setdefault(family, {})["returns"] = returns_of(target / name)
            pinned[family]["resumed"] = resumed(shutil.copytree(target / name, Path(scratch, name)))
    lines = (f"{json.dumps(family)}: {json.dumps(numbers)}" for family, numbers in pinned.items())
    (target / "numbers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
