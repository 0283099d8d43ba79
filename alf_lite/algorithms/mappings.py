"""``Mappings``: which policy plays which agent."""

import fnmatch
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import Schedule
from alf_lite.runtime.schedules import value_of

AgentToPolicy = Mapping[str, str] | Callable[[str], str] | None


class Mappings:
    """One mapping, or several of which each episode draws one."""

    def __init__(
        self, agents: Sequence[str], given: AgentToPolicy | Sequence[AgentToPolicy], weights: Sequence[Schedule] | None
    ) -> None:
        self._tables = [
            {agent: _policy_of(agent, each) for agent in agents}
            for each in (given if isinstance(given, Sequence) else [given])
        ]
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
