"""The stores of raw steps that sources read: the run's own, and recorded episodes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.steps import BatchInfo, Experience, StepType
from alf_lite.ops import tensors
from alf_lite.processes.machine import resolve_device
from alf_lite.replay import ReplayBuffer, load_trajectories
from alf_lite.runtime.schedules import value_of
from alf_lite.settings.trainer_config import TrainerConfig
from alf_lite.sources.base import Origin

#: Changes windows that were just drawn from a buffer, as hindsight does.
Rewrite = Callable[[Experience, ReplayBuffer], Experience]


class Store:
    """Hands out windows of ``rows`` raw steps, with the transformers' history in front."""

    buffer: ReplayBuffer

    def __init__(self, algorithm: Any, config: TrainerConfig, rows: int, rewrites: Sequence[Rewrite] = ()) -> None:
        self._config, self._rows, self._rewrites = config, rows, rewrites
        self._transformer, self._training_device = algorithm.data_transformer, algorithm.device
        self._device = resolve_device(config.replay_device) if config.replay_device else algorithm.device
        self._history = self._transformer.history_length

    def prepare(self, example: Experience) -> None:
        """Allocate for steps like these, and refuse loaded ones that have other fields."""
        raise NotImplementedError

    def sample(self, count: int) -> Experience:
        batch = self.buffer.sample(count, value_of(self._config.priority_replay_beta))
        for rewrite in self._rewrites:
            batch = rewrite(batch, self.buffer)
        return batch

    def transformed(self, batch: Experience) -> Experience:
        """Raw windows as the algorithm would see them now: on its device, and without their history."""
        if self._device != self._training_device:
            batch = tensors.map_tensors(lambda leaf: leaf.to(self._training_device), batch)
        batch = self._transformer.transform_experience(batch)
        if history := self._history:
            rows = tensors.map_tensors(lambda leaf: leaf[history:], batch._replace(batch_info=()))
            batch = rows._replace(batch_info=batch.batch_info)
        return batch

    def _kept(self, raw: Experience) -> Experience:
        return raw if self._config.use_rollout_state else raw._replace(state=())


class Shards(Store):
    """A buffer for each collector. A batch comes from one of them, drawn by its share of the sampling weight."""

    def __init__(self, algorithm: Any, config: TrainerConfig, rows: int, rewrites: Sequence[Rewrite] = ()) -> None:
        super().__init__(algorithm, config, rows, rewrites)
        exponent = config.priority_replay_alpha if config.priority_replay else None
        shape = algorithm.env.batch_size, config.replay_buffer_length, rows, self._history
        count = config.collectors.count if config.collectors else 1
        self.buffers = [ReplayBuffer(*shape, self._device, exponent) for _ in range(count)]
        self.buffer = self.buffers[0]
        self._continued: set[int] = set()

    @property
    def is_ready(self) -> bool:
        return any(buffer.starts for buffer in self.buffers)

    def prepare(self, example: Experience) -> None:
        for buffer in self.buffers:
            buffer.prepare(self._kept(example))

    def add(self, raw: Experience, origins: Sequence[Origin] = (Origin(),)) -> None:
        parts = tensors.split(self._kept(raw), len(origins), 1)
        for (rank, continues, priorities), part in zip(origins, parts, strict=True):
            if not (continues and rank in self._continued) or self._config.complete_episodes:
                self.buffers[rank].cut_off_episodes()
                # After a gap, no frame stack or memory may reach back to the rows before it.
                step_type = part.step_type.clone()
                step_type[0].masked_fill_(part.is_mid()[0], StepType.FIRST)
                part = part._replace(step_type=step_type)
            self._continued.add(rank)
            self.buffers[rank].add(part, priorities)

    def sample(self, count: int) -> Experience:
        if len(self.buffers) > 1:
            self.buffer = self.buffers[int(torch.tensor([each.weight for each in self.buffers]).multinomial(1))]
        return super().sample(count)

    def state_dict(self) -> dict[str, Any]:
        return {"shards": [buffer.state_dict() for buffer in self.buffers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["shards"]) != len(self.buffers):
            raise UserError(
                f"the saved replay buffer has a shard for each of {len(state['shards'])} collectors, not "
                f"{len(self.buffers)}. Restore that setting, or start a new run."
            )
        for buffer, saved in zip(self.buffers, state["shards"], strict=True):
            buffer.load_state_dict(saved)
        self._continued.clear()


class Episodes(Store):
    """The episodes at ``path``, sampled uniformly. Their windows have ``env_ids`` of -1, and a weight of 1."""

    def __init__(
        self, path: str, algorithm: Any, config: TrainerConfig, rows: int, rewrites: Sequence[Rewrite] = ()
    ) -> None:
        super().__init__(algorithm, config, rows, rewrites)
        steps = load_trajectories(path, algorithm.env.observation_spec(), algorithm.env.action_spec())
        if (length := len(steps.reward)) < rows + self._history:
            raise UserError(f"{path} holds {length} steps, but one sample spans {rows + self._history}.")
        self.buffer = ReplayBuffer(1, length, rows, self._history, self._device)
        self._unstored: Experience | None = steps

    def prepare(self, example: Experience) -> None:
        """Recorded steps have no rollout info or state: they borrow one step's info, and zero state."""
        if self._unstored:
            example, length = self._kept(example), self.buffer.capacity
            info, state = tensors.map_tensors(
                lambda leaf: leaf[:1, :1].expand(length, 1, *leaf.shape[2:]), (example.rollout_info, example.state)
            )
            state = nest.map_structure(torch.zeros_like, state)
            self.buffer.add(self._unstored._replace(rollout_info=info, state=state))
            self._unstored = None

    def sample(self, count: int) -> Experience:
        batch = super().sample(count)
        weights: Tensor | tuple[()] = torch.ones(count, device=self._device) if self._config.priority_replay else ()
        return batch._replace(batch_info=BatchInfo(batch.batch_info.env_ids - 1, batch.batch_info.positions, weights))
