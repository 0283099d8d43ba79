"""What a setting may be, as part of its annotation: ``gamma: Annotated[float, Range(0, 1)]``."""

import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, Any

#: A number, or a function that gives its present value.
Schedule = float | Callable[[], float]


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from ``low`` to ``high``. It holds for each number of a list, and each value of a schedule.

    ``above`` and ``below`` leave out that end, though a schedule may reach it.

    Args:
        low, high: the ends.
        above, below: leave out the low end, and the high one.
    """

    low: float = -math.inf
    high: float = math.inf
    above: bool = False
    below: bool = False

    def __contains__(self, number: float) -> bool:
        at_an_open_end = (self.above and number == self.low) or (self.below and number == self.high)
        return self.low <= number <= self.high and not at_an_open_end

    def __str__(self) -> str:
        low, high = (f"{each:,}" for each in (self.low, self.high))
        if math.isfinite(self.high - self.low) and not (self.above or self.below):
            return f"from {low} to {high}"
        ends = [f"above {low}" if self.above else f"of at least {low}"] * math.isfinite(self.low)
        return " and ".join(ends + [f"below {high}" if self.below else f"at most {high}"] * math.isfinite(self.high))


@dataclasses.dataclass(frozen=True)
class Kind:
    """The values that pass ``test``, which ``words`` describe after "must be"."""

    words: str
    test: Callable[[Any], Any]


def one_of(*choices: Any) -> Kind:
    return Kind(f"one of {', '.join(map(repr, choices))}", lambda value: value in choices)


def instance_with(method: str, written: str) -> Kind:
    """An object that has this method, such as a conf makes from ``written``; or nothing."""
    return Kind(
        f"made by {written}, with the parentheses",
        lambda value: not value or (hasattr(value, method) and not isinstance(value, type)),
    )


Count = Annotated[int, Range(0)]
Size = Annotated[int, Range(1)]
Share = Annotated[float, Range(0, 1)]
NonNegative = Annotated[float, Range(0)]
Positive = Annotated[float, Range(0, above=True)]
ShareSchedule = Annotated[Schedule, Range(0, 1)]
NonNegativeSchedule = Annotated[Schedule, Range(0)]
PositiveSchedule = Annotated[Schedule, Range(0, above=True)]
Interval = Annotated[
    tuple[float, float], Kind("two numbers, the lower one first", lambda pair: len(pair) == 2 and pair[0] < pair[1])
]
