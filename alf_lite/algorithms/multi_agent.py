"""``MultiAgentAlgorithm``: several policies, each any ``Algorithm``, in one PettingZoo environment."""

import dataclasses
import fnmatch
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gin
import torch
from torch import nn

from alf_lite.algorithms.algorithm import Algorithm
from alf_lite.algorithms.building import build_algorithm
from alf_lite.algorithms.team import Team
from alf_lite.checks.errors import UserError, did_you_mean
from alf_lite.data.nest import Nest
from alf_lite.data.steps import AlgStep, Experience, TimeStep
from alf_lite.engine.collector import Unroll
from alf_lite.ops import tensors
from alf_lite.ops.choosing import reset_state_if_necessary
from alf_lite.runtime import run, summary
from alf_lite.runtime.metrics import Episode
from alf_lite.transformers.base import create_data_transformer

Constructor = Callable[..., Algorithm]

_OF_THE_RUN = ("num_iterations", "num_env_steps", "max_seconds", "unroll_length", "initial_collect_steps")


class _Turn(NamedTuple):
    """What one policy saw and did on a step, over its team's batch."""

    time_step: tuple[Any, ...]
    action: Nest
    info: Nest
    state: Nest


@gin.configurable
class MultiAgentAlgorithm(Algorithm):
    """Each policy sees its agents as a batch of single-agent environments, and trains as it would alone.

    Args:
        policies: a constructor for each policy's name, or one for all.
        agent_to_policy: ``{pattern: policy name}``, where the first shell-style pattern that matches an
            agent's name wins, or a function of that name. Agents of one policy share its weights. By
            default each agent has its own policy, of its own name.
        frozen: policies that act, by ``predict_step``, and do not learn.
        share_samples: policies that also train on each other's steps. They must use replay.
        policy_configs: for a policy's name, the ``TrainerConfig`` batch, replay and transformer fields
            in which it differs.
    """

    policies: Any

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        policies: Constructor | Mapping[str, Constructor],
        agent_to_policy: Mapping[str, str] | Callable[[str], str] | None = None,
        frozen: Sequence[str] = (),
        share_samples: Sequence[str] = (),
        policy_configs: Mapping[str, Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        if self.env is None or self.config is None:
            raise UserError(f"{self.name} needs env= and config=.")
        # The config's transformers belong to each policy.
        self.data_transformer = create_data_transformer(None, self.env.observation_spec())
        members: dict[str, list[str]] = {}
        for agent in Team.agents_of(self.env):
            members.setdefault(_policy_of(agent, agent_to_policy), []).append(agent)
        policy_configs = policy_configs or {}
        for name in (*frozen, *share_samples, *policy_configs):
            if name not in members:
                raise UserError(f"no agent uses the policy {name!r}; they use {list(members)}.")
        self._teams = {name: Team(self.env, agents) for name, agents in members.items()}
        self._peers = {
            name: list(share_samples) if name in share_samples else [name] for name in members if name not in frozen
        }
        self.policies = nn.ModuleDict()
        for name in members:
            if not name or "." in name or hasattr(self.policies, name):
                raise UserError(f"torch cannot give a module the name {name!r}. Choose another in agent_to_policy.")
            if isinstance(policies, Mapping) and name not in policies:
                raise UserError(f"policies has no constructor for {name!r}.{did_you_mean(name, policies)}")
            ctor = policies[name] if isinstance(policies, Mapping) else policies
            config = dataclasses.replace(self.config, algorithm_ctor=ctor)
            for field, value in policy_configs.get(name, {}).items():
                if field in _OF_THE_RUN:
                    raise UserError(f"policy_configs cannot set {field}, which all policies share.")
                setattr(config, field, value)
            learns_from = Team(self.env, [agent for peer in self._peers.get(name, [name]) for agent in members[peer]])
            with run.current().active():
                self.policies[name] = policy = build_algorithm(config, learns_from)
            policy.default_optimizer = policy.default_optimizer or self.default_optimizer
            if name in frozen:
                policy.requires_grad_(False)
        if any(name in frozen or not self.policies[name].uses_replay() for name in share_samples):
            raise UserError("the policies in share_samples must be off-policy ones that learn from replay.")

    def is_on_policy(self) -> bool:
        return any(self.policies[name].is_on_policy() for name in self._peers)

    def uses_replay(self) -> bool:
        """Each policy keeps its own; they are all handed whole unrolls."""
        for name in self._peers:
            self.policies[name].uses_replay()
        return False

    def get_initial_rollout_state(self, batch_size: int) -> Nest:
        return {
            name: team.by_environment(self._initial(name, batch_size, name in self._peers))
            for name, team in self._teams.items()
        }

    def get_initial_predict_state(self, batch_size: int) -> Nest:
        return {name: team.by_environment(self._initial(name, batch_size, False)) for name, team in self._teams.items()}

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self._step(time_step, state, None)

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        return self._step(time_step, state, epsilon_greedy)

    def train_on(self, unroll: Unroll) -> None:
        def by_environment(leaf: torch.Tensor) -> torch.Tensor:
            return leaf.unflatten(1, (unroll.raw.valid.shape[1], -1))

        own = {name: self._unroll_of(name, unroll) for name in self._peers}
        for name, peers in self._peers.items():
            # Peers are joined environment by environment, so that each collector's columns stay together.
            parts = [tensors.map_tensors(by_environment, own[peer][:2]) for peer in peers]
            raw, experience = tensors.map_tensors(lambda leaf: leaf.flatten(1, 2), tensors.concat(parts, 2))
            with summary.scope(name):
                self.policies[name].train_on(own[name]._replace(raw=raw, experience=experience))

    def describe_episode(self, episode: Episode) -> dict[str, float]:
        return {
            f"return/{name}": float(episode.total_reward[team.indices].mean()) for name, team in self._teams.items()
        }

    def checkpoint_parts(self, part: str) -> dict[str, Any]:
        if part != "replay":
            return super().checkpoint_parts(part)
        return {
            f"{name}/{key}": each
            for name in self._peers
            for key, each in self.policies[name].checkpoint_parts(part).items()
        }

    def _initial(self, name: str, batch_size: int, collects: bool) -> Nest:
        policy, size = self.policies[name], batch_size * len(self._teams[name].agents)
        own = policy.get_initial_rollout_state if collects else policy.get_initial_predict_state
        return policy.get_initial_transform_state(size), own(size)

    def _step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float | None) -> AlgStep:
        actions, new_state, infos = {}, {}, {}
        for name, team in self._teams.items():
            policy, raw = self.policies[name], team.view(time_step)
            collects = epsilon_greedy is None and name in self._peers
            initial = self._initial(name, len(time_step.step_type), collects)
            transform_state, own_state = reset_state_if_necessary(team.by_agent(state[name]), initial, raw.is_first())
            seen, transform_state = policy.transform_timestep(raw, transform_state)
            with torch.set_grad_enabled(torch.is_grad_enabled() and collects and policy.is_on_policy()):
                step = (
                    policy.rollout_step(seen, own_state)
                    if collects
                    else policy.predict_step(seen, own_state, epsilon_greedy or 0.0)
                )
            actions.update(team.split(step.output))
            new_state[name] = team.by_environment((transform_state, step.state))
            if collects or epsilon_greedy is not None:
                infos[name] = _Turn(seen[:6], step.output, step.info, own_state) if collects else step.info
        return AlgStep(actions, new_state, infos)

    def _unroll_of(self, name: str, unroll: Unroll) -> Unroll:
        team, turns = self._teams[name], unroll.experience.rollout_info[name]
        steps = team.view(unroll.raw.time_step())
        valid = unroll.raw.valid.repeat_interleave(len(team.agents), 1) & ~steps.is_last()
        raw, seen = (
            Experience(*fields)._replace(action=turns.action, rollout_info=turns.info, state=turns.state, valid=valid)
            for fields in (steps[:6], turns.time_step)
        )
        graph = unroll.train_info[name].info if unroll.train_info and self.policies[name].is_on_policy() else None
        return Unroll(raw, seen, unroll.length, graph, unroll.origins)


def _policy_of(agent: str, mapping: Mapping[str, str] | Callable[[str], str] | None) -> str:
    if not isinstance(mapping, Mapping):
        return mapping(agent) if mapping else agent.replace(".", "_")
    for pattern, policy in mapping.items():
        if fnmatch.fnmatchcase(agent, pattern):
            return policy
    raise UserError(f"agent_to_policy has no pattern that matches the agent {agent!r}.")
