"""``World``: one robot on a floor in a Bullet simulation of its own, driven with array calls."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

import numpy as np

from alf_lite.environments.suites.bullet.camera import LEFT_SKIN, SKIN, Capsule
from alf_lite.environments.suites.bullet.robots import Robot
from alf_lite.errors import import_extra

STEP_SECONDS = 0.0165
_FLOOR_GROUP = 2


@contextlib.contextmanager
def muted(descriptor: int) -> Iterator[None]:
    """Drop what Bullet prints there."""
    saved = os.dup(descriptor)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
    try:
        yield
    finally:
        os.dup2(saved, descriptor)
        os.close(saved)


with muted(2):  # pybullet prints its build time when it is imported.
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

    def capsules(self) -> list[Capsule]:
        """The robot's shapes, where they are now."""
        poses = {link: self.link_frame(link) for link, _ in self._shapes}
        return [each._replace(ends=poses[link][0] + each.ends @ poses[link][1].T) for link, each in self._shapes]

    @functools.cached_property
    def _shapes(self) -> list[tuple[int, Capsule]]:
        return list(_read_capsules(self))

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


def _read_capsules(world: World) -> Iterator[tuple[int, Capsule]]:
    """The shapes in the robot's MJCF file, each in its link's frame. The torso's come first."""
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
            yield world.links[name], Capsule(ends, float(numbers["size"][0]), LEFT_SKIN if "left" in name else SKIN)
