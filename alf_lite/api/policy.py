"""``Policy``: a trained algorithm as a function from observations to actions."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike

from alf_lite import nest, specs
from alf_lite.algorithm import run_of
from alf_lite.algorithms import Algorithm, MultiAgentAlgorithm, SelfPlayAlgorithm
from alf_lite.data_structures import AlgStep, StepType, TimeStep
from alf_lite.environments.spaces import blank_of
from alf_lite.environments.suites.pettingzoo_games import is_parallel_game
from alf_lite.errors import TooLongError, UserError, did_you_mean
from alf_lite.nest import Nest
from alf_lite.networks.modes import evaluating
from alf_lite.ops import distributions
from alf_lite.ops.tensors import reset_state_if_necessary
from alf_lite.playback.conversion import Conversion, keys_not_needed
from alf_lite.playback.onnx import RandomSteps, export_onnx
from alf_lite.storage.stored_specs import StoredSpecs
from alf_lite.system.seeds import ForkedGenerators
from alf_lite.training.rollout import PolicyRunner

# What a copy of a policy takes from its own copy of the algorithm.
_DERIVED = ("_run", "_env", "_unread", "_conversion", "_acting")


class Policy:
    """Takes observations as the environment gives them, and returns members of its action space.

    It takes one observation or a batch, as NumPy or torch, and answers in the same form. It holds the data
    transformers, any recurrent state and the previous action, so call ``reset`` when an episode starts. Keys that
    only a critic reads may be left out. ``train`` and ``load`` return one; ``Policy(trainer.algorithm)`` follows a
    run as it trains. It can be copied and pickled, with any episodes that are under way.

    Args:
        algorithm: a built ``Algorithm``, which it uses and does not copy.
        root_dir: the run folder that it came from, if any.
    """

    # What ``_start`` sets up for a batch.
    _first: torch.Tensor
    _ids: torch.Tensor
    _previous: Any
    _states: Any
    _zeros: Any

    def __init__(self, algorithm: Algorithm, root_dir: str | os.PathLike[str] | None = None) -> None:
        self.algorithm, self.root_dir = algorithm, Path(root_dir) if root_dir else None
        self._run = run_of(algorithm)
        self._env = env = self._run.env
        self._unread = keys_not_needed(algorithm, env.observation_spec())
        self._conversion = Conversion(env, self._unread)
        self._acting: dict[float, PolicyRunner] = {}
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Policy.__init__(self, state["algorithm"])
        vars(self).update(state)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write it as one ONNX file, once that has given the same actions on random observations."""
        export_onnx(self.algorithm, RandomSteps.of(self._env), Path(path).expanduser())

    def reset(self, mask: ArrayLike | torch.Tensor | None = None) -> None:
        """Start a new episode with the next call: everywhere, or where a batch's ``mask`` is true."""
        if mask is None:
            self._size = 0
        elif self._size:
            chosen = torch.as_tensor(mask, device=self.algorithm.device).reshape(-1)
            if len(chosen) != self._size or not ((chosen == 0) | (chosen == 1)).all():
                raise UserError(f"the mask needs True or False for each of {self._size} environments, not {mask}.")
            self._first = self._first | chosen.bool()

    def __call__(self, observation: Any, reward: Any = 0.0, sample: bool = False) -> Any:
        """The most likely action, or with ``sample`` a random one. ``reward`` is what the last action earned."""
        try:
            return self._answer(self._conversion, observation, reward, sample)
        except TooLongError as error:
            return self._answer_longer(error, observation, reward, sample)

    def distribution(self, observation: Any, reward: Any = 0.0) -> Nest:
        """The torch distribution that a call with these arguments would sample, with a batch dimension in front.

        Like ``probabilities`` and ``value``, it leaves the episode where it is, so ask before that call.
        """
        if (policy := distributions.policy_in(self._looked_at(observation, reward)[0])) is None:
            raise UserError(f"{self.algorithm.name} has no distribution over its actions.")
        return policy

    def probabilities(self, observation: Any, reward: Any = 0.0) -> Any:
        """For each entry of a discrete action, the chance of each of its values, from the lowest on."""
        step, outer, like = self._looked_at(observation, reward)
        parts = [getattr(each, "base_dist", each) for each in nest.flatten(distributions.policy_in(step))]
        if not (parts and all(hasattr(each, "probs") for each in parts)):
            remedy = "For a continuous action, use distribution." if parts else "It chooses without a distribution."
            raise UserError(f"{self.algorithm.name} has no probabilities of discrete actions. {remedy}")
        return nest.pack_sequence_as(step.output, [_in_the_form(each.probs, outer, like) for each in parts])

    def value(self, observation: Any, reward: Any = 0.0) -> Any:
        """The discounted return that the critic expects, in the task's own units. It needs every key."""
        step, outer, like = self._looked_at(observation, reward, Conversion(self._env, []))
        if not isinstance(value := nest.get_field(step.info, "value"), torch.Tensor):
            raise UserError(f"{self.algorithm.name}.predict_step gives no 'value' in its info.")
        return _in_the_form(self.algorithm.data_transformer.unscaled(value), outer, like)

    def _looked_at(
        self, observation: Any, reward: Any, conversion: Conversion | None = None
    ) -> tuple[AlgStep, Any, Any]:
        observation, outer, like = (conversion or self._conversion).read(observation, self.algorithm.device)
        twin = object.__new__(Policy)
        vars(twin).update(vars(self))
        with ForkedGenerators():
            return twin._act(observation, reward, outer, 0.0), outer, like

    def _answer_longer(self, error: TooLongError, observation: Any, reward: Any, sample: bool) -> Any:
        """Pad this one observation further. Networks that depend on the length then fail on its shape."""
        lengths, problem = dict(error.lengths), error.problem
        while True:
            conversion = Conversion(StoredSpecs.of(self._env).padded_to(lengths), self._unread)
            try:
                return self._answer(conversion, observation, reward, sample)
            except TooLongError as another:
                lengths |= another.lengths
            except (RuntimeError, IndexError) as failure:
                raise UserError(
                    f"{problem}, and this policy was built for that length. Pass params={{{error.setting!r}: "
                    f"{lengths}}} to load or, if its weights depend on the length, to train for a new run."
                ) from failure

    def _answer(self, conversion: Conversion, observation: Any, reward: Any, sample: bool) -> Any:
        observation, outer, like = conversion.read(observation, self.algorithm.device)
        return conversion.members(self._act(observation, reward, outer, float(sample)).output, outer, like)

    def _act(self, observation: Any, reward: Any, outer: tuple[int, ...], epsilon_greedy: float) -> AlgStep:
        with torch.no_grad(), self._run.active(stays=False), self._run.bindings.applied(), evaluating(self.algorithm):
            return self._step(observation, reward, outer[0] if outer else 1, epsilon_greedy)

    def _step(self, observation: Any, reward: Any, size: int, epsilon_greedy: float) -> AlgStep:
        device = self.algorithm.device
        if size != self._size:
            self._start(size)
        self._acting = self._acting or {each: PolicyRunner(self.algorithm, size, each) for each in (0.0, 1.0)}
        shape = size, *self._env.reward_spec().shape
        try:
            reward = torch.as_tensor(reward, dtype=torch.float32, device=device).broadcast_to(shape)
        except (RuntimeError, TypeError, ValueError):
            raise UserError(f"reward must be a number, or numbers of shape {shape}, not {reward!r}.") from None
        reward, previous = reset_state_if_necessary((reward, self._previous), self._zeros, self._first)
        step_type = torch.where(self._first, StepType.FIRST, StepType.MID).int()
        raw = TimeStep(step_type, reward, torch.ones(size, device=device), observation, previous, self._ids)
        acting = self._acting[epsilon_greedy]
        time_step, transform_state, state = acting.see(raw, self._states)
        read = [time_step.observation[key] for key in self.algorithm.actor_keys() or ()] if self._unread else []
        if any(leaf.isnan().any() for each in read for leaf in nest.flatten(each)):
            raise UserError(f"a data transformer makes the actor's input from {self._unread}, so they must be given.")
        step = acting.act(time_step, state)
        self._states, self._previous = (transform_state, step.state), step.output
        self._first = torch.zeros_like(self._first)
        return step

    def _start(self, size: int) -> None:
        acting, device = PolicyRunner(self.algorithm, size, 0.0), self.algorithm.device
        if self._size and acting.has_state:
            raise UserError(f"got {size} observations while {self._size} episodes are under way. Call reset() first.")
        self._acting, self._size, self._states = {}, size, acting.initial
        self._zeros = specs.zeros((self._env.reward_spec(), self._env.action_spec()), (size,), device)
        self._previous, self._first = self._zeros[1], torch.ones(size, dtype=torch.bool, device=device)
        self._ids = torch.arange(size, dtype=torch.int32, device=device)


