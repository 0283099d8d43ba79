"""Whole training, in steps a second, beside Stable-Baselines3 with the same hyperparameters.

Each contender lives in its own process and is warmed up first. Every set-up of processes and threads is
tried once on each side, and the fastest of each are then timed in turns; the result is the median.
"""

import argparse
import contextlib
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch

from alf_lite import Conf, RLTrainer, TrainerConfig
from alf_lite.environments import create_environment
from alf_lite.processes.machine import available_cores
from alf_lite.processes.worker import ProcessWorker
from alf_lite.settings.parcel import Parcel
from benchmarks.jobs import JOBS, Job

THREADS = sorted({1, min(available_cores(), 4), available_cores()})


class Contender:
    def warm_up(self, job: Job) -> None:
        self._stride, start = job.stride, time.perf_counter()
        self.advance(max(job.stride, 400))
        self.warm_up_seconds = time.perf_counter() - start

    def rate(self, threads: int, seconds: float) -> float:
        self.use_threads(threads)
        start, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - start < seconds:
            steps += self.advance(self._stride)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return steps / (time.perf_counter() - start)

    def gigabytes(self) -> float:
        ours = psutil.Process()
        return sum(each.memory_full_info().pss for each in [ours, *ours.children(recursive=True)]) / 1e9

    def use_threads(self, count: int) -> None:
        raise NotImplementedError

    def advance(self, steps: int) -> int:
        """Train for about that many steps; returns how many it took."""
        raise NotImplementedError


class Ours(Contender):
    """With its logs and TensorBoard on, as ``train`` runs."""

    def __init__(self, job: Job, device: str, compile: bool, mixin: str = "") -> None:
        conf, self._resources = Conf([job.conf, *[mixin] * bool(mixin)]), contextlib.ExitStack()
        for key, value in job.params.items():
            conf.bind(key, value)
        folder = self._resources.enter_context(tempfile.TemporaryDirectory())
        with conf.applied():
            self._config = TrainerConfig(folder, random_seed=0, num_env_steps=10**9, device=device, compile=compile)
            self._trainer = RLTrainer(self._config)
        self._resources.enter_context(self._trainer.started())
        self.close, self._compiled_for = self._resources.close, {self._config.num_threads}
        self.warm_up(job)

    def use_threads(self, count: int) -> None:
        self._config.num_threads = count
        if self._config.compile and count not in self._compiled_for:
            self._compiled_for.add(count)
            self.advance(self._stride)

    def advance(self, steps: int) -> int:
        run = self._trainer._run
        before = run.env_steps
        while run.env_steps - before < 0.8 * steps:
            self._trainer.train_iter()
        return run.env_steps - before


class Peer(Contender):
    def __init__(self, job: Job, device: str, kind: str, environments: int) -> None:
        import stable_baselines3
        from stable_baselines3.common import env_util, vec_env

        vector = {"vec_env_cls": vec_env.SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
        is_atari = job.env_name.startswith("ale_py")
        make = env_util.make_atari_env if is_atari else env_util.make_vec_env
        env = make(job.env_name, environments, seed=0, **(vector if kind == "subproc" else {}))
        if is_atari:
            env = vec_env.VecFrameStack(env, 4)
        elif "Bullet" in job.env_name:
            env = vec_env.VecNormalize(env, norm_reward=False, clip_obs=5)
        arguments = {**({"n_steps": job.stride // environments} if job.peer == "PPO" else {}), **job.peer_arguments}
        if name := arguments.get("policy_kwargs", {}).get("activation_fn"):
            arguments["policy_kwargs"]["activation_fn"] = getattr(torch.nn, name)
        policy = "CnnPolicy" if is_atari else "MlpPolicy"
        self._model = getattr(stable_baselines3, job.peer)(policy, env, device=device, **arguments)
        self.close, self.use_threads = env.close, torch.set_num_threads
        self._model.learn(0)
        self._stride = job.stride
        if job.stride < 1000:  # A longer iteration dwarfs whatever only the first one costs.
            self.warm_up(job)

    def advance(self, steps: int) -> int:
        before = self._model.num_timesteps
        self._model.learn(steps, reset_num_timesteps=False)
        return self._model.num_timesteps - before


def physics_seconds() -> float:
    """One bare ``stepSimulation`` of the humanoid under random actions, with the other cores idle."""
    import pybullet

    times, simulate = [], pybullet.stepSimulation

    def timed(client: int) -> None:
        start = time.perf_counter()
        simulate(client)
        times.append(time.perf_counter() - start)

    pybullet.stepSimulation = timed
    with contextlib.closing(create_environment("HumanoidBulletEnv-v0", 8)) as env:
        for _ in range(200):
            env.step(0.3 * env.action_spec().randn((8,)))
    pybullet.stepSimulation = simulate
    return statistics.mean(times)


def compare(name: str, flags: argparse.Namespace) -> None:
    job = JOBS[name]
    with contextlib.ExitStack() as stack:

        def fastest(label: str, makers: dict[str, Callable[[], Any]]) -> tuple[ProcessWorker, int]:
            tried = {}
            for set_up, make in makers.items():
                worker = stack.enter_context(contextlib.closing(ProcessWorker(label)))
                worker.build(Parcel(make))
                worker.receive()
                for threads in THREADS:
                    tried[worker, threads] = rate = worker.call("rate", threads, flags.seconds / 2)
                    print(f"  {name}, {label}{set_up}, {threads} threads: {rate:,.0f} steps/s", flush=True)
            return max(tried, key=tried.__getitem__)

        peers = {f" {each}": functools.partial(Peer, job, flags.device, *each) for each in job.peer_set_ups}
        sides = {"peer": fastest("peer", peers)}
        for label in ["eager", *["compiled"] * flags.compile]:
            make = functools.partial(Ours, job, flags.device, label == "compiled")
            sides[label] = fastest(label, {f" {each}".rstrip(): functools.partial(make, each) for each in job.mixins})
        rounds = [
            {label: worker.call("rate", threads, flags.seconds) for label, (worker, threads) in sides.items()}
            for _ in range(flags.repeats)
        ]
        rates = {label: statistics.median(each[label] for each in rounds) for label in sides}
        for label, (worker, threads) in sides.items():
            figures = f"{rates[label]:,.0f} steps/s on {threads} threads, {worker.call('gigabytes'):.2f} GB"
            if label != "peer":
                figures += f", {rates[label] / rates['peer']:.2f} times the peer (aim {job.aim})"
                figures += f", warm-up {worker.call('warm_up_seconds'):.0f} s"
            print(f"{name}, {label}: {figures}", flush=True)
    if name == "humanoid":
        print(
            f"{name}: bare physics is {physics_seconds() * rates['eager'] / available_cores():.0%} of the cores' time"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true", help="also time TrainerConfig.compile")
    parser.add_argument("--seconds", type=float, default=4, help="the least time for each measurement")
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    for name in flags.jobs:
        compare(name, flags)


if __name__ == "__main__":
    # Workers find the contenders by their module's name, which must not be __main__.
    from benchmarks import speed

    speed.main()
