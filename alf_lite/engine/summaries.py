"""The numbers and histograms that describe an iteration."""

import torch

from alf_lite.data import nest
from alf_lite.data.steps import Experience, LossInfo
from alf_lite.engine.protocol import Trainable
from alf_lite.ops.losses import masked_mean
from alf_lite.ops.reducing import reduce_losses
from alf_lite.runtime import summary
from alf_lite.settings.trainer_config import TrainerConfig
from alf_lite.sources.base import Unroll


@torch.no_grad()
def loss_values(batch: Experience, loss_info: LossInfo, bootstrap_rows: int) -> dict[str, float]:
    losses = reduce_losses(batch, loss_info, bootstrap_rows, masked_mean)
    values = {f"loss/{name}": float(loss) for name, loss in losses.items() if loss is not None}
    for path, value in nest.flatten_with_paths(loss_info.extra):
        value = torch.as_tensor(value).float()
        per_step = value.ndim == 2 and value.shape[1] == batch.valid.shape[1] and len(value) <= len(batch.valid)
        values[f"extra/{path or 'value'}"] = float(masked_mean(value, batch.valid) if per_step else value.mean())
    return values


@torch.no_grad()
def summarize(config: TrainerConfig, algorithm: Trainable, unroll: Unroll, losses: dict[str, float]) -> None:
    """Write the losses, and the histograms that the config asks for."""
    steps = unroll.experience
    for name, value in losses.items():
        summary.scalar(name, value)
    if config.summarize_action_distributions:
        for path, action in nest.flatten_with_paths(steps.action, "action"):
            for index, values in enumerate(action.reshape(steps.valid.numel(), -1).T):
                summary.histogram(f"actions/{path}/{index}", values[steps.valid.flatten()])
    if config.debug_summaries:
        summary.histogram("rollout/reward", steps.reward)
    if config.summarize_grads_and_vars:
        for name, parameter in algorithm.named_parameters():
            summary.histogram(f"variables/{name}", parameter)
            if parameter.grad is not None:
                summary.histogram(f"gradients/{name}", parameter.grad)
                summary.scalar(f"gradient_norms/{name}", parameter.grad.norm())
