"""The stores of raw steps that sources read: the run's own replay, and recorded episodes."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from alf_lite import nest
from alf_lite.config.trainer_config import Paths, TrainerConfig, num_collectors
from alf_lite.data_structures import RECORDED, BatchInfo, Experience, StepType
from alf_lite.errors import UserError
from alf_lite.ops import devices, tensors
from alf_lite.ops.sequences import select_rows
from alf_lite.replay import ReplayBuffer
from alf_lite.replay.buffer import BlockBuffer, with_importance_weights
from alf_lite.replay.trajectories import SHARE_OF_MEMORY, episode_reader
from alf_lite.schedules import value_of
from alf_lite.sources.base import Origin, Trainable, Window, info_keys_of
from alf_lite.system.machine import memory_of, resolve_device

# A streamed step is trained on this many times, on average, before it leaves the buffer.
_USES = 4

_log = logging.getLogger(__name__)


class Store:
    """Hands out sequences of raw steps, with the transformers' history in front."""

    buffer: ReplayBuffer

    def __init__(self, algorithm: Trainable, config: TrainerConfig, window: Window) -> None:
        self._config, self._window, self._env, self._hindsight = config, window, algorithm.env, config.hindsight
        self._transformer, self._training_device = algorithm.data_transformer, algorithm.device
        self._device = replay_device_of(config, algorithm.device)
        self._history = self._transformer.history_length

    def prepare(self, example: Experience) -> None:
        """Allocate for steps like these, and refuse loaded ones that have other fields."""
        raise NotImplementedError

    def refresh(self, sampled: int) -> None:
        """Called before each iteration's batches, which take that many sequences from it."""

    def sample(self, count: int) -> Experience:
        raise NotImplementedError

    def transformed(self, batch: Experience) -> Experience:
        """Raw sequences as the algorithm would see them now: on its device, and without their history."""
        if self._device != self._training_device:
            batch = devices.moved(batch, self._training_device)
        batch = self._transformer.transform_experience(batch)
        if not (history := self._history):
            return batch
        return select_rows(batch._replace(batch_info=()), slice(history, None))._replace(batch_info=batch.batch_info)

    def _new_buffer(self, width: int, capacity: int, exponent: float | None = None, kind: Any = ReplayBuffer) -> Any:
        window = self._window
        buffer = kind(
            width, capacity, window.rows, self._history, self._device, exponent, window.burn_in, window.length
        )
        buffer.observation_spec = self._transformer.stored_spec(self._env.observation_spec())
        return buffer

    def _draw(self, buffer: ReplayBuffer, count: int) -> Experience:
        batch = buffer.draw(count)
        return self._hindsight.relabel(batch, buffer, self._env, buffer.trained.start) if self._hindsight else batch

    def _as_recorded(self, batch: Experience, kind: int) -> Experience:
        """A batch from a buffer of one column, with that ``kind`` as its ``env_ids``, and a weight of 1."""
        env_ids, positions, _ = batch.batch_info
        weights: Any = torch.ones(len(env_ids), device=self._device) if self._config.priority_replay else ()
        return batch._replace(batch_info=BatchInfo(env_ids + kind, positions, weights))

    def _kept(self, raw: Experience) -> Experience:
        raw = self._transformer.as_stored(raw)
        return raw if self._config.use_rollout_state else raw._replace(state=())


