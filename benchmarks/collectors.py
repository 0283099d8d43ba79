"""How collecting scales, what an unroll costs the learner, and whether memory stays flat when the learner is slow."""

import argparse
import contextlib
import pickle
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import psutil
from gymnasium.envs.classic_control import CartPoleEnv

from alf_lite import Conf, RLTrainer, TrainerConfig
from alf_lite.system.worker import pack
from alf_lite.training.loop import loop_of

CARTPOLE = "create_environment.env_name = 'CartPole-v1'"
SLEEPY = [
    "create_environment.env_name = 'benchmarks.collectors:Sleepy'",
    "create_environment.num_parallel_environments = 1",
    "TrainerConfig.unroll_length = 50",
]


class Sleepy(gym.Env[Any, Any]):
    """CartPole, with 10 ms of sleep in each step."""

    def __init__(self) -> None:
        self._env = CartPoleEnv()
        self.observation_space, self.action_space = self._env.observation_space, self._env.action_space
        self.reset = self._env.reset

    def step(self, action: Any) -> Any:
        time.sleep(0.01)
        return self._env.step(action)


@contextlib.contextmanager
def started(confs: list[str], params: list[str]) -> Iterator[RLTrainer]:
    with Conf(confs, params).applied():
        trainer = RLTrainer(TrainerConfig(None, random_seed=0, num_env_steps=10**9))
    with trainer.started():
        yield trainer


def train_for(trainer: RLTrainer, seconds: float, pause: float = 0.0) -> float:
    """Steps a second."""
    start, steps = time.perf_counter(), trainer.metrics()["env_steps"]
    while time.perf_counter() - start < seconds:
        trainer.train_iter()
        time.sleep(pause)
    return (trainer.metrics()["env_steps"] - steps) / (time.perf_counter() - start)


def scaling() -> None:
    rates = {}
    for count in (1, 8):
        with started(["impala"], [*SLEEPY, f"Collectors.count = {count}"]) as trainer:
            train_for(trainer, 3)
            rates[count] = train_for(trainer, 15)
    print(f"1 collector: {rates[1]:.0f} steps/s; 8: {rates[8]:.0f}; ratio {rates[8] / rates[1]:.2f}")


def memory() -> None:
    """The learner pauses for 0.2 s an iteration, in which each collector could fill several unrolls."""
    with started(["impala"], [CARTPOLE, "create_environment.num_parallel_environments = 256"]) as trainer:
        sizes, ours = [], psutil.Process()
        for _ in range(6):
            train_for(trainer, 10, pause=0.2)
            sizes.append(round(sum(each.memory_full_info().pss for each in [ours, *ours.children()]) / 1e6))
    print(f"MB in all processes, every 10 s: {sizes}")


def costs() -> None:
    jobs = {
        "IMPALA, CartPole, 32 x 16 steps": (["impala"], [CARTPOLE]),
        "IMPALA, humanoid, 16 x 32 steps": (
            ["impala"],
            [
                "create_environment.env_name = 'HumanoidBulletEnv-v0'",
                "create_environment.num_parallel_environments = 16",
                "TrainerConfig.unroll_length = 32",
                "EncodingNetwork.fc_layer_params = (128, 128)",
            ],
        ),
        "IMPALA, Pong, 8 x 16 steps": (["impala", "pong"], ["ImpalaAlgorithm.encoder_ctor = @EncodingNetwork"]),
    }
    for name, (confs, params) in jobs.items():
        with started(confs, [*params, "TrainerConfig.collectors = None"]) as trainer:
            print(f"{name}: {_costs_of(trainer.algorithm)}", flush=True)


def _costs_of(algorithm: Any) -> str:
    def milliseconds(work: Callable[[], Any]) -> float:
        times = []
        for _ in range(9):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return 1e3 * statistics.median(times)

    def collect() -> Any:
        return loop_of(algorithm).collect(algorithm.config.unroll_length, with_graph=False, bootstrap=True)

    message = pack(collect())
    collecting = milliseconds(lambda: pack(collect()))
    passing = milliseconds(lambda: (pickle.loads(message), pack(algorithm.state_dict())))
    training = milliseconds(lambda: algorithm.train_on(pickle.loads(message)[0]))
    return (
        f"unroll {len(message) / 1e3:,.0f} kB, weights {len(pack(algorithm.state_dict())) / 1e3:,.0f} kB; collect "
        f"{collecting:.1f} ms, pack and unpack {passing:.1f} ms, train {training:.1f} ms; one learner keeps up with "
        f"{collecting / (passing + training):.1f} collectors"
    )


def main() -> None:
    parts = {each.__name__: each for each in (scaling, memory, costs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [parts[only]] if only else parts.values():
        part()


if __name__ == "__main__":
    main()
