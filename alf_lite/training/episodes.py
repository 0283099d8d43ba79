"""The steps that an environment returns: each is checked, and added up into episodes."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from alf_lite import context, nest, specs
from alf_lite.algorithm import Algorithm
from alf_lite.config.parameters import is_built_in
from alf_lite.data_structures import LOST_OBSERVATION, AlgStep, Experience, TimeStep
from alf_lite.environments.base import Environment
from alf_lite.errors import UserError
from alf_lite.metrics import Episode, EpisodeAccumulator
from alf_lite.nest import Nest
from alf_lite.ops import devices, tensors
from alf_lite.ops.sequences import select_rows
from alf_lite.replay.trajectories import Arrays, TrajectoryBuilder

#: The square of a larger reward does not fit in a float32.
HUGE_REWARD = 1e19
#: An episode of this many steps may never end.
LONG_EPISODE = 10_000
_REMEDY = "If it may never end, set create_environment.max_episode_steps or lower TrainerConfig.episode_step_limit"
_EPISODES_WATCHED = 20

_log = logging.getLogger(__name__)


def problems_with(step: AlgStep, hook: str, env: Environment, state: Nest, strict: bool = False) -> list[str]:
    """How the answer of ``Class.hook`` to ``state`` departs from the specs; ``strict`` adds the action's dtype."""
    outer = (env.batch_size,)
    if not isinstance(step, AlgStep):
        return [f"{hook} returned a {type(step).__name__}, not an AlgStep."]
    state_spec = nest.map_structure(lambda leaf: specs.TensorSpec(leaf.shape[1:], leaf.dtype), state)
    problems = specs.mismatches(step.output, env.action_spec(), outer, "output", dtypes=strict)
    problems += specs.mismatches(step.state, state_spec, outer, "state")
    stored = not torch.is_grad_enabled()  # On-policy, info is only stacked, which any shape allows.
    for path, leaf in nest.flatten_with_paths(step.info, "info") if hook.endswith("rollout_step") else ():
        if not isinstance(leaf, Tensor | Distribution):
            problems.append(f"{path} as a {type(leaf).__name__}; it must be a tensor or a distribution")
        elif stored and any(not part.ndim or len(part) % outer[0] for part in tensors.take_apart(leaf)[0]):
            problems.append(f"{path} without the batch, of size {outer[0]}, as its first dimension")
    return [f"{hook} returned {problem}." for problem in problems]


def refuse_infinite(step: TimeStep, number: int) -> None:
    """Raise an error that names the first value of a step that is NaN or infinite."""
    fields = {"observation": step.observation, "reward": step.reward, "action": step.prev_action}
    for path, leaf in nest.flatten_with_paths(fields):
        for index in (~leaf.isfinite()).nonzero()[:1].tolist():
            value = "NaN" if leaf[tuple(index)].isnan() else "infinity"
            verb = "was given" if path.startswith("action") else "returned"
            raise UserError(f"environment {index[0]} {verb} {value} in {path} at step {number}.")


def with_own_copies(info: Nest, keys: Sequence[str], device: torch.device) -> Nest:
    """An ``env_info`` whose values of those keys the environment will not write into."""
    for key in keys:
        if not isinstance(info, dict) or not isinstance(info.get(key), Tensor):
            raise UserError(f"env_info_keys has {key!r}, which env_info lacks. Add it to create_environment.info_keys.")
    return {**info, **devices.moved({key: info[key] for key in keys}, device)}


def refuse_other_specs(step: TimeStep, env: Environment) -> None:
    """A batch of the user's own has passed through no boundary."""
    given, wanted = (step.observation, step.reward), (env.observation_spec(), env.reward_spec())
    for name, values, spec in zip(("observation", "reward"), given, wanted, strict=True):
        for problem in specs.mismatches(values, spec, (env.batch_size,), name):
            raise UserError(f"the environment returned {problem}. Correct that, or its {name}_spec().")


