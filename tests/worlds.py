"""Tiny Gymnasium and PettingZoo environments whose true values are known. No torch, as in a worker."""

import contextlib
import os
import random
import signal
import sys
import time

import gin
import gymnasium as gym
import numpy as np
from gymnasium import spaces


@gin.configurable
class Counter(gym.Env):
    """Observes 0 at reset and one more each step. ``rewards`` repeats its last entry."""

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(
        self, length=3, terminates=False, rewards=(1.0,), step=1.0, action_space=None, fault=None, render_mode=None
    ):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = action_space or spaces.Discrete(2)
        self.length, self.terminates, self.rewards, self.increment = length, terminates, rewards, step
        self.fault, self.render_mode, self.total, self.frames = fault, render_mode, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.count += 1
        self.total += 1
        value = self.count * self.increment
        if self.fault and self.total == self.fault[1]:
            if self.fault[0] == "raise":
                raise RuntimeError("the gearbox broke")
            if self.fault[0] == "interrupt":
                raise KeyboardInterrupt
            if self.fault[0] == "sleep":
                os.mkdir("asleep")
                time.sleep(120)
            if self.fault[0] == "exit":
                os._exit(3)
            value = np.nan
        ended = self.count == self.length
        reward = self.rewards[min(self.count, len(self.rewards)) - 1]
        info = {"pid": os.getpid(), "has_torch": "torch" in sys.modules, "is_success": ended and self.terminates}
        return np.array([value], np.float32), reward, ended and self.terminates, ended, info

    def render(self):
        self.frames += 1
        return np.full((48, 64, 3), colour(self.frames - 1), np.uint8)


