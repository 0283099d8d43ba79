"""Episode statistics, always from raw rewards."""

import collections
import math
import operator
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alf_lite import nest
from alf_lite.data_structures import LOST_OBSERVATION, StepType, TimeStep
from alf_lite.errors import UserError, did_you_mean
from alf_lite.nest import Nest

_INFO = "info_"
# The names that a line of metrics has of its own, and the axes of Weights & Biases.
_OWN_METRICS = (
    r"iteration|env_steps|seconds|steps_per_second|progress|episode_length|return(_std|(/\d+)+)?|return_std/\d.*"
    r"|(loss/|extra/|eval_|temperature_[^/]+/).*|_(step|runtime|timestamp)"
)


class Episode(NamedTuple):
    """A finished episode. ``info`` holds the scalar ``env_info`` values of its last step, and any costs' sums."""

    env_steps: int
    env_id: int
    total_reward: np.ndarray
    length: int
    info: dict[str, float]


class EpisodeAccumulator:
    """Adds up a stream of batched time steps into episodes, and counts real transitions.

    An episode's ``info`` also gets the sum of each ``summed`` key, which is NaN if none of its steps had that key.
    """

    def __init__(self, summed: Sequence[str] = ()) -> None:
        self.env_steps = self._calls = 0
        self._summed, self._sums, self._sums_before = summed, np.zeros(0), np.zeros(0)
        self._returns: np.ndarray = np.zeros(0)
        self._starts: np.ndarray = np.zeros(0)

    def add(self, step_type: np.ndarray, reward: np.ndarray, env_info: Nest) -> list[Episode]:
        """Take the next step of every environment; return the episodes that it ends."""
        if self._returns.shape != reward.shape:
            self._returns, self._starts = np.zeros(reward.shape), np.full(len(reward), self._calls)
            self._sums = np.full((len(reward), len(self._summed)), np.nan)
        if self._summed:
            self._add_to_sums(step_type, env_info)
        self._returns += reward
        self._calls += 1
        kinds = step_type.tolist()
        if firsts := kinds.count(StepType.FIRST):
            first = step_type == StepType.FIRST
            self._returns[first], self._starts[first] = 0, self._calls
        self.env_steps += len(kinds) - firsts
        if StepType.LAST not in kinds:
            return []
        named = [(path, leaf) for path, leaf in nest.flatten_with_paths(env_info) if path != LOST_OBSERVATION]
        numbers = {path: leaf.tolist() for path, leaf in named if isinstance(leaf, Tensor) and leaf.ndim == 1}
        episodes = []
        for index in (step_type == StepType.LAST).nonzero()[0].tolist():
            total, length = np.array(self._returns[index]), self._calls - int(self._starts[index])
            info = {path: float(values[index]) for path, values in numbers.items()}
            info |= zip(map(sum_name, self._summed), self._sums[index].tolist(), strict=True)
            episodes.append(Episode(self.env_steps, index, total, length, info))
        return episodes

    def leave_out(self, waited: np.ndarray) -> None:
        """The latest call was no step for the environments in this mask."""
        self._starts[waited] += 1
        self.env_steps -= int(waited.sum())
        if self._summed:
            self._sums[waited] = self._sums_before[waited]

    def _add_to_sums(self, step_type: np.ndarray, env_info: Nest) -> None:
        for key in (key for key in self._summed if not (isinstance(env_info, dict) and key in env_info)):
            raise UserError(f"cost_limits names {key!r}, which this environment's env_info lacks.")
        values, before = np.stack([env_info[key].numpy(force=True) for key in self._summed], 1), self._sums
        self._sums_before, self._sums = before, np.where(np.isnan(values), before, values + np.nan_to_num(before))
        self._sums[step_type == StepType.FIRST] = np.nan


