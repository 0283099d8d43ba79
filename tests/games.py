"""Games of turns whose every step is known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Scripted(AECEnv):
    """Move ``n``, counted from 1, is by ``order[n - 1]``, and pays player ``p`` ``n * pays[p]``.

    Player ``p`` sees ``[moves so far, p]``. ``leaves`` maps a move to the player that it terminates.
    """

    metadata = {}

    def __init__(self, order=(0, 1, 1, 0, 2), pays=(1, 10, 100), cut_off=False, leaves=None, actions=None):
        self.possible_agents = [f"p{index}" for index in range(len(pays))]
        self.order, self.pays, self.cut_off, self.leaves = order, pays, cut_off, leaves or {}
        self.actions = actions or [spaces.Discrete(50)] * len(pays)

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,))

    def action_space(self, agent):
        return self.actions[int(agent[1])]

    def observe(self, agent):
        return np.array([self.moves, int(agent[1])], np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.moves, self.agent_selection = [*self.possible_agents], 0, f"p{self.order[0]}"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = (
            dict.fromkeys(self.agents, blank) for blank in (0, 0, False, False, None)
        )

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            return self._was_dead_step(action)
        self.moves += 1
        self.rewards = {agent: self.paid(int(agent[1]), action) for agent in self.agents}
        if self.moves == len(self.order):
            (self.truncations if self.cut_off else self.terminations).update(dict.fromkeys(self.agents, True))
            self.agent_selection = self.agents[(self.agents.index(self.agent_selection) + 1) % len(self.agents)]
        else:
            self.agent_selection = f"p{self.order[self.moves]}"
            if self.moves in self.leaves:
                self.terminations[f"p{self.leaves[self.moves]}"] = True
                self._deads_step_first()
        return None

    def paid(self, player, action):
        return self.moves * self.pays[player]

    def close(self):
        pass


class Higher(Scripted):
    """Each of two players names 0, 1 or 2, and the higher number wins."""

    def __init__(self):
        super().__init__((0, 1), (1, -1), actions=[spaces.Discrete(3)] * 2)

    def paid(self, player, action):
        self.first = action if self.moves == 1 else self.first
        return np.sign(self.first - action) * self.pays[player]


class _Several:
    """Two agents, with the spaces of a single-agent environment."""

    metadata, possible_agents = {}, ["p0", "p1"]

    def __init__(self, task, **options):
        self.tasks = {agent: task(**options) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.tasks[agent].observation_space

    def action_space(self, agent):
        return self.tasks[agent].action_space

    def close(self):
        pass


class SideBySide(_Several):
    """A parallel environment in which each agent has its own copy of the task."""

    def reset(self, seed=None, options=None):
        self.agents = [*self.possible_agents]
        return {agent: task.reset(seed=seed and seed + int(agent[1]))[0] for agent, task in self.tasks.items()}, {}

    def step(self, actions):
        steps = {agent: self.tasks[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, step in steps.items() if not any(step[2:4])]
        return tuple({agent: step[field] for agent, step in steps.items()} for field in range(5))


class InTurns(_Several, AECEnv):
    """A game in which the players take the task's steps in turn. The mover's reward is the other's loss."""

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.seen = (
            [*self.possible_agents],
            "p0",
            self.tasks["p0"].reset(seed=seed)[0],
        )
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = (
            dict.fromkeys(self.agents, blank) for blank in (0, 0, False, False, None)
        )

    def observe(self, agent):
        return self.seen

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self.seen, reward, terminated, truncated, _ = self.tasks["p0"].step(action)
        self.rewards = {agent: reward if agent == mover else -reward for agent in self.agents}
        self.terminations, self.truncations = (dict.fromkeys(self.agents, end) for end in (terminated, truncated))
        self.agent_selection = self.agents[1 - int(mover[1])]
        return None
