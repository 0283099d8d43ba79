"""TensorBoard summaries of the current run. They cost nothing between summary iterations."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from alf_lite import context
from alf_lite.compile import markers
from alf_lite.config.arguments import NonNegative, Size, checking_arguments

Result = TypeVar("Result")

# The writer and the interval of each open ``run_under_record_context``.
_contexts: list[tuple[Any, int]] = []


def enable_summary(flag: bool = True) -> None:
    """Switch summaries on or off, for the current run and a bare algorithm that is built next.

    A trainer switches its own on when it starts.

    Args:
        flag: true is on.
    """
    context.current().summaries_enabled = flag


def should_record_summaries() -> bool:
    """Whether summaries are written in this iteration; use it to skip costly ones."""
    return markers.branch(_is_due, eager=True)


def _is_due() -> bool:
    current = context.current()
    if _contexts:
        return current.iteration % _contexts[-1][1] == 0
    return current.summaries_enabled and current.summary_due and bool(current.config.root_dir)


@checking_arguments
def run_under_record_context(
    func: Callable[..., Result],
    summary_dir: str,
    summary_interval: Size = 1,
    flush_secs: NonNegative = 10,
    summary_max_queue: Size = 10,
) -> Result:
    """Call ``func``, and write the summaries of every ``summary_interval``-th iteration in it to ``summary_dir``.

    Args:
        func: takes no arguments.
        summary_dir: the folder for TensorBoard's files.
        summary_interval: in iterations.
        flush_secs, summary_max_queue: the files are written after so many seconds, or so many summaries.
    """
    from torch.utils.tensorboard import SummaryWriter

    folder = os.path.abspath(os.path.expanduser(summary_dir))
    with SummaryWriter(folder, max_queue=summary_max_queue, flush_secs=flush_secs) as own:
        _contexts.append((own, summary_interval))
        try:
            return func()
        finally:
            _contexts.pop()


def get_global_counter() -> int:
    """The number of ``train_iter`` calls in the current run."""
    return context.current().iteration


def scalar(name: str, data: Any, step: int | None = None) -> None:
    """Record a number, by default against the run's environment steps.

    Args:
        name, data, step: the curve's name, the number, and its place on the x-axis.
    """
    if should_record_summaries():
        value = data.detach() if isinstance(data, torch.Tensor) else data
        run = context.current()
        writer().add_scalar(run.summary_prefix + name, float(value), run.step if step is None else step)


def histogram(name: str, data: Any, step: int | None = None) -> None:
    """Record the distribution of a tensor's finite values.

    Args:
        name, data, step: the chart's name, the tensor, and the place on the x-axis, which is by default the run's step.
    """
    if should_record_summaries():
        values = torch.as_tensor(data).detach().float().flatten()
        run, values = context.current(), values[values.isfinite()]
        if len(values):
            writer().add_histogram(run.summary_prefix + name, values, run.step if step is None else step, bins=30)


@contextlib.contextmanager
def scope(name: str) -> Iterator[None]:
    """Put ``name/`` in front of the summaries recorded in the block.

    Args:
        name: the prefix.
    """
    current = context.current()
    outer, current.summary_prefix = current.summary_prefix, f"{current.summary_prefix}{name}/"
    try:
        yield
    finally:
        current.summary_prefix = outer


def open_writer(folder: str, step: int) -> Any:
    """An event writer that hides whatever an interrupted run logged after ``step``."""
    from torch.utils.tensorboard import SummaryWriter

    # Its thread opens the file by name for each write, wherever the working directory is by then.
    return SummaryWriter(os.path.abspath(folder), purge_step=step + 1, flush_secs=10)


def writer() -> Any:
    """The current run's, which is opened when it is first needed."""
    current = context.current()
    if _contexts:
        return _contexts[-1][0]
    if current.writer is None:
        step = current.step if current.first_step is None else current.first_step
        current.writer = open_writer(os.path.join(str(current.config.root_dir), "train"), step)
    return current.writer


__all__ = ["enable_summary", "get_global_counter", "histogram", "scalar", "scope", "should_record_summaries"]
