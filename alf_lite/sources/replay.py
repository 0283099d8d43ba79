"""The sources that read stored steps: sampled replay, epochs over all of replay, and a dataset."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from alf_lite import context
from alf_lite.compile import markers
from alf_lite.config.parameters import is_built_in
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.data_structures import BatchInfo, Experience, LossInfo, StepType
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops import tensors
from alf_lite.sources.base import BatchSource, Trainable, Unroll, Window
from alf_lite.sources.epochs import Epochs, Minibatch
from alf_lite.sources.stores import Rewrite, Shards, Store, episode_stores, joined
from alf_lite.system import learners


class Sampled(BatchSource):
    """``num_updates_per_train_iter`` batches, in each of which every store fills its number of windows."""

    keeps_steps = True
    stores: dict[Store, int]

    def __init__(self, algorithm: Trainable, config: TrainerConfig, env: Any) -> None:
        super().__init__(algorithm, config, env)
        self.window, self.batch_size = Window.of(config, algorithm), config.mini_batch_size or env.batch_size
        self._trained_rows = self.window.trained(algorithm.device)
        self._rewrites: list[Rewrite] = []
        if hindsight := config.hindsight:
            hindsight.check(env.observation_spec(), env)
            first = algorithm.data_transformer.history_length + self.window.burn_in
            self._rewrites.append(lambda batch, buffer: hindsight.relabel(batch, buffer, env, first))

    def prepare(self, example: Experience) -> None:
        for store in self.stores:
            store.prepare(example)

    @property
    def is_traceable(self) -> bool:
        """Hindsight asks the environment for its rewards."""
        is_ours = is_built_in([self])
        return is_ours and not self._rewrites and all(store.is_traceable for store in self.stores)

    def plans(self) -> Iterable[Nest]:
        updates = self.config.num_updates_per_train_iter
        for store, count in self.stores.items():
            store.refresh(count * updates)
        return (() for _ in range(updates) if self.can_sample)

    def cut(self, plan: Nest) -> Experience:
        return self.algorithm.preprocess_experience(self.sample())

    @property
    def can_sample(self) -> bool:
        return True

    def sample(self) -> Experience:
        batch = joined([store.sample(count) for store, count in self.stores.items() if count])
        batch = next(iter(self.stores)).transformed(batch)
        return batch._replace(valid=self._trained_rows & (batch.step_type != StepType.LAST))


class Replay(Sampled):
    """Windows of the run's own steps, and then those of any demonstrations."""

    def __init__(self, algorithm: Trainable, config: TrainerConfig, env: Any) -> None:
        super().__init__(algorithm, config, env)
        arguments = algorithm, config, self.window, self._rewrites
        shown = round(config.demonstration_share * self.batch_size) if config.demonstrations else 0
        if config.demonstrations and config.demonstration_share and not shown:
            raise UserError(
                f"TrainerConfig.demonstration_share leaves no window of a batch of {self.batch_size} to the "
                "demonstrations. Raise it, or mini_batch_size."
            )
        self.shards = Shards(*arguments)
        self.stores = {self.shards: self.batch_size - shown}
        if config.demonstrations:
            self.stores.update(episode_stores(config.demonstrations, shown, *arguments).items())
        self._steps_added = self._steps_sampled = 0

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
            if self._rewrites:  # A window that relabelling left with nothing to train has more to give next time.
                priorities = torch.where(batch.valid[:, :own].any(0), priorities, priorities.mean())
            self.shards.update_priorities(where, priorities)

    def statistics(self) -> dict[str, Any]:
        """Steps sampled for each step added, since this process started."""
        for buffer in self.shards.buffers:
            buffer.refuse_diverged()
        return {"replay_ratio": self._steps_sampled / max(self._steps_added, 1)}

    def state_dict(self) -> dict[str, Any]:
        return self.shards.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.shards.load_state_dict(state)


class Dataset(Sampled):
    """Windows of ``TrainerConfig.dataset`` alone. A new run first fits its normalisers to all of it."""

    def __init__(self, algorithm: Trainable, config: TrainerConfig, env: Any) -> None:
        super().__init__(algorithm, config, env)
        arguments = algorithm, config, self.window, self._rewrites
        self._episodes = episode_stores(config.dataset or "", self.batch_size, *arguments)
        self.stores = {store: count for store, count in self._episodes.items()}

    def add(self, unroll: Unroll) -> None:
        """The unroll has no step, and only shows the fields that the algorithm stores."""
        self.prepare(unroll.raw)
        if context.current().iteration == 0 and self.algorithm.data_transformer.learns:
            for piece in (piece for store in self._episodes for piece in store.recorded()):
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