class EpisodeTimeout:
    """Call it after each step with the episode's length. It says once why it waits, and returns whether to stop."""

    def __init__(self, what: str) -> None:
        self._what, self.long, self._has_told = what, LONG_EPISODE, False

    def __call__(self, steps: int) -> bool:
        if steps == self.long and not self._has_told:
            _log.warning("%s is waiting for an episode that has run %d steps. %s.", self._what, steps, _REMEDY)
            self._has_told = True
        return steps >= self.long and context.current().is_hurried


class RolloutStats(NamedTuple):
    """The steps that an unroll took, and the episodes that ended in it, timed from its start."""

    steps: int
    episodes: list[Episode]
    #: The time that the environment took, where that is known.
    env_seconds: float | None = None
    #: With ``save_trajectories``, the steps of those episodes.
    trajectories: Sequence[Arrays] = ()
    #: What in these steps is to blame if training diverges.
    suspect: str = ""
    #: Whether the environments were reset before the first step, so that it does not follow the last unroll.
    restarted: bool = False


class EpisodeTracker:
    """Steps on the host are looked at as they come. Those on a device wait for ``settle``, which reads them at once."""

    def __init__(self, algorithm: Algorithm, env: Environment) -> None:
        self._unreported, self._batch_size = getattr(env, "unreported", ()), env.batch_size
        self._describe, self._steps_seen, self._huge_reward = algorithm.describe_episode, 0, ""
        self._reads_infos, self.env_seconds = not is_built_in(algorithm.modules()), 0.0
        self._info: Nest = ()
        self._waiting: list[tuple[TimeStep, TimeStep]] = []
        self._latest: TimeStep | None = None
        self.episodes_seen, self._keys_seen = 0, set[str]()
        self.accumulator = EpisodeAccumulator(list(algorithm.config.cost_limits or ()) if algorithm.config else ())
        #: Episodes that have ended since the last ``stats``.
        self.episodes: list[Episode] = []

    def add(self, step: TimeStep) -> None:
        """The step's ``STORED_FIELDS`` must not change until ``settle`` has run."""
        if step is not self._latest and step.step_type.is_cpu:  # A batch may return the same tensors again.
            floats = [leaf.numpy(force=True) for leaf in _floats_in(step)]
            self._latest, self._arrays = step, (step.step_type.numpy(), step.reward.numpy(force=True), floats)
        # A sum of squares is the quickest test that no value is NaN, infinite or huge.
        if step is self._latest:
            step_type, reward, floats = self._arrays
            is_ordinary = all(map(math.isfinite, map(np.vdot, floats, floats)))
            return self._take(step, step_type, reward, step.env_info, is_ordinary)
        size = torch.stack([leaf.float().square().sum() for leaf in _floats_in(step)])
        named = nest.flatten_with_paths(step.env_info)
        info = {path: leaf.clone() for path, leaf in named if isinstance(leaf, Tensor) and leaf.ndim == 1}
        self._waiting.append((step, TimeStep(step.step_type, step.reward, observation=size, env_info=info)))

    def add_several(self, steps: TimeStep) -> None:
        """``[T, B]`` steps, which are looked at now."""
        size = sum(leaf.float().square().sum() for leaf in _floats_in(steps))
        step_type, reward, size, info = devices.moved(
            (steps.step_type, steps.reward, size, steps.env_info), devices.HOST
        )
        is_ordinary = math.isfinite(size)
        for index, row in enumerate(zip(step_type.numpy(), reward.numpy(), strict=True)):
            step = steps if is_ordinary else select_rows(steps, index)
            self._take(step, *row, info and select_rows(info, index), is_ordinary)

    def settle(self) -> None:
        if waiting := self._waiting:
            self._waiting = []
            briefs = devices.moved([brief for _, brief in waiting], devices.HOST)
            for (step, _), brief in zip(waiting, briefs, strict=True):
                is_ordinary = bool(brief.observation.isfinite().all())
                self._take(step, brief.step_type.numpy(), brief.reward.numpy(), brief.env_info, is_ordinary)

    def stats(self, steps: Experience, trajectories: Sequence[Arrays]) -> RolloutStats:
        """Take what has been counted since the last call, in which time those steps were collected."""
        first_id = context.current().share.rank * self._batch_size
        episodes = [episode._replace(env_id=first_id + episode.env_id) for episode in self.episodes]
        suspect = self._huge_reward or (self.missing_info_in(steps) if self._reads_infos else "")
        stats = RolloutStats(self.accumulator.env_steps, episodes, self.env_seconds or None, trajectories, suspect)
        self.episodes, self.accumulator.env_steps, self.env_seconds = [], 0, 0.0
        return stats

    def missing_info_in(self, steps: Nest) -> str:
        """What to say if these steps, which the user's code has had a part in, hold a NaN; else nothing."""
        keys = [path for path, _ in nest.flatten_with_paths(self._info) if path != LOST_OBSERVATION]
        for path, leaf in nest.flatten_with_paths(steps) if keys else ():
            if has_nan(leaf):
                return (
                    f"{path} holds NaN, as env_info does on a step whose info lacks {' or '.join(map(repr, keys))}. "
                    "Put the key in every info, that of reset too, or read it with torch.nan_to_num."
                )
        return ""

    def _take(self, step: TimeStep, step_type: np.ndarray, reward: np.ndarray, info: Nest, is_ordinary: bool) -> None:
        if not is_ordinary:
            refuse_infinite(step, self._steps_seen)
            if not self._huge_reward and (size := float(np.abs(reward).max())) > HUGE_REWARD:
                problem = f"the environment returned a reward of size {size:g} at step {self._steps_seen}"
                self._huge_reward = f"{problem}, which overflows a loss. Correct it, or clip it with RewardClipping."
        self._steps_seen, self._info = self._steps_seen + 1, info
        for episode in self.accumulator.add(step_type, reward, info):
            if episode.env_id not in self._unreported:
                self._warn_of_absent_keys(episode.info)
                described = self._describe(episode)
                own = {f"info_{key}" if key in described else key: value for key, value in episode.info.items()}
                self.episodes.append(episode._replace(info=own | described))

    def _warn_of_absent_keys(self, info: dict[str, float]) -> None:
        """The ``info_keys`` with which none of the first episodes ends are likely to be misspelt."""
        self.episodes_seen += 1
        if self.episodes_seen <= _EPISODES_WATCHED:
            self._keys_seen.update(key for key, value in info.items() if not math.isnan(value))
        if self.episodes_seen == _EPISODES_WATCHED and (absent := sorted(info.keys() - self._keys_seen)):
            problem = f"none of the first {_EPISODES_WATCHED} episodes had {' or '.join(map(repr, absent))} in the info"
            _log.warning("%s of its last step, so nothing is logged. Check create_environment.info_keys.", problem)


