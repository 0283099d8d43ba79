"""``Arrivals``: each step that an environment returns is checked for NaN, and added up into episodes."""

import math
from collections.abc import Callable, Container

import numpy as np
import torch
from torch import Tensor

from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.steps import LOST_OBSERVATION, Experience, TimeStep
from alf_lite.engine import step_checks
from alf_lite.ops import devices
from alf_lite.runtime.metrics import Episode, EpisodeTracker


class Arrivals:
    """Steps on the host are looked at as they come. Those on a device wait for ``settle``, which reads them at once."""

    def __init__(self, describe: Callable[[Episode], dict[str, float]], unreported: Container[int] = ()) -> None:
        self._unreported = unreported
        self._describe, self._steps_seen, self._huge_reward = describe, 0, ""
        self._info: Nest = ()
        self._waiting: list[tuple[TimeStep, TimeStep]] = []
        self._latest: TimeStep | None = None
        self._infos = step_checks.InfoWatch()
        self.tracker = EpisodeTracker()
        #: Episodes that have ended; whoever drives the collector empties this.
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

    def settle(self) -> None:
        if waiting := self._waiting:
            self._waiting = []
            briefs = devices.moved([brief for _, brief in waiting], devices.HOST)
            for (step, _), brief in zip(waiting, briefs, strict=True):
                is_ordinary = bool(brief.observation.isfinite().all())
                self._take(step, brief.step_type.numpy(), brief.reward.numpy(), brief.env_info, is_ordinary)

    def suspect_in(self, steps: Experience, reads_infos: bool) -> str:
        """What would be to blame if training on these steps diverged, if anything is known to be."""
        return self._huge_reward or (self.missing_info_in(steps) if reads_infos else "")

    def missing_info_in(self, steps: Nest) -> str:
        keys = [path for path, _ in nest.flatten_with_paths(self._info) if path != LOST_OBSERVATION]
        return step_checks.missing_info(steps, keys)

    def _take(self, step: TimeStep, step_type: np.ndarray, reward: np.ndarray, info: Nest, is_ordinary: bool) -> None:
        if not is_ordinary:
            step_checks.refuse_infinite(step, self._steps_seen)
            if not self._huge_reward and (size := float(np.abs(reward).max())) > step_checks.HUGE_REWARD:
                self._huge_reward = step_checks.huge_reward(size, self._steps_seen)
        self._steps_seen, self._info = self._steps_seen + 1, info
        for episode in self.tracker.add_arrays(step_type, reward, info):
            if episode.env_id not in self._unreported:
                self._infos.see(episode.info)
                described = self._describe(episode)
                own = {f"info_{key}" if key in described else key: value for key, value in episode.info.items()}
                self.episodes.append(episode._replace(info=own | described))


def _floats_in(step: TimeStep) -> list[Tensor]:
    return [leaf for leaf in nest.flatten((step.observation, step.reward)) if leaf.is_floating_point()]
