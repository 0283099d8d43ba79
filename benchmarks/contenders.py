"""The trainers that benchmarks/speed.py times. Each lives in a process of its own."""

import contextlib
import copy
import os
import resource
import tempfile
import time
from typing import Any

import psutil
import torch

from alf_lite import Conf, RLTrainer, TrainerConfig
from benchmarks.jobs import Job

# Compiling waits until a later iteration repeats an earlier one, and TD3 alternates between two updates.
_WARM_UP_ITERATIONS, _COLLECTORS_SECONDS = 10, 15


class Contender:
    """``warm_up_seconds`` is how long the first iterations took, until all that is compiled ran so."""

    warm_up_seconds = compiler_seconds = 0.0
    stride = 0

    def rate(self, seconds: float) -> float:
        """Steps a second, over whole iterations."""
        start, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - start < seconds:
            steps += self.advance(self.stride)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return steps / (time.perf_counter() - start)

    def peak_gigabytes(self) -> float:
        """This process at its largest, and what its workers hold now."""
        workers = sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True))
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + workers) / 1e9

    def advance(self, steps: int) -> int:
        """Train for about that many steps; returns how many it took."""
        raise NotImplementedError


class Ours(Contender):
    """With its logs and TensorBoard on, as ``train`` runs. ``cache`` is the folder for compiled code."""

    def __init__(self, job: Job, device: str, threads: int, mixin: str = "", cache: str | None = None) -> None:
        if cache:
            os.environ.update(XDG_CACHE_HOME=cache)
        conf, self._resources = Conf([job.conf, *[mixin] * bool(mixin)]), contextlib.ExitStack()
        if conf.get("create_environment.env_name") is None:
            conf.bind("create_environment.env_name", job.env_name)
        for key, value in job.params.items():
            conf.bind(key, value)
        folder = self._resources.enter_context(tempfile.TemporaryDirectory())
        settings = {"device": device, "compile": bool(cache), "num_threads": threads}
        with conf.applied():
            self._trainer = RLTrainer(TrainerConfig(folder, random_seed=0, num_env_steps=10**9, **settings))
        self._resources.enter_context(self._trainer.started())
        self.close, self.stride, start = self._resources.close, job.stride, time.perf_counter()
        self.advance(self._trainer.config.initial_collect_steps * 1.3)
        for _ in range(_WARM_UP_ITERATIONS if job.stride < 1000 else 3):
            self._trainer.train_iter()
        # Collectors start their compilers later than the learner does, and out of its sight.
        least = _COLLECTORS_SECONDS * bool(cache and mixin)
        while cache and (self._trainer._loop._compiler.seconds_to_go or time.perf_counter() - start < least):
            self._trainer.train_iter()
        self._trainer.train_iter()
        self.warm_up_seconds, self.compiler_seconds = time.perf_counter() - start, sum(os.times()[2:4])

    def advance(self, steps: float) -> int:
        run = self._trainer._run
        before = run.env_steps
        while run.env_steps - before < 0.8 * steps:
            self._trainer.train_iter()
        return run.env_steps - before


class Baselines(Contender):
    """Stable-Baselines3, or SBX, which has its API."""

    def __init__(self, job: Job, device: str, threads: int, library: str, kind: str, environments: int) -> None:
        from stable_baselines3.common import env_util, vec_env

        vector = {"vec_env_cls": vec_env.SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
        is_atari = job.env_name.startswith("ale_py")
        make = env_util.make_atari_env if is_atari else env_util.make_vec_env
        env = make(job.env_name, environments, seed=0, **(vector if kind == "subproc" else {}))
        if is_atari:
            env = vec_env.VecFrameStack(env, 4)
        elif "Bullet" in job.env_name:
            env = vec_env.VecNormalize(env, norm_reward=False, clip_obs=5)
        arguments: dict[str, Any] = {"n_steps": job.stride // environments} if job.peer == "PPO" else {}
        arguments |= copy.deepcopy(job.peer_arguments)
        if library == "sbx":
            os.environ["JAX_PLATFORMS"] = device
            # JAX makes a thread for each core that it may use.
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
        torch.set_num_threads(1 if library == "sbx" else threads)
        if name := arguments.get("policy_kwargs", {}).get("activation_fn"):
            found = getattr(__import__("jax").nn, name.lower()) if library == "sbx" else getattr(torch.nn, name)
            arguments["policy_kwargs"]["activation_fn"] = found
        policy = "CnnPolicy" if is_atari else "MlpPolicy"
        self._model = getattr(__import__(library), job.peer)(policy, env, device=device, **arguments)
        self.close, self.stride, start = env.close, job.stride, time.perf_counter()
        self._model.learn(0)
        if job.stride < 1000 or library == "sbx":  # Otherwise an iteration dwarfs whatever only the first one costs.
            self.advance(max(job.stride, 400))
        self.warm_up_seconds = time.perf_counter() - start

    def advance(self, steps: int) -> int:
        before = self._model.num_timesteps
        self._model.learn(steps, reset_num_timesteps=False)
        return self._model.num_timesteps - before


class RslRl(Contender):
    """rsl_rl's PPO, with the settings that mjlab registers for the task."""

    def __init__(self, job: Job, device: str, threads: int, environments: int) -> None:
        import dataclasses

        import mjlab.tasks.registry as tasks
        from mjlab.envs import ManagerBasedRlEnv
        from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper

        torch.set_num_threads(threads)
        task, settings = tasks.load_env_cfg(job.env_name), tasks.load_rl_cfg(job.env_name)
        task.scene.num_envs = environments
        env = RslRlVecEnvWrapper(ManagerBasedRlEnv(task, device), settings.clip_actions)
        # With no folder, it logs nothing.
        self._runner = MjlabOnPolicyRunner(env, dataclasses.asdict(settings), None, device)
        self.close, self.stride = env.close, environments * settings.num_steps_per_env
        self.advance(self.stride)

    def advance(self, steps: int) -> int:
        self._runner.learn(1)
        return self.stride
