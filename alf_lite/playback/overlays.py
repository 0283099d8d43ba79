"""What is drawn beside a frame: the policy's view of that step, and the steps to come."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributions as td
from PIL import Image, ImageDraw, ImageFont

from alf_lite import nest
from alf_lite.data_structures import PLAN, AlgStep, TimeStep
from alf_lite.ops import distributions, tensors
from alf_lite.system.seeds import ForkedGenerators

WIDTH, HEIGHT = 240, 120
BACKGROUND = (24, 27, 33)

_LEFT, _TOP, _RIGHT, _BOTTOM = 42, 20, WIDTH - 8, HEIGHT - 8
_TEXT, _GRID, _CHOSEN = (222, 226, 232), (66, 72, 84), (255, 176, 64)
_SERIES = [(96, 170, 255), (110, 214, 150), (240, 120, 130), (200, 150, 255), (240, 214, 100), (100, 220, 226)]
_CURVE_LENGTH, _SMALLEST_IMAGE, _SPREAD_SAMPLES = 200, 4, 256


class _Plot:
    """A titled panel whose vertical axis spans ``values``."""

    def __init__(self, title: str, values: np.ndarray | None = None) -> None:
        self.image = Image.new("RGB", (WIDTH, HEIGHT), BACKGROUND)
        self.pen = ImageDraw.Draw(self.image)
        self.pen.text((6, 3), title, _TEXT, _font())
        if values is not None:
            finite = values[np.isfinite(values)]
            low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
            self._span = (low, high) if high > low else (low - 1, high + 1)
            self.pen.rectangle((_LEFT, _TOP, _RIGHT, _BOTTOM), outline=_GRID)
            for value, y in zip(self._span, (_BOTTOM - 10, _TOP - 2), strict=True):
                self.pen.text((4, y), f"{value:.3g}", _TEXT, _font())

    def y(self, values: np.ndarray) -> list[float]:
        return np.interp(np.nan_to_num(values), self._span, (_BOTTOM, _TOP)).tolist()

    def slots(self, count: int) -> list[tuple[float, float]]:
        edges = np.linspace(_LEFT, _RIGHT, count + 1)
        gap = 0.15 * (edges[1] - edges[0])
        return list(zip(edges[:-1] + gap, edges[1:] - gap, strict=True))


def curves(title: str, values: np.ndarray, length: int) -> Image.Image:
    """A line for each column of ``[steps, lines]``, on an axis of ``length`` steps."""
    plot = _Plot(title, values)
    xs = np.linspace(_LEFT, _RIGHT, max(length, 2)).tolist()
    for index, column in enumerate(values.T if len(values) else ()):
        points = list(zip(xs, plot.y(column), strict=False))
        plot.pen.line([points[0], *points], _SERIES[index % len(_SERIES)], 2 if values.shape[1] == 1 else 1)
    return plot.image


def bars(title: str, values: np.ndarray, chosen: int | None = None) -> Image.Image:
    plot = _Plot(title, np.append(values, 0))
    (zero,) = plot.y(np.zeros(1))
    for index, ((left, right), y) in enumerate(zip(plot.slots(len(values)), plot.y(values), strict=True)):
        plot.pen.rectangle((left, min(y, zero), right, max(y, zero)), _CHOSEN if index == chosen else _SERIES[0])
    return plot.image


def spreads(title: str, low: np.ndarray, high: np.ndarray, marks: np.ndarray) -> Image.Image:
    """A bar from ``low`` to ``high`` for each dimension, with a mark across it."""
    plot = _Plot(title, np.concatenate([low, high, marks, [-1, 1]]))
    for (left, right), bottom, top, mark in zip(plot.slots(len(low)), *map(plot.y, (low, high, marks)), strict=True):
        plot.pen.rectangle((left, top, right, bottom), _SERIES[0])
        plot.pen.line((left - 1, mark, right + 1, mark), _CHOSEN, 3)
    return plot.image


def image(title: str, values: np.ndarray) -> Image.Image:
    """Grey or colour, channels first or last. Floats outside 0 to 1 are stretched to fit."""
    if values.ndim == 3 and values.shape[2] not in (1, 3, 4):
        values = values.transpose(1, 2, 0)
    if values.ndim == 3:
        values = values[..., :3] if values.shape[2] in (3, 4) else values[..., -1]
    if values.dtype != np.uint8:
        values = np.nan_to_num(values.astype(np.float32))
        values = np.interp(values, (min(values.min(), 0), max(values.max(), 1)), (0, 255)).round().astype(np.uint8)
    plot = _Plot(title)
    scale = min((WIDTH - 12) / values.shape[1], (HEIGHT - _TOP - 2) / values.shape[0])
    size = max(1, round(values.shape[1] * scale)), max(1, round(values.shape[0] * scale))
    plot.image.paste(Image.fromarray(values).resize(size, Image.Resampling.NEAREST), (6, _TOP))
    return plot.image


@functools.cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(11)


class Moment(NamedTuple):
    """A frame, with copies of the first environment's reward, actions and policy info."""

    frame: np.ndarray
    reward: np.ndarray
    actions: list[tuple[str, np.ndarray]]
    info: list[tuple[str, Any]]
    #: What the policy expects of the steps to come, as ``[steps, lines]``.
    plan: Sequence[tuple[str, np.ndarray]] = ()

    @classmethod
    def of(cls, frame: np.ndarray, time_step: TimeStep | None, policy_step: AlgStep | None) -> "Moment":
        def first(leaf: torch.Tensor) -> torch.Tensor:
            return (leaf[:1] if leaf.ndim else leaf[None]).detach().clone()

        output, info = tensors.map_tensors(first, (policy_step.output, policy_step.info) if policy_step else ((), ()))
        actions = [(path, leaf[0].numpy(force=True)) for path, leaf in nest.flatten_with_paths(output, "action")]
        reward = first(time_step.reward)[0].numpy(force=True) if time_step else np.zeros(())
        planned = dict(nest.flatten_with_paths(nest.get_field(info, PLAN), PLAN))
        rest = [(path or "info", leaf) for path, leaf in nest.flatten_with_paths(info) if path not in planned]
        plan = [(path, np.atleast_1d(leaf[0].numpy(force=True))) for path, leaf in planned.items()]
        return cls(frame, reward, actions, rest, [(path, each.reshape(len(each), -1)) for path, each in plan])


