"""What sets each locomotion task apart. The figures are those of pybullet's own tasks.

An observation is 8 body values (height, sine and cosine of the heading, 3 speeds, roll, pitch), then
each joint's position and speed, then each foot's contact.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from alf_lite.data_structures import MirrorMap

BODY_VALUES = 8


class Robot(NamedTuple):
    model: str
    power: float
    gears: Sequence[float]
    feet: Sequence[str]
    #: ``(height, pitch, foot contacts) -> bool``, over a batch.
    is_upright: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    upright_bonus: float = 1.0
    ends_on_fall: bool = True
    energy_scale: float = 1.0
    #: The height that the observation is relative to; by default the torso's at reset.
    base_height: float | None = None
    mirror_map: MirrorMap | None = None
    #: Whether its model lets all of its shapes collide with each other.
    touches_itself: bool = False


def _mirror(joints: Sequence[int], negated: Sequence[int], feet: Sequence[int]) -> MirrorMap:
    """The mirror map that sends joints and feet to these places and negates some joints."""
    signs = [-1 if joint in negated else 1 for joint in range(len(joints))]
    order = [
        *range(BODY_VALUES),
        *(BODY_VALUES + 2 * joint + part for joint in joints for part in (0, 1)),
        *(BODY_VALUES + 2 * len(joints) + foot for foot in feet),
    ]
    # The heading's sine, the sideways speed and the roll change sign.
    body_signs = [1, -1, 1, 1, -1, 1, -1, 1]
    return MirrorMap(order, body_signs + np.repeat(signs, 2).tolist() + [1] * len(feet), joints, signs)


def _stands(height: np.ndarray, pitch: np.ndarray, contacts: np.ndarray) -> np.ndarray:
    return (height > 0.8) & (np.abs(pitch) < 1.0)


ROBOTS = {
    "HumanoidBulletEnv-v0": Robot(
        "humanoid_symmetric.xml",
        power=0.41,
        gears=[100] * 3 + [100, 100, 300, 200] * 2 + [75] * 6,
        feet=["right_foot", "left_foot"],
        is_upright=lambda height, pitch, contacts: height > 0.78,
        upright_bonus=2.0,
        energy_scale=4.25,
        base_height=0.8,
        touches_itself=True,
        # Abdomen z, y, x; then right and left leg; then right and left arm.
        mirror_map=_mirror([0, 1, 2, 7, 8, 9, 10, 3, 4, 5, 6, 14, 15, 16, 11, 12, 13], [0, 2, 11, 12, 14, 15], [1, 0]),
    ),
    "AntBulletEnv-v0": Robot(
        "ant.xml",
        power=2.5,
        gears=[100] * 8,
        feet=["front_left_foot", "front_right_foot", "left_back_foot", "right_back_foot"],
        is_upright=lambda height, pitch, contacts: height > 0.26,
        # Hip and ankle of each leg, anticlockwise from the front left. Hips turn the other way.
        mirror_map=_mirror([6, 7, 4, 5, 2, 3, 0, 1], [0, 2, 4, 6], [3, 2, 1, 0]),
    ),
    "HalfCheetahBulletEnv-v0": Robot(
        "half_cheetah.xml",
        power=0.9,
        gears=[120, 90, 60, 140, 60, 30],
        feet=["ffoot", "fshin", "fthigh", "bfoot", "bshin", "bthigh"],
        is_upright=lambda height, pitch, contacts: (np.abs(pitch) < 1.0) & ~contacts[:, [1, 2, 4, 5]].any(axis=1),
        ends_on_fall=False,
    ),
    "HopperBulletEnv-v0": Robot("hopper.xml", power=0.75, gears=[100] * 3, feet=["foot"], is_upright=_stands),
    "Walker2DBulletEnv-v0": Robot(
        "walker2d.xml",
        power=0.4,
        gears=[100, 100, 30] * 2,
        feet=["foot", "foot_left"],
        is_upright=_stands,
        mirror_map=_mirror([3, 4, 5, 0, 1, 2], [], [1, 0]),
    ),
}
