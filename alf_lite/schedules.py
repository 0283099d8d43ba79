"""Schedules: values that follow the current run, and so resume with it. Any function of no arguments is one too."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch

from alf_lite import context
from alf_lite.compile import markers
from alf_lite.config.arguments import Kind, NonNegative, Positive, Schedule, configurable, one_of

_CLOCKS = {"percent": "progress", "env_steps": "env_steps", "iterations": "iteration"}
_Clock = Annotated[str, one_of(*_CLOCKS)]
_RISING = Kind(
    "a list of (time, value) pairs with rising times",
    lambda points: len(points) and all(a[0] < b[0] for a, b in itertools.pairwise(points)),
)
_Points = Annotated[Sequence[tuple[float, float]], _RISING]


def value_of(schedule: Schedule) -> Any:
    """The present value of a number or schedule: a float or, for a schedule in compiled code, a tensor.

    Args:
        schedule: a number, or a function of no arguments.
    """
    if not callable(schedule):
        return float(schedule)
    return markers.on_host(functools.partial(_read, schedule))


def _read(schedule: Callable[[], Any]) -> Any:
    """A value that lies on a device stays there, since reading it would wait for that device."""
    value = schedule()
    return value if isinstance(value, torch.Tensor) and not value.is_cpu else float(value)


class _Scheduler:
    def __init__(self, progress_type: str) -> None:
        self.progress_type, self._clock = progress_type, _CLOCKS[progress_type]

    def _now(self) -> float:
        return getattr(context.current(), self._clock)


class _Piecewise(_Scheduler):
    def __init__(self, progress_type: str, schedule: Sequence[tuple[float, float]]) -> None:
        super().__init__(progress_type)
        self.schedule = schedule
        self._times, self._values = (list(column) for column in zip(*schedule, strict=True))

    def extremes(self) -> Sequence[float] | None:
        """The values between which it stays, or ``None`` if that depends on how long the run is."""
        return self._values


@configurable
class LinearScheduler(_Piecewise):
    """Straight lines through ``(time, value)`` points, level beyond both ends.

    Args:
        progress_type: the unit of time: ``'percent'``, from 0 to 1, or ``'env_steps'`` or ``'iterations'``.
        schedule: the points, in order of time.
    """

    def __init__(self, progress_type: _Clock, schedule: _Points) -> None:
        super().__init__(progress_type, schedule)

    def __call__(self) -> float:
        # Read at every step, where np.interp would take as long as a small layer.
        times, values, now = self._times, self._values, self._now()
        after = bisect.bisect_right(times, now)
        if not 0 < after < len(times):
            return float(values[-1 if after else 0])
        share = (now - times[after - 1]) / (times[after] - times[after - 1])
        return values[after - 1] + share * (values[after] - values[after - 1])


@configurable
class StepScheduler(_Piecewise):
    """Each ``(time, value)`` holds until its time; the last holds from then on.

    Args:
        progress_type: the unit of time: ``'percent'``, from 0 to 1, or ``'env_steps'`` or ``'iterations'``.
        schedule: the points, in order of time.
    """

    def __init__(self, progress_type: _Clock, schedule: _Points) -> None:
        super().__init__(progress_type, schedule)

    def __call__(self) -> float:
        return self._values[bisect.bisect_right(self._times[:-1], self._now())]


@configurable
class ExponentialScheduler(_Scheduler):
    """``initial_value * decay_rate ** (time / decay_time)``.

    Args:
        progress_type: the unit of time: ``'percent'``, from 0 to 1, or ``'env_steps'`` or ``'iterations'``.
        initial_value, decay_rate, decay_time: the value at the start, and the factor by which it changes in that time.
    """

    def __init__(
        self, progress_type: _Clock, initial_value: float, decay_rate: NonNegative, decay_time: Positive
    ) -> None:
        super().__init__(progress_type)
        self.initial_value, self.decay_rate, self.decay_time = initial_value, decay_rate, decay_time

    def __call__(self) -> float:
        return self.initial_value * self.decay_rate ** (self._now() / self.decay_time)

    def extremes(self) -> Sequence[float] | None:
        if self.progress_type == "percent":
            return self.initial_value, self.initial_value * self.decay_rate ** (1 / self.decay_time)
        return (self.initial_value,) if self.decay_rate <= 1 else None


@configurable
class CollectorScheduler:
    """Ape-X's exploration: collector ``i`` of ``N`` keeps ``epsilon ** (1 + alpha * i / (N - 1))``.

    Args:
        epsilon, alpha: the first collector's value, and how steeply the others' fall.
    """

    def __init__(self, epsilon: NonNegative = 0.4, alpha: NonNegative = 7.0) -> None:
        self.epsilon, self.alpha = epsilon, alpha

    def __call__(self) -> float:
        rank, size = context.current().share
        return self.epsilon ** (1 + self.alpha * (rank % size) / max(size - 1, 1))

    def extremes(self) -> Sequence[float] | None:
        return self.epsilon, self.epsilon ** (1 + self.alpha)


@configurable
def exploration_points(points: _Points) -> _Points:
    """For a schedule of exploration. A run that starts from trained weights keeps only the last point, to act on them.

    Args:
        points: those of a run that starts from nothing.
    """
    config = context.current().config
    return points[-1:] if config.init_from or config.demonstration_updates else points


__all__ = [
    "CollectorScheduler",
    "ExponentialScheduler",
    "LinearScheduler",
    "Schedule",
    "StepScheduler",
    "exploration_points",
    "value_of",
]
