"""The stores of raw steps that sources read, and the one that holds the run's own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data.steps import BatchInfo, Experience, StepType
from alf_lite.ops import devices, tensors
from alf_lite.ops.sequences import select_rows
from alf_lite.processes.machine import resolve_device
from alf_lite.replay import ReplayBuffer
from alf_lite.replay.blocks import BlockBuffer
from alf_lite.replay.buffer import with_importance_weights
from alf_lite.runtime.schedules import value_of
from alf_lite.settings.trainer_config import TrainerConfig, num_collectors
from alf_lite.sources.base import Origin, Window

#: Changes windows that were just drawn from a buffer, as hindsight does.
Rewrite = Callable[[Experience, ReplayBuffer], Experience]


class Store:
    """Hands out windows of raw steps, with the transformers' history in front."""

    buffer: ReplayBuffer

    def __init__(self, algorithm: Any, config: TrainerConfig, window: Window, rewrites: Sequence[Rewrite] = ()) -> None:
        self._config, self._window, self._rewrites = config, window, rewrites
        self._transformer, self._training_device = algorithm.data_transformer, algorithm.device
        self._device = replay_device_of(config, algorithm.device)
        self._history = self._transformer.history_length

    @property
    def is_traceable(self) -> bool:
        """Whether sampling may be captured with the update."""
        return self._device == self._training_device

    def prepare(self, example: Experience) -> None:
        """Allocate for steps like these, and refuse loaded ones that have other fields."""
        raise NotImplementedError

    def refresh(self, sampled: int) -> None:
        """Called before each iteration's batches, which take that many windows from it."""

    def sample(self, count: int) -> Experience:
        raise NotImplementedError

    def transformed(self, batch: Experience) -> Experience:
        """Raw windows as the algorithm would see them now: on its device, and without their history."""
        if self._device != self._training_device:
            batch = devices.moved(batch, self._training_device)
        batch = self._transformer.transform_experience(batch)
        if history := self._history:
            rows = tensors.map_tensors(lambda leaf: leaf[history:], batch._replace(batch_info=()))
            batch = rows._replace(batch_info=batch.batch_info)
        return batch

    def _new_buffer(self, width: int, capacity: int, exponent: float | None = None, kind: Any = ReplayBuffer) -> Any:
        window = self._window
        return kind(width, capacity, window.rows, self._history, self._device, exponent, window.burn_in, window.length)

    def _draw(self, buffer: ReplayBuffer, count: int) -> Experience:
        batch = buffer.draw(count)
        for rewrite in self._rewrites:
            batch = rewrite(batch, buffer)
        return batch

    def _kept(self, raw: Experience) -> Experience:
        return raw if self._config.use_rollout_state else raw._replace(state=())


