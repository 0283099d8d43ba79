"""``Camera``: capsules and their shadows on a tiled floor. NumPy draws them sooner than Bullet would."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_DISTANCE, _PITCH, _LOOK_HEIGHT = 3.0, np.radians(14), 0.75
_FIELD_OF_VIEW = np.radians(42)
_TOWARDS_SUN = np.array([0.35, -0.45, 0.82])
_SKY, _HAZE, _LIGHT_TILE, _DARK_TILE = np.array([[120, 165, 225], [222, 232, 244], [176, 196, 182], [128, 156, 142]])
SKIN, LEFT_SKIN = np.array([[240, 160, 70], [225, 105, 65]], np.float32)
# The camera's right, down and forward in the world; it stands to the robot's right.
_AXES = np.array([[1, 0, 0], [0, -np.sin(_PITCH), -np.cos(_PITCH)], [0, np.cos(_PITCH), -np.sin(_PITCH)]])

Region = tuple[slice, slice]


class Capsule(NamedTuple):
    """``ends`` is ``[2, 3]``. A sphere is a capsule of no length."""

    ends: np.ndarray
    radius: float
    colour: np.ndarray


class Camera:
    def __init__(self, width: int, height: int) -> None:
        self._size = np.array([width, height])
        self._focal = height / 2 / np.tan(_FIELD_OF_VIEW / 2)
        self._offset = np.array([0, 0, _LOOK_HEIGHT]) - _DISTANCE * _AXES[2]
        # The camera never turns or climbs, so where each pixel meets the floor is fixed relative to it.
        rays = np.outer((np.arange(height) + 0.5 - height / 2) / self._focal, _AXES[1]) + _AXES[2]
        self._horizon = int((rays[:, 2] > -0.02).sum())
        reach = self._offset[2] / -rays[self._horizon :, 2]
        self._floor_x = np.outer(reach, (np.arange(width) + 0.5 - width / 2) / self._focal).astype(np.float32)
        self._floor_y = reach * rays[self._horizon :, 1]
        haze = 1 - np.exp(-np.square(reach / 18))[:, None, None]
        self._tiles = (haze * _HAZE + (1 - haze) * np.array([_LIGHT_TILE, _DARK_TILE])).astype(np.uint8).reshape(-1, 3)
        self._sky = np.linspace(_SKY, _HAZE, self._horizon).astype(np.uint8)[:, None].repeat(width, axis=1)

    def frame(self, capsules: Sequence[Capsule], centre: np.ndarray) -> np.ndarray:
        """``[height, width, 3]`` bytes, looking at the floor below ``centre``."""
        ends, eye = [capsule.ends for capsule in capsules], centre * [1, 1, 0] + self._offset
        row_parity = np.floor(self._floor_y + eye[1]).astype(np.int32)[:, None]
        tile = (np.floor(self._floor_x + np.float32(eye[0])).astype(np.int32) + row_parity) & 1
        floor = self._tiles.take(tile + 2 * np.arange(len(tile))[:, None], axis=0)
        frame = np.concatenate([self._sky, floor])

        shadow = np.zeros(frame.shape[:2], np.float32)
        for capsule, points in zip(capsules, ends, strict=True):
            on_floor = points - np.outer(points[:, 2] / _TOWARDS_SUN[2], _TOWARDS_SUN)
            region, cover, *_ = self._outline(on_floor - eye, capsule.radius, flatten=0.4)
            shadow[region] = np.maximum(shadow[region], cover)
        shaded = shadow > 0
        frame[shaded] = frame[shaded] * (1 - 0.35 * shadow[shaded])[:, None]

        nearest = np.full(frame.shape[:2], np.inf, np.float32)
        sun = (_AXES @ _TOWARDS_SUN).astype(np.float32)
        for index in np.argsort([-points[:, 1].mean() for points in ends]):
            capsule = capsules[index]
            region, cover, right, down, depth = self._outline(ends[index] - eye, capsule.radius)
            facing = np.sqrt(np.maximum(1 - right**2 - down**2, 0))
            depth = depth - facing * capsule.radius
            seen = (cover > 0) & (depth < nearest[region])
            light = 0.45 + 0.55 * np.maximum(sun[0] * right + sun[1] * down - sun[2] * facing, 0)
            share = cover[seen][:, None]
            frame[region][seen] = share * light[seen][:, None] * capsule.colour + (1 - share) * frame[region][seen]
            np.copyto(nearest[region], depth, where=seen & (cover == 1))
        return frame

    def _outline(
        self, ends: np.ndarray, radius: float, flatten: float = 1.0
    ) -> tuple[Region, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """A capsule's region, and in it: coverage, offsets from its axis in radii, and the axis' depth."""
        seen = ends @ _AXES.T
        depths = np.maximum(seen[:, 2], 0.2)
        points = self._focal * seen[:, :2] / depths[:, None] + self._size / 2
        width = float(self._focal * radius / depths.mean())
        corners = np.array([points.min(axis=0) - width - 1, points.max(axis=0) + width + 2])
        (left, top), (right, bottom) = corners.clip(0, self._size).astype(int).tolist()
        start_x, start_y = points[0].tolist()
        run_x, run_y = ((points[1] - points[0]) / [1, flatten]).tolist()
        x = np.arange(left, right, dtype=np.float32) - start_x
        y = (np.arange(top, bottom, dtype=np.float32)[:, None] - start_y) / flatten
        along = ((x * run_x + y * run_y) / (run_x**2 + run_y**2 + 1e-6)).clip(0, 1)
        across, down = (x - along * run_x) / width, (y - along * run_y) / width
        cover = (width * (1 - np.sqrt(across**2 + down**2)) + 0.5).clip(0, 1)
        near, far = depths.tolist()
        return (slice(top, bottom), slice(left, right)), cover, across, down, near + along * (far - near)