def has_nan(leaf: object) -> bool:
    return isinstance(leaf, Tensor | Distribution) and any(part.isnan().any() for part in tensors.take_apart(leaf)[0])


def _floats_in(step: TimeStep) -> list[Tensor]:
    return [leaf for leaf in nest.flatten((step.observation, step.reward)) if leaf.is_floating_point()]


class TrajectoryRecorder:
    """Gathers whole episodes in the process that collects them."""

    def __init__(self, save_infos: bool, pauses: bool = False) -> None:
        self._pauses = pauses
        self._builder, self._finished = TrajectoryBuilder(save_infos), list[Arrays]()
        self._last: tuple[TimeStep, AlgStep] | None = None
        self._ended_early: list[int] = []

    def add(self, raw: TimeStep, policy_step: AlgStep) -> None:
        others = [index for index in range(len(raw.step_type)) if index not in self._ended_early]
        if self._pauses and any(ended := raw.is_last().tolist()):  # The rest wait, and will show this step again.
            others = [index for index in others if ended[index]]
        self._finished += self._builder.add(raw, policy_step, others)
        self._last, self._ended_early = (raw, policy_step), []

    def finished(self, current: TimeStep | None = None) -> list[Arrays]:
        """The episodes that have ended since the last call, with those that end at the rollout's ``current`` step.

        That step would be shown only in the next unroll. The action on a LAST is not stored, so any will do.
        """
        if self._last and current and self._last[0] is not current:
            self._ended_early = current.is_last().nonzero().flatten().tolist()
            self._finished += self._builder.add(current, self._last[1], self._ended_early)
        finished, self._finished, self._last = self._finished, [], None
        return finished
