"""``LearnerGroup``: the processes that train one model together, each on its own batches."""

import atexit
import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from alf_lite.errors import UserError, WorkerError


class Share(NamedTuple):
    """Which of a run's batches of environments a process steps, counted over all learners and collectors."""

    rank: int = 0
    size: int = 1


def started_by_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


class LearnerGroup:
    """All that ``torchrun`` started if ``data_parallel``, else this process alone.

    Every learner must make the same calls in the same order.
    """

    def __init__(self, data_parallel: bool = False, device: str = "auto") -> None:
        if data_parallel and not distributed.is_initialized():
            if "WORLD_SIZE" not in os.environ:
                raise UserError("TrainerConfig.data_parallel needs processes that torchrun has started.")
            if uses_cuda := device.startswith(("auto", "cuda")) and torch.cuda.is_available():
                ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
                if ranks > gpus:
                    raise UserError(
                        f"torchrun has started {ranks} learners here, but each needs a GPU, and there are {gpus}. "
                        "Lower --nproc_per_node, or set TrainerConfig.device = 'cpu'."
                    )
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
            distributed.init_process_group("cpu:gloo,cuda:nccl" if uses_cuda else "gloo")
        self.rank, self.size = (distributed.get_rank(), distributed.get_world_size()) if data_parallel else (0, 1)

    def total(self, values: Tensor) -> Tensor:
        """The sum over all learners; with several, it has no gradient."""
        if self.size > 1:
            values = values.detach().clone()
            with _reporting_stopped_learners():
                distributed.all_reduce(values, group=_own_group(distributed.group.WORLD))
        return values

    def gather(self, value: Any) -> list[Any]:
        """Every learner's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            with _reporting_stopped_learners():
                distributed.all_gather_object(values, value, group=_own_group(distributed.group.WORLD))
        return values

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """One exchange for all of them. A parameter keeps ``None`` only if no learner has its gradient."""
        if self.size > 1 and parameters:
            parts = [(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in parameters]
            present = parts[0].new_tensor([each.grad is not None for each in parameters])
            together = self.total(torch.cat([*parts, present])) / self.size
            *means, present = together.split([*map(len, parts), len(parts)])
            for parameter, mean, used in zip(parameters, means, present.tolist(), strict=True):
                parameter.grad = mean.view_as(parameter).to(parameter.dtype) if used else None


#: The learners that the functions below, and the optimizers, work with. The current run sets this.
in_force = LearnerGroup()


def batch_mean(values: Tensor, valid: Tensor) -> Tensor:
    """The mean of ``values``, over the valid time steps of all learners' batches.

    Each learner gets the same number, and a gradient whose average over learners is that mean's.

    Args:
        values: ``[T, B]``, which may lack the last time steps.
        valid: ``[T, B]`` booleans, true for the time steps that count.
    """
    learners, valid = in_force, valid[: values.shape[0]]
    own, count = torch.where(valid, values, 0).sum(), valid.sum()
    if learners.size > 1:
        total, count = learners.total(torch.stack([own, count]))
        own = total + (own - own.detach()) * learners.size
    return own / count.clamp(min=1)


def mean_over_learners(values: Tensor) -> Tensor:
    """The mean of every learner's ``values``, such as a gradient; with several learners, it has no gradient.

    Args:
        values: this learner's tensor, of the same shape as the others'.
    """
    return in_force.total(values) / in_force.size


@functools.cache
def _own_group(default: Any) -> Any:
    """A group's threads end with its last reference, and modules of torch keep the default group for good."""
    if distributed.get_backend(default) == "gloo":  # After an error, leaving NCCL can wait for the others for ever.
        atexit.register(_leave_the_group)
    return distributed.new_group()


def _leave_the_group() -> None:
    """Gloo's threads abort the process if they release their last tensors while the interpreter ends."""
    if distributed.is_initialized():
        distributed.destroy_process_group()
    _own_group.cache_clear()


@contextlib.contextmanager
def _reporting_stopped_learners() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerError(f"another learner has stopped ({str(error).splitlines()[0]}).") from None
