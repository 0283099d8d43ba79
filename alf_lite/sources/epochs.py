"""``Epochs``: minibatches that together cover an unroll, several times over."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alf_lite.config.parameters import is_built_in
from alf_lite.data_structures import Experience, StepType
from alf_lite.nest import Nest
from alf_lite.ops import tensors
from alf_lite.ops.sequences import take_rows
from alf_lite.sources.base import BatchSource, Window


class Minibatch(NamedTuple):
    """Some windows of an unroll, before they are copied out of it.

    ``leaves`` are the unroll's tensors, flattened over time and environments. ``slots`` and ``valid``, which are
    ``[rows, windows]``, give each window's indices and loss mask. ``chosen`` lists this minibatch's windows.
    """

    leaves: list[Tensor]
    slots: Tensor
    valid: Tensor
    chosen: Any = ()

    def taken(self, build: Callable[[list[Tensor]], Experience]) -> Experience:
        batch = build(take_rows(self.leaves, self.slots.index_select(1, self.chosen)))
        return batch._replace(valid=self.valid.index_select(1, self.chosen))


class Epochs(BatchSource):
    """``num_updates_per_train_iter`` passes over each unroll, in each of which every step is valid once."""

    _cut: tuple[Any, Any] = None, None

    @property
    def is_traceable(self) -> bool:
        return is_built_in([self])

    def plans(self) -> Iterable[Minibatch]:
        return self.plans_over(self.unroll.experience)

    def plans_over(self, experience: Experience) -> Iterable[Minibatch]:
        config, (rows, width) = self.config, experience.valid.shape
        window = Window.of(config, self.algorithm)
        if config.complete_episodes and not config.mini_batch_length:
            window = window._replace(length=rows)
        self._build, whole = _windows_of(experience, window)
        return _shuffled(whole, config.num_updates_per_train_iter, config.mini_batch_size or width)

    def cut(self, plan: Nest) -> Experience:
        if plan is not self._cut[0]:  # A sole minibatch is cut once for all epochs.
            self._cut = plan, plan.taken(self._build)
        return self._cut[1]


def _windows_of(experience: Experience, window: Window) -> tuple[Callable[[list[Tensor]], Experience], Minibatch]:
    steps, width = len(experience.valid) - 1, experience.valid.shape[1]
    device, length = experience.valid.device, min(window.length, steps)
    if window.bootstrap > 1:
        # Windows are padded with copies of the last row, and a multi-step return must stop short of them.
        step_type = experience.step_type.clone()
        step_type[-1].fill_(StepType.LAST)
        experience = experience._replace(step_type=step_type)
    starts = torch.arange(0, steps, length, device=device)
    offsets = torch.arange(window._replace(length=length).rows, device=device)[:, None]
    rows = (starts - window.burn_in).clamp(min=0) + offsets
    trained = (rows >= starts) & (rows < (starts + length).clamp(max=steps))
    rows = rows.clamp(max=steps)

    leaves, build = tensors.take_apart(experience._replace(valid=()))
    leaves = [leaf.flatten(0, 1) for leaf in leaves]
    slots = (rows[..., None] * width + torch.arange(width, device=device)).flatten(1)
    valid = (experience.valid[rows] & trained[..., None]).flatten(1)
    return build, Minibatch(leaves, slots, valid)


def _shuffled(whole: Minibatch, epochs: int, size: int) -> Iterator[Minibatch]:
    count, parts = whole.slots.shape[1], list[Minibatch]()
    for _ in range(epochs):
        if len(parts) != 1:  # A sole minibatch needs no second shuffle.
            order = torch.randperm(count, device=whole.slots.device)
            parts = [whole._replace(chosen=part) for part in order.tensor_split(-(-count // size))]
        yield from parts