class Shards(Store):
    """Buffers that are sampled as if they were one. ``env_ids`` count on from one to the next.

    Each collector has its own, unless they share ``Collectors.num_shards``. An unroll then goes to the emptiest.
    """

    def __init__(self, algorithm: Any, config: TrainerConfig, window: Window, rewrites: Sequence[Rewrite] = ()) -> None:
        super().__init__(algorithm, config, window, rewrites)
        exponent = config.priority_replay_alpha if config.priority_replay else None
        count, self._is_shared = shards_of(config)
        if self._is_shared and rewrites:
            raise UserError("hindsight needs whole episodes in one shard. Leave out Collectors.num_shards and listen.")
        size = algorithm.env.batch_size, config.replay_buffer_length
        kind = BlockBuffer if self._is_shared else ReplayBuffer
        self.buffers = [self._new_buffer(*size, exponent, kind) for _ in range(count)]
        self.buffer = self.buffers[0]
        # For each collector that has delivered: the rows that its next block repeats, if shards are shared.
        self._tails: dict[int, list[Experience]] = {}

    @property
    def is_traceable(self) -> bool:
        """Several buffers share a batch in numbers that change."""
        return super().is_traceable and len(self.buffers) == 1

    @property
    def is_ready(self) -> bool:
        return any(buffer.is_ready for buffer in self.buffers)

    def prepare(self, example: Experience) -> None:
        for buffer in self.buffers:
            buffer.prepare(self._kept(example))

    def add(self, raw: Experience, origins: Sequence[Origin] = (Origin(),), lengths: Sequence[int] = ()) -> None:
        parts = tensors.split(self._kept(raw), len(origins), 1)
        if lengths:
            parts = [select_rows(part, slice(length)) for part, length in zip(parts, lengths, strict=True)]
        for (rank, continues, priorities), part in zip(origins, parts, strict=True):
            if not (continues and rank in self._tails) or self._config.complete_episodes:
                if not self._is_shared:
                    self.buffers[rank].cut_off_episodes()
                # After a gap, no frame stack or memory may reach back to the rows before it.
                step_type = part.step_type.clone()
                step_type[0].masked_fill_(part.is_mid()[0], StepType.FIRST)
                part, self._tails[rank] = part._replace(step_type=step_type), []
            if self._is_shared:
                self._add_block(rank, part, priorities)
            else:
                self.buffers[rank].add(part, priorities)

    def _add_block(self, rank: int, part: Experience, priorities: Tensor | None) -> None:
        buffer, rows = min(self.buffers, key=lambda each: each.position), tensors.concat([*self._tails[rank], part], 0)
        buffer.add_block(rows, (length := len(rows.step_type)) - len(part.step_type), priorities)
        self._tails[rank] = [select_rows(rows, slice(max(0, length - buffer.overlap), None))]

    def sample(self, count: int) -> Experience:
        counts = [count]
        if len(self.buffers) > 1:
            ranks = torch.tensor([each.weight for each in self.buffers]).multinomial(count, replacement=True)
            counts = ranks.bincount().tolist()
        parts = [self._draw_from(rank, own) for rank, own in enumerate(counts) if own]
        return with_importance_weights(joined(parts), self.buffer.trained, value_of(self._config.priority_replay_beta))

    def update_priorities(self, where: BatchInfo, priorities: Tensor) -> None:
        if len(self.buffers) == 1:
            return self.buffer.update_priorities(where, priorities)
        priorities = priorities.to(where.env_ids.device)
        ranks, env_ids = where.env_ids // self.buffer.num_envs, where.env_ids % self.buffer.num_envs
        for rank in ranks.unique().tolist():
            own = ranks == rank
            self.buffers[rank].update_priorities(BatchInfo(env_ids[own], where.positions[own]), priorities[own])

    def _draw_from(self, rank: int, count: int) -> Experience:
        batch = self._draw(self.buffers[rank], count)
        if rank:
            batch.batch_info.env_ids.add_(rank * self.buffer.num_envs)
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"shards": [buffer.state_dict() for buffer in self.buffers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["shards"]) != len(self.buffers):
            raise UserError(
                f"the saved replay buffer has {len(state['shards'])} shards, not {len(self.buffers)}. To resume with "
                f"another number of collectors, set Collectors.num_shards = {len(state['shards'])}."
            )
        for buffer, saved in zip(self.buffers, state["shards"], strict=True):
            buffer.load_state_dict(saved)
        self._tails.clear()


def replay_device_of(config: TrainerConfig, training_device: torch.device) -> torch.device:
    return resolve_device(config.replay_device) if config.replay_device else training_device


def shards_of(config: TrainerConfig) -> tuple[int, bool]:
    """Their number, and whether the collectors share them."""
    chosen, is_open = (getattr(config.collectors, name, None) for name in ("num_shards", "listen"))
    return chosen or num_collectors(config), bool(chosen or is_open)


def joined(batches: Sequence[Experience]) -> Experience:
    """Sampled batches, side by side."""
    if len(batches) == 1:
        return batches[0]
    rows = tensors.concat([each._replace(batch_info=()) for each in batches], 1)
    return rows._replace(batch_info=tensors.concat([each.batch_info for each in batches], 0))
