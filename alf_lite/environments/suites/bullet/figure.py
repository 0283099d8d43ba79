"""``Figure``: DeepMimic's humanoid in a Bullet simulation of its own, with a servo at each joint."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from alf_lite.environments.suites.bullet import rotations
from alf_lite.environments.suites.bullet.camera import Capsule
from alf_lite.environments.suites.bullet.clips import IS_HINGE, Clip
from alf_lite.environments.suites.bullet.world import muted, pybullet, pybullet_data

STEP_SECONDS, _SUBSTEPS = 1 / 30, 8
#: The links that the joints move, in a clip's order; and the feet and hands.
JOINTS, FEET, HANDS = [1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13], [5, 11], [8, 14]
LINKS = range(15)
# DeepMimic's limits in newton metres, and its gains. Stable PD control (Tan et al., 2011) bears those at long substeps.
_TORQUES, _STIFFNESS = [200, 50, *[200, 150, 90, 100, 60] * 2], [1000, 100, *[500, 500, 400, 400, 300] * 2]
_GAINS = {"positionGains": _STIFFNESS, "velocityGains": [each / 10 for each in _STIFFNESS]}


class Figure:
    """Its limbs pass through each other. Rotations and speeds of joints are laid out as a ``Clip``'s are."""

    def __init__(self) -> None:
        self._client = client = pybullet.connect(pybullet.DIRECT)
        pybullet.resetSimulation(pybullet.RESET_USE_SIMPLE_BROADPHASE, client)
        pybullet.setGravity(0, 0, -9.8, client)
        pybullet.setPhysicsEngineParameter(
            fixedTimeStep=STEP_SECONDS / _SUBSTEPS,
            numSolverIterations=10,
            deterministicOverlappingPairs=1,
            physicsClientId=client,
        )
        # A plane finds a foot's corners one substep at a time, and so lets it sink in.
        slab = pybullet.createCollisionShape(pybullet.GEOM_BOX, halfExtents=[500, 500, 1], physicsClientId=client)
        self._floor = pybullet.createMultiBody(0, slab, basePosition=[0, 0, -1], physicsClientId=client)
        pybullet.changeDynamics(self._floor, -1, lateralFriction=1.0, physicsClientId=client)
        path = os.path.join(pybullet_data.getDataPath(), "humanoid", "humanoid.urdf")
        options = {"globalScaling": 0.25, "flags": pybullet.URDF_MAINTAIN_LINK_ORDER, "physicsClientId": client}
        with muted(1):  # It warns that each ball joint has no axis.
            self._body = pybullet.loadURDF(path, [0, 0, 2], **options)
        for link in (-1, *LINKS):
            pybullet.changeDynamics(
                self._body, link, lateralFriction=0.9, linearDamping=0, angularDamping=0, physicsClientId=client
            )
        self._forces = [[torque] * (1 if hinge else 3) for torque, hinge in zip(_TORQUES, IS_HINGE, strict=True)]
        # Bullet gives every joint a braking motor; a force of 0 frees it.
        still = for_bullet(np.tile([0, 0, 0, 1.0], (1, len(JOINTS), 1)))[0]
        free = [[0.0] * len(each) for each in self._forces]
        pybullet.setJointMotorControlMultiDofArray(
            self._body, JOINTS, pybullet.POSITION_CONTROL, still, free, free, physicsClientId=client
        )
        self._start = pybullet.saveState(client)

    def place(self, clip: Clip, time: int, shift: Any = 0.0, jolt: Any = 0.0) -> None:
        """Put it in one of the clip's poses, moved by ``shift``. ``jolt`` is added to the root's speed."""
        body, client = self._body, self._client
        pybullet.restoreState(self._start, physicsClientId=client)  # Earlier contacts would push on it.
        pybullet.resetBasePositionAndOrientation(body, clip.places[time] + shift, clip.turns[time], client)
        pybullet.resetBaseVelocity(body, clip.speeds[time] + jolt, clip.spins[time], client)
        positions, speeds = for_bullet(clip.joints[None, time])[0], for_bullet(clip.joint_speeds[None, time])[0]
        pybullet.resetJointStatesMultiDof(body, JOINTS, positions, speeds, physicsClientId=client)

    def step(self, positions: Sequence[Any], speeds: Sequence[Any]) -> list[int]:
        """Drive the joints towards those for one step. Returns the links that then touch the floor."""
        body, client = self._body, self._client
        settings = body, JOINTS, pybullet.STABLE_PD_CONTROL, positions, speeds, self._forces
        for _ in range(_SUBSTEPS):
            pybullet.setJointMotorControlMultiDofArray(*settings, **_GAINS, physicsClientId=client)
            pybullet.stepSimulation(client)
        return [point[3] for point in pybullet.getContactPoints(body, self._floor, -2, -2, client) if point[9] > 0]

    def read(self) -> list[float]:
        """The root's place, turn, speed and spin (13), the feet's and hands' places (12), and each joint's state (7).

        A hinge's rotation has its angle in the place of z, and a w of NaN.
        """
        body, client = self._body, self._client
        values = [
            *sum(pybullet.getBasePositionAndOrientation(body, client) + pybullet.getBaseVelocity(body, client), ())
        ]
        for link in pybullet.getLinkStates(body, FEET + HANDS, 0, 1, client):
            values += link[0]
        for position, speed, *_ in pybullet.getJointStatesMultiDof(body, JOINTS, client):
            values += (0, 0, *position, np.nan, 0, 0, *speed) if len(position) == 1 else position + speed
        return values

    def lowest_points(self) -> np.ndarray:
        """The height of each link's lowest point, about."""
        return np.array([each.ends[:, 2].min() - each.radius for each in self.capsules(np.zeros((2, 3)))])

    def capsules(self, colours: np.ndarray) -> list[Capsule]:
        """One for each link, in the first colour or, on the left, in the second."""
        body, client, capsules = self._body, self._client, []
        for link, (centre, turn, *_) in enumerate(pybullet.getLinkStates(body, LINKS, 0, 1, client)):
            _, _, kind, size, _, offset, own_turn = pybullet.getCollisionShapeData(body, link, client)[0]
            half, radius = [0.0, 0.0, 0.0], size[0]
            if kind == pybullet.GEOM_CAPSULE:
                half, radius = [0, 0, size[0] / 2], size[1]
            elif kind == pybullet.GEOM_BOX:  # A foot, whose sole is as low as the box's.
                half, radius = [(size[0] - size[1]) / 2, 0, 0], size[1] / 2
            local = offset + rotations.rotated(np.array(own_turn), np.array([half, np.negative(half)]))
            capsules.append(Capsule(centre + rotations.rotated(np.array(turn), local), radius, colours[int(link > 8)]))
        return capsules

    def close(self) -> None:
        pybullet.disconnect(self._client)


def for_bullet(values: np.ndarray) -> list[list[list[float]]]:
    """``[B, 12, 4]`` rotations or ``[B, 12, 3]`` speeds as lists, in which a hinge has one number."""
    hinges = (values if values.shape[2] == 3 else rotations.to_vectors(values))[..., 2:].tolist()
    kinds = IS_HINGE.tolist()
    return [
        [one if is_hinge else many for many, one, is_hinge in zip(whole, own, kinds, strict=True)]
        for whole, own in zip(values.tolist(), hinges, strict=True)
    ]
