"""``ReplayBuffer``: a ring of raw steps for each environment, sampled as ``[T, B]`` sequences."""

import functools
from typing import Any

import torch
from torch import Tensor

from alf_lite import nest, specs
from alf_lite.compile import markers
from alf_lite.data_structures import BatchInfo, Experience, StepType
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops import devices, tensors
from alf_lite.ops.sequences import gathered
from alf_lite.padding import padded_leaves
from alf_lite.replay.priorities import Priorities
from alf_lite.system.machine import check_fits

_REMEDY = "Lower TrainerConfig.replay_buffer_length, or on a GPU set TrainerConfig.replay_device = 'cpu'."


class ReplayBuffer:
    """A *position* counts the time steps ever added, and lies at ``position % capacity`` in the storage.

    Each step is stored once: its successor is the next one, and a frame stack is rebuilt from the ``history`` steps
    that come in front of a sampled sequence. The first steps decide the layout.

    Args:
        num_envs, capacity: the width of what is added, and the time steps that are kept for each environment.
        window, history: the time steps in a sampled sequence, and further ones in front of it.
        priority_exponent: sample sequences in proportion to this power of their priority, not uniformly.
        burn_in, length: the first ``burn_in`` steps of a sequence have no loss, and the next ``length`` have one.
        device: where the steps are kept.
    """

    def __init__(
        self,
        num_envs: int,
        capacity: int,
        window: int,
        history: int = 0,
        device: torch.device | str = "cpu",
        priority_exponent: float | None = None,
        burn_in: int = 0,
        length: int = 1,
    ) -> None:
        if capacity < window + history:
            raise UserError(f"replay_buffer_length is {capacity}, but one sample spans {window + history} steps.")
        self.num_envs, self.capacity, self.window, self.history = num_envs, capacity, window, history
        self.device, self.position = torch.device(device), 0
        #: The steps of a sampled batch that have a loss.
        self.trained = slice(history + burn_in, history + burn_in + length)
        size = capacity * num_envs
        self.priorities = None if priority_exponent is None else Priorities(size, priority_exponent, self.device)
        #: If this is set, steps that were saved with shorter lists and strings than it has are padded as they load.
        self.observation_spec: Nest = ()
        self._offsets = torch.arange(-history, window, device=self.device)[:, None]
        self._storage: list[Tensor] = []
        self._saved: list[Tensor] = []
        self._last_added: Experience | None = None

    @property
    def starts(self) -> range:
        """The positions at which a whole sequence, with its history, can be read."""
        oldest = self.position - self.capacity
        return range(oldest + self.history if oldest > 0 else 0, self.position - self.window + 1)

    @property
    def is_ready(self) -> bool:
        """Whether it has a sequence to draw."""
        return bool(self.starts)

    @property
    def weight(self) -> float:
        """The sum of all sequences' sampling weights."""
        return self.priorities.total if self.priorities else float(len(self.starts) * self.num_envs)

    def slots(self, positions: Tensor, env_ids: Tensor) -> Tensor:
        return env_ids.add(positions % self.capacity, alpha=self.num_envs)

    def add(self, experience: Experience, priorities: Tensor | None = None) -> None:
        """Append ``[T, num_envs]`` steps, and give the newest sequences these ``[N, num_envs]`` priorities."""
        if experience is not self._last_added:  # A rollout may hand over the same tensors each time.
            self.prepare(experience)
            leaves, _ = tensors.take_apart(experience._replace(valid=(), batch_info=()))
            is_here = leaves[0].device == self._storage[0].device
            self._last_added = experience if is_here else None
            self._leaves = [*map(_quick_to_write, leaves if is_here else devices.moved(leaves, self.device))]
        leaves, before = self._leaves, self.starts
        length = len(leaves[0])
        done = max(0, length - self.capacity)
        while done < length:
            start = (self.position + done) % self.capacity
            count = min(length - done, self.capacity - start)
            for ring, leaf in zip(self._rings, leaves, strict=True):
                ring[start : start + count] = leaf if count == length else leaf[done : done + count]
            done += count
        self.position += length
        if self.priorities:
            now = self.starts
            self.priorities.remove(self._slots_in(range(before.start, min(now.start, before.stop))))
            self.priorities.insert(self._slots_in(range(max(before.stop, now.start), now.stop)))
            if priorities is not None and (newest := now[-len(priorities) :]):
                self.priorities.update(self._slots_in(newest), priorities[-len(newest) :].flatten().to(self.device))

    def cut_off_episodes(self) -> None:
        """End the open episodes at the newest step, because what is added next will not follow it."""
        if self._storage and self.position:
            self._storage[0].view(self.capacity, -1)[(self.position - 1) % self.capacity].fill_(StepType.LAST)

    def sample(self, batch_size: int, importance_exponent: float = 1.0) -> Experience:
        """``[history + window, batch_size]`` steps; importance weights are relative to the batch's largest."""
        return with_importance_weights(self.draw(batch_size), self.trained, importance_exponent)

    def draw(self, batch_size: int) -> Experience:
        """The same, with each sequence's sampling weight in the place of its importance weight."""
        if self.priorities is None:
            picks = markers.on_host(functools.partial(self._pick, batch_size))
            return self.windows(BatchInfo(picks % self.num_envs, picks // self.num_envs))
        first = markers.on_host(self._first_start)
        slots, weights = self.priorities.sample(batch_size)
        positions = first + (slots // self.num_envs - first) % self.capacity
        return self.windows(BatchInfo(slots % self.num_envs, positions, weights))

    def _first_start(self) -> int:
        if not (starts := self.starts):
            raise UserError(f"the replay buffer has {self.position} steps, but one sample needs {self.window}.")
        return starts.start

    def _pick(self, count: int) -> Tensor:
        low, high = self._first_start() * self.num_envs, self.starts.stop * self.num_envs
        return torch.randint(low, high, (count,), device=self.device)

    def windows(self, where: BatchInfo) -> Experience:
        """The sequences that start at these positions, with their history."""
        positions = where.positions + self._offsets
        batch = self._read(positions.clamp_(min=0) if self.history else positions, where.env_ids)
        return batch._replace(batch_info=where)

    def everything(self) -> Experience:
        """All steps in order, with ``history`` steps in front."""
        return self._read(*self._newest(self.capacity, self.num_envs))

    def newest(self, length: int, width: int) -> Experience:
        """At most so many of the last time steps of the first environments, with ``history`` steps in front."""
        return self._read(*self._newest(length, width))

    def _newest(self, length: int, width: int) -> tuple[Tensor, Tensor]:
        start = max(self.starts.start, self.position - length) - self.history
        positions = torch.arange(start, self.position, device=self.device).clamp(min=0)
        return positions[:, None], torch.arange(min(width, self.num_envs), device=self.device)

    def update_priorities(self, where: BatchInfo, priorities: Tensor) -> None:
        if self.priorities:
            slots = self.slots(where.positions, where.env_ids)
            self.priorities.update(slots.to(self.device), priorities.to(self.device))

    def state_dict(self) -> dict[str, Any]:
        filled = min(self.position, self.capacity) * self.num_envs
        # Saving a slice would write all the storage behind it. The copy is on the host, where there is more room.
        leaves = self._saved or [
            leaf if filled == len(leaf) else leaf[:filled].to("cpu", copy=True) for leaf in self._storage
        ]
        state = {"num_envs": self.num_envs, "capacity": self.capacity, "position": self.position, "leaves": leaves}
        return {**state, "priorities": self.priorities.state_dict()} if self.priorities else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "excluded" in state:
            raise UserError("several collectors shared the saved replay buffer. Set Collectors.num_shards again.")
        if (state["num_envs"], state["capacity"]) != (self.num_envs, self.capacity):
            raise UserError(
                f"the saved replay buffer has {state['num_envs']} environments of {state['capacity']} steps, not "
                f"{self.num_envs} of {self.capacity}. Restore those settings, or start a new run."
            )
        self.position, self._saved = state["position"], state["leaves"]
        if self._storage:
            self._take_saved()
        if self.priorities:
            self.priorities.restore(state.get("priorities"), self._slots_in(self.starts))

    def prepare(self, example: Experience) -> None:
        """Allocate for steps like these, and take in what was loaded."""
        if self._storage:
            return
        leaves, self._build = tensors.take_apart(example._replace(valid=(), batch_info=()))
        size = self.capacity * self.num_envs
        check_buffer_fits(size, step_bytes := sum(leaf[0, 0].nbytes for leaf in leaves), self.device)
        try:
            empty = functools.partial(torch.empty, device=self.device)
            self._storage = [empty((size, *leaf.shape[2:]), dtype=leaf.dtype) for leaf in leaves]
        except RuntimeError as error:  # A limit on the process, or another process, can leave less than there is.
            if "memory" not in str(error):
                raise
            needs = f"the replay buffer needs {size * step_bytes / 1e9:,.1f} GB"
            raise UserError(f"{needs}, more than this process can get on {self.device}. {_REMEDY}") from None
        self._view_rings()
        #: The storage itself, with leaves of ``[capacity * num_envs, ...]``, addressed by ``slots``.
        self.stored: Experience = self._build(self._storage)
        self._take_saved()

    def _view_rings(self) -> None:
        self._rings = [_quick_to_write(leaf.unflatten(0, (self.capacity, self.num_envs))) for leaf in self._storage]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Copying parts a NumPy view from its tensor, so a copy makes its own views."""
        vars(self).update(state, _last_added=None)
        self._view_rings()

    def _take_saved(self) -> None:
        saved, self._saved = self._saved, []
        if not saved:
            return
        spec = dict(nest.flatten_with_paths(self.observation_spec, "observation"))
        stored = dict(nest.flatten_with_paths(self.stored.observation, "observation"))
        paddings = {id(stored[path]): specs.padding_of(spec[path]) for path in padded_leaves(self.observation_spec)}

        def fits(leaf: Tensor, filled: Tensor) -> bool:
            if id(leaf) in paddings:
                return (
                    filled.ndim == leaf.ndim and filled.shape[1] <= leaf.shape[1] and filled.shape[2:] == leaf.shape[2:]
                )
            return filled.shape[1:] == leaf.shape[1:]

        if len(saved) != len(self._storage) or not all(map(fits, self._storage, saved)):
            raise UserError("the saved replay buffer holds other fields than this conf stores. Restore the old conf.")
        for leaf, filled in zip(self._storage, saved, strict=True):
            if filled.shape[1:] != leaf.shape[1:]:
                leaf[: len(filled)] = paddings[id(leaf)]
            leaf[tuple(map(slice, filled.shape))] = filled

    def _read(self, positions: Tensor, env_ids: Tensor) -> Experience:
        return self._build(gathered(self._storage, self.slots(positions, env_ids)))

    def _slots_in(self, positions: range) -> Tensor:
        times = torch.arange(positions.start, max(positions.start, positions.stop), device=self.device)
        return self.slots(times[:, None], torch.arange(self.num_envs, device=self.device)).flatten()


def _quick_to_write(leaf: Tensor) -> Any:
    """A view through NumPy where there can be one, since it copies a few numbers several times faster."""
    return leaf.numpy(force=True) if leaf.is_cpu and leaf.dtype != torch.bfloat16 else leaf.detach()


def with_importance_weights(drawn: Experience, trained: slice, exponent: float) -> Experience:
    """Turn the sampling weights of drawn sequences, which may come from several buffers, into importance weights."""
    weights = drawn.batch_info.importance_weights
    if not isinstance(weights, Tensor):
        return drawn
    # A sequence with only LAST steps to train has a tiny priority, which must not set the scale.
    least = torch.where((drawn.step_type[trained] == StepType.LAST).all(0), weights.max(), weights).min()
    importance = (least / weights).clamp(max=1) ** exponent
    return drawn._replace(batch_info=drawn.batch_info._replace(importance_weights=importance.float()))


def check_buffer_fits(steps: int, step_bytes: int, device: torch.device) -> None:
    check_fits("the replay buffer", steps, step_bytes, device, _REMEDY)


class BlockBuffer(ReplayBuffer):
    """Steps arrive in blocks that do not follow each other. A sequence that would span two has a weight of 0.

    A block opens with the steps that came before it from the same collector, so that no sequence is lost.
    """

    priorities: Priorities

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_uniform = self.priorities is None
        self.priorities = self.priorities or Priorities(self.capacity * self.num_envs, 0.0, self.device)

    @property
    def overlap(self) -> int:
        """How many of a collector's last steps its next block repeats."""
        return self.history + self.window - 1

    @property
    def is_ready(self) -> bool:
        return self.weight > 0

    def newest(self, length: int, width: int) -> Experience:
        """An episode counts as truncated where its block ends."""
        steps, ends = super().newest(length, width), self.priorities.weights[self.slots(*self._newest(length, width))]
        return steps._replace(step_type=steps.step_type.masked_fill(ends == 0, StepType.LAST))

    def add_block(self, block: Experience, repeated: int, priorities: Tensor | None) -> None:
        """The first ``repeated`` steps ended an earlier block, which has the sequences that lie within them."""
        spanning, own = self.starts.stop, self.position + max(0, repeated + 1 - self.window)
        self.add(block, priorities)
        self.priorities.remove(self._slots_in(range(max(spanning, self.starts.start), min(own, self.starts.stop))))

    def draw(self, batch_size: int) -> Experience:
        batch = super().draw(batch_size)
        return batch._replace(batch_info=BatchInfo(*batch.batch_info[:2])) if self._is_uniform else batch

    def state_dict(self) -> dict[str, Any]:
        state = {**super().state_dict(), "span": [self.history, self.window], "excluded": self.priorities.weights == 0}
        return {name: part for name, part in state.items() if not (self._is_uniform and name == "priorities")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = {name: part for name, part in state.items() if not (self._is_uniform and name == "priorities")}
        if state.pop("span", span := [self.history, self.window]) != span:
            raise UserError("the saved replay buffer was filled for sequences of another length. Restore the old conf.")
        excluded = state.pop("excluded", None)
        super().load_state_dict(state)
        if excluded is not None:
            self.priorities.remove(excluded.to(self.device).nonzero().flatten())
