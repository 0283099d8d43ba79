"""Small plots, drawn with Pillow so that they keep up with the encoder."""

import functools

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT = 240, 120
BACKGROUND = (24, 27, 33)

_LEFT, _TOP, _RIGHT, _BOTTOM = 42, 20, WIDTH - 8, HEIGHT - 8
_TEXT, _GRID, _CHOSEN = (222, 226, 232), (66, 72, 84), (255, 176, 64)
_SERIES = [(96, 170, 255), (110, 214, 150), (240, 120, 130), (200, 150, 255), (240, 214, 100), (100, 220, 226)]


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
    for (left, right), bottom, top, mark in zip(
        plot.slots(len(low)), plot.y(low), plot.y(high), plot.y(marks), strict=True
    ):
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
