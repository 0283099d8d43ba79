"""The jobs that benchmarks/speed.py times: the same hyperparameters, written for each framework."""

from typing import Any, NamedTuple


class Job(NamedTuple):
    """``stride`` is a whole number of iterations, in steps. A peer's set-up is ``(vector env, environments)``."""

    stride: int
    conf: str
    params: dict[str, Any]
    peer: str
    env_name: str
    peer_arguments: dict[str, Any]
    peer_set_ups: list[tuple[str, int]]
    #: Mixins, each tried in turn; the first is none.
    mixins: tuple[str, ...] = ("",)
    libraries: tuple[str, ...] = ("stable_baselines3", "sbx")


_RAW = {"TrainerConfig.data_transformer_ctor": None}


def _ppo_cartpole(environments: int, batch: int, epochs: int) -> Job:
    params = {
        **_RAW,
        "PPOAlgorithm.entropy_regularization": 0.0,
        "create_environment.num_parallel_environments": environments,
        "TrainerConfig.unroll_length": 32,
        "TrainerConfig.mini_batch_size": batch,
        "TrainerConfig.num_updates_per_train_iter": epochs,
    }
    arguments = {"learning_rate": 1e-3, "n_steps": 32, "batch_size": batch, "n_epochs": epochs}
    set_ups = [("dummy", environments), *[("subproc", environments)] * (environments <= 8)]
    return Job(32 * environments, "ppo_base", params, "PPO", "CartPole-v1", arguments, set_ups)


def _pendulum(name: str) -> Job:
    arguments = {
        "learning_rate": 5e-4,
        "buffer_size": 200_000,
        "learning_starts": 300,
        "batch_size": 256,
        "policy_kwargs": {"net_arch": [256, 256]},
    }
    params = {**_RAW, "TrainerConfig.initial_collect_steps": 300}
    return Job(20, name.lower(), params, name, "Pendulum-v1", arguments, [("dummy", 1)])


JOBS = {
    # Ours also runs each network on the mirror image, and has Muon where the peers have Adam.
    "humanoid": Job(
        2048,
        "ppo_humanoid",
        {},
        "PPO",
        "pybullet_envs_gymnasium:HumanoidBulletEnv-v0",
        {
            "learning_rate": 1e-3,
            "batch_size": 512,
            "n_epochs": 6,
            "gae_lambda": 0.9,
            "policy_kwargs": {
                "net_arch": [128, 128],
                "activation_fn": "ELU",
                "log_std_init": -1.2,
            },
        },
        [("dummy", 16), ("subproc", 16)],
        ("", "humanoid_collectors"),
    ),
    "ppo_8": _ppo_cartpole(8, 256, 20),
    "ppo_256": _ppo_cartpole(256, 2048, 4),
    "dqn": Job(
        100,
        "dqn",
        {
            **_RAW,
            "create_environment.num_parallel_environments": 1,
            "TrainerConfig.initial_collect_steps": 300,
            "TrainerConfig.mini_batch_size": 64,
            "EncodingNetwork.fc_layer_params": (64, 64),
            "DqnAlgorithm.n_step": 1,
            "DqnAlgorithm.double": False,
            "DqnAlgorithm.epsilon": 0.05,
        },
        "DQN",
        "CartPole-v1",
        {
            "learning_rate": 1e-3,
            "buffer_size": 25_000,
            "learning_starts": 300,
            "batch_size": 64,
            "train_freq": 1,
            "target_update_interval": 50,
            "exploration_initial_eps": 0.05,
            "policy_kwargs": {"net_arch": [64, 64]},
        },
        [("dummy", 1)],
    ),
    "sac": _pendulum("SAC"),
    "td3": _pendulum("TD3"),
    "pong": Job(
        1024,
        "ppo_pong",
        {},
        "PPO",
        "ale_py:PongNoFrameskip-v4",
        {"learning_rate": 2.5e-4, "batch_size": 256, "n_epochs": 4, "clip_range": 0.1, "ent_coef": 0.01},
        [("dummy", 8), ("subproc", 8)],
        libraries=("stable_baselines3",),
    ),
    # The conf has the hyperparameters that mjlab gives rsl_rl.
    "mjlab": Job(
        256 * 32, "ppo_mjlab_cartpole", {}, "PPO", "Mjlab-Cartpole-Balance", {}, [("", 256)], ("",), ("rsl_rl",)
    ),
}
