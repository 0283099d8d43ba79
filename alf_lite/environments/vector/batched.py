"""``BatchedEnvironment``: shards, here or in workers, behind the ``Environment`` protocol."""

import contextlib
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_lite import nest
from alf_lite.config.portable_call import PortableCall, count_as_read
from alf_lite.data_structures import StepType, TimeStep
from alf_lite.environments.access import Reachable, Request
from alf_lite.environments.base import Environment
from alf_lite.environments.boundary import as_frame
from alf_lite.environments.spaces import Leaf
from alf_lite.environments.vector.shards import Description, Shard, common_description, shared_step
from alf_lite.environments.window import Window, can_open_window
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops.tensors import where
from alf_lite.specs import BoundedTensorSpec, TensorSpec
from alf_lite.system.worker import ProcessWorker

# Waking a sleeping core takes a tenth of a fast step, so both ends poll this long before they sleep.
_SPIN_SECONDS = 0.002
#: The key of ``info`` that ``count_lives`` reads.
LIVES = "lives"


class Batch(Reachable):
    """What our own batches have in common: the specs of their ``Description``, and ``render``."""

    shares_no_tensors = True
    _window: Window | None = None

    def __init__(self, description: Description, batch_size: int) -> None:
        self.description, self.batch_size, self.pauses = description, batch_size, description.pauses
        self.mirror_map, self.render_fps = description.mirror_map, description.render_fps
        self.gym_spaces = description.observation_space, description.action_space
        self._observation_spec, self._action_spec = nest.map_structure(spec_of, description.leaves())
        self._reward_spec = TensorSpec(description.reward_shape)
        self._time_step: TimeStep | None = None

    def observation_spec(self) -> Nest:
        return self._observation_spec

    def action_spec(self) -> Nest:
        return self._action_spec

    def reward_spec(self) -> TensorSpec:
        return self._reward_spec

    def render(self, mode: str | None = None) -> np.ndarray | None:
        """The first environment's frame, which the ``mode`` ``"human"`` shows in a window instead.

        With no ``mode``, a batch that was made without a ``render_mode`` returns ``None``.
        """
        if mode not in (None, "rgb_array", "human"):
            raise UserError(f"render's mode must be 'rgb_array' or 'human', not {mode!r}.")
        if mode == "human" and not can_open_window():
            raise UserError("there is no display for a window. Use the mode 'rgb_array'.")
        if (frame := self._frame()) is None and mode:
            raise UserError("this batch has no frames. Make it with create_environment.render_mode = 'rgb_array'.")
        if mode != "human":
            return None if frame is None else as_frame(frame)
        self._window = self._window or Window()
        self._window.show(as_frame(frame))
        return None

    def close(self) -> None:
        if self._window:
            self._window.close()

    def _frame(self) -> Any:
        raise NotImplementedError


