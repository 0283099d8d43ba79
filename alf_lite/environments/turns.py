"""A PettingZoo game of turns as one Gymnasium environment, in which each step is one player's move."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from alf_lite.checks.errors import UserError
from alf_lite.environments import boundary
from alf_lite.environments.agent_infos import AGENT_INFOS, names_of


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
