"""``ReplaySource``: training batches from replay, with hindsight and demonstrations mixed in."""

from collections.abc import Sequence
from typing import Any

import torch

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.steps import BatchInfo, Experience, LossInfo, StepType
from alf_lite.engine.collector import Origin
from alf_lite.engine.protocol import Trainable
from alf_lite.ops import tensors
from alf_lite.processes.machine import resolve_device
from alf_lite.replay import ReplayBuffer, load_trajectories
from alf_lite.runtime.schedules import value_of
from alf_lite.settings.trainer_config import TrainerConfig


class ReplaySource:
    """Stores raw steps, and transforms them with the present statistics when they are read.

    Each collector has a shard. A batch comes from one shard, drawn by its share of the sampling weight.
    """

    def __init__(self, algorithm: Trainable, config: TrainerConfig, env: Any) -> None:
        self._config, self._env, self._device = config, env, algorithm.device
        self._transformer = algorithm.data_transformer
        length = config.mini_batch_length or config.unroll_length
        burn_in, history = config.burn_in_length, self._transformer.history_length
        window = burn_in + length + algorithm.bootstrap_rows
        if config.whole_replay_buffer_training:
            window = 2  # Nothing is sampled, and one transition is enough to train on.
        device = resolve_device(config.replay_device) if config.replay_device else self._device
        exponent = config.priority_replay_alpha if config.priority_replay else None
        count, capacity = config.collectors.count if config.collectors else 1, config.replay_buffer_length
        self.shards = [ReplayBuffer(env.batch_size, capacity, window, history, device, exponent) for _ in range(count)]
        #: The shard that the last batch came from.
        self.buffer = self.shards[0]
        rows = torch.arange(window, device=self._device)[:, None]
        self._trained_rows = (rows >= burn_in) & (rows < burn_in + length)
        self._continued: set[int] = set()
        self._length, self._steps_added, self._steps_sampled = length, 0, 0

        self._batch_size = config.mini_batch_size or env.batch_size
        self._demonstration_count = round(config.demonstration_share * self._batch_size) if config.demonstrations else 0
        self._demonstrations: ReplayBuffer | None = None
        if config.demonstrations:
            self._episodes = load_trajectories(config.demonstrations, env.observation_spec(), env.action_spec())
        if config.hindsight:
            config.hindsight.check(env.observation_spec(), env)

    @property
    def is_ready(self) -> bool:
        return any(shard.starts for shard in self.shards)

    @property
    def ratio(self) -> float:
        """Steps sampled for each step added, since this process started."""
        return self._steps_sampled / max(self._steps_added, 1)

    @property
    def is_below_ratio(self) -> bool:
        """Whether one more batch keeps within ``max_replay_ratio``."""
        limit = self._config.max_replay_ratio
        return not limit or self._steps_sampled + self._batch_size * self._length <= limit * self._steps_added

    def prepare(self, example: Experience) -> None:
        """Allocate for steps like these, and refuse a loaded buffer that holds others."""
        for shard in self.shards:
            shard.prepare(self._kept(example))
        if self._demonstration_count and not self._demonstrations:
            self._demonstrations = self._store_demonstrations(self._kept(example))

    def add(self, raw: Experience, origins: Sequence[Origin] = (Origin(),)) -> None:
        raw = self._kept(raw)
        if not self._continued:
            self.prepare(raw)
        self._steps_added += raw.valid.numel()
        parts = tensors.split(raw, len(origins), 1)
        for (rank, continues, priorities), part in zip(origins, parts, strict=True):
            if not (continues and rank in self._continued) or self._config.complete_episodes:
                self.shards[rank].cut_off_episodes()
                # After a gap, no frame stack or memory may reach back to the rows before it.
                step_type = part.step_type.clone()
                step_type[0].masked_fill_(part.is_mid()[0], StepType.FIRST)
                part = part._replace(step_type=step_type)
            self._continued.add(rank)
            self.shards[rank].add(part, priorities)

    def sample(self) -> Experience:
        """One batch: windows of the run's own steps, then those of demonstrations, whose ``env_ids`` are -1."""
        if len(self.shards) > 1:
            self.buffer = self.shards[int(torch.tensor([shard.weight for shard in self.shards]).multinomial(1))]
        self._steps_sampled += self._batch_size * self._length
        own_count = self._batch_size - self._demonstration_count
        shares = (self.buffer, own_count), (self._demonstrations, self._demonstration_count)
        parts = [self._windows(buffer, count) for buffer, count in shares if buffer and count]
        if len(parts) > 1:
            weights = torch.ones(self._demonstration_count, device=self.buffer.device)
            own, shown = (part.batch_info for part in parts)
            shown = BatchInfo(shown.env_ids - 1, shown.positions, weights if self.buffer.priorities else ())
            batch = tensors.concat([part._replace(batch_info=()) for part in parts], 1)
            parts = [batch._replace(batch_info=tensors.concat([own, shown], 0))]
        batch = self._transformed(parts[0])
        return batch._replace(valid=self._trained_rows & (batch.step_type != StepType.LAST))

    def everything(self) -> Experience:
        """The whole buffer in order; its last row only bootstraps."""
        batch = self._transformed(self.buffer.everything())
        valid = ~batch.is_last()
        valid[-1] = False
        return batch._replace(valid=valid)

    def update_priorities(self, batch: Experience, loss_info: LossInfo) -> None:
        own = slice(self._batch_size - self._demonstration_count)
        if self.buffer.priorities and own.stop:
            if not isinstance(loss_info.priority, torch.Tensor) or loss_info.priority.shape != (self._batch_size,):
                raise UserError("priority_replay needs calc_loss to return a priority of shape [B].")
            where = batch.batch_info
            self.buffer.update_priorities(BatchInfo(where.env_ids[own], where.positions[own]), loss_info.priority[own])

    def state_dict(self) -> dict[str, Any]:
        return {"shards": [shard.state_dict() for shard in self.shards]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["shards"]) != len(self.shards):
            raise UserError(
                f"the saved replay buffer has a shard for each of {len(state['shards'])} collectors, not "
                f"{len(self.shards)}. Restore that setting, or start a new run."
            )
        for shard, saved in zip(self.shards, state["shards"], strict=True):
            shard.load_state_dict(saved)
        self._continued.clear()

    def _kept(self, raw: Experience) -> Experience:
        return raw if self._config.use_rollout_state else raw._replace(state=())

    def _windows(self, buffer: ReplayBuffer, count: int) -> Experience:
        config = self._config
        batch = buffer.sample(count, value_of(config.priority_replay_beta))
        if config.hindsight:
            batch = config.hindsight.relabel(batch, buffer, self._env, buffer.history + config.burn_in_length)
        return batch

    def _transformed(self, batch: Experience) -> Experience:
        if self.buffer.device != self._device:
            batch = tensors.map_tensors(lambda leaf: leaf.to(self._device), batch)
        batch = self._transformer.transform_experience(batch)
        if history := self.buffer.history:
            rows = tensors.map_tensors(lambda leaf: leaf[history:], batch._replace(batch_info=()))
            batch = rows._replace(batch_info=batch.batch_info)
        return batch

    def _store_demonstrations(self, like: Experience) -> ReplayBuffer:
        """Demonstrations have no rollout info or state: they borrow one step's info, and zero state."""
        episodes, own = self._episodes, self.buffer
        length = len(episodes.reward)
        info, state = tensors.map_tensors(
            lambda leaf: leaf[:1, :1].expand(length, 1, *leaf.shape[2:]), (like.rollout_info, like.state)
        )
        if length < own.window + own.history:
            raise UserError(f"the demonstrations hold {length} steps, but one sample spans {own.window + own.history}.")
        buffer = ReplayBuffer(1, length, own.window, own.history, own.device)
        buffer.add(episodes._replace(rollout_info=info, state=nest.map_structure(torch.zeros_like, state)))
        return buffer
