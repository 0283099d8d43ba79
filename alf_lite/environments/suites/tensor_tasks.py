"""Three of Gymnasium's tasks as ``TensorTask``s. Gymnasium draws their frames."""

import functools
import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from alf_lite.environments.tensor_task import RandomStreams, TensorTask


class CartPole(TensorTask):
    """CartPole-v1. The state is the cart's place and speed, and the pole's angle and its rate."""

    max_episode_steps, render_fps = 500, 50
    _REACH, _TILT = 2.4, math.radians(12)

    def __init__(self) -> None:
        super().__init__()
        high = np.array([2 * self._REACH, np.inf, 2 * self._TILT, np.inf], np.float32)
        self.observation_space, self.action_space = gym.spaces.Box(-high, high), gym.spaces.Discrete(2)
        self.gravity, self.cart_mass, self.pole_mass, self.half_length = 9.8, 1.0, 0.1, 0.5
        self.force, self.seconds = 10.0, 0.02

    def reset(self, random: RandomStreams) -> Tensor:
        return 0.1 * random.uniform(4) - 0.05

    def step(self, state: Tensor, action: Tensor, random: RandomStreams) -> tuple[Any, ...]:
        _, speed, angle, rate = state.unbind(1)
        sine, cosine, mass = angle.sin(), angle.cos(), self.cart_mass + self.pole_mass
        share = self.pole_mass / mass
        push = (2 * action - 1) * (self.force / mass) + share * self.half_length * rate * rate * sine
        turning = (self.gravity * sine - cosine * push) / (self.half_length * (4 / 3 - share * cosine * cosine))
        speeding = push - share * self.half_length * turning * cosine
        state = state + self.seconds * torch.stack([speed, speeding, rate, turning], 1)
        return state, torch.ones_like(speed), (state[:, 0].abs() > self._REACH) | (state[:, 2].abs() > self._TILT)

    def render(self, state: Tensor) -> np.ndarray:
        return _drawn("CartPole-v1", state=state.numpy())


class Pendulum(TensorTask):
    """Pendulum-v1. The state is the angle from upright, and its rate."""

    max_episode_steps = 200
    _FASTEST, _SECONDS = 8.0, 0.05

    def __init__(self, g: float = 10.0) -> None:
        super().__init__()
        high = np.array([1, 1, self._FASTEST], np.float32)
        self.observation_space, self.action_space, self.g = gym.spaces.Box(-high, high), gym.spaces.Box(-2, 2, (1,)), g

    def reset(self, random: RandomStreams) -> tuple[Tensor, Tensor]:
        angle, rate = (2 * random.uniform(2) - 1).unbind(1)
        return math.pi * angle, rate

    def step(self, state: tuple[Tensor, Tensor], action: Tensor, random: RandomStreams) -> tuple[Any, ...]:
        (angle, rate), torque = state, action[:, 0]
        cost = angle.square() + 0.1 * rate.square() + 0.001 * torque.square()
        rate = (rate + self._SECONDS * (1.5 * self.g * angle.sin() + 3 * torque)).clamp(-self._FASTEST, self._FASTEST)
        angle = angle + self._SECONDS * rate
        angle = angle - 2 * math.pi * (angle / (2 * math.pi)).round()
        return (angle, rate), -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observe(self, state: tuple[Tensor, Tensor]) -> Tensor:
        return torch.stack([state[0].cos(), state[0].sin(), state[1]], 1)

    def render(self, state: tuple[Tensor, Tensor]) -> np.ndarray:
        return _drawn("Pendulum-v1", state=np.array(state))


class FrozenLake(TensorTask):
    """FrozenLake8x8-v1. The state is the cell's number, and two moves in three slip to a side."""

    max_episode_steps, render_fps = 200, 4
    is_hole: Tensor
    _SIDE, _HOLES = 8, (19, 29, 35, 41, 42, 46, 49, 52, 54, 59)

    def __init__(self) -> None:
        super().__init__()
        self.observation_space, self.action_space = gym.spaces.Discrete(self._SIDE**2), gym.spaces.Discrete(4)
        self.register_buffer("is_hole", torch.tensor([cell in self._HOLES for cell in range(self._SIDE**2)]))

    def reset(self, random: RandomStreams) -> Tensor:
        return random.integers(1)

    def step(self, state: Tensor, action: Tensor, random: RandomStreams) -> tuple[Any, ...]:
        move = (action + random.integers(3) - 1) % 4
        left, down, right, up = ((move == each).long() for each in range(4))
        row, column = (state // self._SIDE + down - up), (state % self._SIDE + right - left)
        cell = self._SIDE * row.clamp(0, self._SIDE - 1) + column.clamp(0, self._SIDE - 1)
        has_won = cell == self._SIDE**2 - 1
        return cell, has_won.float(), has_won | self.is_hole[cell]

    def render(self, state: Tensor) -> np.ndarray:
        return _drawn("FrozenLake8x8-v1", s=int(state))


def _drawn(original: str, **attributes: Any) -> Any:
    env = _original(original)
    vars(env).update(attributes)
    return env.render()


@functools.cache
def _original(name: str) -> gym.Env[Any, Any]:
    (env := gym.make(name, render_mode="rgb_array").unwrapped).reset(seed=0)
    return env
