"""``Epochs``: minibatches that together cover an unroll, several times over."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from alf_lite.data.steps import Experience, StepType
from alf_lite.ops import tensors, torch_private
from alf_lite.ops.sequences import take_rows
from alf_lite.sources.base import BatchSource, Window


class Epochs(BatchSource):
    """``num_updates_per_train_iter`` passes over each unroll."""

    def batches(self) -> Iterable[Experience]:
        return self.epochs_over(self.unroll.experience)

    def epochs_over(self, experience: Experience) -> Iterable[Experience]:
        config, (rows, width) = self.config, experience.valid.shape
        window = Window.of(config, self.algorithm)
        if config.complete_episodes and not config.mini_batch_length:
            window = window._replace(length=rows)
        return minibatches(experience, config.num_updates_per_train_iter, window, config.mini_batch_size or width)


def minibatches(experience: Experience, epochs: int, window: Window, size: int) -> Iterator[Experience]:
    """Shuffled windows, about ``size`` to a minibatch, in which each step is valid once an epoch.

    The last row of ``experience`` only bootstraps.
    """
    steps, width = len(experience.valid) - 1, experience.valid.shape[1]
    device, length = experience.valid.device, min(window.length, steps)
    if window.bootstrap > 1:
        # Windows are padded with copies of the last row, and a multi-step return must stop short of them.
        step_type = experience.step_type.clone()
        step_type[-1] = StepType.LAST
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
    count = slots.shape[1]
    taken: list[Tensor] = []
    batch: Experience | None = None
    for _ in range(epochs):
        # A sole minibatch needs no shuffle, so it serves again, unless the algorithm wrote into it.
        if count <= size and batch and not any(map(torch_private.was_written_to, (*taken, batch.valid))):
            yield batch
            continue
        for windows in torch.randperm(count, device=device).tensor_split(-(-count // size)):
            taken = take_rows(leaves, slots.index_select(1, windows))
            batch = build(taken)._replace(valid=valid.index_select(1, windows))
            yield batch
