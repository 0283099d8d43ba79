"""``World``: one robot on a floor in a Bullet simulation of its own, driven with array calls."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from alf_lite.environments.suites.bullet.robots import Robot
from alf_lite.errors import import_extra

STEP_SECONDS = 0.0165
_FLOOR_GROUP = 2


@contextlib.contextmanager
def _muted_stderr() -> Iterator[None]:
    saved = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


with _muted_stderr():  # pybullet prints its build time when it is imported.
    pybullet, pybullet_data = (import_extra(name, "bullet") for name in ("pybullet", "pybullet_data"))


class World:
    """``read`` returns a list of: the torso's position (3), roll, pitch and yaw (3) and velocity (3),
    the mean x and y of all parts (2), then the joints' positions, and then their speeds.
    """

    def __init__(self, robot: Robot) -> None:
        self.model_path = os.path.join(pybullet_data.getDataPath(), "mjcf", robot.model)
        self.client = client = pybullet.connect(pybullet.DIRECT)
        # With so few shapes, testing every pair is quicker than keeping a tree of them, and finds the same contacts.
        pybullet.resetSimulation(pybullet.RESET_USE_SIMPLE_BROADPHASE, client)
        pybullet.setGravity(0, 0, -9.8, client)
        pybullet.setDefaultContactERP(0.9, client)
        pybullet.setPhysicsEngineParameter(
            fixedTimeStep=STEP_SECONDS,
            numSolverIterations=5,
            numSubSteps=4,
            deterministicOverlappingPairs=1,
            physicsClientId=client,
        )
        floor_path = os.path.join(pybullet_data.getDataPath(), "plane_stadium.sdf")
        (self._floor,) = pybullet.loadSDF(floor_path, physicsClientId=client)
        pybullet.changeDynamics(self._floor, -1, lateralFriction=0.8, restitution=0.5, physicsClientId=client)
        flags = pybullet.URDF_USE_SELF_COLLISION | pybullet.URDF_USE_SELF_COLLISION_EXCLUDE_ALL_PARENTS
        (self.body,) = pybullet.loadMJCF(self.model_path, flags=flags, physicsClientId=client)

        self._all_links = list(range(pybullet.getNumJoints(self.body, client)))
        infos = [pybullet.getJointInfo(self.body, link, client) for link in self._all_links]
        self.links = {info[12].decode(): info[0] for info in infos}
        self._torso = self.links.setdefault("torso", -1)
        self._feet = [self.links[name] for name in robot.feet]
        driven = [info for info in infos if not info[1].startswith((b"ignore", b"jointfix"))]
        self._joints = [info[0] for info in driven]
        self.joint_limits = np.array([info[8:10] for info in driven]).T
        for link in self._all_links:
            # Bullet gives every joint a braking motor; a force of 0 frees it.
            pybullet.setJointMotorControl2(self.body, link, pybullet.POSITION_CONTROL, force=0, physicsClientId=client)
        # The loader adds a shapeless link for each joint. It touches nothing, yet costs a tenth of a step.
        shapeless = {link for name, link in self.links.items() if name.startswith("link")}
        for link in shapeless:
            pybullet.setCollisionFilterGroupMask(self.body, link, 0, 0, client)
        if robot.touches_itself:
            self._mask_ancestors({info[0]: info[16] for info in infos}, shapeless)
        self._start = pybullet.saveState(client)

    def _mask_ancestors(self, parents: dict[int, int], shapeless: set[int]) -> None:
        """A link never collides with its ancestors. Masks spare Bullet finding that out for each pair at each step."""
        lineage: dict[int, set[int]] = {-1: {-1}}
        for link, parent in parents.items():
            lineage[link] = {link, *lineage[parent]}
        groups = {link: _FLOOR_GROUP << place for place, link in enumerate(sorted(lineage.keys() - shapeless), 1)}
        for link, group in groups.items():
            others = [groups[each] for each in groups if each not in lineage[link] and link not in lineage[each]]
            pybullet.setCollisionFilterGroupMask(self.body, link, group, _FLOOR_GROUP + sum(others), self.client)
        pybullet.setCollisionFilterGroupMask(self._floor, -1, _FLOOR_GROUP, -1, self.client)

    def reset(self, joint_positions: Sequence[float]) -> None:
        pybullet.restoreState(self._start, physicsClientId=self.client)
        for joint, position in zip(self._joints, joint_positions, strict=True):
            pybullet.resetJointState(self.body, joint, position, 0.0, self.client)

    def step(self, torques: Sequence[float]) -> list[bool]:
        """Simulate one step; return whether each foot then touches the floor."""
        body, client = self.body, self.client
        pybullet.setJointMotorControlArray(
            body, self._joints, pybullet.TORQUE_CONTROL, forces=torques, physicsClientId=client
        )
        pybullet.stepSimulation(client)
        touching = [point[3] for point in pybullet.getContactPoints(body, self._floor, -2, -2, client)]
        return [foot in touching for foot in self._feet]

    def read(self) -> list[float]:
        body, client, floats = self.body, self.client, self._torso < 0
        links = pybullet.getLinkStates(body, self._all_links, not floats, 0, client)
        if floats:
            position, orientation = pybullet.getBasePositionAndOrientation(body, client)
            velocity = pybullet.getBaseVelocity(body, client)[0]
            x, y = position[:2]
        else:
            position, orientation, *_, velocity, _ = links[self._torso]
            x = y = 0.0
        for link in links:
            center = link[0]
            x += center[0]
            y += center[1]
        # The original tasks count the floor, at the origin, as a part.
        parts = len(links) + floats + 1
        angles, speeds, *_ = zip(*pybullet.getJointStates(body, self._joints, client), strict=True)
        euler = pybullet.getEulerFromQuaternion(orientation)
        return [*position, *euler, *velocity, x / parts, y / parts, *angles, *speeds]

    def link_frame(self, link: int) -> tuple[np.ndarray, np.ndarray]:
        """The origin and rotation matrix of the frame in which the model gives a link's shapes."""
        if link >= 0:
            origin, orientation = pybullet.getLinkState(self.body, link, physicsClientId=self.client)[4:6]
        else:
            inertial = pybullet.invertTransform(*pybullet.getDynamicsInfo(self.body, -1, self.client)[3:5])
            center = pybullet.getBasePositionAndOrientation(self.body, self.client)
            origin, orientation = pybullet.multiplyTransforms(*center, *inertial)
        return np.array(origin), np.reshape(pybullet.getMatrixFromQuaternion(orientation), (3, 3))

    def close(self) -> None:
        pybullet.disconnect(self.client)