class EpisodeMetric:
    """The mean of one value over the last ``buffer_size`` episodes. Call it on each ``TimeStep``."""

    def __init__(self, name: str, value: Callable[[Episode], Any], buffer_size: int, shape: Sequence[int] = ()) -> None:
        self.name, self._value, self._shape = name, value, tuple(shape)
        self._values: collections.deque[Any] = collections.deque(maxlen=buffer_size)
        self._tracker = EpisodeAccumulator()

    def __call__(self, time_step: TimeStep) -> TimeStep:
        step_type, reward = time_step.step_type.numpy(force=True), time_step.reward.numpy(force=True)
        for episode in self._tracker.add(step_type, reward, time_step.env_info):
            self.record(episode)
        return time_step

    def __len__(self) -> int:
        return len(self._values)

    def record(self, episode: Episode) -> None:
        """Take an episode that was added up elsewhere."""
        value = self._value(episode)
        if not math.isnan(value.sum() if isinstance(value, np.ndarray) and value.ndim else value):
            self._values.append(value)

    def result(self) -> Tensor:
        """The mean, or zeros before the first episode ends."""
        mean = np.mean(self._values, axis=0) if self._values else np.zeros(self._shape)
        return torch.tensor(mean, dtype=torch.float32)

    def deviation(self) -> Any:
        """The values' standard deviation, as a plain number or list, or ``None`` before the first episode ends."""
        return np.std(self._values, axis=0).tolist() if self._values else None

    def reset(self) -> None:
        self._values.clear()
        self._tracker = EpisodeAccumulator()

    def state_dict(self) -> dict[str, Any]:
        return {"values": np.array(self._values).tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        self._values.extend(state["values"])


class AverageReturnMetric(EpisodeMetric):
    """The undiscounted return, component by component for a vector reward.

    Args:
        buffer_size: how many of the latest episodes are averaged.
        reward_shape: that of one step's reward.
    """

    def __init__(self, buffer_size: int = 10, reward_shape: Sequence[int] = ()) -> None:
        super().__init__("return", operator.attrgetter("total_reward"), buffer_size, reward_shape)


class AverageEpisodeLengthMetric(EpisodeMetric):
    """The number of transitions in an episode.

    Args:
        buffer_size: how many of the latest episodes are averaged.
    """

    def __init__(self, buffer_size: int = 10) -> None:
        super().__init__("episode_length", operator.attrgetter("length"), buffer_size)


class AverageInfoMetric(EpisodeMetric):
    """An ``env_info`` value at the end of an episode; for ``is_success``, the success rate.

    Args:
        key, buffer_size: its name in ``env_info``, and how many of the latest episodes are averaged.
    """

    def __init__(self, key: str, buffer_size: int = 10) -> None:
        super().__init__(info_name(key, _OWN_METRICS), lambda episode: episode.info.get(key, np.nan), buffer_size)


class MetricSet:
    """Return, length and each ``env_info`` value, over the last ``buffer_size`` episodes."""

    def __init__(self, buffer_size: int, reward_shape: Sequence[int] = ()) -> None:
        self._buffer_size = buffer_size
        standard = AverageReturnMetric(buffer_size, reward_shape), AverageEpisodeLengthMetric(buffer_size)
        self.metrics: dict[str, EpisodeMetric] = {metric.name: metric for metric in standard}
        self._infos: dict[str, EpisodeMetric] = {}

    def record(self, episode: Episode) -> None:
        for key in episode.info:
            self._info_metric(key)
        for metric in self.metrics.values():
            metric.record(episode)

    def results(self, beside: Container[str] = ()) -> dict[str, Any]:
        """Plain numbers or lists by name, and ``None`` before the first episode ends. Names in ``beside`` are taken."""
        results = {"return": None, "return_std": self.metrics["return"].deviation()}
        for name, metric in self.metrics.items():
            results[_INFO + name if name in beside else name] = metric.result().tolist() if len(metric) else None
        return results

    def state_dict(self) -> dict[str, Any]:
        return {name: metric.state_dict() for name, metric in self.metrics.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, values in state.items():
            key = name if info_name(name, _OWN_METRICS) == name else name.removeprefix(_INFO)
            (self.metrics[name] if name in self.metrics else self._info_metric(key)).load_state_dict(values)

    def _info_metric(self, key: str) -> EpisodeMetric:
        if key not in self._infos:
            self._infos[key] = metric = AverageInfoMetric(key, self._buffer_size)
            self.metrics[metric.name] = metric
        return self._infos[key]


def sum_name(key: str) -> str:
    """The name under which a cost's sum over an episode is logged."""
    return f"{key}_sum"


def exceeded_limits(
    line: Mapping[str, Any], limits: Mapping[str, float] | None, is_evaluated: bool
) -> dict[str, float]:
    """The mean costs in a line of metrics, of evaluation or of training, that lie above their limits."""
    names = {key: "eval_" * is_evaluated + info_name(sum_name(key), _OWN_METRICS) for key in limits or {}}
    costs = {key: line[name] for key, name in names.items() if line.get(name) is not None}
    return {key: cost for key, cost in costs.items() if limits and cost > limits[key]}


def info_name(key: str, taken: str) -> str:
    """The key, with ``info_`` in front if it matches the pattern ``taken``. No two keys get the same name."""
    return _INFO + key if re.fullmatch(f"({_INFO})*({taken})", key, re.DOTALL) else key


def finite(value: Any) -> Any:
    """With ``None`` in place of infinity and NaN, which JSON lacks."""
    if isinstance(value, dict):
        return {name: finite(part) for name, part in value.items()}
    if isinstance(value, list):
        return [finite(part) for part in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def metric_in(line: Mapping[str, Any], name: str, setting: str) -> float:
    """One number of a line of metrics, where a vector counts as its sum; NaN if it has no value yet."""
    # An info value is among the metrics only once an episode of the same kind has ended. A dataset's run has none.
    episodes = line.get("eval_return" if name.startswith("eval_") else "return")
    has_only_updates = not line["env_steps"] and line["iteration"] and not name.startswith("eval_")
    if line.get(name) is None and (has_only_updates or (name not in line and episodes is not None)):
        known = [key for key, value in line.items() if value is not None]
        raise UserError(f"{setting} names {name!r}, which is not among the metrics {known}.{did_you_mean(name, known)}")
    return float(np.sum(np.array(line.get(name), float)))


__all__ = ["AverageEpisodeLengthMetric", "AverageInfoMetric", "AverageReturnMetric", "Episode"]
