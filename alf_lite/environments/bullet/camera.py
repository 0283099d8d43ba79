"""A camera that follows a robot. Robots are capsules on a plane, so a few array operations draw them,
with no OpenGL and many times faster than Bullet's software renderer.
"""

from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from alf_lite.environments.bullet.world import World

_DISTANCE, _PITCH, _LOOK_HEIGHT = 3.0, np.radians(14), 0.75
_FIELD_OF_VIEW = np.radians(42)
_TOWARDS_SUN = np.array([0.35, -0.45, 0.82])
_SKY, _HAZE, _LIGHT_TILE, _DARK_TILE = np.array([[120, 165, 225], [222, 232, 244], [176, 196, 182], [128, 156, 142]])
_SKIN, _LEFT_SKIN = np.array([[240, 160, 70], [225, 105, 65]], np.float32)
# The camera's right, down and forward in the world; it stands to the robot's right.
_AXES = np.array([[1, 0, 0], [0, -np.sin(_PITCH), -np.cos(_PITCH)], [0, np.cos(_PITCH), -np.sin(_PITCH)]])

Window = tuple[slice, slice]


class Capsule(NamedTuple):
    link: int
    ends: np.ndarray
    radius: float
    colour: np.ndarray


class Camera:
    def __init__(self, world: World, width: int, height: int) -> None:
        self._world, self._size = world, np.array([width, height])
        self._capsules = list(_read_capsules(world))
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

    def picture(self) -> np.ndarray:
        """``[height, width, 3]`` bytes."""
        frames = {link: self._world.link_frame(link) for link in {capsule.link for capsule in self._capsules}}
        ends = [frames[link][0] + local @ frames[link][1].T for link, local, *_ in self._capsules]
        eye = ends[0].mean(axis=0) * [1, 1, 0] + self._offset
        row_parity = np.floor(self._floor_y + eye[1]).astype(np.int32)[:, None]
        tile = (np.floor(self._floor_x + np.float32(eye[0])).astype(np.int32) + row_parity) & 1
        floor = self._tiles.take(tile + 2 * np.arange(len(tile))[:, None], axis=0)
        picture = np.concatenate([self._sky, floor])

        shadow = np.zeros(picture.shape[:2], np.float32)
        for capsule, points in zip(self._capsules, ends, strict=True):
            on_floor = points - np.outer(points[:, 2] / _TOWARDS_SUN[2], _TOWARDS_SUN)
            window, cover, *_ = self._outline(on_floor - eye, capsule.radius, flatten=0.4)
            shadow[window] = np.maximum(shadow[window], cover)
        shaded = shadow > 0
        picture[shaded] = picture[shaded] * (1 - 0.35 * shadow[shaded])[:, None]

        nearest = np.full(picture.shape[:2], np.inf, np.float32)
        sun = (_AXES @ _TOWARDS_SUN).astype(np.float32)
        for index in np.argsort([-points[:, 1].mean() for points in ends]):
            capsule = self._capsules[index]
            window, cover, right, down, depth = self._outline(ends[index] - eye, capsule.radius)
            facing = np.sqrt(np.maximum(1 - right**2 - down**2, 0))
            depth = depth - facing * capsule.radius
            seen = (cover > 0) & (depth < nearest[window])
            light = 0.45 + 0.55 * np.maximum(sun[0] * right + sun[1] * down - sun[2] * facing, 0)
            share = cover[seen][:, None]
            picture[window][seen] = share * light[seen][:, None] * capsule.colour + (1 - share) * picture[window][seen]
            np.copyto(nearest[window], depth, where=seen & (cover == 1))
        return picture

    def _outline(
        self, ends: np.ndarray, radius: float, flatten: float = 1.0
    ) -> tuple[Window, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """A capsule's window, and in it: coverage, offsets from its axis in radii, and the axis' depth."""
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


def _read_capsules(world: World) -> Iterator[Capsule]:
    """The shapes in the robot's MJCF file, the torso's first. A sphere is a capsule of no length."""
    for body in ElementTree.parse(world.model_path).iter("body"):
        name = body.attrib["name"]
        for geom in body.findall("geom"):
            numbers = {
                key: np.array(geom.attrib[key].split(), float)
                for key in ("fromto", "pos", "size", "axisangle")
                if key in geom.attrib
            }
            if "fromto" in numbers:
                ends = numbers["fromto"].reshape(2, 3)
            else:
                # The one model that tilts capsules does so about y, in radians.
                angle = numbers["axisangle"][3] if "axisangle" in numbers else 0.0
                half = numbers["size"][1:].sum() * np.array([np.sin(angle), 0, np.cos(angle)])
                ends = numbers.get("pos", 0) + np.array([-half, half])
            yield Capsule(world.links[name], ends, float(numbers["size"][0]), _LEFT_SKIN if "left" in name else _SKIN)
