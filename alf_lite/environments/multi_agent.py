"""A PettingZoo parallel environment as one Gymnasium environment, so that batching and workers serve it."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from alf_lite.data import nest
from alf_lite.data.steps import StepType
from alf_lite.environments import boundary
from alf_lite.environments.spaces import assembler, leaves_of


class ParallelEnvAdapter(gym.Env[Any, Any]):
    """Observations and actions are dicts by agent; the reward has a component for each, in sorted order.

    An agent's entry holds its own ``observation``, ``step_type`` and ``discount``, and whether it is
    ``present``. One that is not reads as LAST, with a blank observation, and its action is dropped.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, constructor: Callable[..., Any], **kwargs: Any) -> None:
        self.parallel_env = env = constructor(**kwargs)
        self._agents = dict(sorted((str(agent), agent) for agent in env.possible_agents))
        self.render_mode, self.metadata = kwargs.get("render_mode"), {**env.metadata, **self.metadata}
        status = {"step_type": spaces.Discrete(3), "discount": spaces.Box(0, 1, ()), "present": spaces.Discrete(2)}
        self.observation_space = spaces.Dict(
            {
                name: spaces.Dict({"observation": env.observation_space(agent), **status})
                for name, agent in self._agents.items()
            }
        )
        self.action_space = spaces.Dict({name: env.action_space(agent) for name, agent in self._agents.items()})
        self.reward_space = spaces.Box(-np.inf, np.inf, (len(self._agents),))
        self._blanks = {agent: _blank(env.observation_space(agent)) for agent in env.possible_agents}
        self._acting: set[Any] = set()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations, _ = boundary.reset_result(self.parallel_env.reset(seed=seed, options=options))
        self._acting = set()
        return self._observe(observations, {}, {}), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        chosen = {agent: action[name] for name, agent in self._agents.items() if agent in self._acting}
        observations, rewards, terminations, truncations, _ = self.parallel_env.step(chosen)
        observation = self._observe(observations, terminations, truncations)
        reward = np.array([rewards.get(agent, 0.0) for agent in self._agents.values()])
        ended, truncated = not self.parallel_env.agents, any(truncations.values())
        return observation, reward, ended and not truncated, ended and truncated, {}

    def render(self) -> Any:
        return self.parallel_env.render()

    def close(self) -> None:
        self.parallel_env.close()

    def _observe(self, observations: Any, terminations: Any, truncations: Any) -> dict[str, Any]:
        before = self._acting
        self._acting = {
            agent for agent in self.parallel_env.agents if not (terminations.get(agent) or truncations.get(agent))
        }
        entries = {}
        for name, agent in self._agents.items():
            acts, acted = agent in self._acting, agent in before
            present = (acts or acted) and agent in observations
            entries[name] = {
                "observation": observations[agent] if present else self._blanks[agent],
                "step_type": (StepType.MID if acted else StepType.FIRST) if acts else StepType.LAST,
                "discount": float(present and not terminations.get(agent)),
                "present": int(acts or acted),
            }
        return entries


def _blank(space: gym.Space[Any]) -> Any:
    """Zeros, or for an integer space that lacks 0, its nearest member."""
    leaves = leaves_of(space, "observation")
    batch = nest.map_structure(lambda leaf: np.zeros((1, *leaf.shape), leaf.dtype), leaves)
    batch = nest.map_structure(
        lambda leaf, zeros: zeros if leaf.dtype.kind == "f" else leaf.members(zeros), leaves, batch
    )
    return assembler(space)(batch, 0)