class AgentsPolicy(Policy):
    """For a PettingZoo parallel environment: observations, rewards and actions are dicts by agent.

    It plays one environment. An agent's episode starts when the agent first appears.
    """

    def reset(self, mask: ArrayLike | torch.Tensor | None = None) -> None:
        if mask is None or torch.as_tensor(mask).any():
            self._present: set[str] = set()
        super().reset(mask)

    def _looked_at(
        self, observation: Any, reward: Any, conversion: Conversion | None = None
    ) -> tuple[AlgStep, Any, Any]:
        raise UserError("a policy of several agents gives only their actions.")

    def __call__(self, observation: Any, reward: Any = 0.0, sample: bool = False) -> Any:
        spaces = self._env.gym_spaces[0]
        if not isinstance(observation, Mapping):
            raise UserError(f"the observation must be a dict by agent, with any of {list(spaces)}.")
        agents = {str(agent): agent for agent in observation}
        for name in agents.keys() - spaces.keys():
            raise UserError(f"there is no agent {name!r}.{did_you_mean(name, spaces, nearest=True)}")
        entries = {}
        for name, spec in self._env.observation_spec().items():
            here, blank = name in agents, blank_of(spaces[name]["observation"])
            readers = self.algorithm.policies_of(name) if isinstance(self.algorithm, MultiAgentAlgorithm) else []
            unneeded = [set(keys_not_needed(each, spec["observation"])) for each in readers]
            unread = set.intersection(*unneeded or [set[str]()])
            entries[name] = {
                "observation": _completed(observation[agents[name]], blank, unread) if here else blank,
                "step_type": StepType.LAST if not here else StepType.MID if name in self._present else StepType.FIRST,
                "discount": float(here),
                "present": int(here),
            }
        if isinstance(reward, Mapping):
            by_name = {str(agent): value for agent, value in reward.items()}
            reward = [by_name.get(name, 0.0) for name in sorted(spaces)]
        actions, self._present = super().__call__(entries, reward, sample), set(agents)
        return {agent: actions[name] for name, agent in agents.items()}


