"""``TaskWatch``: a few times in a run, it gathers the latest raw steps and has ``task_signs`` look at them."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from alf_lite import context, nest
from alf_lite.algorithm import Algorithm
from alf_lite.data_structures import Experience, StepType
from alf_lite.nest import Nest
from alf_lite.ops import devices
from alf_lite.ops.returns import total_reward
from alf_lite.sources.base import BatchSource, Unroll
from alf_lite.specs import BoundedTensorSpec
from alf_lite.training.task_signs import Steps, task_signs
from alf_lite.transformers.base import presence

# The steps of the run at the first look, and how much they grow until the next.
_FIRST_LOOK, _GROWTH = 4000, 4
# Two looks are enough to be sure. Each later one also waits for this many estimated seconds of training.
_EARLY_LOOKS, _SECONDS_BETWEEN = 2, 6.0
_STEPS, _WIDTH = 32_768, 16
# A small model of a larger observation or action would miss too much to be trusted.
_MOST_OBSERVED, _MOST_ACTED = 64, 32


class TaskWatch:
    """It does nothing for a dataset, or for one player of a game, whose steps depend on others that it cannot see."""

    def __init__(self, algorithm: Algorithm, source: BatchSource) -> None:
        self._algorithm, self._source = algorithm, source
        env, keys = algorithm.env, algorithm.actor_keys()
        spec = env.observation_spec()
        self._keys = keys if keys and isinstance(spec, dict) and set(keys) <= spec.keys() else None
        self._specs = self._read(spec), algorithm.action_spec
        observed, acted = (sum(each.numel * max(_levels(each), 1) for each in nest.flatten(own)) for own in self._specs)
        is_small = 0 < observed <= _MOST_OBSERVED and acted <= _MOST_ACTED
        self._is_on = is_small and hasattr(env, "step") and not source.config.dataset
        self._width = min(_WIDTH, env.batch_size)
        self._pieces, self._length = collections.deque[list[torch.Tensor]](), 0
        self._looks = self._last_look = self._next_look = 0

    def add(self, unroll: Unroll) -> None:
        """Where no replay keeps them, keep the unrolls that lead up to a look."""
        if not self._is_on or self._source.keeps_steps:
            return
        run = context.current()
        lead = _STEPS * unroll.raw.valid.shape[1] // self._width
        if run.env_steps + lead >= min(self._next_look, run.config.num_env_steps or self._last_look * _GROWTH):
            leaves = nest.flatten(light := self._light(unroll.raw))
            if not self._pieces:
                self._layout = nest.structure(light)
            is_narrow = leaves[0].shape[1] == self._width
            self._pieces.append([(leaf if is_narrow else leaf[:, : self._width]).clone() for leaf in leaves])
            self._length += leaves[0].shape[0]
            while (self._length - self._pieces[0][0].shape[0]) * self._width >= _STEPS:
                self._length -= self._pieces.popleft()[0].shape[0]

    def is_due(self) -> bool:
        """The end of a run gets a look too, unless the last one is recent."""
        run = context.current()
        return self._is_on and run.env_steps >= max(
            2 * self._last_look if run.progress >= 1 else self._next_look, _FIRST_LOOK
        )

    def look(self, gamma: float | None, steps_a_second: float) -> Iterator[tuple[str, Any]]:
        algorithm, run = self._algorithm, context.current()
        self._next_look = run.env_steps * 3 // 2  # If there are too few steps now, there will be more by then.
        states = algorithm.get_initial_predict_state(1), algorithm.get_initial_transform_state(1)
        steps, has_memory = self._latest(), not nest.is_empty(states)
        if steps is not None and (signs := list(task_signs(self._as_arrays(steps), gamma, has_memory))):
            self._looks, self._last_look, self._length = self._looks + 1, run.env_steps, 0
            wait = int(_SECONDS_BETWEEN * steps_a_second) if self._looks >= _EARLY_LOOKS else 0
            self._next_look = max(_GROWTH * run.env_steps, run.env_steps + wait)
            self._pieces.clear()
            yield from signs

    def _latest(self) -> Experience | None:
        if store := self._source.watched_store():
            steps = self._light(store.buffer.newest(_STEPS // self._width, self._width))
            is_raw = (
                self._algorithm.data_transformer.stored_spec(spec := self._algorithm.env.observation_spec()) == spec
            )
            return devices.moved(steps, devices.HOST) if is_raw else None
        if not self._pieces:
            return None
        joined = devices.moved([*map(torch.cat, zip(*self._pieces, strict=True))], devices.HOST)
        whole: Any = self._layout.unflatten(joined)
        # An unroll's last time step opens the next. Where it does not, as with collectors, episodes are cut off there.
        lasts = torch.tensor([piece[0].shape[0] for piece in self._pieces]).cumsum(0)[:-1] - 1
        compared = nest.flatten((whole.observation, whole.step_type))
        is_repeated = torch.stack([(leaf[lasts] == leaf[lasts + 1]).flatten(1).all(1) for leaf in compared]).all(0)
        whole.step_type[lasts[~is_repeated]] = StepType.LAST
        is_kept = torch.ones(len(whole.step_type), dtype=torch.bool).index_fill_(0, lasts[is_repeated], False)
        return nest.map_structure(lambda leaf: leaf[is_kept], whole)

    def _light(self, raw: Experience) -> Experience:
        return Experience(*raw[:3], self._read(raw.observation), (), raw.env_id, raw.action)

    def _read(self, observation: Nest) -> Nest:
        """The part that the actor reads."""
        return {key: observation[key] for key in self._keys} if self._keys else observation

    def _as_arrays(self, steps: Experience) -> Steps:
        observation = _columns(steps.observation, self._specs[0], clips=False)
        action = _columns(steps.action, self._specs[1], clips=True)
        is_last, is_present = steps.is_last(), presence(steps)
        flags = steps.is_first(), is_last | ~is_present, is_last & is_present & (steps.discount == 0)
        return Steps(observation, action, total_reward(steps.reward).numpy(), *(each.numpy() for each in flags))


def _columns(values: Nest, specs: Nest, clips: bool) -> np.ndarray:
    """``[T, B, n]`` numbers, with categories one-hot. An environment ``clips`` an action, but not an observation."""
    parts = []
    for leaf, spec in zip(nest.flatten(values), nest.flatten(specs), strict=True):
        if levels := _levels(spec):
            leaf = (leaf - spec.bounds()[0])[..., None] == torch.arange(levels)
        elif clips and isinstance(spec, BoundedTensorSpec):
            leaf = leaf.clamp(*spec.bounds(leaf.dtype))
        parts.append(leaf.reshape(*leaf.shape[:2], -1).float())
    return torch.cat(parts, -1).numpy()


def _levels(spec: object) -> int:
    """How many values an integer may have, if it may be a category; else 0."""
    if not (isinstance(spec, BoundedTensorSpec) and spec.is_discrete):
        return 0
    levels = int(spec.maximum.max()) - int(spec.minimum.min()) + 1
    return levels if 2 < levels <= (16 if spec.shape else 1024) else 0
