"""Replay: the memory of 100,000 Atari steps, and the cost of sampling a million steps beside 100,000."""

import statistics
import tempfile
import time

import psutil
import torch

from alf_lite import Conf, Experience, RLTrainer, TrainerConfig
from alf_lite.replay import ReplayBuffer
from alf_lite.training.loop import loop_of


def atari_gigabytes() -> float:
    """The growth of this process while ``dqn_pong.gin``'s buffer is filled, with one unroll over and over."""
    with tempfile.TemporaryDirectory() as folder, Conf("dqn_pong").applied():
        algorithm = RLTrainer(TrainerConfig(folder)).algorithm
    rows, buffer = (
        loop_of(algorithm).collect(50, with_graph=False)[0].raw,
        loop_of(algorithm).source.shards.buffer,
    )
    before = psutil.Process().memory_info().rss
    while buffer.position < buffer.capacity:
        buffer.add(rows)
    assert buffer.capacity * buffer.num_envs == 100_000
    return (psutil.Process().memory_info().rss - before) / 1e9


def filled(steps: int, priority_exponent: float | None) -> ReplayBuffer:
    buffer, shape = ReplayBuffer(10, steps // 10, 2, priority_exponent=priority_exponent), (steps // 10, 10)
    observation, action = torch.randn(*shape, 17), torch.randn(*shape, 6)
    buffer.add(
        Experience(
            torch.ones(shape, dtype=torch.int32),
            torch.randn(shape),
            torch.ones(shape),
            observation,
            action,
            action=action,
        )
    )
    return buffer


def seconds_to_sample(buffer: ReplayBuffer) -> float:
    start = time.perf_counter()
    for _ in range(200):
        buffer.update_priorities(buffer.sample(256).batch_info, torch.rand(256))
    return (time.perf_counter() - start) / 200


def main() -> None:
    torch.set_num_threads(1)
    print(f"100,000 Atari steps: {atari_gigabytes():.3f} GB")
    for name, exponent in (("uniform", None), ("prioritised, with the update", 0.6)):
        buffers = filled(100_000, exponent), filled(1_000_000, exponent)
        rounds = [[seconds_to_sample(buffer) for buffer in buffers] for _ in range(7)]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: {small * 1e6:.0f} µs from 100k, {large * 1e6:.0f} µs from 1M; ratio {large / small:.2f}")


if __name__ == "__main__":
    main()
