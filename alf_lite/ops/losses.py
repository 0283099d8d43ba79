"""Per-step losses, and the masked statistics that reduce them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from alf_lite.data_structures import Experience, LossInfo
from alf_lite.errors import UserError
from alf_lite.system.learners import batch_mean

__all__ = ["clipped_surrogate_loss", "masked_mean", "project_onto_support", "standardize", "td_loss"]


def clipped_surrogate_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """PPO's ``-min(ratio * A, clamp(ratio, 1 - clip, 1 + clip) * A)``.

    Args:
        ratio: each action's probability now, over its probability when it was taken.
        advantage, clip: ``A``, of the ratio's shape, and the clip range.
    """
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def td_loss(errors: Tensor, kind: str) -> Tensor:
    """``e^2`` for each error. Beyond ±1, ``"huber"`` goes on in a straight line, as ``2 |e| - 1``.

    That is twice Huber's function, so the two kinds agree on small errors, and a loss's weight suits both.

    Args:
        errors, kind: predictions less their targets, and ``"squared"`` or ``"huber"``.
    """
    if kind == "huber":
        return 2 * smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none")
    if kind != "squared":
        raise UserError(f"a TD loss is 'squared' or 'huber', not {kind!r}.")
    return errors.square()


def project_onto_support(values: Tensor, probabilities: Tensor, support: Tensor) -> Tensor:
    """C51's projection: share each ``[..., N]`` atom between its two neighbours on an even ``support``.

    Args:
        values, probabilities: where each atom lies, and its weight.
        support: evenly spaced returns, in rising order.
    """
    position = ((values - support[0]) / (support[1] - support[0])).clamp(0, len(support) - 1)
    below = position.floor().clamp(max=len(support) - 2)
    upper_share = position - below
    projected = torch.zeros_like(probabilities).scatter_add(-1, below.long(), probabilities * (1 - upper_share))
    return projected.scatter_add(-1, below.long() + 1, probabilities * upper_share)


def quantile_huber_loss(quantiles: Tensor, samples: Tensor) -> Tensor:
    """The mean of ``|tau - [u < 0]| * huber(u)``, with ``u = sample - quantile``, over both last dimensions.

    Of ``N`` quantiles, the ``i``-th has ``tau = (i + 0.5) / N``.
    """
    levels = (torch.arange(quantiles.shape[-1], device=quantiles.device) + 0.5) / quantiles.shape[-1]
    errors = samples[..., None, :] - quantiles[..., None]
    clipped = errors.detach().clamp(-1, 1)
    weights = torch.where(clipped < 0, 1 - levels[:, None], levels[:, None])
    return (weights * clipped * (errors - 0.5 * clipped)).mean((-2, -1))


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """The mean of ``values``, where ``valid``; 0 if nothing is.

    Args:
        values, valid: ``[T, B]``, and which of them count. ``values`` may lack the last time steps.
    """
    valid = valid[: len(values)]
    return torch.where(valid, values, 0).sum() / valid.sum().clamp(min=1)


def standardize(values: Tensor, valid: Tensor) -> Tensor:
    """Shift and scale ``values`` to mean 0 and standard deviation 1 over the valid entries of all learners.

    Args:
        values, valid: ``[T, B]``, and which of them count. ``values`` may lack the last time steps.
    """
    centered = values - batch_mean(values, valid)
    return centered / (batch_mean(centered.square(), valid).sqrt() + 1e-8)


def sequence_priorities(experience: Experience, errors: Tensor) -> Any:
    """Each sequence's mean absolute error over its valid steps, if replay is prioritised."""
    if not isinstance(getattr(experience.batch_info, "importance_weights", ()), Tensor):
        return ()
    valid = experience.valid[: len(errors)]
    return torch.where(valid, errors.detach().abs(), 0).sum(0) / valid.sum(0).clamp(min=1)


def reduce_losses(
    experience: Experience, loss_info: LossInfo, bootstrap_rows: int = 1, mean: Callable[..., Tensor] = batch_mean
) -> dict[str, Tensor | None]:
    """Each loss, weighted by any importance weights and averaged over the valid steps.

    A loss with no name is ``loss``, and ``scalar_loss`` keeps that name. One given as ``()`` is ``None``.
    """
    length, width = experience.valid.shape
    shapes = {(length - missing, width) for missing in (0, 1, bootstrap_rows)}
    weights = getattr(experience.batch_info, "importance_weights", ())
    losses: dict[str, Tensor | None] = {}
    for name, loss in (loss_info.loss if isinstance(loss_info.loss, dict) else {"loss": loss_info.loss}).items():
        if isinstance(loss, tuple) and not loss:
            losses[name] = None
        elif isinstance(loss, Tensor) and loss.shape in shapes:
            losses[name] = mean(loss * weights if isinstance(weights, Tensor) else loss, experience.valid)
        else:
            found = f"of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"as a {type(loss).__name__}"
            raise UserError(
                f"calc_loss returned {name!r} {found}; it must be unreduced, {(length, width)} or "
                f"{(length - 1, width)}. A single number goes in scalar_loss."
            )
    if isinstance(loss_info.scalar_loss, Tensor):
        losses["scalar_loss"] = loss_info.scalar_loss.reshape(())
    return losses
