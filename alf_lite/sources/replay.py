"""The sources that read stored steps: sampled replay, epochs over all of replay, and a dataset."""

import functools
import itertools
import operator
import statistics
from collections.abc import Iterable, Iterator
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
from alf_lite.ops.sequences import select_rows
from alf_lite.sources.base import BatchSource, Trainable, Unroll, Window
from alf_lite.sources.epochs import Epochs, Minibatch
from alf_lite.sources.stores import Episodes, Shards, Store, joined, weights_of
from alf_lite.sources.successes import Successes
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

    def _start_on_recorded(self, unroll: Unroll) -> None:
        """The unroll has no step, and only shows the fields that the algorithm stores. A new run fits statistics."""
        self.prepare(unroll.raw)
        if context.current().iteration == 0:
            transformer = self.algorithm.data_transformer
            for steps in self._recorded_steps() if transformer.learns else ():
                transformer.observe(steps)
            episodes = (episode for steps in self._recorded_steps() for episode in _episodes_in(steps))
            self.algorithm.observe_recorded(map(transformer.transform_experience, episodes))

    def _recorded_steps(self) -> Iterator[Experience]:
        for piece in (piece for path in self._weights for piece in self._episodes(path).recorded()):
            steps = tensors.map_tensors(lambda leaf: leaf.to(self.algorithm.device), piece)
            yield steps._replace(valid=~steps.is_last())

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
    """Sequences of the run's own steps, and then those of any demonstrations and of its successes."""

    def __init__(self, algorithm: Trainable, config: TrainerConfig, env: Any) -> None:
        super().__init__(algorithm, config, env, config.demonstrations)
        self.shards = Shards(algorithm, config, self.window)
        self._steps_added = self._steps_sampled = 0
        if not self._weights and (config.demonstration_updates or config.successful_return == "auto"):
            name = "demonstration_updates" if config.demonstration_updates else "successful_return = 'auto'"
            raise UserError(f"TrainerConfig.{name} needs TrainerConfig.demonstrations.")
        self.successes, least = None, config.successful_return
        if least is not None:
            returns = [each for path in self._weights for each in self._episodes(path).returns]
            least = statistics.median_low(returns) if isinstance(least, str) else least
            self.successes = Successes(algorithm, config, self.window, least, self.shards.size)
        # Whether only the demonstrations are sampled, and whether there are successes to sample.
        self._phase = False, False
        self._divide_batch()

    @property
    def takes_no_steps(self) -> bool:  # type: ignore[override]
        done = context.current().iteration * self.config.num_updates_per_train_iter
        return done < self.config.demonstration_updates and not context.current().env_steps

    def _divide_batch(self) -> None:
        self.batch_size = self.config.mini_batch_size or self.env.batch_size
        is_early, has_successes = self._phase
        share = self.config.demonstration_share if self._weights or has_successes else 0
        if not (shown := round(share * self.batch_size)) and share:
            raise UserError(
                f"TrainerConfig.demonstration_share leaves no sequence of a batch of {self.batch_size} to the "
                "demonstrations. Raise it, or mini_batch_size."
            )
        own = shown // (1 + bool(self._weights)) * has_successes
        self.stores = {self.shards: self.batch_size - shown, **self._recorded(shown - own)}
        if is_early:
            self.stores = self._recorded(self.batch_size)
        elif self.successes and own:
            self.stores[self.successes] = own

    def prepare(self, example: Experience) -> None:
        for store in filter(None, [self.shards, self.successes, *map(self._episodes, self._weights)]):
            store.prepare(example)

    def add(self, unroll: Unroll) -> None:
        if is_early := self.takes_no_steps:
            self._start_on_recorded(unroll)
        else:
            steps = unroll.executed()
            if not self._steps_added:
                self.prepare(steps)
            self._steps_added += steps.valid.numel()
            self.shards.add(steps, unroll.origins, unroll.lengths)
            if self.successes:
                self.successes.add(steps, unroll.origins, unroll.lengths)
        if (phase := (is_early, bool(self.successes and self.successes.buffer.is_ready))) != self._phase:
            self._phase = phase
            self._divide_batch()

    def plans(self) -> Iterable[Nest]:
        return super().plans() if self._phase[0] or _all_can_train(self.shards) else ()

    @property
    def can_sample(self) -> bool:
        """Whether one more batch keeps within ``max_replay_ratio``."""
        limit = 0 if self._phase[0] else self.config.max_replay_ratio
        return not limit or self._steps_sampled + self.batch_size * self.window.length <= limit * self._steps_added

    def sample(self) -> Experience:
        has_phases = self.successes or self.config.demonstration_updates
        if not (has_phases and markers.branch(lambda: self._phase)[0]):
            markers.on_host(self._count_a_batch)
        return super().sample()

    def _count_a_batch(self) -> None:
        self._steps_sampled += self.batch_size * self.window.length

    def feedback(self, batch: Experience, loss_info: LossInfo) -> None:
        if self.config.priority_replay and (own := self.stores.get(self.shards)):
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
        kept = {"successes": self.successes.count} if self.successes else {}
        return {"replay_ratio": self._steps_sampled / max(self._steps_added, 1), **kept}

    def state_dict(self) -> dict[str, Any]:
        return self.shards.state_dict() | ({"successes": self.successes.state_dict()} if self.successes else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.shards.load_state_dict(state)
        if self.successes and "successes" in state:
            self.successes.load_state_dict(state["successes"])


class Dataset(Sampled):
    """Sequences of ``TrainerConfig.dataset`` alone. A new run first fits its normalisers to all of it."""

    def __init__(self, algorithm: Trainable, config: TrainerConfig, env: Any) -> None:
        super().__init__(algorithm, config, env, config.dataset)
        self._divide_batch()

    def add(self, unroll: Unroll) -> None:
        self._start_on_recorded(unroll)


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


def _episodes_in(steps: Experience) -> Iterator[Experience]:
    ends = (steps.is_last()[:, 0].nonzero().flatten() + 1).tolist()
    return (select_rows(steps, slice(*each)) for each in itertools.pairwise([0, *ends]))
