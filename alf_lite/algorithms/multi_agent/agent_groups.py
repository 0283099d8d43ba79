"""What trains several policies: their container, who plays which agent, and a group of agents seen as one batch."""

import fnmatch
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from alf_lite import nest
from alf_lite.algorithm import Algorithm
from alf_lite.config.arguments import Schedule
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.data_structures import ABSENT_STEP, StepType, TimeStep
from alf_lite.environments.base import Environment, SpecsOnly
from alf_lite.environments.suites.pettingzoo_games import is_parallel_game
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops.tensors import where
from alf_lite.schedules import value_of
from alf_lite.sources import BatchSource
from alf_lite.specs import TensorSpec
from alf_lite.training.building import is_overridden, refuse_overrides_inside
from alf_lite.transformers.base import create_data_transformer

AgentToPolicy = Mapping[str, str] | Callable[[str], str] | None


class PolicyContainer(Algorithm):
    """It leaves the learning to the policies inside it. Each has its own transformers, source and learner."""

    is_multi_agent = True
    #: The hooks that are called on its policies, and not on it.
    idle_hooks: Sequence[str] = ("preprocess_experience", "train_step", "train_sequence", "calc_loss", "update")
    config: TrainerConfig

    def __init__(self, observation_spec: Nest, action_spec: Nest, **kwargs: Any) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        if self.env is None or self.config is None:
            raise UserError(f"{self.name} needs env= and config=.")
        for hook in self.idle_hooks:
            if is_overridden(self, hook):
                raise UserError(f"{self.name}.{hook} would never be called. Override it in a policy's class.")
        self.data_transformer = create_data_transformer(None, self.env.observation_spec())

    def batch_sources(self) -> Sequence[str | type[BatchSource]]:
        return (BatchSource,)

    def check_config(self, config: TrainerConfig) -> None:
        for policy in self.child_algorithms().values():
            refuse_overrides_inside(self, policy, "train_iter", "unroll")

    def get_initial_rollout_state(self, batch_size: int) -> Nest:
        return self._initial_state(batch_size, None)

    def get_initial_predict_state(self, batch_size: int) -> Nest:
        return self._initial_state(batch_size, 0.0)

    def _initial_state(self, batch_size: int, epsilon_greedy: float | None) -> Nest:
        raise NotImplementedError


class AgentGroup(SpecsOnly):
    """Column ``b * len(agents) + i`` is agent ``i`` of environment ``b``. It has an environment's specs."""

    def __init__(self, env: Environment, agents: Sequence[str]) -> None:
        self.agents, self.indices = agents, [self.agents_of(env).index(agent) for agent in agents]
        specs = [(env.observation_spec()[agent]["observation"], env.action_spec()[agent]) for agent in agents]
        for agent, own in zip(agents, specs, strict=True):
            if own != specs[0]:
                problem = f"{agents[0]} and {agent} have different spaces"
                raise UserError(f"{problem}, so they can share neither weights nor samples.")
        spaces = getattr(env, "gym_spaces", None)
        spaces = spaces and (spaces[0][agents[0]]["observation"], spaces[1][agents[0]])
        super().__init__(env.batch_size * len(agents), *specs[0], TensorSpec(()), None, spaces)

    @staticmethod
    def agents_of(env: Environment) -> list[str]:
        spec = env.observation_spec()
        if not is_parallel_game(spec):
            raise UserError(
                "multi-agent training needs a PettingZoo environment, such as 'mpe2.simple_spread_v4:parallel_env'. "
                "For one that takes turns, name its parallel_env, or use SelfPlayAlgorithm."
            )
        return sorted(spec)

    def view(self, steps: TimeStep, plays: Tensor | None = None) -> TimeStep:
        """The group's own ``[..., B * agents]`` steps. An absent agent's ``env_id`` is -1.

        An agent also counts as absent where ``plays``, ``[..., B, agents]``, is false.
        """
        axis = steps.step_type.ndim - 1

        def joined(*leaves: Tensor) -> Tensor:
            return torch.stack(leaves, axis + 1).flatten(axis, axis + 1)

        each_agents = ((steps.observation[agent], steps.prev_action[agent]) for agent in self.agents)
        own, prev_action = nest.map_structure(joined, *each_agents)
        # A time limit around the whole environment ends every agent's episode.
        is_over = steps.is_last().repeat_interleave(len(self.agents), axis)
        step_type = torch.where(is_over, StepType.LAST, own["step_type"]).int()
        first = step_type == StepType.FIRST
        pair = joined(*(steps.reward[..., index] for index in self.indices)), prev_action
        reward, prev_action = where(first, nest.map_structure(torch.zeros_like, pair), pair)
        env_id = torch.where(own["present"] == 1, torch.arange(step_type.shape[-1], device=first.device), -1).int()
        view = TimeStep(step_type, reward, own["discount"], own["observation"], prev_action, env_id)
        if plays is None:
            return view
        away = ~plays.flatten(axis)
        blanked = {name: getattr(view, name).masked_fill(away, blank) for name, blank in ABSENT_STEP.items()}
        return view._replace(**blanked)

    def split(self, action: Nest) -> dict[str, Nest]:
        """Each agent's ``[B]`` actions."""
        parts = (operator.itemgetter(slice(index, None, len(self.agents))) for index in range(len(self.agents)))
        return {agent: nest.map_structure(part, action) for agent, part in zip(self.agents, parts, strict=True)}

    def by_environment(self, state: Nest) -> Nest:
        return nest.map_structure(lambda leaf: leaf.unflatten(0, (-1, len(self.agents))), state)

    def by_agent(self, state: Nest) -> Nest:
        return nest.map_structure(lambda leaf: leaf.flatten(0, 1), state)


