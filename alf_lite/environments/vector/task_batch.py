"""A ``TensorTask`` as a batch whose step can be traced, and as one Gymnasium environment."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from alf_lite import nest
from alf_lite.data_structures import TimeStep
from alf_lite.environments import boundary
from alf_lite.environments.access import Request
from alf_lite.environments.spaces import Leaf, leaves_of
from alf_lite.environments.tensor_task import RandomStreams, TensorTask
from alf_lite.environments.vector.batched import spec_of
from alf_lite.environments.vector.tensor_batch import TensorBatch
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops import devices
from alf_lite.ops.tensors import overwrite, where


class _Episodes(gym.vector.VectorEnv[Any, Any, Any]):
    """With next-step reset. All that changes is in ``held``, and is written in place."""

    def __init__(self, task: TensorTask, count: int, time_limit: int | None, render_mode: str | None) -> None:
        self.task, self.num_envs, self.render_mode, self._limit = task, count, render_mode, time_limit
        self._name, self.metadata = type(task).__name__, {"render_fps": task.render_fps}
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(task, name, None), gym.Space):
                raise UserError(f"{self._name} needs a Gymnasium space as its {name}.")
            setattr(self, f"single_{name}", getattr(task, name))
        self.mirror_map, self.reward_space = (getattr(task, name, None) for name in ("mirror_map", "reward_space"))
        #: The random streams' counters, each episode's length and whether it has ended, and the task's state.
        self.held: Any = *(torch.zeros(count, dtype=each) for each in (torch.int64, torch.int64, torch.bool)), ()

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        counters, lengths, ended, state = self.held
        if seed is not None:
            seeds = np.random.SeedSequence(seed).generate_state(self.num_envs, np.uint64)
            counters.copy_(torch.from_numpy(seeds.view(np.int64)))
        first = self._first(RandomStreams(counters))
        if nest.is_empty(state):
            state = nest.map_structure(lambda leaf: leaf.new_empty(leaf.shape), first)
        overwrite(state, first)
        self.held = counters, lengths.zero_(), ended.zero_(), state
        return self.task.observe(state), {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        counters, lengths, ended, state = self.held
        random = RandomStreams(counters)
        result = self.task.step(state, actions, random)
        if not (isinstance(result, tuple) and len(result) in (3, 4)):
            raise UserError(f"{self._name}.step must return the next state, reward, terminated, and perhaps an info.")
        (following, reward, terminated), info = result[:3], dict(*result[3:])
        for name, value in {"reward": reward, "terminated": terminated, **info}.items():
            if not (isinstance(value, Tensor) and value.shape[:1] == ended.shape):
                raise UserError(f"{self._name}.step must return {name} as a tensor with an entry for each environment.")
        if terminated.dtype != torch.bool or terminated.ndim > 1:
            raise UserError(f"{self._name}.step must return terminated as booleans of shape {(*ended.shape,)}.")
        if (found := _described(following)) != (wanted := _described(state)):
            raise UserError(f"{self._name}.step returned a state of {found}, but reset gave {wanted}.")
        # These may be views of the state, which now moves on.
        reward, terminated = reward.clone(), terminated & ~ended
        info = {key: where(ended, torch.full_like(own := each.float(), torch.nan), own) for key, each in info.items()}
        overwrite(state, where(ended, self._first(random), following))
        lengths.copy_((lengths + 1) * ~ended)
        truncated = lengths >= self._limit if self._limit else torch.zeros_like(ended)
        ended.copy_(terminated | truncated)
        return self.task.observe(state), reward, terminated, truncated, info

    def render(self) -> Any:
        return self.task.render(nest.map_structure(lambda leaf: leaf[0].cpu(), self.held[-1]))

    def _first(self, random: RandomStreams) -> Nest:
        for path, leaf in nest.flatten_with_paths(state := self.task.reset(random), "state"):
            if not (isinstance(leaf, Tensor) and leaf.shape[:1] == (self.num_envs,)):
                raise UserError(f"{self._name}.reset must return {path} as a tensor whose first size is the batch's.")
        return state


def _described(state: Nest) -> dict[str, Any]:
    named = nest.flatten_with_paths(state, "state")
    return {path: (tuple(leaf.shape), leaf.dtype) if isinstance(leaf, Tensor) else leaf for path, leaf in named}


class TaskBatch(TensorBatch):
    """``step_in_place`` is made of tensor operations alone, so a compiled rollout can hold it."""

    #: The latest step. The next one takes its place.
    latest: TimeStep

    def __init__(
        self,
        task: TensorTask,
        count: int,
        seed: int,
        time_limit: int | None,
        info_keys: Sequence[str],
        render_mode: str | None,
    ) -> None:
        self.task, self.time_limit = task.to(devices.HOST), time_limit
        super().__init__(_Episodes(task, count, time_limit, render_mode), devices.HOST, seed, info_keys, None)

    def move_to(self, device: torch.device) -> None:
        """Step on that device, from the next ``reset`` on."""
        if device != self.device:
            self.task, self.device, self._time_step = self.task.to(device), device, None
            own = self._env.held, self._bounds, self._env_ids
            self._env.held, self._bounds, self._env_ids = nest.map_structure(lambda leaf: leaf.to(device), own)

    def reset(self) -> TimeStep:
        super().reset()
        return self.current_time_step()

    def step(self, action: Nest) -> TimeStep:
        self.step_in_place(action)
        return self.current_time_step()

    def step_in_place(self, action: Nest) -> None:
        """``step``, with no copy of ``latest``."""
        super().step(action)

    def current_time_step(self) -> TimeStep:
        return nest.map_structure(torch.clone, super().current_time_step())

    def _arrived(self, step: TimeStep) -> TimeStep:
        if self._time_step is None:
            self.latest = self._time_step = nest.map_structure(torch.clone, step)
        overwrite(self.latest, step)
        return self.latest

    def _reach(self, request: Request) -> list[Any]:
        return [request.answered_by(self.task)] * self.batch_size


class TaskEnv(gym.Env[Any, Any]):
    """One environment with NumPy's arrays and no time limit, for wrappers, servers and ``evaluate``."""

    def __init__(self, task: TensorTask, render_mode: str | None = None) -> None:
        self._episodes, self.render_mode = _Episodes(task.cpu(), 1, None, render_mode), render_mode
        self.observation_space, self.action_space = task.observation_space, task.action_space
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": task.render_fps}
        self.mirror_map, self.reward_space = self._episodes.mirror_map, self._episodes.reward_space
        self._actions = leaves_of(task.action_space, "action")
        self._observations = leaves_of(task.observation_space, "observation")

    @torch.no_grad()
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._observation(self._episodes.reset(seed=int(self.np_random.integers(2**62)))[0]), {}

    @torch.no_grad()
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        def batched(leaf: Leaf) -> Tensor:
            values = torch.as_tensor(np.array(boundary.part_of(action, leaf)), dtype=spec_of(leaf).dtype)
            return values.reshape(1, *leaf.shape)

        observation, reward, terminated, _, info = self._episodes.step(nest.map_structure(batched, self._actions))
        numbers = {key: float(each) for key, each in info.items()}
        return self._observation(observation), reward[0].numpy()[()], bool(terminated), False, numbers

    def render(self) -> Any:
        return self._episodes.render()

    def _observation(self, given: Nest) -> Any:
        def single(leaf: Leaf) -> Any:
            return boundary.part_of(given, leaf).reshape(leaf.shape).numpy().astype(leaf.dtype)[()]

        return nest.map_structure(single, self._observations)
