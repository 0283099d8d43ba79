"""``BatchSource``, the unrolls that it takes in, and the layout of the sequences that it hands out."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.data_structures import Experience, LossInfo
from alf_lite.nest import Nest
from alf_lite.ops.sequences import select_rows
from alf_lite.transformers.base import SequentialDataTransformer


class Origin(NamedTuple):
    """The collector that some of an unroll's columns came from, and whether they follow its last ones.

    ``priorities``, ``[N, B]``, are for the newest replay sequences that end in those columns.
    """

    rank: int = 0
    continues: bool = True
    priorities: Tensor | None = None


class Unroll(NamedTuple):
    """``length`` steps of its own, and one more if it was collected to bootstrap.

    ``raw`` is as the environment gave it, and ``experience`` as the algorithm saw it. ``train_info`` is
    ``experience.rollout_info`` with its graph, where one was recorded. ``origins`` share the columns equally. Where
    they took different numbers of steps, ``lengths`` has each one's, and its further steps only fill the unroll up.
    """

    raw: Experience
    experience: Experience
    length: int
    train_info: Nest = None
    origins: tuple[Origin, ...] = (Origin(),)
    lengths: tuple[int, ...] = ()

    def executed(self) -> Experience:
        """The raw steps, without the one that opens the next unroll."""
        return self.raw if self.raw.valid.shape[0] == self.length else select_rows(self.raw, slice(self.length))


class Window(NamedTuple):
    """A sequence's time steps: ``burn_in`` that warm the state up, ``length`` to train, and ``bootstrap`` more."""

    burn_in: int
    length: int
    bootstrap: int

    @classmethod
    def of(cls, config: TrainerConfig, algorithm: "Trainable") -> "Window":
        return cls(config.burn_in_length, config.mini_batch_length or config.unroll_length, algorithm.bootstrap_rows)

    @property
    def rows(self) -> int:
        return sum(self)

    def trained(self, device: torch.device) -> Tensor:
        """A ``[T, 1]`` mask of the time steps that have a loss."""
        times = torch.arange(self.rows, device=device)[:, None]
        return (times >= self.burn_in) & (times < self.burn_in + self.length)


class Trainable(Protocol):
    """What the sources see of an ``Algorithm``."""

    name: str
    env: Any
    bootstrap_rows: int
    env_info_keys: Sequence[str]
    train_state_spec: Nest
    data_transformer: SequentialDataTransformer

    @property
    def device(self) -> torch.device: ...
    def modules(self) -> Iterable[torch.nn.Module]: ...
    def is_on_policy(self) -> bool: ...
    def batch_sources(self) -> Sequence[Any]: ...
    def preprocess_experience(self, experience: Experience) -> Experience: ...
    def observe_recorded(self, episodes: Iterable[Experience]) -> None: ...


def info_keys_of(algorithm: Trainable) -> list[str]:
    """The keys of ``env_info`` that its experience holds: its own, and its transformers'."""
    return [*dict.fromkeys([*algorithm.env_info_keys, *algorithm.data_transformer.env_info_keys])]


class BatchSource:
    """In each iteration, the loop calls ``add``, trains on each of the ``batches``, and gives ``feedback`` on each.

    This base class is the on-policy source: its one batch is the unroll. Name a subclass as
    ``TrainerConfig.batch_source``, or among an algorithm's ``batch_sources()``.

    Args:
        algorithm, config, env: the ``Algorithm`` that trains, the run's ``TrainerConfig``, and its environment.
    """

    #: False: an unroll arrives preprocessed, with a last step that only bootstraps. True: it has no such step, the
    #: source calls ``preprocess_experience`` on what it hands out, and checkpoints hold its ``state_dict``.
    keeps_steps = False
    #: Whether the coming iteration trains on recorded episodes alone. Its unroll then has a length of 0.
    takes_no_steps = False

    def __init__(self, algorithm: Trainable, config: TrainerConfig, env: Any) -> None:
        self.algorithm, self.config, self.env = algorithm, config, env

    def prepare(self, example: Experience) -> None:
        """Before a resumed run trains: refuse restored steps that have other fields than these raw ones."""

    def add(self, unroll: Unroll) -> None:
        """Take in what was just collected."""
        self.unroll = unroll

    def batches(self) -> Iterable[Experience]:
        """This iteration's ``[T, B]`` batches, with ``valid`` set. Override this, or else ``plans`` and ``cut``."""
        return map(self.cut, self.plans())

    def plans(self) -> Iterable[Nest]:
        """For each of this iteration's batches, the tensors that it is cut from; by default the batch itself."""
        return [self.unroll.experience]

    def cut(self, plan: Nest) -> Experience:
        """The batch of one of the ``plans``."""
        return plan

    def feedback(self, batch: Experience, loss_info: LossInfo) -> None:
        """Write back what an update found, such as priorities."""

    def watched_store(self) -> Any:
        """The ``Store`` whose newest steps the vital signs are measured on. Without one, they use the unroll."""
        return None

    def statistics(self) -> dict[str, Any]:
        """Further entries for ``metrics.jsonl``."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore ``state_dict``."""
