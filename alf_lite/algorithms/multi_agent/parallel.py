"""``MultiAgentAlgorithm``: several policies, each any ``Algorithm``, in one PettingZoo environment."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from alf_lite import summary
from alf_lite.algorithm import Algorithm, run_of
from alf_lite.algorithms.multi_agent.agent_groups import AgentGroup, AgentToPolicy, Mappings, PolicyContainer
from alf_lite.config.arguments import NonNegativeSchedule, configurable
from alf_lite.config.trainer_config import TrainerConfig, changed
from alf_lite.data_structures import STORED_FIELDS, AlgStep, TimeStep
from alf_lite.errors import UserError, did_you_mean
from alf_lite.metrics import Episode
from alf_lite.nest import Nest
from alf_lite.ops import tensors
from alf_lite.sources import Unroll
from alf_lite.sources.choosing import share_replay_settings
from alf_lite.training.building import build_algorithm, is_overridden
from alf_lite.training.loop import loop_of
from alf_lite.training.rollout import PolicyRunner, RolloutStep

Constructor = Callable[..., Algorithm]

_SHARING_NEEDS_REPLAY = "the policies in share_samples must be off-policy ones that learn from replay."
# The key of the state and the info that holds the number of each episode's mapping. No policy can have this name.
_MAPPING = ".mapping"
_OF_THE_RUN = ("num_iterations", "num_env_steps", "max_seconds", "unroll_length", "initial_collect_steps")


@configurable
class MultiAgentAlgorithm(PolicyContainer):
    """Each policy sees its agents as a batch of single-agent environments, and trains as it would alone.

    Its own ``after_update`` follows each update of any policy, with that policy's batch. Its ``after_train_iter`` gets
    the joint unroll.

    Args:
        observation_spec, action_spec: the specs of one observation and of one action.
        policies: a constructor for each policy's name, or one for all.
        agent_to_policy: ``{pattern: policy name}``, where the first shell-style pattern that matches an
            agent's name wins, or a function of that name. Agents of one policy share its weights. By
            default each agent has its own policy, of its own name. From a list of mappings, each episode draws one.
        frozen: policies that act, by ``predict_step``, and do not learn.
        share_samples: policies that also train on each other's steps. They must use replay.
        policy_configs: for a policy's name, the ``TrainerConfig`` batch, replay and transformer fields
            in which it differs.
        mapping_weights: how often each of that list is drawn, as numbers or schedules. By default they are equal.
    """

    general_conf = "multi_agent"
    policies: Any

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        policies: Constructor | Mapping[str, Constructor],
        agent_to_policy: AgentToPolicy | Sequence[AgentToPolicy] = None,
        frozen: Sequence[str] = (),
        share_samples: Sequence[str] = (),
        policy_configs: Mapping[str, Mapping[str, Any]] | None = None,
        mapping_weights: Sequence[NonNegativeSchedule] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self._mappings = Mappings(AgentGroup.agents_of(self.env), agent_to_policy, mapping_weights)
        members = self._mappings.members
        policy_configs = policy_configs or {}
        for name in (*frozen, *share_samples, *policy_configs):
            if name not in members:
                raise UserError(f"no agent uses the policy {name!r}; they use {list(members)}.")
        self._groups = {name: AgentGroup(self.env, agents) for name, agents in members.items()}
        self._sharing, self.policies = list(share_samples), nn.ModuleDict()
        learning = [name for name in members if name not in frozen]
        self._peers = {name: self._sharing if name in share_samples else [name] for name in learning}
        for name in members:
            if not name or "." in name or hasattr(self.policies, name):
                raise UserError(f"torch cannot give a module the name {name!r}. Choose another in agent_to_policy.")
            if isinstance(policies, Mapping) and name not in policies:
                raise UserError(f"policies has no constructor for {name!r}.{did_you_mean(name, policies)}")
            ctor = policies[name] if isinstance(policies, Mapping) else policies
            config = changed(self.config, algorithm_ctor=ctor)
            for field, value in policy_configs.get(name, {}).items():
                if field in _OF_THE_RUN:
                    raise UserError(f"policy_configs cannot set {field}, which all policies share.")
                setattr(config, field, value)
            learns_from = [agent for peer in self._peers.get(name, [name]) for agent in members[peer]]
            with run_of(self).active():
                self.policies[name] = policy = build_algorithm(config, AgentGroup(self.env, learns_from))
            policy.default_optimizer = policy.default_optimizer or self.default_optimizer
            if name in frozen:
                policy.requires_grad_(False).eval()
        if any(name in frozen or self.policies[name].is_on_policy() for name in share_samples):
            raise UserError(_SHARING_NEEDS_REPLAY)

    def policies_of(self, agent: str) -> list[Algorithm]:
        """Those that may play it."""
        return [self.policies[name] for name, group in self._groups.items() if agent in group.agents]

    def is_on_policy(self) -> bool:
        return any(self.policies[name].is_on_policy() for name in self._peers)

    def check_config(self, config: TrainerConfig) -> None:
        super().check_config(config)
        if config.dataset:
            raise UserError(f"{self.name} cannot train on a dataset.")
        share_replay_settings([self.policies[name] for name in self._peers])
        for name in self._peers:
            loop = loop_of(self.policies[name]).build(self if is_overridden(self, "after_update") else None)
            if name in self._sharing and not loop.source.keeps_steps:
                raise UserError(_SHARING_NEEDS_REPLAY)

    def describe_training(self) -> dict[str, Any]:
        losses = {name: loop_of(self.policies[name]).losses_and_vitals() for name in self._peers}
        numbers = {key.replace("/", f"/{name}/", 1): each for name, own in losses.items() for key, each in own.items()}
        for name in self._peers:
            numbers |= {f"{key}/{name}": each for key, each in self.policies[name].describe_training().items()}
        return numbers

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
        self.after_train_iter(unroll.experience, unroll.train_info)

    def describe_episode(self, episode: Episode) -> dict[str, float]:
        numbers: dict[str, float] = {}
        everyone = AgentGroup.agents_of(self.env)
        for name in self._groups:
            if indices := [everyone.index(agent) for agent in self._mappings.agents_of(name, episode.env_id)]:
                own = episode._replace(total_reward=np.array(episode.total_reward[indices].mean()))
                described = {**self.policies[name].describe_episode(own), "return": float(own.total_reward)}
                numbers |= {f"{key}/{name}": value for key, value in described.items()}
        return numbers

    def checkpoint_parts(self, part: str) -> dict[str, Any]:
        if part != "replay":
            return super().checkpoint_parts(part)
        parts = {name: self.policies[name].checkpoint_parts(part) for name in self._peers}
        return {f"{name}/{key}": each for name, own in parts.items() for key, each in own.items()}

    def _initial_state(self, batch_size: int, epsilon_greedy: float | None) -> Nest:
        initial = {name: self._acting(name, batch_size, epsilon_greedy).initial for name in self._groups}
        state = {name: group.by_environment(initial[name]) for name, group in self._groups.items()}
        number = torch.zeros(batch_size, dtype=torch.int64, device=self.device)
        return {**state, _MAPPING: number} if self._mappings.varies else state

    def _plays(self, name: str, holder: Nest) -> torch.Tensor | None:
        return self._mappings.plays(name, holder[_MAPPING]) if self._mappings.varies else None

    def _acting(self, name: str, batch_size: int, epsilon_greedy: float | None = None) -> PolicyRunner:
        """A frozen policy plays while the others collect."""
        epsilon_greedy = epsilon_greedy if name in self._peers else epsilon_greedy or 0.0
        return PolicyRunner(self.policies[name], batch_size * len(self._groups[name].agents), epsilon_greedy)

    def _step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float | None) -> AlgStep:
        actions, new_state, infos = (dict[str, Any]() for _ in range(3))
        if self._mappings.varies:
            new_state[_MAPPING] = self._mappings.drawn(time_step.is_first(), state[_MAPPING])
            infos = {} if epsilon_greedy is not None else dict(new_state)
        for name, group in self._groups.items():
            acting = self._acting(name, time_step.step_type.shape[0], epsilon_greedy)
            plays = self._plays(name, new_state)
            seen, transform_state, own_state = acting.see(group.view(time_step, plays), group.by_agent(state[name]))
            collects = epsilon_greedy is None and name in self._peers
            with torch.set_grad_enabled(torch.is_grad_enabled() and collects and self.policies[name].is_on_policy()):
                step = acting.act(seen, own_state)
            for index, (agent, action) in enumerate(group.split(step.output).items()):
                if plays is not None and agent in actions:
                    action = tensors.where(plays[:, index], action, actions[agent])
                actions[agent] = action
            new_state[name] = group.by_environment((transform_state, step.state))
            if collects:  # The rollout stacks these steps; their raw ones are views of its own.
                seen = TimeStep(*seen[STORED_FIELDS])
                infos[name] = RolloutStep(TimeStep(), seen, own_state, step._replace(state=()))
            elif epsilon_greedy is not None:
                infos[name] = step.info
        return AlgStep(actions, new_state, infos)

    def _unroll_of(self, name: str, unroll: Unroll) -> Unroll:
        group, has_graph = self._groups[name], bool(unroll.train_info) and self.policies[name].is_on_policy()
        raw = group.view(unroll.raw.time_step(), self._plays(name, unroll.experience.rollout_info))
        steps = (unroll.train_info if has_graph else unroll.experience.rollout_info)[name]._replace(raw=raw)
        valid = unroll.raw.valid.repeat_interleave(len(group.agents), 1) & ~raw.is_last()
        return steps.as_unroll(valid, unroll.length, has_graph)._replace(origins=unroll.origins, lengths=unroll.lengths)
