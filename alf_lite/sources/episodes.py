"""``Episodes``: the store of recorded episodes. Those that do not fit in memory pass through it from disk."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.steps import BatchInfo, Experience
from alf_lite.ops import tensors
from alf_lite.ops.sequences import select_rows
from alf_lite.processes.machine import memory_of
from alf_lite.replay.trajectories import SHARE_OF_MEMORY, episode_reader
from alf_lite.settings.trainer_config import TrainerConfig
from alf_lite.sources.base import Window
from alf_lite.sources.stores import Rewrite, Store

# A streamed step is trained on this many times, on average, before it leaves the buffer.
_USES = 4

_log = logging.getLogger(__name__)


class Episodes(Store):
    """The episodes at ``path``, sampled uniformly. Their windows have ``env_ids`` of -1, and a weight of 1.

    Every episode is read once at the start, so that a bad one is refused then.
    """

    def __init__(
        self, path: str, algorithm: Any, config: TrainerConfig, window: Window, rewrites: Sequence[Rewrite] = ()
    ) -> None:
        super().__init__(algorithm, config, window, rewrites)
        env = algorithm.env
        self._read, self._count = episode_reader(path, env.observation_spec(), env.action_spec(), env.reward_spec())
        step_bytes = sum(leaf[0].nbytes for leaf in nest.flatten(self._read(0)))
        limit = config.dataset_buffer_length or int(SHARE_OF_MEMORY * memory_of(self._device) / step_bytes)
        length, held = 0, list[Experience]()
        for index in range(self._count):
            held.append(self._read(index))
            if (length := length + len(held[-1].reward)) > limit:
                held.clear()
        if length == self._count:
            raise UserError(f"{path} holds only episodes with no steps.")
        before, after, span = window.burn_in, max(window.bootstrap - 1, 0), window.rows + self._history
        if (total := before + length + after) < span:
            raise UserError(f"{path} holds {length} steps, but one sample spans {span}.")
        if not held and limit < span:
            raise UserError(f"TrainerConfig.dataset_buffer_length is {limit}, but one sample spans {span} steps.")
        self.buffer, self._recorded = self._new_buffer(1, total if held else limit), slice(before, before + length)
        self._streams, self._waiting, self._order = not held, list[Experience](), list[int]()
        self._example: Any = None
        if held:  # Copies of the last row, a LAST, make room for the windows that train the first steps and the last.
            rows = torch.arange(-before, length + after)
            rows = torch.where(rows < 0, length, rows).clamp(max=length - 1)[:, None]
            self._waiting = [select_rows(tensors.concat(held, 0), rows)]
        else:
            _log.info("%s streams from disk: of its %s steps, %s are in memory.", path, f"{length:,}", f"{limit:,}")

    def recorded(self) -> Iterator[Experience]:
        """Once prepared: all the steps, in ``[N, 1]`` pieces."""
        if self._streams:
            return map(self._read, range(self._count))
        return iter([tensors.map_tensors(lambda leaf: leaf[self._recorded, None], self.buffer.stored)])

    def prepare(self, example: Experience) -> None:
        if self._example is None:
            self._example = tensors.map_tensors(lambda leaf: leaf[:1, :1].clone(), self._kept(example))
            self._store(self.buffer.capacity)

    def refresh(self, sampled: int) -> None:
        if self._streams:
            self._store(min(-(-sampled * self._window.length // _USES), self.buffer.capacity))

    def sample(self, count: int) -> Experience:
        batch = self._draw(self.buffer, count)
        weights: Tensor | tuple[()] = torch.ones(count, device=self._device) if self._config.priority_replay else ()
        return batch._replace(batch_info=BatchInfo(batch.batch_info.env_ids - 1, batch.batch_info.positions, weights))

    def _store(self, count: int) -> None:
        """Add the next steps. They have no rollout info or state, so they borrow one step's info, and zero state."""
        while count:
            steps = self._waiting.pop() if self._waiting else self._next_episode()
            if len(steps.reward) > count:
                self._waiting, steps = [select_rows(steps, slice(count, None))], select_rows(steps, slice(count))
            length = len(steps.reward)
            rows = torch.zeros(length, 1, dtype=torch.int64, device=self._training_device)
            info, state = select_rows((self._example.rollout_info, self._example.state), rows)
            self.buffer.add(steps._replace(rollout_info=info, state=nest.map_structure(torch.zeros_like, state)))
            count -= length

    def _next_episode(self) -> Experience:
        """Each pass over the episodes has a new order."""
        self._order = self._order or torch.randperm(self._count).tolist()
        return self._read(self._order.pop())


def weights_of(paths: str | Mapping[str, float]) -> dict[str, float]:
    """The paths that are read, with their weights."""
    given = paths if isinstance(paths, Mapping) else {paths: 1}
    return {os.path.expanduser(path): weight for path, weight in given.items() if weight}


def episode_stores(paths: str | Mapping[str, float], count: int, *arguments: Any) -> dict[Episodes, int]:
    """A store for each path, with its part of a batch's ``count`` windows. The largest remainders are rounded up."""
    weights = weights_of(paths)
    exact = {path: count * weight / sum(weights.values()) for path, weight in weights.items()}
    counts = {path: int(share) for path, share in exact.items()}
    for path in sorted(exact, key=lambda path: counts[path] - exact[path])[: count - sum(counts.values())]:
        counts[path] += 1
    for path in (path for path in counts if count and not counts[path]):
        raise UserError(f"{path} would get none of a batch's {count} recorded windows. Raise its weight, or the batch.")
    return {Episodes(path, *arguments): own for path, own in counts.items()}
