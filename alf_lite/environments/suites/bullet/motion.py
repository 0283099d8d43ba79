"""The motion task: move as a clip does, from any point along it (Peng et al., 2018). docs/motion.md describes it."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from alf_lite.environments.suites.bullet import rotations
from alf_lite.environments.suites.bullet.batch import Info, OneRobot, RobotBatch
from alf_lite.environments.suites.bullet.camera import LEFT_SKIN, SKIN, Capsule
from alf_lite.environments.suites.bullet.clips import IS_HINGE, read_clip
from alf_lite.environments.suites.bullet.figure import FEET, LINKS, STEP_SECONDS, Figure, for_bullet
from alf_lite.environments.suites.bullet.world import pybullet_data

_METADATA = {"render_modes": ["rgb_array"], "render_fps": round(1 / STEP_SECONDS)}
# The axes that the joints turn about, and the radians by which an action of 1 turns a target.
_AXES, _REACH = ~IS_HINGE[:, None] | np.array([False, False, True]), 0.5
_OBSERVED = 31 + 2 * int(_AXES.sum())
# In metres: a link that the clip brings so near the floor may touch it, and a root this far too low or high has fallen.
_NEAR_THE_FLOOR, _FALLEN = 0.04, 0.35
_JOLT = 0.1
# Of the errors in the joints' rotations, their speeds, the feet and hands, the root's pose, and its speed.
_WEIGHTS, _SHARPNESS = np.array([0.45, 0.05, 0.15, 0.15, 0.2]), (10.0, 0.1, 50.0, 10.0, 4.0)
_BESIDE, _CLIP_COLOURS = np.array([1.3, 0, 0]), np.array([[120, 160, 215], [85, 115, 185]])


class _State(NamedTuple):
    """For a batch. ``ends`` are the feet and hands, from the root."""

    places: np.ndarray
    turns: np.ndarray
    speeds: np.ndarray
    spins: np.ndarray
    ends: np.ndarray
    joints: np.ndarray
    joint_speeds: np.ndarray

    @classmethod
    def of(cls, readings: list[list[float]]) -> "_State":
        places, turns, speeds, spins, ends, rest = np.split(np.array(readings), [3, 7, 10, 13, 25], axis=1)
        joints, joint_speeds = np.split(rest.reshape(len(rest), -1, 7), [4], axis=2)
        joints[:, IS_HINGE] = rotations.from_vectors(joints[:, IS_HINGE, :3])
        return cls(places, turns, speeds, spins, ends.reshape(-1, 4, 3) - places[:, None], joints, joint_speeds)


class MotionVectorEnv(RobotBatch):
    metadata = _METADATA | RobotBatch.metadata

    def __init__(self, clip: str | os.PathLike[str] = "walk", num_envs: int = 1, max_episode_steps: Any = 600) -> None:
        self._clip = read_clip(clip, Path(pybullet_data.getDataPath(), "data", "motions"), STEP_SECONDS)
        super().__init__([Figure() for _ in range(num_envs)], _OBSERVED, int(_AXES.sum()), max_episode_steps)
        self._length = len(self._clip.places) - 1
        self._model: Figure | None = None
        readings, lowest = [], []
        for time in range(self._length + 1):
            self.worlds[0].place(self._clip, time)
            readings.append(self.worlds[0].read())
            lowest.append(self.worlds[0].lowest_points())
        self._wanted, self._lifts = _State.of(readings), np.maximum(-np.min(lowest, axis=1), 0)
        self._may_touch = np.min(lowest, axis=0) < _NEAR_THE_FLOOR
        self._target_speeds = for_bullet(self._clip.joint_speeds)
        self._stride = (self._clip.places[-1] - self._clip.places[0]) * [1, 1, 0]
        # In steps from the clip's start, counting on through its loops.
        self._times = np.zeros(num_envs, np.int64)

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        starting, offsets = self._ended, np.zeros((self.num_envs, *_AXES.shape))
        offsets[:, _AXES] = _REACH * np.minimum(np.maximum(actions, -1), 1)
        self._times += 1
        phases = self._phases()
        targets = for_bullet(rotations.product(self._clip.joints[phases], rotations.from_vectors(offsets)))
        touches = np.zeros((self.num_envs, len(LINKS)), bool)
        for index, (world, phase) in enumerate(zip(self.worlds, phases.tolist(), strict=True)):
            if starting[index]:
                self._start_episode(index)
            else:
                touches[index, world.step(targets[index], self._target_speeds[phase])] = True
        state, phases = _State.of([world.read() for world in self.worlds]), self._phases()
        wanted = _State(*(each[phases] for each in self._wanted))
        observation, errors = self._compared(state, wanted, phases, touches)

        self._steps += 1
        is_astray = np.abs(state.places[:, 2] - wanted.places[:, 2]) > _FALLEN
        terminated = ((touches & ~self._may_touch).any(axis=1) | is_astray) & ~starting
        truncated = (self._steps >= self._max_episode_steps) | ((self._times >= self._length) & (not self._clip.loops))
        self._ended = terminated | truncated
        drift = np.hypot(*(state.places - wanted.places - self._shifts()).T[:2])
        info = {"is_success": ~terminated, "drift": drift, "pose_error": np.sqrt(errors[0].mean(1))}
        # Each joint is paid by itself, or a few large errors would hide what the others gain.
        scores = [np.exp(-sharpness * each).mean(1) for sharpness, each in zip(_SHARPNESS, errors, strict=True)]
        return observation, _WEIGHTS @ scores * ~starting, terminated, truncated, info

    def scene(self) -> tuple[list[Capsule], np.ndarray]:
        """The clip plays in blue, at a fixed distance in front of the robot."""
        self._model = model = self._model or Figure()
        place, phase = np.array(self.worlds[0].read()[:3]), int(self._phases()[0])
        model.place(self._clip, phase, (place - self._clip.places[phase]) * [1, 1, 0] + _BESIDE)
        return [
            *self.worlds[0].capsules(np.array([SKIN, LEFT_SKIN])),
            *model.capsules(_CLIP_COLOURS),
        ], place + _BESIDE / 2

    def close_extras(self, **kwargs: Any) -> None:
        super().close_extras()
        if self._model:
            self._model.close()

    def _phases(self) -> np.ndarray:
        return self._times % self._length if self._clip.loops else np.minimum(self._times, self._length)

    def _shifts(self) -> np.ndarray:
        return (self._times // self._length * self._clip.loops)[:, None] * self._stride

    def _start_episode(self, index: int) -> None:
        """A pose that reaches into the floor is lifted out of it."""
        generator = self._generators[index]
        self._times[index], self._steps[index] = (time := int(generator.integers(self._length))), -1
        jolt = generator.uniform(-_JOLT, _JOLT, 3) * [1, 1, 0]
        self.worlds[index].place(self._clip, time, np.array([0, 0, self._lifts[time]]), jolt)

    def _compared(
        self, state: _State, wanted: _State, phases: np.ndarray, touches: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The observation, and five ``[B, parts]`` squared errors. Neither depends on the place on the floor."""
        joints, turn = rotations.between(wanted.joints, state.joints), rotations.between(wanted.turns, state.turns)
        height, ends = state.places[:, 2:] - wanted.places[:, 2:], state.ends - wanted.ends
        speed, angles = state.speeds - wanted.speeds, 2 * np.pi * phases[:, None] / self._length * [1, 2, 4]
        body = [
            height,
            turn,
            speed,
            state.spins,
            ends.reshape(-1, 12),
            touches[:, FEET],
            phases[:, None] / self._length,
        ]
        parts = [*body, np.sin(angles), np.cos(angles), joints[:, _AXES], 0.1 * state.joint_speeds[:, _AXES]]
        errors = joints, state.joint_speeds - wanted.joint_speeds, ends, np.concatenate([height, turn], 1), speed
        squares = [np.square(each).sum(-1).reshape(self.num_envs, -1) for each in errors]
        return np.concatenate(parts, axis=1, dtype=np.float32), squares


class MotionEnv(OneRobot):
    metadata = _METADATA

    def __init__(
        self, clip: str | os.PathLike[str] = "walk", render_mode: str | None = None, width: int = 640, height: int = 480
    ) -> None:
        super().__init__(MotionVectorEnv(clip, max_episode_steps=np.inf), render_mode, width, height)