class BatchedEnvironment(Batch):
    """Each shard is ``(env_ids, constructor)``. With ``step_in_caller``, the first stays in this process.

    Steps pass through an unnamed file of shared memory, which goes with the last process that holds it.
    ``lengths`` are those that the observation's lists and strings are padded to.
    """

    #: The environments whose episodes the metrics leave out.
    unreported: frozenset[int] = frozenset()
    #: The steps after which ``create_environment`` truncates an episode, if it does.
    time_limit: int | None = None

    def __init__(
        self,
        shards: Sequence[tuple[range, Callable[[], Shard]]],
        step_in_caller: bool,
        lengths: Mapping[str, int] | None = None,
    ) -> None:
        self._env_ids, self._has_started = [env_ids for env_ids, _ in shards], False
        self._workers: list[ProcessWorker] = []
        self._lives: np.ndarray | None = None
        with contextlib.ExitStack() as resources:
            folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
            memory = resources.enter_context(tempfile.TemporaryFile(dir=folder)).fileno()
            for index, (env_ids, make) in enumerate(shards[step_in_caller:]):
                name = f"worker {index} (environments {env_ids[0]} to {env_ids[-1]})"
                self._workers.append(ProcessWorker(name, _SPIN_SECONDS, [memory]))
                resources.callback(self._workers[-1].close)
                self._workers[-1].build(PortableCall(make, light=True))
            self._local = resources.enter_context(contextlib.closing(shards[0][1]())) if step_in_caller else None
            descriptions = [self._local.description] if self._local else []
            for worker in self._workers:
                count_as_read(worker.receive())
                descriptions.append(worker.call("description"))
            super().__init__(common_description(descriptions).padded_to(lengths), self._env_ids[-1].stop)
            self.pauses = any(each.pauses for each in descriptions)
            self._arrays = shared_step(self.description, memory, self.batch_size)
            for index, env_ids in enumerate(self._env_ids):
                self._ask(index, "attach", memory, self.batch_size, env_ids, lengths)
            self._finalizer = weakref.finalize(self, resources.pop_all().close)
        self._actions = nest.flatten_with_paths(self._arrays.prev_action, "action")
        shared = self._arrays._replace(env_info=self._arrays.env_info or ())
        self._step_arrays, self._step_layout = nest.flatten(shared), nest.structure(shared)
        #: The latest step, in the memory that the shards write into. The next step takes its place.
        self.latest: TimeStep = nest.map_structure(torch.from_numpy, shared)

    def reset(self) -> TimeStep:
        self._advance("reset")
        return self.current_time_step()

    def step(self, action: Nest) -> TimeStep:
        self.step_in_place(action)
        return self.current_time_step()

    def step_in_place(self, action: Nest) -> None:
        """``step``, with no copy of ``latest``."""
        if not self._has_started:
            self._advance("reset")
        leaves = [action] if type(action) is Tensor else nest.flatten(action)
        for (name, array), leaf in zip(self._actions, leaves, strict=True):
            values = leaf.numpy(force=True) if isinstance(leaf, Tensor) else np.asarray(leaf)
            if values.shape != array.shape:
                raise UserError(f"the environment got {name} of shape {values.shape}; its spec says {array.shape}.")
            array[:] = values
        self._advance("step")

    def current_time_step(self) -> TimeStep:
        if not self._has_started:
            self._advance("reset")
        if self._time_step is None:
            copies: Any = self._step_layout.unflatten([torch.from_numpy(array.copy()) for array in self._step_arrays])
            self._time_step = copies
        return self._time_step

    def judge_goals(self, achieved: Tensor, desired: Tensor) -> tuple[Tensor, Tensor]:
        """For a goal task: the reward of each ``[N, ...]`` pair, and whether it ends the episode."""
        reward, ended = self._ask(0, "judge_goals", achieved.numpy(force=True), desired.numpy(force=True))
        return torch.tensor(reward).float().to(achieved.device), torch.tensor(ended).bool().to(achieved.device)

    def count_lives(self) -> None:
        """From now on, a step that loses a life has a discount of 0."""
        self._lives = np.full(self.batch_size, np.nan)

    def check_rounding(self) -> None:
        self._ask(0, "check_rounding")

    def reseed(self, seed: int) -> None:
        """Have the next ``reset`` of a batch of one start as it would in a new one with this seed."""
        self._ask(0, "reseed", [seed])

    def let_go(self) -> None:
        """Leave any environment servers to other clients, such as collectors, until the next ``reset``."""
        self._ask(0, "let_go")

    def close(self) -> None:
        super().close()
        self._finalizer()

    def _frame(self) -> Any:
        return self._ask(0, "render")

    def _reach(self, request: Request) -> list[Any]:
        self._check_open()
        return [each for shard in range(len(self._env_ids)) for each in self._ask(shard, "reach", request)]

    def _check_open(self) -> None:
        if self._workers and not self._finalizer.alive:
            raise UserError("this environment has been closed, as a trainer's is when train() ends.")

    def _advance(self, method: str) -> None:
        self._check_open()
        local, workers = self._local, self._workers
        if self.pauses and method == "step" and (ended := self._arrays.step_type == StepType.LAST).any():
            # A shard pauses for its own episodes, so one without any to start is held back.
            starts = [ended[each.start : each.stop].any() for each in self._env_ids]
            local, workers = local if starts[0] else None, [*itertools.compress(workers, starts[bool(local) :])]
            self._arrays.reward[:] = 0
        for worker in workers:
            worker.send(method)
        if local:
            getattr(local, method)()
        for worker in workers:
            worker.receive()
        if StepType.FIRST in self._arrays.step_type.tolist():
            for _, array in self._actions:
                array[self._arrays.step_type == StepType.FIRST] = 0
        if self._lives is not None:
            self._end_lives(self._lives)
        self._time_step, self._has_started = None, True

    def _end_lives(self, before: np.ndarray) -> None:
        lives, has_stepped = self._arrays.env_info[LIVES], self._arrays.step_type != StepType.FIRST
        if np.isnan(lives[has_stepped]).any():
            raise UserError(f"lives_as_episodes needs {LIVES!r} in the info of each step, but one has none.")
        self._arrays.discount[has_stepped & (lives < before)] = 0
        before[:] = lives

    def _ask(self, shard: int, method: str, *arguments: Any) -> Any:
        if self._local and shard == 0:
            return getattr(self._local, method)(*arguments)
        return self._workers[shard - bool(self._local)].call(method, *arguments)


def spec_of(leaf: Leaf) -> BoundedTensorSpec:
    return BoundedTensorSpec(leaf.shape, leaf.dtype.name, *leaf.short_bounds())


def needs_clipping(env: Environment) -> bool:
    return not getattr(env, "gym_spaces", None) and any(map(_has_bounds, nest.flatten(env.action_spec())))


class Clipping:
    """A user's own batch gets its actions within their bounds, as ours see to for themselves."""

    def __init__(self, action_spec: Nest, device: torch.device) -> None:
        self._bounds = [
            [bound.to(device) for bound in spec.bounds()] if _has_bounds(spec) else None
            for spec in nest.flatten(action_spec)
        ]

    def clipped(self, action: Nest) -> Nest:
        pairs = zip(nest.flatten(action), self._bounds, strict=True)
        return nest.structure(action).unflatten([leaf.clamp(*bounds) if bounds else leaf for leaf, bounds in pairs])

    def with_unclipped(self, step: TimeStep, action: Nest) -> TimeStep:
        """A policy sees its previous action as it chose it. What the environment reports otherwise is left alone."""

        def restored(given: Tensor, clipped: Tensor, own: Tensor) -> Tensor:
            return own.detach().where(given == clipped, given) if given.shape == own.shape else given

        if nest.structure(step.prev_action) != nest.structure(action):
            return step
        previous = nest.map_structure(restored, step.prev_action, self.clipped(action), action)
        return step._replace(prev_action=where(step.is_first(), step.prev_action, previous))


def _has_bounds(spec: Any) -> bool:
    return isinstance(spec, BoundedTensorSpec) and spec.is_continuous