def colour(frame):
    return (30 + 50 * (frame % 5), 40 + 60 * (frame // 5 % 4), 200 - 80 * (frame % 3))


class Bandit(gym.Env):
    """Shows one of three arms, and pays 1 for pulling it."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.arm = int(self.np_random.integers(3))
        return self.arm, {}

    def step(self, action):
        return self.arm, float(action == self.arm), True, False, {}


class Aim(gym.Env):
    """One step, which pays the less the further the action, from 10 to 20, is from 17."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(10, 20, (1,))

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), -float((action[0] - 17) ** 2) / 5, True, False, {}


class Mixed(Aim):
    """``Aim``, with 2 more for choosing gear 2."""

    action_space = spaces.Dict({"aim": Aim.action_space, "gear": spaces.Discrete(3)})

    def step(self, action):
        observation, reward, *rest = super().step(action["aim"])
        return observation, reward + 2 * (action["gear"] == 2), *rest


class Echo(gym.Env):
    """Acts and observes in any one space, and insists on members of it."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.count += 1
        return action, 1.0, self.count == 3, False, {}


class Masked(gym.Env):
    """Allows two of five actions, and insists on them."""

    observation_space = spaces.Dict({"noise": spaces.Box(0, 1, (2,)), "action_mask": spaces.MultiBinary(5)})
    action_space = spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self._observe(), {}

    def step(self, action):
        assert self.mask[action], "a masked action was taken"
        self.count += 1
        return self._observe(), float(action), self.count == 4, False, {}

    def _observe(self):
        self.mask = self.np_random.permutation([1, 1, 0, 0, 0]) * (self.count < 4)
        return {"noise": self.np_random.random(2), "action_mask": self.mask}


class Untidy(gym.Env):
    """Draws from every usual generator into one buffer that all instances share, and spoils its action."""

    observation_space, action_space = spaces.Box(-9, 9, (4,)), spaces.Box(-1, 1, (1,))
    buffer = np.zeros(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        action[:] = 99
        return self._observe(), np.array([1]), np.bool_(False), False, {}

    def _observe(self):
        self.buffer[:] = random.random(), np.random.random(), self.np_random.random(), self.action_space.sample()[0]
        return self.buffer


class TwoRewards(Counter):
    reward_space = spaces.Box(0, 2, (2,))

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.array([1.0, 2.0]), *rest


class Walk(gym.Env):
    """A goal task that achieves 0, 1, 2, 3 and is cut off; reaching the goal ends it."""

    observation_space = spaces.Dict({key: spaces.Box(0, 99, (1,)) for key in ("achieved_goal", "desired_goal")})
    action_space = spaces.Discrete(2)

    def __init__(self, goal=50):
        self.goal = goal

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return self._observe(), {}

    def step(self, action):
        self.at += 1
        return self._observe(), float(self.at == self.goal) - 1, self.at == self.goal, self.at == 3, {}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1)

    def _observe(self):
        return {"achieved_goal": [self.at], "desired_goal": [self.goal]}


class Party:
    """A parallel environment. Each agent stays for its span of steps, sees the time, and is paid its action + 1."""

    metadata = {}

    def __init__(self, spans=None, choices=1, render_mode=None):
        self.spans, self.choices = spans or {"early": (0, 2), "late": (0, 5)}, choices
        self.possible_agents = list(self.spans)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(self.choices)

    def reset(self, seed=None, options=None):
        self.time = 0
        self.agents = self._here()
        return {agent: np.zeros(1, np.float32) for agent in self.agents}, {}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.time += 1
        self.agents = self._here()
        everyone = {*actions, *self.agents}
        observations = {agent: np.full(1, self.time, np.float32) for agent in everyone}
        rewards = {agent: 1.0 + action for agent, action in actions.items()}
        return (
            observations,
            rewards,
            {agent: agent not in self.agents for agent in everyone},
            dict.fromkeys(everyone, False),
            {},
        )

    def render(self):
        return np.zeros((32, 32, 3), np.uint8)

    def close(self):
        pass

    def _here(self):
        return [agent for agent, (start, end) in self.spans.items() if start <= self.time < end]


class Located(Bandit):
    """Says in which network it runs and how it was seeded. If a file ``doom`` exists, one process takes it and dies."""

    def reset(self, *, seed=None, options=None):
        self.first_seed = getattr(self, "first_seed", seed)
        return super().reset(seed=seed)

    def step(self, action):
        self.total = getattr(self, "total", 0) + 1
        with contextlib.suppress(FileNotFoundError):
            if self.total == 20:
                os.remove("doom")
                os.kill(os.getpid(), signal.SIGKILL)
        network = os.stat("/proc/self/ns/net").st_ino if sys.platform == "linux" else 0
        return *super().step(action)[:4], {"network": network % 10**6, "seed": self.first_seed % 10**6}


class Recall(gym.Env):
    """Shows a cue once, and two steps later pays 1 for repeating it. ``secret`` always holds the cue."""

    observation_space = spaces.Dict({"cue": spaces.Box(-1, 1, (1,)), "secret": spaces.Box(-1, 1, (1,))})
    action_space = spaces.Discrete(2)

    def __init__(self, delay=2):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.count = int(self.np_random.integers(2)), 0
        return self._observe(), {}

    def step(self, action):
        self.count += 1
        ended = self.count > self.delay
        return self._observe(), float(ended and action == self.cue), ended, False, {}

    def process_id(self, offset=0):
        return os.getpid() + offset

    def _observe(self):
        sign = np.float32([2 * self.cue - 1])
        return {"cue": sign * (self.count == 0), "secret": sign}


class SteeredRecall(Recall):
    action_space = spaces.Box(-1, 1, (1,))

    def step(self, action):
        return super().step(action[0] > 0)


class Senses(gym.Env):
    """Observes each kind of input that model versions 1 and 2 read differently. It pays the action, from 0 to 0.1."""

    action_space = spaces.Box(0, 0.1, (1,))

    def __init__(self):
        self.observation_space = spaces.Dict(
            colour=spaces.Box(0, 255, (5, 5, 3), np.uint8),
            grey=spaces.Box(0, 255, (5, 5), np.uint8),
            place=spaces.Discrete(10_001),
            flags=spaces.Box(0, 1, (2,), np.uint8),
        )

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0]), False, False, {}


class Track(gym.Env):
    """Random observations and rewards. Its episodes take turns: 2 steps to a termination, then 3 to a truncation."""

    observation_space = spaces.Box(-3, 3, (3,))

    def __init__(self, action_space=None, ended=0):
        self.action_space, self.ended = action_space or spaces.Discrete(3), ended

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self._observe(), {}

    def step(self, action):
        self.count += 1
        terminated, truncated = self.count == 2 and self.ended % 2 == 0, self.count == 3
        self.ended += terminated or truncated
        return self._observe(), float(self.np_random.uniform(-1, 2)), terminated, truncated, {}

    def _observe(self):
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)


class Steering(gym.Env):
    """Pays for steering against a drift, and ends early if the action passes half its bound."""

    def __init__(self, continuous, low=-1.0, high=1.0, keys=("drift", "time")):
        self.action_space = spaces.Box(low, high, (2,)) if continuous else spaces.Discrete(2)
        self.observation_space = spaces.Dict([(key, spaces.Box(-9, 9, (1,))) for key in keys])
        self.low, self.high, self.keys = low, high, keys

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self._observe(), {}

    def step(self, action):
        unit = 2 * (np.mean(action) - self.low) / (self.high - self.low) - 1
        reward, self.count = 1 - abs(unit - self.drift), self.count + 1
        return self._observe(), reward, unit > 0.5, self.count == 4, {}

    def _observe(self):
        self.drift = self.np_random.uniform(-1, 1)
        return {key: [self.drift if key == "drift" else self.count] for key in self.keys}