class Mappings:
    """One mapping, or several of which each episode draws one."""

    def __init__(
        self, agents: Sequence[str], given: AgentToPolicy | Sequence[AgentToPolicy], weights: Sequence[Schedule] | None
    ) -> None:
        mappings = given if isinstance(given, Sequence) else [given]
        self._tables = [{agent: _policy_of(agent, each) for agent in agents} for each in mappings]
        self._weights = [1.0] * len(self._tables) if weights is None else weights
        if not self._tables or len(self._weights) != len(self._tables):
            raise UserError("agent_to_policy needs at least one mapping, and mapping_weights a weight for each.")
        self.varies = len(self._tables) > 1
        #: For each policy, the agents that it may play.
        self.members: dict[str, list[str]] = {}
        for agent in agents:
            for policy in dict.fromkeys(table[agent] for table in self._tables):
                self.members.setdefault(policy, []).append(agent)
        #: Each environment's mapping at the latest step.
        self.latest: Tensor | None = None

    def drawn(self, starts: Tensor, before: Tensor) -> Tensor:
        """The number of each environment's mapping: a new one where an episode ``starts``."""
        weights = torch.tensor([float(value_of(each)) for each in self._weights])
        if not weights.any():
            raise UserError("mapping_weights are all 0.")
        fresh = weights.multinomial(len(starts), replacement=True).to(starts.device)
        self.latest = torch.where(starts, fresh, before)
        return self.latest

    def plays(self, policy: str, numbers: Tensor) -> Tensor:
        """``[..., members]``: whether the policy plays each of its members under these mappings."""
        table = [[each[agent] == policy for agent in self.members[policy]] for each in self._tables]
        return torch.tensor(table, device=numbers.device)[numbers]

    def agents_of(self, policy: str, env_id: int) -> list[str]:
        """Those that it played at that environment's latest step."""
        table = self._tables[0 if self.latest is None else int(self.latest[env_id])]
        return [agent for agent in self.members[policy] if table[agent] == policy]


def _policy_of(agent: str, mapping: AgentToPolicy) -> str:
    if not isinstance(mapping, Mapping):
        return mapping(agent) if mapping else agent.replace(".", "_")
    for pattern, policy in mapping.items():
        if agent == str(pattern) or fnmatch.fnmatchcase(agent, str(pattern)):
            return policy
    raise UserError(f"agent_to_policy has no pattern that matches the agent {agent!r}.")