class Shards(Store):
    """Buffers that are sampled as if they were one. ``env_ids`` count on from one to the next.

    Each collector has its own, unless they share ``Collectors.num_shards``. An unroll then goes to the emptiest.
    """

    def __init__(self, algorithm: Trainable, config: TrainerConfig, window: Window) -> None:
        super().__init__(algorithm, config, window)
        exponent = config.priority_replay_alpha if config.priority_replay else None
        count, self._is_shared = shards_of(config)
        if self._is_shared and config.hindsight:
            raise UserError("hindsight needs whole episodes in one shard. Leave out Collectors.num_shards and listen.")
        size = algorithm.env.batch_size, config.replay_buffer_length
        kind = BlockBuffer if self._is_shared else ReplayBuffer
        self.buffers = [self._new_buffer(*size, exponent, kind) for _ in range(count)]
        self.buffer = self.buffers[0]
        # For each collector that has sent steps: those that its next block repeats, if shards are shared.
        self._tails: dict[int, list[Experience]] = {}

    @property
    def size(self) -> int:
        """The most steps that they keep together."""
        return sum(buffer.capacity * buffer.num_envs for buffer in self.buffers)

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
                # After a gap, no frame stack or recurrent state may reach back to the steps before it.
                step_type = part.step_type.clone()
                step_type[0].masked_fill_(part.is_mid()[0], StepType.FIRST)
                part, self._tails[rank] = part._replace(step_type=step_type), []
            if self._is_shared:
                self._add_block(rank, part, priorities)
            else:
                self.buffers[rank].add(part, priorities)

    def _add_block(self, rank: int, part: Experience, priorities: Tensor | None) -> None:
        buffer, block = min(self.buffers, key=lambda each: each.position), tensors.concat([*self._tails[rank], part], 0)
        buffer.add_block(block, (length := len(block.step_type)) - len(part.step_type), priorities)
        self._tails[rank] = [select_rows(block, slice(max(0, length - buffer.overlap), None))]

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
    steps = tensors.concat([each._replace(batch_info=()) for each in batches], 1)
    return steps._replace(batch_info=tensors.concat([each.batch_info for each in batches], 0))


class Episodes(Store):
    """The episodes at ``path``, sampled uniformly. Their sequences have ``env_ids`` of -1, and a weight of 1.

    Every episode is read once at the start, so that a bad one is refused then.
    """

    def __init__(self, path: str, algorithm: Trainable, config: TrainerConfig, window: Window) -> None:
        super().__init__(algorithm, config, window)
        env = algorithm.env
        step_specs = env.observation_spec(), env.action_spec(), env.reward_spec()
        read, self._count = episode_reader(path, step_specs, info_keys_of(algorithm))
        self._read = lambda index: self._transformer.as_stored(read(index))
        step_bytes = sum(leaf[0].nbytes for leaf in nest.flatten(self._read(0)))
        limit = config.dataset_buffer_length or int(SHARE_OF_MEMORY * memory_of(self._device) / step_bytes)
        length, held = 0, list[Experience]()
        #: That of each episode. A vector reward counts as its sum.
        self.returns = list[float]()
        for index in range(self._count):
            held.append(self._read(index))
            self.returns.append(float(held[-1].reward.double().sum()))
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
        if held:  # Copies of the last step, a LAST, make room for the sequences that train the first and the last.
            times = torch.arange(-before, length + after)
            times = torch.where(times < 0, length, times).clamp(max=length - 1)[:, None]
            self._waiting = [select_rows(tensors.concat(held, 0), times)]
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
        return self._as_recorded(self._draw(self.buffer, count), RECORDED)

    def _store(self, count: int) -> None:
        """Add the next steps. They have no rollout info or state, so they borrow one step's info, and zero state."""
        while count:
            steps = self._waiting.pop() if self._waiting else self._next_episode()
            if len(steps.reward) > count:
                self._waiting, steps = [select_rows(steps, slice(count, None))], select_rows(steps, slice(count))
            length = len(steps.reward)
            index = torch.zeros(length, 1, dtype=torch.int64, device=self._training_device)
            info, state = select_rows((self._example.rollout_info, self._example.state), index)
            self.buffer.add(steps._replace(rollout_info=info, state=nest.map_structure(torch.zeros_like, state)))
            count -= length

    def _next_episode(self) -> Experience:
        """Each pass over the episodes has a new order."""
        self._order = self._order or torch.randperm(self._count).tolist()
        return self._read(self._order.pop())


def weights_of(paths: Paths) -> dict[str, float]:
    """The paths that are read, with their weights."""
    given = paths if isinstance(paths, Mapping) else {paths: 1}
    return {os.path.expanduser(path): weight for path, weight in given.items() if weight}
