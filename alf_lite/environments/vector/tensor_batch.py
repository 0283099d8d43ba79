"""``TensorBatch``: a vector environment that takes and returns tensors, on any device, with no trip through NumPy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_lite import nest
from alf_lite.data_structures import StepType, TimeStep
from alf_lite.environments import boundary
from alf_lite.environments.access import Request
from alf_lite.environments.spaces import Leaf
from alf_lite.environments.vector import autoreset
from alf_lite.environments.vector.batched import Batch
from alf_lite.environments.vector.shards import describe, first_frame
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops import devices
from alf_lite.ops.tensors import where
from alf_lite.specs import TensorSpec


class TensorBatch(Batch):
    """Shapes are checked against the declared spaces. Values are not, since that would wait for the device."""

    def __init__(
        self, env: Any, device: torch.device, seed: int, info_keys: Sequence[str], lengths: Mapping[str, int] | None
    ) -> None:
        self._env, self.device = autoreset.with_next_step_reset(env), device
        super().__init__(describe(self._env, info_keys).padded_to(lengths), env.num_envs)
        self._seed: int | None = seed
        self._observations, self._actions = self.description.leaves()
        self._bounds = [devices.moved(spec.bounds(spec.dtype), device) for spec in nest.flatten(self._action_spec)]
        self._env_ids = torch.arange(self.batch_size, dtype=torch.int32, device=device)

    @torch.no_grad()
    def reset(self) -> TimeStep:
        seed, self._seed = self._seed, None
        observation, info = boundary.reset_result(self._env.reset(seed=seed))

        def zeros(spec: TensorSpec) -> Tensor:
            return torch.zeros((self.batch_size, *spec.shape), dtype=spec.dtype, device=self.device)

        reward, action = nest.map_structure(zeros, (self._reward_spec, self._action_spec))
        discount = torch.ones(self.batch_size, device=self.device)
        step_type = torch.full_like(self._env_ids, StepType.FIRST)
        return self._keep(step_type, reward, discount, observation, action, info)

    @torch.no_grad()
    def step(self, action: Nest) -> TimeStep:
        going = (self._time_step or self.reset()).step_type != StepType.LAST
        given, specs = [], nest.flatten(self._action_spec)
        for leaf, spec, each in zip(nest.flatten(self._actions), specs, nest.flatten(action), strict=True):
            each = torch.as_tensor(each, dtype=spec.dtype, device=self.device)
            if each.shape != (wanted := (self.batch_size, *leaf.shape)):
                raise UserError(f"the environment got {leaf.name} of shape {(*each.shape,)}; its spec says {wanted}.")
            given.append(where(going, each, each.new_zeros(())))
        members = [each.clamp(*bounds) for each, bounds in zip(given, self._bounds, strict=True)]
        result = self._env.step(nest.pack_sequence_as(self._actions, members))
        observation, reward, terminated, truncated, info = boundary.step_result(result)
        terminated = self._flags(terminated, "terminated")
        ended = terminated | self._flags(truncated, "truncated")
        reward = self._checked(reward, "reward", self._reward_spec.shape, torch.float32)
        step_type = going * (ended.int() + StepType.MID)
        reward, discount = where(going, reward, reward.new_zeros(())), (~(terminated & going)).float()
        return self._keep(step_type, reward, discount, observation, nest.pack_sequence_as(self._actions, given), info)

    def current_time_step(self) -> TimeStep:
        return self.reset() if self._time_step is None else self._time_step

    def _frame(self) -> Any:
        return first_frame(self._env)

    def reseed(self, seed: int) -> None:
        self._seed = seed

    def close(self) -> None:
        super().close()
        self._env.close()

    def _reach(self, request: Request) -> list[Any]:
        return [request.answered_by(self._env)] * self.batch_size

    def _keep(
        self, step_type: Tensor, reward: Tensor, discount: Tensor, observation: Any, action: Nest, info: Any
    ) -> TimeStep:
        def read(leaf: Leaf, spec: TensorSpec) -> Tensor:
            return self._checked(boundary.part_of(observation, leaf), leaf.name, leaf.shape, spec.dtype)

        own = nest.map_structure(read, self._observations, self._observation_spec)
        info = self.description.info_keys and boundary.batch_info(info)
        numbers = {key: self._number(info, key) for key in self.description.info_keys}
        return self._arrived(TimeStep(step_type, reward, discount, own, action, self._env_ids, (), numbers or ()))

    def _arrived(self, step: TimeStep) -> TimeStep:
        self._time_step = step
        return step

    def _number(self, info: Mapping[str, Any], key: str) -> Tensor:
        """NaN stands for a missing value, and ``_key`` says which ones are there."""
        if not hasattr(value := info.get(key, torch.nan), "shape"):
            return torch.full((self.batch_size,), float(value), device=self.device)
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = value.astype(np.float32)
        value = value if value.shape else value.repeat(self.batch_size)
        value = self._checked(value, f"info[{key!r}]", (), torch.float32)
        if f"_{key}" in info:
            return value.where(self._checked(info[f"_{key}"], f"info['_{key}']", (), torch.bool), torch.nan)
        return value

    def _flags(self, value: Any, name: str) -> Tensor:
        flags = self._checked(value, name, (), torch.bool)
        boundary.without_nan(value, name)
        return flags

    def _checked(self, value: Any, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A new tensor. The shapes may differ only by dimensions of size 1."""
        if not isinstance(value, Tensor | np.ndarray):
            raise UserError(f"the environment returned {name} as {value!r:.80}; it must be a tensor.")
        value, wanted = torch.as_tensor(value), (self.batch_size, *shape)
        if [size for size in value.shape if size != 1] != [size for size in wanted if size != 1]:
            raise UserError(f"the environment returned {name} of shape {(*value.shape,)}; it declares {wanted}.")
        return value.detach().reshape(wanted).to(self.device, dtype, copy=True)
