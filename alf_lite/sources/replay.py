"""The sources that read stored steps: sampled replay, epochs over all of replay, and a dataset."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from alf_lite import context
from alf_lite.compile import markers
from alf_lite.config.trainer_config import Paths, TrainerConfig
from alf_lite.data_structures import BatchInfo, Experience, LossInfo, StepType
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops import tensors
from alf_lite.sources.base import BatchSource, Trainable, Unroll, Window
from alf_lite.sources.epochs import Epochs, Minibatch
from alf_lite.sources.stores import Episodes, Shards, Store, joined, weights_of
from alf_lite.system import learners

_BATCH_SETTINGS = operator.attrgetter("mini_batch_size", "mini_batch_length", "burn_in_length")


class Sampled(BatchSource):
    """``num_updates_per_train_iter`` batches, in each of which every store fills its number of sequences."""

    keeps_steps = True
    stores: dict[Store, int]

    def __init__(self, algorithm: Trainable, config: TrainerConfig, env: Any, paths: Paths | None) -> None:
        """``paths`` are those of the recorded episodes that it draws on."""
        super().__init__(algorithm, config, env)
        self.window, self._settings = Window.of(config, algorithm), _BATCH_SETTINGS(config)
        self._trained_steps = self.window.trained(algorithm.device)
        if config.hindsight:
            config.hindsight.check(env.observation_spec(), env)
        self._weights = weights_of(paths or {})
        self._episodes = functools.cache(lambda path: Episodes(path, algorithm, config, self.window))

    def prepare(self, example: Experience) -> None:
        for store in self.stores:
            store.prepare(example)

    def plans(self) -> Iterable[Nest]:
        if (settings := _BATCH_SETTINGS(self.config)) != self._settings:
            if settings[1:] != self._settings[1:]:
                raise UserError("replay fixes mini_batch_length and burn_in_length at the start. Set them in the conf.")
            self._settings = settings
            self._divide_batch()
        updates = self.config.num_updates_per_train_iter
        for store, count in self.stores.items():
            store.refresh(count * updates)
        return (() for _ in range(updates) if self.can_sample)

    def cut(self, plan: Nest) -> Experience:
        return self.algorithm.preprocess_experience(self.sample())

    @property
    def can_sample(self) -> bool:
        return True

    def watched_store(self) -> Store:
        return next(iter(self.stores))

    def sample(self) -> Experience:
        batch = joined([store.sample(count) for store, count in self.stores.items() if count])
        batch = next(iter(self.stores)).transformed(batch)
        return batch._replace(valid=self._trained_steps & (batch.step_type != StepType.LAST))

    def _divide_batch(self) -> None:
        """Set ``batch_size``, and each store's part of it."""
        self.batch_size = self.config.mini_batch_size or self.env.batch_size
        self.stores = self._recorded(self.batch_size)

    def _recorded(self, count: int) -> dict[Store, int]:
        """Each path's store, with its part of ``count`` sequences. The largest remainders are rounded up."""
        exact = {path: count * weight / sum(self._weights.values()) for path, weight in self._weights.items()}
        counts = {path: int(share) for path, share in exact.items()}
        for path in sorted(exact, key=lambda path: counts[path] - exact[path])[: count - sum(counts.values())]:
            counts[path] += 1
        for path in (path for path in counts if count and not counts[path]):
            raise UserError(f"{path} would get none of {count} recorded sequences. Raise its weight, or the batch.")
        return {self._episodes(path): own for path, own in counts.items()}


