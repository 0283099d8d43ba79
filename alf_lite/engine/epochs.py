"""Minibatches that together cover a batch of experience."""

from collections.abc import Iterator

import torch
from torch import Tensor

from alf_lite.data.steps import Experience, StepType
from alf_lite.ops import tensors
from alf_lite.ops.sequences import take_rows


def sliding_windows(experience: Experience, window: int, burn_in: int, bootstrap_rows: int) -> Experience:
    """Every run of ``window`` rows as a column, ordered by its first row and then by environment."""
    batch = tensors.map_tensors(lambda leaf: leaf.unfold(0, window, 1).movedim(-1, 0).flatten(1, 2), experience)
    rows = torch.arange(window, device=batch.valid.device)[:, None]
    return batch._replace(valid=(rows >= burn_in) & (rows < window - bootstrap_rows) & ~batch.is_last())


def minibatches(
    experience: Experience, epochs: int, length: int, size: int, burn_in: int, bootstrap_rows: int
) -> Iterator[Experience]:
    """Shuffled windows, about ``size`` to a minibatch, in which each step is valid once an epoch.

    The last row of ``experience`` only bootstraps. A window is ``burn_in + length + bootstrap_rows`` rows.
    """
    steps, width = len(experience.valid) - 1, experience.valid.shape[1]
    device, length = experience.valid.device, min(length, steps)
    if bootstrap_rows > 1:
        # Windows are padded with copies of the last row, and a multi-step return must stop short of them.
        step_type = experience.step_type.clone()
        step_type[-1] = StepType.LAST
        experience = experience._replace(step_type=step_type)
    starts = torch.arange(0, steps, length, device=device)
    rows = (starts - burn_in).clamp(min=0) + torch.arange(burn_in + length + bootstrap_rows, device=device)[:, None]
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
        if count <= size and batch and not any(leaf._version for leaf in (*taken, batch.valid)):
            yield batch
            continue
        for windows in torch.randperm(count, device=device).tensor_split(-(-count // size)):
            taken = take_rows(leaves, slots.index_select(1, windows))
            batch = build(taken)._replace(valid=valid.index_select(1, windows))
            yield batch
