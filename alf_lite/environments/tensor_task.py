"""``TensorTask``: an environment that is written as a few functions of tensors, so that it can be compiled."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from alf_lite.nest import Nest

# SplitMix64 (Steele et al., 2014): the counter's step, and each round's shift and factor, as signed integers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)
_BITS = 24


class RandomStreams:
    """Random numbers for a batch of ``B`` environments. Each has its own stream, which depends only on its seed.

    Args:
        counters: ``[B]`` integers of 64 bits, which start as the seeds. Each draw moves them on, in place.
    """

    def __init__(self, counters: Tensor) -> None:
        self._counters = counters

    def uniform(self, *shape: int) -> Tensor:
        """``[B, *shape]`` floats, from 0 up to but without 1."""
        counters, count = self._counters, math.prod(shape)
        mixed = counters[:, None] + _STEP * torch.arange(1, count + 1, device=counters.device)
        counters.add_((count * _STEP + 2**63) % 2**64 - 2**63)
        for shift, factor in _ROUNDS:
            mixed = (mixed ^ _highest(mixed, 64 - shift)) * factor
        return _highest(mixed, _BITS).view(len(counters), *shape) / 2**_BITS

    def normal(self, *shape: int) -> Tensor:
        """``[B, *shape]`` floats with a mean of 0 and a deviation of 1."""
        size, angle = self.uniform(2, *shape).unbind(1)
        return (-2 * (1 - size).log()).sqrt() * (2 * math.pi * angle).cos()

    def integers(self, high: int | Tensor, *shape: int) -> Tensor:
        """``[B, *shape]`` integers, from 0 up to but without ``high``, which should be under a million."""
        return (self.uniform(*shape) * 2**_BITS).long() * high // 2**_BITS


def _highest(values: Tensor, bits: int) -> Tensor:
    return values.bitwise_right_shift(64 - bits) & (2**bits - 1)


class TensorTask(nn.Module):
    """Define the two spaces, ``reset`` and ``step``, and perhaps ``observe``, ``render`` and ``max_episode_steps``.

    A state is any nest of ``[B, ...]`` tensors, and holds all that changes. Episodes are reset, truncated and seeded
    for you. Register constant tensors as buffers, so that they follow the run to its device.
    """

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    max_episode_steps: int | None = None
    render_fps = 30
    is_tensor_task = True

    def reset(self, random: RandomStreams) -> Nest:
        """The first state of an episode, for each environment. It runs at every step, so keep it cheap."""
        raise NotImplementedError

    def step(self, state: Nest, action: Nest, random: RandomStreams) -> tuple[Any, ...]:
        """The next state, the ``[B]`` rewards, and which episodes have terminated; and optionally a dict of infos."""
        raise NotImplementedError

    def observe(self, state: Nest) -> Nest:
        """The observation of a state. By default it is the state itself."""
        return state

    def render(self, state: Nest) -> np.ndarray | None:
        """An ``[H, W, 3]`` frame of one environment's state, which has no batch dimension."""
        return None
