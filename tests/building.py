"""Short ways to build environments, algorithms and runs in tests."""

import functools
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import torch

import alf_lite
from alf_lite import Algorithm, AlgStep, Experience, LossInfo, RLTrainer, TrainerConfig, optimizers
from alf_lite.environments import create_environment
from alf_lite.training.building import build_algorithm
from alf_lite.training.evaluation import run_episodes
from alf_lite.training.loop import loop_of

ROOT = Path(__file__).parent.parent
SHORT = ["--conf_param=TrainerConfig.num_iterations=2", "--conf_param=TrainerConfig.unroll_length=16"]
REPLAY = {"whole_replay_buffer_training": False, "mini_batch_length": 1, "mini_batch_size": 64}


def world(name, count=1, env_kwargs=None, **options):
    return create_environment(f"tests.worlds:{name}", count, env_kwargs=env_kwargs, **{"seed": 0, **options})


def with_adam(algorithm_class, lr=1e-2, **kwargs):
    return functools.partial(algorithm_class, optimizer=optimizers.Adam(lr=lr), **kwargs)


def build(ctor, env, **config):
    return build_algorithm(TrainerConfig("run", algorithm_ctor=ctor, **{"device": "cpu", **config}), env)


def trained(ctor, env, iterations, **config):
    algorithm = build(ctor, env, num_iterations=iterations, **config)
    for _ in range(iterations):
        algorithm.train_iter()
    return algorithm


def collected(algorithm, length, with_graph, **options):
    return loop_of(algorithm).collect(length, with_graph, **options)[0]


def mean_return(algorithm, episodes=20, epsilon=0.0):
    return sum(each.total_reward.sum() for each in run_episodes(algorithm.env, algorithm, epsilon, episodes)) / episodes


def first_prediction(algorithm):
    env = algorithm.env
    step, _ = algorithm.transform_timestep(env.reset(), algorithm.get_initial_transform_state(env.batch_size))
    with torch.no_grad():
        return algorithm.predict_step(step, algorithm.get_initial_predict_state(env.batch_size), 0.0)


def trainer_for(make_env, ctor, root_dir="run", **config):
    config = {"random_seed": 0, "device": "cpu", "environment_ctor": lambda: make_env(), **config}
    return RLTrainer(TrainerConfig(root_dir, algorithm_ctor=ctor, **config))


def episodes_of(algorithm):
    """A list that gains each episode that its loop counts from now on."""
    episodes = []
    loop_of(algorithm).finished = types.SimpleNamespace(append=lambda stats: episodes.extend(stats.episodes))
    return episodes


def quickly(conf="ppo", env="tests.worlds:Bandit", **arguments):
    """A short, seeded ``alf_lite.train`` into the folder ``run``."""
    short = {"root_dir": "run", "seed": 0, "num_iterations": 2, "unroll_length": 8, "device": "cpu"}
    return alf_lite.train(conf, env, **{**short, **arguments})


def metrics_of(root_dir="run"):
    return [json.loads(line) for line in Path(root_dir, "metrics.jsonl").read_text().splitlines()]


def start_python(*arguments, path=ROOT, **options):
    environment = {**os.environ, "PYTHONPATH": str(path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **{**pipes, **options})


def run_python(*arguments, **options):
    process = start_python(*arguments, **options)
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0, output
    return output


def rows_of(step_types, observations=None, rewards=None):
    """One environment's ``[T, 1]`` experience, which observes its row number by default."""
    step_type = torch.tensor(step_types, dtype=torch.int32)[:, None]
    numbers = torch.arange(len(step_types)) if observations is None else torch.tensor(observations)
    reward = torch.zeros(step_type.shape) if rewards is None else torch.tensor(rewards)[:, None]
    return Experience(
        step_type, reward, torch.ones(step_type.shape), numbers.float()[:, None, None], valid=step_type != 2
    )


class Spy(Algorithm):
    """Acts at random, learns nothing, and keeps every batch that it is asked to train on."""

    def __init__(self, observation_spec, action_spec, on_policy=True, bootstrap_rows=1, **kwargs):
        super().__init__(observation_spec, action_spec, optimizer=optimizers.SGD(lr=0.0), **kwargs)
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.on_policy, self.bootstrap_rows, self.batches = on_policy, bootstrap_rows, []

    def is_on_policy(self):
        return self.on_policy

    def rollout_step(self, time_step, state):
        return AlgStep(self.action_spec.sample(time_step.step_type.shape).to(self.device), state)

    def calc_loss(self, experience, train_info):
        self.batches.append(experience)
        return LossInfo(
            self.weight * torch.ones_like(experience.discount), priority=torch.ones_like(experience.discount[0])
        )

    def transitions(self):
        """``(observation, next observation, next discount)`` of each valid row trained on."""
        return [
            (
                batch.observation[row, column, 0].item(),
                batch.observation[row + 1, column, 0].item(),
                batch.discount[row + 1, column].item(),
            )
            for batch in self.batches
            for row, column in batch.valid.nonzero().tolist()
        ]


OffPolicySpy = functools.partial(Spy, on_policy=False)
