"""``Successes``: the run's own good episodes, which are kept apart from replay and sampled as demonstrations are."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.data_structures import SUCCEEDED, Experience, StepType
from alf_lite.ops import tensors
from alf_lite.ops.returns import total_reward
from alf_lite.ops.sequences import select_rows
from alf_lite.sources.base import Origin, Trainable, Window
from alf_lite.sources.stores import Store

# A return is a sum of float32 rewards, so one that equals the least may fall short of it by this share.
_ROUNDING = 1e-6


class _OpenEpisodes:
    """One collector's recent steps, back to the start of its oldest open episode or as far as ``longest``."""

    def __init__(self, width: int, longest: int) -> None:
        self._parts, self._longest = collections.deque[Experience](), longest
        # Times count the rows that have been added. A start of -1 was not seen.
        self._oldest = self._time = 0
        self._starts, self._returns = np.full(width, -1), np.zeros(width)

    def add(self, part: Experience, least: float) -> list[Experience]:
        """The ``[T, 1]`` episodes that end in these steps with at least that return."""
        self._parts.append(tensors.map_tensors(torch.clone, part))  # A rollout may write its next steps over them.
        kinds, rewards, ended = part.step_type.numpy(force=True), total_reward(part.reward).numpy(force=True), []
        for kind, reward in zip(kinds, rewards, strict=True):
            is_first = kind == StepType.FIRST
            self._starts[is_first], self._returns = self._time, np.where(is_first, 0, self._returns + reward)
            self._time += 1
            for column in np.flatnonzero(kind == StepType.LAST).tolist():
                if self._starts[column] >= self._oldest and self._returns[column] >= least:
                    ended.append(self._episode(column))
                self._starts[column] = -1
        needed = max(self._starts[self._starts >= 0].min(initial=self._time), self._time - self._longest)
        while self._parts and self._oldest + len(self._parts[0].step_type) <= needed:
            self._oldest += len(self._parts.popleft().step_type)
        return ended

    def _episode(self, column: int) -> Experience:
        own = [tensors.map_tensors(lambda leaf: leaf[:, column, None], part) for part in self._parts]
        return select_rows(
            tensors.concat(own, 0), slice(self._starts[column] - self._oldest, self._time - self._oldest)
        )


class Successes(Store):
    """The newest episodes with a return of at least ``least``. It is ``success_share`` of ``replay_size`` steps long.

    An episode counts only if all of it has arrived, so none spans a gap in a collector's steps.
    """

    def __init__(
        self, algorithm: Trainable, config: TrainerConfig, window: Window, least: float, replay_size: int
    ) -> None:
        super().__init__(algorithm, config, window)
        self.buffer = self._new_buffer(1, max(round(config.success_share * replay_size), window.rows + self._history))
        self._least, self._open = least - _ROUNDING * abs(least), dict[int, _OpenEpisodes]()
        #: How many episodes have joined in all.
        self.count = 0

    def prepare(self, example: Experience) -> None:
        self.buffer.prepare(self._kept(example))

    def add(self, raw: Experience, origins: Sequence[Origin], lengths: Sequence[int]) -> None:
        parts = tensors.split(self._kept(raw), len(origins), 1)
        for index, (origin, part) in enumerate(zip(origins, parts, strict=True)):
            if not (origin.continues and origin.rank in self._open) or self._config.complete_episodes:
                longest = min(self.buffer.capacity, self._config.replay_buffer_length)
                self._open[origin.rank] = _OpenEpisodes(part.step_type.shape[1], longest)
            part = select_rows(part, slice(lengths[index])) if lengths else part
            for episode in self._open[origin.rank].add(part, self._least):
                self.buffer.add(episode)
                self.count += 1

    def sample(self, count: int) -> Experience:
        return self._as_recorded(self._draw(self.buffer, count), SUCCEEDED)

    def state_dict(self) -> dict[str, Any]:
        return {"buffer": self.buffer.state_dict(), "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.load_state_dict(state["buffer"])
        self.count, self._open = state["count"], {}
