"""PettingZoo games, parallel or in turns, as single Gymnasium environments, so that batching and workers serve them."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from alf_lite.data_structures import StepType
from alf_lite.environments import boundary
from alf_lite.environments.boundary import AGENT_INFOS
from alf_lite.environments.spaces import blank_of
from alf_lite.errors import UserError


def is_parallel_game(observation_spec: Any) -> bool:
    entries = observation_spec.values() if isinstance(observation_spec, dict) and observation_spec else [None]
    fields = {"observation", "step_type", "discount", "present"}
    return all(isinstance(entry, dict) and entry.keys() == fields for entry in entries)


class GameAdapter(gym.Env[Any, Any]):
    """The agents' names are their ids as text, and the reward has a component for each."""

    def __init__(self, game: Any, render_mode: str | None) -> None:
        self.pettingzoo_env, self.render_mode = game, render_mode
        self.metadata = {**getattr(game, "metadata", {}), "render_modes": ["rgb_array"]}
        self._agents = {str(agent): agent for agent in game.possible_agents}
        if len(self._agents) != len(game.possible_agents):
            raise UserError(f"the agents {list(game.possible_agents)} must have ids that differ as text.")
        self.reward_space = spaces.Box(-np.inf, np.inf, (len(self._agents),))

    @property
    def agent_names(self) -> list[str]:
        return list(self._agents)

    def render(self) -> Any:
        return self.pettingzoo_env.render()

    def close(self) -> None:
        getattr(self.pettingzoo_env, "close", lambda: None)()


class ParallelEnvAdapter(GameAdapter):
    """Observations and actions are dicts by agent; the reward has a component for each, in sorted order.

    An agent's entry holds its own ``observation``, ``step_type`` and ``discount``, and whether it is
    ``present``. One that is not reads as LAST, with a blank observation, and its action is dropped. The episode
    ends when no agent is left to act.
    """

    def __init__(self, game: Any, render_mode: str | None) -> None:
        super().__init__(game, render_mode)
        self._agents = dict(sorted(self._agents.items()))
        status = {"step_type": spaces.Discrete(3), "discount": spaces.Box(0, 1, ()), "present": spaces.Discrete(2)}
        views = {name: game.observation_space(agent) for name, agent in self._agents.items()}
        entries: Any = {name: spaces.Dict({"observation": view, **status}) for name, view in views.items()}
        self.observation_space = spaces.Dict(entries)
        self.action_space = spaces.Dict({name: game.action_space(agent) for name, agent in self._agents.items()})
        self._blanks = {agent: blank_of(views[name]) for name, agent in self._agents.items()}
        self._acting: set[Any] = set()
        # Those whose episodes have ended, though the game still lists them.
        self._done: set[Any] = set()
        self._infos: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations, infos = boundary.reset_result(self.pettingzoo_env.reset(seed=seed, options=options))
        self._acting, self._done, self._infos = set(), set(), {}
        return self._observe(observations, set(), set()), self._info(infos)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        acted = self._acting
        chosen = {agent: action[name] for name, agent in self._agents.items() if agent in acted}
        observations, rewards, terminations, truncations, infos = boundary.step_result(self.pettingzoo_env.step(chosen))
        terminated = {agent for agent, value in terminations.items() if boundary.flag(value, "terminated")}
        truncated = {agent for agent, value in truncations.items() if boundary.flag(value, "truncated")}
        self._done -= terminations.keys() & observations.keys()  # A flag that falls again starts a new life.
        observation = self._observe(observations, terminated, truncated)
        reward = np.array([rewards.get(agent, 0.0) for agent in self._agents.values()])
        ended, is_cut = not self._acting, bool((truncated & acted) - terminated)
        return observation, reward, ended and not is_cut, ended and is_cut, self._info(infos or {})

    def _info(self, infos: Mapping[Any, Any]) -> dict[str, Any]:
        """An agent that has left keeps its last info. Entries that are no agent's are the game's own."""
        for name, agent in self._agents.items():
            if agent in self._acting or infos.get(agent):
                self._infos[name] = infos.get(agent) or {}
        return {**{key: value for key, value in infos.items() if key not in self._blanks}, AGENT_INFOS: {**self._infos}}

    def _observe(self, observations: Any, terminated: set[Any], truncated: set[Any]) -> dict[str, Any]:
        listed = set(self.pettingzoo_env.agents)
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


def is_game_of_turns(observation_spec: Any) -> bool:
    return isinstance(observation_spec, dict) and observation_spec.keys() == {"views", "player", "discount"}


class TurnsAdapter(GameAdapter):
    """The action is that of the ``player`` to move, and the reward has a component for each of ``possible_agents``.

    ``views`` holds what each player sees. One that has left the game keeps its last view, and its ``discount`` is 0 if
    it was terminated. The episode ends when all have left. Its last ``player`` is the one whose turn would be next.
    """

    def __init__(self, game: Any, render_mode: str | None) -> None:
        super().__init__(game, render_mode)
        self._players = players = list(game.possible_agents)
        view, self.action_space = game.observation_space(players[0]), game.action_space(players[0])
        for other in players[1:]:
            if (game.observation_space(other), game.action_space(other)) != (view, self.action_space):
                raise UserError(f"{players[0]} and {other} have different spaces, but one policy takes all turns.")
        count = len(players)
        self.observation_space = spaces.Dict(
            views=spaces.Tuple([view] * count), player=spaces.Discrete(count), discount=spaces.Box(0, 1, (count,))
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.pettingzoo_env.reset(seed=seed, options=options)
        if absent := [each for each in self._players if each not in self.pettingzoo_env.agents]:
            raise UserError(f"a game of turns must start with all of its possible_agents, but lacks {absent}.")
        self._views, self._discount = dict[Any, Any](), np.ones(len(self._players), np.float32)
        self._infos: dict[str, Any] = {}
        return self._observe(), {AGENT_INFOS: {**self._infos}}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self.pettingzoo_env.step(action)
        reward = np.array([self.pettingzoo_env.rewards.get(each, 0.0) for each in self._players], np.float32)
        observation = self._observe()
        ended, truncated = not self._playing, bool(self._discount.any())
        return observation, reward, ended and not truncated, ended and truncated, {AGENT_INFOS: {**self._infos}}

    def _observe(self) -> dict[str, Any]:
        game = self.pettingzoo_env
        player, self._playing = game.agent_selection, set()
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
            raise UserError(f"{game.agent_selection} is done, but keeps the turn. Its step(None) must pass it on.")
        player = game.agent_selection if self._playing else player
        views = tuple(self._views[each] for each in self._players)
        return {"views": views, "player": self._players.index(player), "discount": self._discount.copy()}
