"""PettingZoo games, parallel or in turns, as single Gymnasium environments, so that batching and workers serve them."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from alf_lite import nest
from alf_lite.data_structures import StepType
from alf_lite.environments import boundary
from alf_lite.environments.boundary import AGENT_INFOS, names_of
from alf_lite.environments.spaces import assembler, leaves_of
from alf_lite.errors import UserError


def is_parallel_game(observation_spec: Any) -> bool:
    entries = observation_spec.values() if isinstance(observation_spec, dict) and observation_spec else [None]
    fields = {"observation", "step_type", "discount", "present"}
    return all(isinstance(entry, dict) and entry.keys() == fields for entry in entries)


class ParallelEnvAdapter(gym.Env[Any, Any]):
    """Observations and actions are dicts by agent; the reward has a component for each, in sorted order.

    An agent's entry holds its own ``observation``, ``step_type`` and ``discount``, and whether it is
    ``present``. One that is not reads as LAST, with a blank observation, and its action is dropped. The episode
    ends when no agent is left to act.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, constructor: Callable[..., Any], **kwargs: Any) -> None:
        self.parallel_env = env = constructor(**kwargs)
        self._agents = dict(sorted(names_of(env.possible_agents).items()))
        self.agent_names = list(self._agents)
        self.render_mode, self.metadata = kwargs.get("render_mode"), {**getattr(env, "metadata", {}), **self.metadata}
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
        # Those whose episodes have ended, though the game still lists them.
        self._done: set[Any] = set()
        self._infos: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations, infos = boundary.reset_result(self.parallel_env.reset(seed=seed, options=options))
        self._acting, self._done, self._infos = set(), set(), {}
        return self._observe(observations, set(), set()), self._info(infos)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        acted = self._acting
        chosen = {agent: action[name] for name, agent in self._agents.items() if agent in acted}
        observations, rewards, terminations, truncations, infos = boundary.step_result(self.parallel_env.step(chosen))
        terminated = {agent for agent, value in terminations.items() if boundary.flag(value, "terminated")}
        truncated = {agent for agent, value in truncations.items() if boundary.flag(value, "truncated")}
        self._done -= terminations.keys() & observations.keys()  # A flag that falls again starts a new life.
        observation = self._observe(observations, terminated, truncated)
        reward = np.array([rewards.get(agent, 0.0) for agent in self._agents.values()])
        ended, is_cut = not self._acting, bool((truncated & acted) - terminated)
        return observation, reward, ended and not is_cut, ended and is_cut, self._info(infos or {})

    def render(self) -> Any:
        return self.parallel_env.render()

    def close(self) -> None:
        getattr(self.parallel_env, "close", lambda: None)()

    def _info(self, infos: Mapping[Any, Any]) -> dict[str, Any]:
        """An agent that has left keeps its last info. Entries that are no agent's are the game's own."""
        for name, agent in self._agents.items():
            if agent in self._acting or infos.get(agent):
                self._infos[name] = infos.get(agent) or {}
        return {**{key: value for key, value in infos.items() if key not in self._blanks}, AGENT_INFOS: {**self._infos}}

    def _observe(self, observations: Any, terminated: set[Any], truncated: set[Any]) -> dict[str, Any]:
        listed = set(self.parallel_env.agents)
        self._done = (self._done | terminated | truncated) & listed
        before, self._acting = self._acting, listed - self._done
        entries = {}
        for name, agent in self._agents.items():
            acts, acted = agent in self._acting, agent in before
            present = (acts or acted) and agent in observations
            entries[name] = {
                "observation": observations[agent] if present else self._blanks[agent],
                "step_type": (StepType.MID if acted else StepType.FIRST) if acts else StepType.LAST,
                "discount": float(present and agent not in terminated),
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


def is_game_of_turns(observation_spec: Any) -> bool:
    return isinstance(observation_spec, dict) and observation_spec.keys() == {"views", "player", "discount"}


class TurnsAdapter(gym.Env[Any, Any]):
    """The action is that of the ``player`` to move, and the reward has a component for each of ``possible_agents``.

    ``views`` holds what each player sees. One that has left the game keeps its last view, and its ``discount`` is 0 if
    it was terminated. The episode ends when all have left. Its last ``player`` is the one whose turn would be next.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, constructor: Callable[..., Any], **kwargs: Any) -> None:
        self.game = game = constructor(**kwargs)
        self._players = players = list(game.possible_agents)
        self.agent_names = list(names_of(players))
        self.render_mode, self.metadata = kwargs.get("render_mode"), {**getattr(game, "metadata", {}), **self.metadata}
        view, self.action_space = game.observation_space(players[0]), game.action_space(players[0])
        for other in players[1:]:
            if (game.observation_space(other), game.action_space(other)) != (view, self.action_space):
                raise UserError(
                    f"{players[0]} and {other} have different spaces, but in a game of turns one policy plays all."
                )
        count = len(players)
        self.observation_space = spaces.Dict(
            views=spaces.Tuple([view] * count), player=spaces.Discrete(count), discount=spaces.Box(0, 1, (count,))
        )
        self.reward_space = spaces.Box(-np.inf, np.inf, (count,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.game.reset(seed=seed, options=options)
        if absent := [each for each in self._players if each not in self.game.agents]:
            raise UserError(f"a game of turns must start with all of its possible_agents, but lacks {absent}.")
        self._views, self._discount = dict[Any, Any](), np.ones(len(self._players), np.float32)
        self._infos: dict[str, Any] = {}
        return self._observe(), {AGENT_INFOS: {**self._infos}}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self.game.step(action)
        reward = np.array([self.game.rewards.get(each, 0.0) for each in self._players], np.float32)
        observation = self._observe()
        ended, truncated = not self._playing, bool(self._discount.any())
        return observation, reward, ended and not truncated, ended and truncated, {AGENT_INFOS: {**self._infos}}

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def _observe(self) -> dict[str, Any]:
        game, player = self.game, self.game.agent_selection
        self._playing = set()
        for each in game.agents:
            self._views[each], self._infos[str(each)] = game.observe(each), getattr(game, "infos", {}).get(each) or {}
            terminated = boundary.flag(game.terminations[each], "terminated")
            self._discount[self._players.index(each)] = not terminated
            if not (terminated or boundary.flag(game.truncations[each], "truncated")):
                self._playing.add(each)
        # PettingZoo gives a player that is done one more turn, in which it leaves. A game may also keep it listed.
        for _ in self._players:
            if game.agents and game.agent_selection not in self._playing:
                game.step(None)
        if self._playing and game.agent_selection not in self._playing:
            raise UserError(
                f"the turn stays with {game.agent_selection}, which is done. Its step(None) must pass it on."
            )
        player = game.agent_selection if self._playing else player
        views = tuple(self._views[each] for each in self._players)
        return {"views": views, "player": self._players.index(player), "discount": self._discount.copy()}
