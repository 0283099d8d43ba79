"""Whole PPO training on the humanoid: ``confs/ppo_humanoid.gin`` beside Stable-Baselines3.

Both have two 128x128 networks and 8 epochs of minibatch 1,024 on 8,192 steps; ours also runs each
network on the mirror image. Each measurement is a fresh process, timed from its first step. The peer's
set-ups are tried once each, and its fastest is then interleaved with ours.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import psutil

BATCH = 8192
TASK = "HumanoidBulletEnv-v0"
# Vector environment, environments, torch threads.
PEER_SET_UPS = [
    ("dummy", 4, 2),
    ("dummy", 16, 2),
    ("subproc", 2, 1),
    ("subproc", 8, 1),
    ("subproc", 8, 2),
    ("subproc", 16, 2),
]


def ours(iterations: int) -> dict[str, float]:
    import pybullet

    from alf_lite import Conf, RLTrainer, TrainerConfig

    physics, simulate = [0.0, 0], pybullet.stepSimulation

    def timed(client: int) -> None:
        start = time.perf_counter()
        simulate(client)
        physics[0] += time.perf_counter() - start
        physics[1] += 1

    pybullet.stepSimulation = timed
    with tempfile.TemporaryDirectory() as folder:
        with Conf("ppo_humanoid").applied():
            trainer = RLTrainer(TrainerConfig(folder, num_iterations=iterations, num_checkpoints=1))
        trainer.train(show_progress=False)
        with open(f"{folder}/metrics.jsonl") as log:
            last = json.loads(log.readlines()[-1])
    # Only this process's calls are timed; the workers make the same calls for the other steps.
    physics_seconds = physics[0] / physics[1] * last["env_steps"]
    return {
        "steps/s": last["env_steps"] / last["seconds"],
        "physics": physics_seconds / (last["seconds"] * len(os.sched_getaffinity(0))),
    }


def peer(iterations: int, kind: str, environments: int, threads: int) -> dict[str, float]:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

    torch.set_num_threads(threads)
    vector: dict[str, Any] = {"vec_env_cls": DummyVecEnv}
    if kind == "subproc":
        vector = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    env = VecNormalize(
        make_vec_env(f"pybullet_envs_gymnasium:{TASK}", environments, seed=0, **vector), norm_reward=False, clip_obs=5
    )
    networks = {"net_arch": [128, 128], "activation_fn": torch.nn.ELU, "log_std_init": -1.2}
    model = PPO(
        "MlpPolicy", env, 5e-4, BATCH // environments, 1024, 8, gae_lambda=0.9, policy_kwargs=networks, device="cpu"
    )
    model.learn(0)  # Loads the worlds, which is start-up.
    start = time.perf_counter()
    model.learn(BATCH * iterations, reset_num_timesteps=False)
    rate = model.num_timesteps / (time.perf_counter() - start)
    env.close()
    return {"steps/s": rate}


def measured(*call: Any) -> dict[str, float]:
    """The result of one of the functions above, with the peak proportional memory of all its processes."""
    with tempfile.NamedTemporaryFile("r") as result:
        code = f"import json, {__spec__.name} as b; json.dump(b.{call[0]}(*{call[1:]!r}), open({result.name!r}, 'w'))"
        process, peak = psutil.Popen([sys.executable, "-c", code], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE), 0
        while process.poll() is None:
            time.sleep(3)
            with contextlib.suppress(psutil.Error):
                peak = max(
                    peak, sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)])
                )
        if process.returncode:
            raise SystemExit(process.stderr.read().decode())
        figures = {**json.load(result), "GB": peak / 1e9}
    print(*call, {name: round(value, 2) for name, value in figures.items()}, flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    fastest = max(PEER_SET_UPS, key=lambda set_up: measured("peer", 1, *set_up)["steps/s"])
    rounds = [
        (measured("ours", flags.iterations), measured("peer", flags.iterations, *fastest)) for _ in range(flags.repeats)
    ]
    own, theirs = (
        {name: statistics.median(each[name] for each in side) for name in side[0]} for side in zip(*rounds, strict=True)
    )
    print(f"alf_lite: {own['steps/s']:.0f} steps/s, {own['physics']:.0%} stepSimulation, {own['GB']:.2f} GB")
    print(f"Stable-Baselines3 {fastest}: {theirs['steps/s']:.0f} steps/s, {theirs['GB']:.2f} GB")
    print(f"ratio: {own['steps/s'] / theirs['steps/s']:.2f}")


if __name__ == "__main__":
    main()
