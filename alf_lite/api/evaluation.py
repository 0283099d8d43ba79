"""``evaluate`` and ``record``: play seeded episodes with a policy or any function, and score or save them."""

import collections
import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from alf_lite.analysis.statistics import student_t
from alf_lite.api.policy import Policy
from alf_lite.api.recording import Recording
from alf_lite.api.training import load, plain_errors
from alf_lite.config.arguments import Count, Size, checking_arguments
from alf_lite.config.trainer_config import default_config
from alf_lite.environments import boundary
from alf_lite.environments.single import single_environment
from alf_lite.errors import UserError
from alf_lite.system.machine import torch_threads
from alf_lite.system.seeds import ForkedGenerators, derive_seeds, seed_generators
from alf_lite.training.episodes import EpisodeTimeout

# These keep the episodes' seeds apart from each other, and from all that training and play draw.
_PURPOSE, _OF_RECORDS = (0, 2), (0, 3)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """The episodes of ``evaluate`` or ``record``. One less another, on the same episodes, is their difference in each.

    Args:
        returns, lengths: for each episode. A vector reward counts as its sum, and so do a game's agents.
        infos: each number in the info of an episode's last step, such as ``is_success``; NaN where it is absent.
        seed: the one that the episodes were drawn from.
        sums: each number in the infos, such as a cost, summed over an episode's steps.
    """

    returns: np.ndarray
    lengths: np.ndarray
    infos: dict[str, np.ndarray]
    seed: int
    sums: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% confidence interval of the mean. That of one episode has no ends."""
        count = len(self.returns)
        margin = student_t(count - 1) * float(self.returns.std(ddof=1)) / count**0.5 if count > 1 else math.inf
        return self.mean - margin, self.mean + margin

    def __sub__(self, other: "Evaluation") -> "Evaluation":
        if not isinstance(other, Evaluation):
            return NotImplemented
        if (self.seed, len(self.returns)) != (other.seed, len(other.returns)):
            raise UserError("these evaluations played other episodes. Give both the same episodes= and seed=.")
        infos, sums = (
            {key: mine[key] - theirs[key] for key in mine if key in theirs}
            for mine, theirs in ((self.infos, other.infos), (self.sums, other.sums))
        )
        return Evaluation(self.returns - other.returns, self.lengths - other.lengths, infos, self.seed, sums)

    def __repr__(self) -> str:
        low, high = self.interval
        return f"Evaluation(mean {self.mean:.5g}, 95% interval {low:.5g} to {high:.5g}, {len(self.returns)} episodes)"


@checking_arguments
def evaluate(
    policy: Callable[[Any], Any] | str | os.PathLike[str],
    env: Any,
    episodes: Size = 100,
    seed: Count = 0,
    *,
    sample: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: Count | None = None,
) -> Evaluation:
    """Play episodes one by one. Each starts from a seed of its own, so every policy meets the same ones.

    Args:
        policy: a ``Policy``, a run folder, or any function from an observation to an action. If it has a ``reset``,
            that is called before each episode.
        env: an id, a class, a function that makes an environment, or an instance.
        episodes, seed: how many are played, and what their seeds are drawn from.
        sample: a ``Policy`` samples its actions, and does not take the likeliest.
        env_kwargs: the arguments of the environment's constructor.
        max_episode_steps: the time limit. ``None`` keeps the registered one and 0 removes it. An episode is cut off
            after 100,000 steps in any case.
    """
    return _played(
        policy, functools.partial(single_environment, env, env_kwargs or {}, max_episode_steps), episodes, seed, sample
    )


@checking_arguments
def record(
    policy: Callable[[Any], Any] | str | os.PathLike[str],
    env: Any,
    path: str | os.PathLike[str],
    episodes: Size = 50,
    seed: Count = 0,
    *,
    sample: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: Count | None = None,
) -> Evaluation:
    """Play as ``evaluate`` does, and save each episode as it ends. They are other episodes than that seed evaluates on.

    Args:
        policy, env: any controller from an observation to an action, and its environment, as for ``evaluate``.
        path: the folder, for ``dataset`` or ``demonstrations``. The episodes go after any that it holds.
        episodes, seed: how many are played, and what their seeds are drawn from.
        sample, env_kwargs, max_episode_steps: as for ``evaluate``.
    """

    def make() -> Recording:
        return Recording(single_environment(env, env_kwargs or {}, max_episode_steps), path)

    return _played(policy, make, episodes, derive_seeds(seed, 1, *_OF_RECORDS)[0], sample)


def _played(policy: Any, make: Callable[[], Any], episodes: int, seed: int, sample: bool) -> Evaluation:
    actor: Any = load(policy) if isinstance(policy, str | os.PathLike) else policy
    if hasattr(actor, "rollout_step"):
        actor = Policy(actor)
    if not callable(actor):
        raise UserError(f"policy must be a Policy, a run folder or a function, not {actor!r}.")
    if sample and not isinstance(actor, Policy):
        raise UserError("sample=True is for a Policy. A function of your own samples as it likes.")
    seeds, timeout = [each >> 2 for each in derive_seeds(seed, episodes, *_PURPOSE)], EpisodeTimeout("evaluate")
    with plain_errors(), ForkedGenerators(), torch_threads(1):
        seed_generators(seeds[0])
        with contextlib.closing(make()) as made:
            returns, lengths, infos, sums = zip(
                *(_episode(actor, made, each, sample, timeout) for each in seeds), strict=True
            )
    getattr(actor, "reset", tuple)()
    return Evaluation(np.array(returns), np.array(lengths), _by_key(infos, np.nan), seed, _by_key(sums, 0.0))


def _by_key(episodes: Sequence[Mapping[str, float]], absent: float) -> dict[str, np.ndarray]:
    keys = dict.fromkeys(key for each in episodes for key in each)
    return {key: np.array([each.get(key, absent) for each in episodes]) for key in keys}


def _episode(actor: Any, env: Any, seed: int, sample: bool, timeout: EpisodeTimeout) -> tuple[float, int, Any, Any]:
    sums = collections.defaultdict[str, float](float)
    seed_generators(seed)
    getattr(actor, "reset", tuple)()
    (observation, info), reward, total, length = boundary.reset_result(env.reset(seed=seed)), 0.0, 0.0, 0
    for length in range(1, default_config().episode_step_limit + 1):
        action = actor(observation, reward, sample) if isinstance(actor, Policy) else actor(observation)
        if action is None:
            raise UserError("the function returned None, and not an action.")
        observation, reward, terminated, truncated, info = boundary.step_result(env.step(action))
        total += float(np.sum([*reward.values()] if isinstance(reward, Mapping) else reward))
        if not math.isfinite(total):
            raise UserError(f"the environment returned a reward of {reward} at step {length} of an episode.")
        found = boundary.numbers_in(info)
        for key, value in found.items():
            sums[key] += 0 if math.isnan(value) else value
        if boundary.flag(terminated, "terminated") or boundary.flag(truncated, "truncated"):
            break
        timeout(length)
    return total, length, found, sums