class Overlay:
    def __init__(self, render_prediction: bool, future_steps: int) -> None:
        self._render_prediction, self._future_steps = render_prediction, future_steps
        self._curves: dict[str, collections.deque[float]] = {}

    def end_episode(self) -> None:
        self._curves.clear()

    def draw(self, moment: Moment, future: Sequence[Moment]) -> np.ndarray:
        """The frame, with panels in columns to its right."""
        drawn = self._prediction(moment) if self._render_prediction else []
        drawn += self._future(moment, future) if self._future_steps else []
        height, width, _ = moment.frame.shape
        rows = max(2, height // HEIGHT)
        canvas = Image.new("RGB", (width + WIDTH * -(-len(drawn) // rows), max(height, rows * HEIGHT)), BACKGROUND)
        canvas.paste(Image.fromarray(moment.frame))
        for index, panel in enumerate(drawn):
            canvas.paste(panel, (width + index // rows * WIDTH, index % rows * HEIGHT))
        return np.asarray(canvas)

    def _prediction(self, moment: Moment) -> list[Image.Image]:
        policies = [(path, leaf) for path, leaf in moment.info if isinstance(leaf, td.Distribution)]
        shapes = [(each.batch_shape + each.event_shape)[1:] for _, each in policies]
        values = [(path, leaf[0].numpy(force=True)) for path, leaf in moment.info if isinstance(leaf, torch.Tensor)]
        marks: list[Any] = [action for _, action in moment.actions]
        if shapes != [action.shape for action in marks]:  # The actions then get panels of their own.
            marks, values = [None] * len(policies), moment.actions + values
        drawn = [_distribution(path, each, mark) for (path, each), mark in zip(policies, marks, strict=True)]
        return drawn + [self._value(path, value) for path, value in values]

    def _value(self, name: str, value: np.ndarray) -> Image.Image:
        if value.size == 1:
            curve = self._curves.setdefault(name, collections.deque(maxlen=_CURVE_LENGTH))
            curve.append(float(value.item()))
            return curves(f"{name} {value.item():.4g}", np.array(curve)[:, None], _CURVE_LENGTH)
        if value.ndim in (2, 3) and sorted(value.shape)[-2] >= _SMALLEST_IMAGE:
            return image(name, value)
        return bars(name, value.flatten().astype(float))

    def _future(self, moment: Moment, future: Sequence[Moment]) -> list[Image.Image]:
        # A moment's reward is what the action before it earned.
        rewards = np.array([each.reward.flatten() for each in future]).reshape(len(future), moment.reward.size)
        acted = itertools.islice([moment, *future], len(future))
        size = sum(action.size for _, action in moment.actions)
        actions = np.array([[value for _, action in each.actions for value in action.flat] for each in acted])
        plots = [("coming rewards", rewards), ("coming actions", actions.reshape(len(future), size)), *moment.plan]
        return [curves(title, lines, self._future_steps) for title, lines in plots]


def _distribution(name: str, distribution: td.Distribution, action: np.ndarray | None) -> Image.Image:
    """Bars for one categorical; otherwise each dimension's mode and middle 68%. The action is marked."""
    if isinstance(distribution, td.Categorical) and len(distribution.batch_shape) == 1:
        chosen = None if action is None else int(action) - getattr(distribution, "lowest", 0)
        title = name if action is None else f"{name}, chose {int(action)}"
        return bars(title, distribution.probs[0].numpy(force=True), chosen)
    # Drawing must not change what the policy samples next.
    with ForkedGenerators():
        torch.manual_seed(0)
        samples, mode = distribution.sample((_SPREAD_SAMPLES,)), distributions.mode(distribution)
    low, high = np.quantile(samples.flatten(1).float().numpy(force=True), [0.16, 0.84], axis=0)
    return spreads(name, low, high, (mode.numpy(force=True) if action is None else action).flatten().astype(float))
