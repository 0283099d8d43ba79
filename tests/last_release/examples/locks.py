"""A task in which steps are scarce and every agent's steps teach the same thing, so that sharing them pays."""

from typing import Any

import numpy as np
from gymnasium import spaces

LOCKS, KEYS = 64, 8
_FITTING_KEYS = np.random.default_rng(0).integers(KEYS, size=LOCKS)


class Locks:
    """Each agent is shown one of 64 locks, tries one of 8 keys, and earns 1 if it fits. It has PettingZoo's API."""

    metadata: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, agents: int = 4) -> None:
        self.possible_agents, self._rng = [f"agent_{index}" for index in range(agents)], np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(LOCKS)

    def action_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(KEYS)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self._shown = {agent: self._rng.integers(LOCKS) for agent in self.agents}
        return self._shown, {}

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        rewards = {agent: float(key == _FITTING_KEYS[self._shown[agent]]) for agent, key in actions.items()}
        self.agents = []
        return self._shown, rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False), {}

    def close(self) -> None:
        pass
