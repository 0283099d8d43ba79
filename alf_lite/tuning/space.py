"""A search space: for each gin binding, a list of choices or a range."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from alf_lite.checks.errors import UserError

Setting = dict[str, Any]

_KINDS = ("uniform", "loguniform", "int")
_MOST_GRID_POINTS = 100_000


@dataclasses.dataclass
class Range:
    kind: str
    low: float
    high: float

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, int if self.kind == "int" else int | float) and self.low <= value <= self.high

    def sample(self, rng: np.random.Generator) -> float:
        if self.kind == "int":
            return int(rng.integers(int(self.low), int(self.high), endpoint=True))
        if self.kind == "uniform":
            return self._tidied(rng.uniform(self.low, self.high))
        return self._tidied(math.exp(rng.uniform(math.log(self.low), math.log(self.high))))

    def scaled(self, value: float, factor: float) -> float:
        if self.kind == "int":
            return int(self._within(math.ceil(value * factor) if factor > 1 else math.floor(value * factor)))
        return self._tidied(value * factor)

    def _tidied(self, value: float) -> float:
        return float(self._within(float(f"{value:.6g}")))

    def _within(self, value: float) -> float:
        return min(max(value, self.low), self.high)


class Space:
    """``{'Name.arg': [choice, ...]}`` or ``{'Name.arg': (kind, low, high)}``."""

    def __init__(self, written: Mapping[str, Any], label: str = "Sweep.space") -> None:
        if not (isinstance(written, Mapping) and written and all(isinstance(key, str) for key in written)):
            raise UserError(f"{label} must be a dict such as {{'Adam.lr': ('loguniform', 1e-5, 0.1)}}.")
        self.dimensions = {key: _dimension(f"{label}[{key!r}]", value) for key, value in written.items()}

    def sample(self, rng: np.random.Generator) -> Setting:
        return {
            key: each.sample(rng) if isinstance(each, Range) else each[rng.integers(len(each))]
            for key, each in self.dimensions.items()
        }

    def checked(self, setting: Any) -> Setting:
        """A suggester's setting, in plain values. One that lies outside the space is refused."""
        if not (isinstance(setting, Mapping) and setting.keys() == self.dimensions.keys()):
            raise UserError(f"Sweep.search must return a dict with the keys {[*self.dimensions]}, not {setting!r}.")
        plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in setting.items()}
        for key, each in self.dimensions.items():
            if plain[key] not in each:
                raise UserError(f"Sweep.search chose {plain[key]!r} for {key}, which lies outside Sweep.space.")
        return plain

    def grid(self) -> list[Setting]:
        lists = [each for each in self.dimensions.values() if isinstance(each, list)]
        if len(lists) < len(self.dimensions):
            raise UserError("a grid search needs a list of values for every binding, not a range.")
        if math.prod(map(len, lists)) > _MOST_GRID_POINTS:
            raise UserError(f"this grid has more than {_MOST_GRID_POINTS:,} points. Use a random search.")
        return [dict(zip(self.dimensions, values, strict=True)) for values in itertools.product(*lists)]

    def examples(self) -> list[Setting]:
        """A few settings that between them hold every choice, and both ends of each range of whole numbers."""
        first, lists = self.sample(np.random.default_rng(0)), {}
        for key, each in self.dimensions.items():
            if isinstance(each, list) or each.kind == "int":
                lists[key] = each if isinstance(each, list) else [first[key], int(each.low), int(each.high)]
        count = max(map(len, lists.values()), default=1)
        return [{**first, **{key: each[index % len(each)] for key, each in lists.items()}} for index in range(count)]

    def mutated(
        self, setting: Setting, factors: Sequence[float], resample_probability: float, rng: np.random.Generator
    ) -> Setting:
        """Each value is drawn anew, or else: multiplied by one of the factors if in a range, kept if a choice."""
        fresh, changed = self.sample(rng), dict(setting)
        for key, each in self.dimensions.items():
            if rng.random() < resample_probability:
                changed[key] = fresh[key]
            elif isinstance(each, Range):
                changed[key] = each.scaled(setting[key], float(rng.choice(factors)))
        return changed


def _dimension(label: str, written: Any) -> Range | list[Any]:
    if isinstance(written, list) and written:
        return written
    if isinstance(written, tuple) and len(written) == 3 and written[0] in _KINDS:
        kind, low, high = written
        numbers = all(isinstance(end, int | float) and math.isfinite(end) for end in (low, high))
        if not numbers or low > high or (kind == "loguniform" and low <= 0):
            raise UserError(f"{label} needs two numbers, low then high, above 0 for 'loguniform'; not {written!r}.")
        return Range(kind, low, high)
    raise UserError(f"{label} must be a [list] of choices, or (kind, low, high) with a kind from {_KINDS}.")
