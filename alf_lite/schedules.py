"""The public names of ``alf_lite.runtime.schedules``."""

from alf_lite.checks.ranges import Schedule
from alf_lite.runtime.schedules import (
    CollectorScheduler,
    ExponentialScheduler,
    LinearScheduler,
    StepScheduler,
    exploration_points,
    value_of,
)

__all__ = [
    "CollectorScheduler",
    "ExponentialScheduler",
    "LinearScheduler",
    "Schedule",
    "StepScheduler",
    "exploration_points",
    "value_of",
]