class Replay(Sampled):
    """Sequences of the run's own steps, and then those of any demonstrations."""

    def __init__(self, algorithm: Trainable, config: TrainerConfig, env: Any) -> None:
        super().__init__(algorithm, config, env, config.demonstrations)
        self.shards = Shards(algorithm, config, self.window)
        self._steps_added = self._steps_sampled = 0
        self._divide_batch()

    def _divide_batch(self) -> None:
        self.batch_size = self.config.mini_batch_size or self.env.batch_size
        share = self.config.demonstration_share if self._weights else 0
        if not (shown := round(share * self.batch_size)) and share:
            raise UserError(
                f"TrainerConfig.demonstration_share leaves no sequence of a batch of {self.batch_size} to the "
                "demonstrations. Raise it, or mini_batch_size."
            )
        self.stores = {self.shards: self.batch_size - shown, **self._recorded(shown)}

    def add(self, unroll: Unroll) -> None:
        steps = unroll.executed()
        if not self._steps_added:
            self.prepare(steps)
        self._steps_added += steps.valid.numel()
        self.shards.add(steps, unroll.origins, unroll.lengths)

    def plans(self) -> Iterable[Nest]:
        return super().plans() if _all_can_train(self.shards) else ()

    @property
    def can_sample(self) -> bool:
        """Whether one more batch keeps within ``max_replay_ratio``."""
        limit = self.config.max_replay_ratio
        return not limit or self._steps_sampled + self.batch_size * self.window.length <= limit * self._steps_added

    def sample(self) -> Experience:
        markers.on_host(self._count_a_batch)
        return super().sample()

    def _count_a_batch(self) -> None:
        self._steps_sampled += self.batch_size * self.window.length

    def feedback(self, batch: Experience, loss_info: LossInfo) -> None:
        if self.config.priority_replay and (own := self.stores[self.shards]):
            if not isinstance(loss_info.priority, Tensor) or loss_info.priority.shape != (self.batch_size,):
                raise UserError("priority_replay needs calc_loss to return a priority of shape [B].")
            where = BatchInfo(batch.batch_info.env_ids[:own], batch.batch_info.positions[:own])
            priorities = loss_info.priority[:own]
            if self.config.hindsight:  # A sequence that was left with nothing to train has more to give next time.
                priorities = torch.where(batch.valid[:, :own].any(0), priorities, priorities.mean())
            self.shards.update_priorities(where, priorities)

    def statistics(self) -> dict[str, Any]:
        """Steps sampled for each step added, since this process started."""
        for priorities in filter(None, (buffer.priorities for buffer in self.shards.buffers)):
            priorities.refuse_diverged()
        return {"replay_ratio": self._steps_sampled / max(self._steps_added, 1)}

    def state_dict(self) -> dict[str, Any]:
        return self.shards.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.shards.load_state_dict(state)


class Dataset(Sampled):
    """Sequences of ``TrainerConfig.dataset`` alone. A new run first fits its normalisers to all of it."""

    def __init__(self, algorithm: Trainable, config: TrainerConfig, env: Any) -> None:
        super().__init__(algorithm, config, env, config.dataset)
        self._divide_batch()

    def add(self, unroll: Unroll) -> None:
        """The unroll has no step, and only shows the fields that the algorithm stores."""
        self.prepare(unroll.raw)
        if context.current().iteration == 0 and self.algorithm.data_transformer.learns:
            for piece in (piece for path in self._weights for piece in self._episodes(path).recorded()):
                steps = tensors.map_tensors(lambda leaf: leaf.to(self.algorithm.device), piece)
                self.algorithm.data_transformer.observe(steps._replace(valid=~steps.is_last()))


class WholeBuffer(Epochs):
    """Epochs over all that replay holds."""

    keeps_steps = True

    def __init__(self, algorithm: Trainable, config: TrainerConfig, env: Any) -> None:
        super().__init__(algorithm, config, env)
        # Nothing is sampled, and one transition is enough to train on.
        self.shards = Shards(algorithm, config, Window(0, 1, 1))

    def prepare(self, example: Experience) -> None:
        self.shards.prepare(example)

    def add(self, unroll: Unroll) -> None:
        self.shards.add(unroll.executed(), unroll.origins)

    def plans(self) -> Iterable[Minibatch]:
        if not _all_can_train(self.shards):
            return ()
        batch = self.shards.transformed(self.shards.buffer.everything())
        valid = ~batch.is_last()
        valid[-1].fill_(False)
        return self.plans_over(self.algorithm.preprocess_experience(batch._replace(valid=valid)))

    def state_dict(self) -> dict[str, Any]:
        return self.shards.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.shards.load_state_dict(state)


def _all_can_train(shards: Shards) -> bool:
    return not context.current().warming_up and all(learners.in_force.gather(shards.is_ready))
