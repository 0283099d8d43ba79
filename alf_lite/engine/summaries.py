"""What the learner writes to TensorBoard on a summary iteration."""

import torch

from alf_lite.data import nest
from alf_lite.data.steps import Experience, LossInfo
from alf_lite.engine.protocol import Trainable
from alf_lite.engine.reduction import reduce_losses
from alf_lite.ops.losses import masked_mean
from alf_lite.runtime import summary
from alf_lite.settings.trainer_config import TrainerConfig


def summarize_unroll(config: TrainerConfig, experience: Experience) -> None:
    if config.summarize_action_distributions:
        for path, action in nest.flatten_with_paths(experience.action, "action"):
            for index, values in enumerate(action.reshape(experience.valid.numel(), -1).T):
                summary.histogram(f"actions/{path}/{index}", values[experience.valid.flatten()])
    if config.debug_summaries:
        summary.histogram("rollout/reward", experience.reward)


@torch.no_grad()
def summarize_update(config: TrainerConfig, algorithm: Trainable, batch: Experience, loss_info: LossInfo) -> None:
    """The losses, ``extra`` and gradients of an iteration's last update."""
    for name, loss in reduce_losses(batch, loss_info, algorithm.bootstrap_rows, masked_mean).items():
        if loss is not None:
            summary.scalar(f"loss/{name}", loss)
    for path, value in nest.flatten_with_paths(loss_info.extra):
        value = torch.as_tensor(value).float()
        per_step = value.ndim == 2 and value.shape[1] == batch.valid.shape[1] and len(value) <= len(batch.valid)
        summary.scalar(f"extra/{path or 'value'}", masked_mean(value, batch.valid) if per_step else value.mean())
    if config.summarize_grads_and_vars:
        for name, parameter in algorithm.named_parameters():
            summary.histogram(f"variables/{name}", parameter)
            if parameter.grad is not None:
                summary.histogram(f"gradients/{name}", parameter.grad)
                summary.scalar(f"gradient_norms/{name}", parameter.grad.norm())
