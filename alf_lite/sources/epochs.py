"""``Epochs``: minibatches that together cover an unroll, several times over."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alf_lite.config.parameters import is_built_in
from alf_lite.data_structures import Experience, StepType
from alf_lite.ops import tensors
from alf_lite.ops.sequences import gathered
from alf_lite.sources.base import BatchSource, Window


class Minibatch(NamedTuple):
    """Some sequences of an unroll, before they are copied out of it.

    ``leaves`` are the unroll's tensors, flattened over time and environments. ``slots`` and ``valid``, which are
    ``[T, sequences]``, give each sequence's indices and loss mask. ``chosen`` lists this minibatch's sequences.
    """

    leaves: list[Tensor]
    slots: Tensor
    valid: Tensor
    chosen: Any = ()


class Epochs(BatchSource):
    """``num_updates_per_train_iter`` passes over each unroll, in each of which every step is valid once."""

    _cut: tuple[Any, Any] = None, None

    def plans(self) -> Iterable[Minibatch]:
        return self.plans_over(self.unroll.experience)

    def plans_over(self, experience: Experience) -> Iterator[Minibatch]:
        config, (length, width) = self.config, experience.valid.shape
        window = Window.of(config, self.algorithm)
        if config.complete_episodes and not config.mini_batch_length:
            window = window._replace(length=length)
        self._build, whole = _sequences_of(experience, window)
        count, size, parts = whole.slots.shape[1], config.mini_batch_size or width, list[Minibatch]()
        for _ in range(config.num_updates_per_train_iter):
            if len(parts) != 1:  # A sole minibatch needs no second shuffle.
                order = torch.randperm(count, device=whole.slots.device)
                parts = [whole._replace(chosen=part) for part in order.tensor_split(-(-count // size))]
            yield from parts

    def cut(self, plan: Minibatch) -> Experience:
        # A sole minibatch is cut once for all epochs, unless a user's code might write into it.
        if plan is not self._cut[0] or not self._is_built_in:
            batch = self._build(gathered(plan.leaves, plan.slots.index_select(1, plan.chosen)))
            self._cut = plan, batch._replace(valid=plan.valid.index_select(1, plan.chosen))
        return self._cut[1]

    @functools.cached_property
    def _is_built_in(self) -> bool:
        return is_built_in(self.algorithm.modules())


def _sequences_of(experience: Experience, window: Window) -> tuple[Callable[[list[Tensor]], Experience], Minibatch]:
    steps, width = len(experience.valid) - 1, experience.valid.shape[1]
    device, length = experience.valid.device, min(window.length, steps)
    if window.bootstrap > 1:
        # Sequences are padded with copies of the last step, and a multi-step return must stop short of them.
        step_type = experience.step_type.clone()
        step_type[-1].fill_(StepType.LAST)
        experience = experience._replace(step_type=step_type)
    starts = torch.arange(0, steps, length, device=device)
    offsets = torch.arange(window._replace(length=length).rows, device=device)[:, None]
    times = (starts - window.burn_in).clamp(min=0) + offsets
    trained = (times >= starts) & (times < (starts + length).clamp(max=steps))
    times = times.clamp(max=steps)

    leaves, build = tensors.take_apart(experience._replace(valid=()))
    slots = (times[..., None] * width + torch.arange(width, device=device)).flatten(1)
    valid = (experience.valid[times] & trained[..., None]).flatten(1)
    return build, Minibatch([leaf.flatten(0, 1) for leaf in leaves], slots, valid)