_DISTANCE, _PITCH, _LOOK_HEIGHT = 3.0, np.radians(14), 0.75
_FIELD_OF_VIEW = np.radians(42)
_TOWARDS_SUN = np.array([0.35, -0.45, 0.82])
_SKY, _HAZE, _LIGHT_TILE, _DARK_TILE = np.array([[120, 165, 225], [222, 232, 244], [176, 196, 182], [128, 156, 142]])
_SKIN, _LEFT_SKIN = np.array([[240, 160, 70], [225, 105, 65]], np.float32)
# The camera's right, down and forward in the world; it stands to the robot's right.
_AXES = np.array([[1, 0, 0], [0, -np.sin(_PITCH), -np.cos(_PITCH)], [0, np.cos(_PITCH), -np.sin(_PITCH)]])

Region = tuple[slice, slice]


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

    def frame(self) -> np.ndarray:
        """``[height, width, 3]`` bytes."""
        poses = {link: self._world.link_frame(link) for link in {capsule.link for capsule in self._capsules}}
        ends = [poses[link][0] + local @ poses[link][1].T for link, local, *_ in self._capsules]
        eye = ends[0].mean(axis=0) * [1, 1, 0] + self._offset
        row_parity = np.floor(self._floor_y + eye[1]).astype(np.int32)[:, None]
        tile = (np.floor(self._floor_x + np.float32(eye[0])).astype(np.int32) + row_parity) & 1
        floor = self._tiles.take(tile + 2 * np.arange(len(tile))[:, None], axis=0)
        frame = np.concatenate([self._sky, floor])

        shadow = np.zeros(frame.shape[:2], np.float32)
        for capsule, points in zip(self._capsules, ends, strict=True):
            on_floor = points - np.outer(points[:, 2] / _TOWARDS_SUN[2], _TOWARDS_SUN)
            region, cover, *_ = self._outline(on_floor - eye, capsule.radius, flatten=0.4)
            shadow[region] = np.maximum(shadow[region], cover)
        shaded = shadow > 0
        frame[shaded] = frame[shaded] * (1 - 0.35 * shadow[shaded])[:, None]

        nearest = np.full(frame.shape[:2], np.inf, np.float32)
        sun = (_AXES @ _TOWARDS_SUN).astype(np.float32)
        for index in np.argsort([-points[:, 1].mean() for points in ends]):
            capsule = self._capsules[index]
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


def _read_capsules(world: World) -> Iterator[Capsule]:
    """The shapes in the robot's MJCF file, the torso's first. A sphere is a capsule of no length."""
    for body in ElementTree.parse(world.model_path).iter("body"):
        name = body.attrib["name"]
        for geom in body.findall("geom"):
            keys = geom.attrib.keys() & {"fromto", "pos", "size", "axisangle"}
            numbers = {key: np.array(geom.attrib[key].split(), float) for key in keys}
            if "fromto" in numbers:
                ends = numbers["fromto"].reshape(2, 3)
            else:
                # The one model that tilts capsules does so about y, in radians.
                angle = numbers["axisangle"][3] if "axisangle" in numbers else 0.0
                half = numbers["size"][1:].sum() * np.array([np.sin(angle), 0, np.cos(angle)])
                ends = numbers.get("pos", 0) + np.array([-half, half])
            yield Capsule(world.links[name], ends, float(numbers["size"][0]), _LEFT_SKIN if "left" in name else _SKIN)
