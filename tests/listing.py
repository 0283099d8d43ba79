"""Environments whose observations have no fixed size."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Words(gym.Space):
    """A space of strings as MiniGrid has one: it states no length, and holds a function."""

    def __init__(self):
        super().__init__(dtype=str)
        self.make = lambda: "go"

    def __eq__(self, other):
        return isinstance(other, Words)


class Shown(gym.Env):
    """Shows these observations in turn, and ends with the last."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, shown):
        self.observation_space, self._shown = space, shown

    def reset(self, *, seed=None, options=None):
        self._count = 0
        return self._shown[0], {}

    def step(self, action):
        self._count += 1
        return self._shown[self._count], 1.0, self._count == len(self._shown) - 1, False, {}


def errands(count):
    """An observation of ``Errands`` with that many jobs and nodes, and four times as many edges and characters."""
    links = np.arange(8 * count).reshape(-1, 2) % max(count, 1)
    graph = spaces.GraphInstance(np.ones((count, 1), np.float32), np.ones(4 * count, int), links)
    jobs = tuple({"kind": 2, "size": np.float32([0.5])} for _ in range(count))
    return {"jobs": jobs, "map": graph, "mission": "wait" * count}


class Errands(gym.Env):
    """Episodes of four steps. From the step ``long_from`` of its life on, the entry ``grows`` has 20 items, not 3."""

    action_space = spaces.Discrete(2)

    def __init__(self, long_from=10**9, grows="jobs"):
        job = spaces.Dict(kind=spaces.Discrete(2, start=1), size=spaces.Box(0, 1, (1,)))
        graph = spaces.Graph(spaces.Box(0, 1, (1,)), spaces.Discrete(2))
        self.observation_space = spaces.Dict(jobs=spaces.Sequence(job), map=graph, mission=Words())
        self._long_from, self._grows, self._steps = long_from, grows, 0

    def reset(self, *, seed=None, options=None):
        self._count = 0
        return self._observe(), {}

    def step(self, action):
        self._count, self._steps = self._count + 1, self._steps + 1
        return self._observe(), float(action), self._count == 4, False, {}

    def _observe(self):
        return errands(3) | {self._grows: errands(20 if self._steps >= self._long_from else 3)[self._grows]}
