"""From the losses of a batch's steps to the numbers that optimizers and replay take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data.steps import Experience, LossInfo
from alf_lite.processes.learners import batch_mean


def window_priorities(experience: Experience, errors: Tensor) -> Any:
    """Each window's mean absolute error over its valid rows, if replay is prioritised."""
    if not isinstance(getattr(experience.batch_info, "importance_weights", ()), Tensor):
        return ()
    valid = experience.valid[: len(errors)]
    return torch.where(valid, errors.detach().abs(), 0).sum(0) / valid.sum(0).clamp(min=1)


def reduce_losses(
    experience: Experience,
    loss_info: LossInfo,
    bootstrap_rows: int = 1,
    mean: Callable[[Tensor, Tensor], Tensor] = batch_mean,
) -> dict[str, Tensor | None]:
    """Each loss, weighted by any importance weights and averaged over the valid rows.

    A loss with no name is ``loss``, and ``scalar_loss`` keeps that name. One given as ``()`` is ``None``.
    """
    length, width = experience.valid.shape
    shapes = {(length - rows, width) for rows in (0, 1, bootstrap_rows)}
    weights = getattr(experience.batch_info, "importance_weights", ())
    losses: dict[str, Tensor | None] = {}
    for name, loss in (loss_info.loss if isinstance(loss_info.loss, dict) else {"loss": loss_info.loss}).items():
        if isinstance(loss, tuple) and not loss:
            losses[name] = None
            continue
        if not isinstance(loss, Tensor) or loss.shape not in shapes:
            found = f"of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"as a {type(loss).__name__}"
            raise UserError(
                f"calc_loss returned {name!r} {found}; it must be unreduced, {(length, width)} or "
                f"{(length - 1, width)}. "
                "A single number goes in scalar_loss."
            )
        losses[name] = mean(loss * weights if isinstance(weights, Tensor) else loss, experience.valid)
    if isinstance(loss_info.scalar_loss, Tensor):
        losses["scalar_loss"] = loss_info.scalar_loss.reshape(())
    return losses
