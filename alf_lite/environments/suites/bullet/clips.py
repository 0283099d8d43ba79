"""``read_clip``: a motion clip in DeepMimic's format, as poses at even times in a world whose z is up."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alf_lite.environments.suites.bullet import rotations
from alf_lite.errors import UserError, did_you_mean

#: In a frame's order: chest, neck, then hip, knee, ankle, shoulder and elbow on the right, and those on the left.
IS_HINGE = np.array([False, False, *[False, True, False, False, True] * 2])
_NUMBERS = 8 + int(np.where(IS_HINGE, 1, 4).sum())
_LONGEST_SECONDS, _MOST_BYTES = 600, 2**26
# A file's y is up.
_UPRIGHT = rotations.from_vectors(np.array([np.pi / 2, 0, 0]))


class Clip(NamedTuple):
    """``N + 1`` poses, a step apart. In one that loops, the last is the first again, but further on.

    The root has ``[N + 1, 3]`` places and ``[N + 1, 4]`` turns. The joints have ``[N + 1, 12, 4]`` rotations, where a
    hinge turns about its z. Speeds are vectors: the root's in the world, and each joint's in its child's frame.
    """

    loops: bool
    places: np.ndarray
    turns: np.ndarray
    joints: np.ndarray
    speeds: np.ndarray
    spins: np.ndarray
    joint_speeds: np.ndarray


def read_clip(clip: str | os.PathLike[str], bundled: Path, step_seconds: float) -> Clip:
    """``clip`` is a file, or the name of one in ``bundled``. It is stretched a little, to a whole number of steps."""
    names = {each.stem.removeprefix("humanoid3d_"): each for each in sorted(bundled.glob("humanoid3d_*.txt"))}
    if not (path := names.get(str(clip), Path(clip).expanduser())).is_file():
        raise UserError(
            f"the clip {str(clip)!r} is no file, and none of {list(names)}.{did_you_mean(str(clip), names)}"
        )
    loops, frames = _frames_in(path)
    times = np.concatenate([[0], np.cumsum(frames[:-1, 0])])
    if (frames[:-1, 0] <= 0).any() or not 2 * step_seconds <= times[-1] <= _LONGEST_SECONDS:
        limits = f"from {2 * step_seconds:.2f} to {_LONGEST_SECONDS} seconds"
        raise UserError(
            f"{path}: each frame but the last must start with a duration above 0, and all must last {limits}."
        )
    parts = np.split(frames[:, 8:], np.cumsum(np.where(IS_HINGE, 1, 4))[:-1], axis=1)
    turns = [_rotations_in(part, path) for part in (frames[:, 4:8], *parts)]
    poses = np.stack([rotations.product(_UPRIGHT, turns[0]), *turns[1:]], 1)

    wanted = np.interp(np.linspace(0, times[-1], round(times[-1] / step_seconds) + 1), times, np.arange(len(times)))
    before = np.minimum(wanted.astype(int), len(times) - 2)
    share = (wanted - before)[:, None]
    places = rotations.rotated(_UPRIGHT, (1 - share) * frames[before, 1:4] + share * frames[before + 1, 1:4])
    way = share[..., None] * rotations.between(poses[before], poses[before + 1])
    poses = rotations.product(poses[before], rotations.from_vectors(way))

    speeds = _at_the_poses(np.diff(places, axis=0), loops) / step_seconds
    spins = _at_the_poses(rotations.between(poses[:-1], poses[1:]), loops) / step_seconds
    return Clip(
        loops, places, poses[:, 0], poses[:, 1:], speeds, rotations.rotated(poses[:, 0], spins[:, 0]), spins[:, 1:]
    )


def _frames_in(path: Path) -> tuple[bool, np.ndarray]:
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is larger than the {_MOST_BYTES // 2**20} MB that a clip may have.")
    try:
        content = json.loads(path.read_bytes())
        loop, frames = content.get("Loop", "none"), np.array(content["Frames"], float)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UserError(
            f'{path} must be JSON with "Frames", a list of equally long lists of numbers: {error}'
        ) from None
    if frames.ndim != 2 or frames.shape[1] != _NUMBERS or len(frames) < 2 or not np.isfinite(frames).all():
        raise UserError(f"{path} must have two or more frames of {_NUMBERS} finite numbers, not {frames.shape}.")
    if loop not in ("wrap", "none"):
        raise UserError(f'{path}: "Loop" must be "wrap" or "none", not {loop!r}.')
    return loop == "wrap", frames


def _rotations_in(numbers: np.ndarray, path: Path) -> np.ndarray:
    """A file has a hinge's angle, or a quaternion with its w first."""
    if numbers.shape[1] == 1:
        return rotations.from_vectors(numbers * [0, 0, 1])
    if ((sizes := np.linalg.norm(numbers, axis=1, keepdims=True)) < 0.5).any():
        raise UserError(f"{path}: frame {int(sizes.argmin())} has a rotation that is no unit quaternion.")
    return np.roll(numbers, -1, axis=1) / sizes


def _at_the_poses(changes: np.ndarray, loops: bool) -> np.ndarray:
    """The mean of the changes on both sides of each pose."""
    first, last = (changes[-1:], changes[:1]) if loops else (changes[:1], changes[-1:])
    padded = np.concatenate([first, changes, last])
    return (padded[:-1] + padded[1:]) / 2
