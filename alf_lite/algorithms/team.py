"""``Team``: some agents of a multi-agent environment, seen as a batch of single-agent ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.data.steps import ABSENT_ROW, StepType, TimeStep
from alf_lite.environments.multi_agent import is_parallel_game
from alf_lite.ops.choosing import where


class Team:
    """Column ``b * len(agents) + i`` is agent ``i`` of environment ``b``. It has an environment's specs."""

    def __init__(self, env: Any, agents: Sequence[str]) -> None:
        self.agents, self.indices = agents, [self.agents_of(env).index(agent) for agent in agents]
        self.batch_size = env.batch_size * len(agents)
        specs = [(env.observation_spec()[agent]["observation"], env.action_spec()[agent]) for agent in agents]
        for agent, own in zip(agents, specs, strict=True):
            if own != specs[0]:
                raise UserError(
                    f"{agents[0]} and {agent} have different spaces, so they can share neither weights nor samples."
                )
        self._observation_spec, self._action_spec = specs[0]
        spaces = getattr(env, "gym_spaces", None)
        self.gym_spaces = spaces and (spaces[0][agents[0]]["observation"], spaces[1][agents[0]])

    @staticmethod
    def agents_of(env: Any) -> list[str]:
        spec = env.observation_spec()
        if not is_parallel_game(spec):
            raise UserError(
                "multi-agent training needs a PettingZoo environment, such as 'mpe2.simple_spread_v4:parallel_env'. "
                "For one that takes turns, name its parallel_env, or use SelfPlayAlgorithm."
            )
        return sorted(spec)

    def observation_spec(self) -> Nest:
        return self._observation_spec

    def action_spec(self) -> Nest:
        return self._action_spec

    def reward_spec(self) -> TensorSpec:
        return TensorSpec(())

    def view(self, steps: TimeStep, plays: Tensor | None = None) -> TimeStep:
        """The team's own ``[..., B * agents]`` steps. An absent agent's ``env_id`` is -1.

        An agent also counts as absent where ``plays``, ``[..., B, agents]``, is false.
        """
        axis = steps.step_type.ndim - 1

        def joined(*leaves: Tensor) -> Tensor:
            return torch.stack(leaves, axis + 1).flatten(axis, axis + 1)

        own, prev_action = nest.map_structure(
            joined, *((steps.observation[agent], steps.prev_action[agent]) for agent in self.agents)
        )
        # A time limit around the whole environment ends every agent's episode.
        step_type = torch.where(
            steps.is_last().repeat_interleave(len(self.agents), axis), StepType.LAST, own["step_type"]
        ).int()
        first = step_type == StepType.FIRST
        reward, prev_action = where(
            first,
            nest.map_structure(
                torch.zeros_like, pair := (joined(*(steps.reward[..., index] for index in self.indices)), prev_action)
            ),
            pair,
        )
        env_id = torch.where(own["present"] == 1, torch.arange(step_type.shape[-1], device=first.device), -1).int()
        view = TimeStep(step_type, reward, own["discount"], own["observation"], prev_action, env_id)
        if plays is None:
            return view
        away = ~plays.flatten(axis)
        return view._replace(
            **{name: getattr(view, name).masked_fill(away, blank) for name, blank in ABSENT_ROW.items()}
        )

    def split(self, action: Nest) -> dict[str, Nest]:
        """Each agent's ``[B]`` actions."""
        size = len(self.agents)
        return {
            agent: nest.map_structure(lambda leaf, i=i: leaf[i::size], action) for i, agent in enumerate(self.agents)
        }

    def by_environment(self, state: Nest) -> Nest:
        return nest.map_structure(lambda leaf: leaf.unflatten(0, (-1, len(self.agents))), state)

    def by_agent(self, state: Nest) -> Nest:
        return nest.map_structure(lambda leaf: leaf.flatten(0, 1), state)
