"""``BatchedEnvironment``: shards, here or in workers, behind the ``Environment`` protocol."""

import contextlib
import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_lite import nest
from alf_lite.config.portable_call import PortableCall, count_as_read
from alf_lite.data_structures import StepType, TimeStep
from alf_lite.environments.access import Reachable, Request
from alf_lite.environments.spaces import Leaf, leaves_of
from alf_lite.environments.vector.shards import Shard, StepArrays, common_description
from alf_lite.environments.window import Rendering
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops.tensors import where
from alf_lite.specs import BoundedTensorSpec, TensorSpec
from alf_lite.system.worker import Portable, ProcessWorker

# Waking a sleeping core takes a tenth of a fast step, so both ends poll this long before they sleep.
_SPIN_SECONDS = 0.002
#: The key of ``info`` that ``count_lives`` reads.
LIVES = "lives"


class BatchedEnvironment(Reachable, Rendering):
    """Each shard is ``(rows, constructor)``. With ``step_in_caller``, the first stays in this process.

    Steps pass through an unnamed file of shared memory, which goes with the last process that holds it.
    """

    shares_no_tensors = True
    #: The environments whose episodes the metrics leave out.
    unreported: frozenset[int] = frozenset()
    #: The steps after which ``create_environment`` truncates an episode, if it does.
    time_limit: int | None = None

    def __init__(self, shards: Sequence[tuple[range, Callable[[], Shard]]], step_in_caller: bool) -> None:
        self.batch_size = shards[-1][0].stop
        self._workers: list[ProcessWorker] = []
        self._time_step: TimeStep | None = None
        self._has_started = False
        self._lives: np.ndarray | None = None
        with contextlib.ExitStack() as resources:
            memory = resources.enter_context(
                tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
            )
            remote = shards[step_in_caller:]
            for index, (rows, make) in enumerate(remote):
                name = f"worker {index} (environments {rows[0]} to {rows[-1]})"
                self._workers.append(ProcessWorker(name, _SPIN_SECONDS, [memory.fileno()]))
                resources.callback(self._workers[-1].close)
                self._workers[-1].build(PortableCall(make, light=True))
            self._local = resources.enter_context(contextlib.closing(shards[0][1]())) if step_in_caller else None
            descriptions = [self._local.description] if self._local else []
            for worker in self._workers:
                count_as_read(worker.receive())
                descriptions.append(worker.call("description"))
            self.description = description = common_description(descriptions)

            dtype, views = StepArrays.layout(description, self.batch_size)
            memory.truncate(dtype.itemsize)
            self._arrays = views(mmap.mmap(memory.fileno(), dtype.itemsize))
            if self._local:
                self._local.attach(self._arrays, shards[0][0])
            for worker, (rows, _) in zip(self._workers, remote, strict=True):
                worker.call("attach_file", memory.fileno(), self.batch_size, rows)
            self._finalizer = weakref.finalize(self, resources.pop_all().close)

        self.mirror_map, self.render_fps = description.mirror_map, description.render_fps
        #: Whether the call of ``step`` after any LAST only starts those episodes, while the other environments wait.
        self.pauses = any(each.pauses for each in descriptions)
        self._rows = [slice(rows.start, rows.stop) for rows, _ in shards]
        self.gym_spaces = description.observation_space, description.action_space
        self._observation_spec = nest.map_structure(spec_of, leaves_of(description.observation_space, "observation"))
        self._action_spec = nest.map_structure(spec_of, leaves_of(description.action_space, "action"))
        self._reward_spec = TensorSpec(description.reward_shape)
        self._actions = nest.flatten_with_paths(self._arrays.action, "action")
        arrays = self._arrays
        shared = TimeStep(
            arrays.step_type,
            arrays.reward,
            arrays.discount,
            arrays.observation,
            prev_action=arrays.action,
            env_id=np.arange(self.batch_size, dtype=np.int32),
            env_info=arrays.info or (),
        )
        self._step_arrays, self._step_layout = nest.flatten(shared), nest.structure(shared)
        #: The latest step, in the memory that the shards write into. The next step takes its place.
        self.latest: TimeStep = nest.map_structure(torch.from_numpy, shared)

    def observation_spec(self) -> Nest:
        return self._observation_spec

    def action_spec(self) -> Nest:
        return self._action_spec

    def reward_spec(self) -> TensorSpec:
        return self._reward_spec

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
        reward, ended = self._ask_first_shard("judge_goals", achieved.numpy(force=True), desired.numpy(force=True))
        return torch.tensor(reward).to(achieved.device, torch.float32), torch.tensor(ended).to(
            achieved.device, torch.bool
        )

    def count_lives(self) -> None:
        """From now on, a step that loses a life has a discount of 0."""
        self._lives = np.full(self.batch_size, np.nan)

    def check_rounding(self) -> None:
        self._ask_first_shard("check_rounding")

    def reseed(self, seed: int) -> None:
        """Have the next ``reset`` of a batch of one start as it would in a new one with this seed."""
        self._ask_first_shard("reseed", [seed])

    def let_go(self) -> None:
        """Leave any environment servers to other clients, such as collectors, until the next ``reset``."""
        self._ask_first_shard("let_go")

    def close(self) -> None:
        super().close()
        self._finalizer()

    def _picture(self) -> np.ndarray | None:
        return self._ask_first_shard("render")

    def _reach(self, request: Request) -> list[Any]:
        self._check_open()
        answers = self._local.reach(request) if self._local else []
        return answers + [
            each for worker in self._workers for each in worker.call("reach_from_afar", Portable(request))
        ]

    def _check_open(self) -> None:
        if self._workers and not self._finalizer.alive:
            raise UserError("this environment has been closed, as a trainer's is when train() ends.")

    def _advance(self, method: str) -> None:
        self._check_open()
        local, workers = self._local, self._workers
        if self.pauses and method == "step" and (ended := self._arrays.step_type == StepType.LAST).any():
            # A shard pauses for its own episodes, so one without any to start is held back.
            starts = [ended[rows].any() for rows in self._rows]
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
        lives, has_stepped = self._arrays.info[LIVES], self._arrays.step_type != StepType.FIRST
        if np.isnan(lives[has_stepped]).any():
            raise UserError(f"lives_as_episodes needs {LIVES!r} in the info of each step, but one has none.")
        self._arrays.discount[has_stepped & (lives < before)] = 0
        before[:] = lives

    def _ask_first_shard(self, method: str, *arguments: Any) -> Any:
        if self._local:
            return getattr(self._local, method)(*arguments)
        return self._workers[0].call(method, *arguments)


def spec_of(leaf: Leaf) -> BoundedTensorSpec:
    return BoundedTensorSpec(leaf.shape, leaf.dtype.name, *leaf.short_bounds())


def needs_clipping(env: Any) -> bool:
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