def _in_the_form(batch: torch.Tensor, outer: tuple[int, ...], like: torch.Tensor | None) -> Any:
    """For one observation or a batch, and as NumPy or torch."""
    values = batch if outer else batch[0]
    return values.numpy(force=True)[()] if like is None else values.to(like.device)


def _completed(observation: Any, blank: Nest, unread: set[str]) -> Any:
    """With blanks for the keys that no actor reads. Where an actor reads one key, that entry may come by itself."""
    if not unread:
        return observation
    read = blank.keys() - unread
    if len(read) == 1 and not isinstance(observation, Mapping):
        observation = dict.fromkeys(read, observation)
    return {**{key: blank[key] for key in unread}, **observation} if isinstance(observation, Mapping) else observation


def policy_for(algorithm: Algorithm, root_dir: str | os.PathLike[str] | None) -> Policy:
    if isinstance(algorithm, SelfPlayAlgorithm):  # It plays one side, from the game's own observations.
        run_of(algorithm.policy).load_state_dict(run_of(algorithm).state_dict())
        return Policy(algorithm.policy, root_dir)
    has_agents = is_parallel_game(algorithm.env.observation_spec()) and getattr(algorithm.env, "gym_spaces", None)
    return (AgentsPolicy if has_agents else Policy)(algorithm, root_dir)
