"""``Shard``: a group of environments in one process that writes its steps into given arrays.

Nothing here imports torch, so that workers stay small.
"""

import mmap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.environments import boundary
from alf_lite.environments.access import Request
from alf_lite.environments.rounding import RoundingCheck
from alf_lite.environments.spaces import Leaf, leaves_of
from alf_lite.processes.worker import Portable


class Description(NamedTuple):
    """What all the environments of a batch have in common."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    reward_shape: tuple[int, ...]
    info_keys: tuple[str, ...]
    mirror_map: Any
    render_fps: float | None
    pauses: bool = False


class StepArrays(NamedTuple):
    """One step of a batch, as views of a block of memory that processes can share."""

    step_type: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    observation: Nest
    action: Nest
    info: dict[str, np.ndarray]

    @classmethod
    def layout(cls, description: Description, batch_size: int) -> tuple[np.dtype[Any], Callable[[Any], "StepArrays"]]:
        """The block's dtype, and a function from a buffer of that size to its views."""
        scalar, unit = np.zeros((), np.float32), np.zeros((), np.int32)
        parts: Nest = (
            unit,
            np.zeros(description.reward_shape, np.float32),
            scalar,
            leaves_of(description.observation_space, "observation"),
            leaves_of(description.action_space, "action"),
            dict.fromkeys(description.info_keys, scalar),
        )
        fields = [(str(i), part.dtype, (batch_size, *part.shape)) for i, part in enumerate(nest.flatten(parts))]
        dtype = np.dtype(fields, align=True)

        def views(buffer: Any) -> StepArrays:
            block: Any = np.ndarray((), dtype, buffer)
            return cls(*nest.pack_sequence_as(parts, [block[name] for name, *_ in fields]))

        return dtype, views


class Shard:
    """Steps its environments with next-step reset: the call after LAST returns FIRST."""

    def __init__(self, description: Description, seeds: Sequence[int]) -> None:
        self.description = description
        self._seeds: Sequence[int] | None = seeds
        self._observation_leaves = nest.flatten(leaves_of(description.observation_space, "observation"))
        self._action_leaves = leaves_of(description.action_space, "action")

    def attach(self, arrays: StepArrays, rows: range) -> None:
        """Use these rows of ``arrays`` from now on."""
        self._arrays: StepArrays = nest.map_structure(lambda array: array[rows.start : rows.stop], arrays)
        self._observations = list(zip(self._observation_leaves, nest.flatten(self._arrays.observation), strict=True))

    def attach_file(self, descriptor: int, batch_size: int, rows: range) -> None:
        """In a worker: use these rows of the arrays that an open file holds."""
        dtype, views = StepArrays.layout(self.description, batch_size)
        self.attach(views(mmap.mmap(descriptor, dtype.itemsize)), rows)

    def check_rounding(self) -> None:
        """Refuse observations that lose their digits as float32, once the first steps show that."""
        for leaf, array in self._observations:
            leaf.rounding = RoundingCheck(leaf.name, leaf.shape, len(array))

    def reseed(self, seeds: Sequence[int]) -> None:
        """Use these seeds at the next ``reset``."""
        self._seeds = seeds

    def reset(self) -> None:
        seeds, self._seeds = self._seeds, None
        try:
            self._reset(seeds)
        except (TypeError, ValueError) as error:
            boundary.explain_old_api(error, "reset")
            raise

    def step(self) -> None:
        leaves, given = self._action_leaves, self._arrays.action
        actions = leaves.members(given) if type(leaves) is Leaf else nest.map_structure(Leaf.members, leaves, given)
        try:
            self._step(actions)
        except (TypeError, ValueError) as error:
            boundary.explain_old_api(error, "step")
            raise

    def render(self) -> np.ndarray | None:
        """The first environment's picture."""
        frame = self._render()
        return None if frame is None else boundary.as_picture(frame)

    def reach(self, request: Request) -> list[Any]:
        """Each environment's answer."""
        raise UserError(f"{request.kind} cannot reach an environment behind a server.")

    def reach_from_afar(self, request: Request) -> Portable:
        return Portable(self.reach(request))

    def judge_goals(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a goal task: the reward of each ``[N, ...]`` pair, and whether it ends the episode."""
        raise UserError("hindsight needs a plain Gymnasium environment on this machine, to call its compute_reward.")

    def let_go(self) -> None:
        """Let another client use what lies behind a server, until the next ``reset``."""

    def close(self) -> None:
        raise NotImplementedError

    def _render(self) -> Any:
        raise NotImplementedError

    def _reset(self, seeds: Sequence[int] | None) -> None:
        raise NotImplementedError

    def _step(self, actions: Nest) -> None:
        raise NotImplementedError


def common_description(descriptions: Sequence[Description]) -> Description:
    """The first description, after checking that the others have its layout and actions."""

    def layout(description: Description) -> Any:
        leaves = nest.flatten(leaves_of(description.observation_space, "observation"))
        return [(leaf.name, leaf.shape, leaf.dtype) for leaf in leaves], description.action_space

    for other in descriptions[1:]:
        if layout(other) != layout(descriptions[0]):
            first, second = ((each.observation_space, each.action_space) for each in (descriptions[0], other))
            raise UserError(f"the environments' spaces differ: {first} and {second}.")
    return descriptions[0]


def describe(env: Any, observation_space: Any, action_space: Any, info_keys: Sequence[str]) -> Description:
    def declared(name: str) -> Any:
        if isinstance(env, gym.Env):
            return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
        return getattr(env.unwrapped, name, None)

    reward_shape = getattr(declared("reward_space"), "shape", ())
    fps = env.metadata.get("render_fps")
    return Description(observation_space, action_space, reward_shape, tuple(info_keys), declared("mirror_map"), fps)
