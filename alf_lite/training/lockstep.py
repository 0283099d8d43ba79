"""``LockstepRollout``: for a simulator that steps all of its environments at once, and resets outside that step.

An episode has one time step more than it has transitions. While an environment goes from LAST to FIRST the simulator
must not step, so the batch pauses: the others wait, and act again on the same observation. Those steps are dropped.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_lite import context
from alf_lite.algorithm import Algorithm
from alf_lite.data_structures import ABSENT_STEP, STORED_FIELDS, StepType, TimeStep
from alf_lite.environments.base import Environment
from alf_lite.nest import Nest
from alf_lite.ops import tensors
from alf_lite.sources.base import Unroll
from alf_lite.training.rollout import Rollout, RolloutStep, cut_short, stacked

# For replay: the steps by which a column may fall behind, before empty ones are put between its episodes.
_MOST_BEHIND = 4


class LockstepRollout(Rollout):
    """Columns fill at different rates, since each gains a step with each episode.

    An unroll ends when its fullest column is full, and the others end early, as truncated episodes do. Replay needs
    unbroken columns, so for replay it ends when all are full, and the steps left over open the next one.
    """

    def __init__(self, env: Environment, policy: Algorithm, epsilon_greedy: float | None = None) -> None:
        super().__init__(env, policy, epsilon_greedy)
        self._for_replay = epsilon_greedy is None and policy.uses_replay()
        self._waiting: Tensor | None = None
        self._held: list[Nest] = []
        self._transform_state_before: Nest = ()
        self._held_counts = np.zeros(env.batch_size, np.int64)

    def restart(self) -> None:
        self._held, self._held_counts = [], np.zeros_like(self._held_counts)
        super().restart()

    def execute(self, step: RolloutStep, truncated: np.ndarray | None = None) -> None:
        """Those that are not at LAST take their step, after any pause."""
        if (ended := self._ended()).any() and not ended.all():
            before, waiting = step.policy_step, ~step.raw.is_last()
            self._advance(step, ended)
            step = self.decide()
            output, state = tensors.where(waiting, before[:2], step.policy_step[:2])
            step = step._replace(policy_step=step.policy_step._replace(output=output, state=state))
        super().execute(step, truncated)

    def unroll(self, length: int, bootstrap: bool = False, complete_episodes: bool = False) -> Unroll:
        if complete_episodes or not self._started:
            self.restart()
        holds = self._for_replay and length > 0 and not (bootstrap or complete_episodes or torch.is_grad_enabled())
        steps, copies = self._collect(length, holds, complete_episodes)
        infos = [*(step.raw.env_info for step in steps[1:]), self._raw.env_info][: len(steps)]
        if self.runner.has_state:
            self._state = tensors.detach(self._state)
        if holds:
            return self._after_held(steps, infos, copies, length)
        filled = copies.sum(0)
        size = int(filled.max()) + (bootstrap or complete_episodes)
        if filled.min() < size:  # The current step closes each column that has room for it.
            steps, copies = [*steps, self.decide()], np.vstack([copies, size - filled])
        if complete_episodes:
            self._show(steps[-1])
        whole = cut_short(stacked(steps, len(infos), complete_episodes, self._info_keys), infos)
        parts, is_copy = _copied(_parts_of(whole), copies, size, self._device)
        ends_early = torch.cat([is_copy[1:], torch.zeros_like(is_copy[:1])])
        parts = _with(_with(parts, ends_early, step_type=StepType.LAST), is_copy, **ABSENT_STEP, valid=False)
        return _unroll_of(parts, size if complete_episodes else length)

    def _collect(self, length: int, holds: bool, complete_episodes: bool) -> tuple[list[RolloutStep], np.ndarray]:
        """The executed steps, and ``[T, B]``: how often each belongs in its column, which is 0 where it waited."""
        filled, steps, copies = self._held_counts * holds, list[RolloutStep](), list[np.ndarray]()
        unfinished, ended = np.full(len(filled), complete_episodes), self._ended()
        limit = context.current().config.episode_step_limit if complete_episodes else 0
        while (filled.min() if holds else filled.max()) < length or unfinished.any():
            padding = (filled.max() - filled - _MOST_BEHIND).clip(0) * holds
            copies.append(ended * (1 + padding) if ended.any() else np.ones_like(filled))
            filled = filled + copies[-1]
            is_cut = (filled[unfinished] == limit).any()
            steps.append(self.decide())
            self._advance(steps[-1], ended, unfinished if is_cut else None)
            ended = self._ended()
            unfinished = unfinished & ~ended
            if is_cut or (unfinished.any() and self._timeout(int(filled.min()))):
                break
        self.tracker.settle()
        return steps, np.array(copies, np.int64).reshape(len(steps), len(filled))

    def _after_held(self, steps: list[RolloutStep], infos: list[Nest], copies: np.ndarray, length: int) -> Unroll:
        new = [_parts_of(cut_short(stacked(steps, len(steps), False, self._info_keys), infos))] if steps else []
        copies = np.vstack([np.arange(self._held_counts.max())[:, None] < self._held_counts, copies])
        filled = copies.sum(0)
        parts, is_copy = _copied(tensors.concat([*self._held, *new], 0), copies, int(filled.max()), self._device)
        parts = _with(parts, is_copy, **ABSENT_STEP)
        self._held, self._held_counts = [tensors.map_tensors(lambda leaf: leaf[length:], parts)], filled - length
        return _unroll_of(tensors.map_tensors(lambda leaf: leaf[:length], parts), length)

    def _ended(self) -> np.ndarray:
        return self._raw.is_last().numpy(force=True)

    def _advance(self, step: RolloutStep, ended: np.ndarray, truncated: np.ndarray | None = None) -> None:
        if not ended.any():
            return self._execute(step, truncated)
        self._waiting, self._state_before = ~step.raw.is_last(), step.state
        self._execute(step)
        self.tracker.settle()
        self.tracker.accumulator.leave_out(~ended)

    def _arrive(self, raw: TimeStep) -> None:
        """Where an environment has waited, its step arrives again, and meets the same states."""
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            kept = [{key: each.env_info[key] for key in self._info_keys} for each in (self._raw, raw)]
            before = self._raw[STORED_FIELDS], kept[0], self._transform_state_before, self._state_before
            now = raw[STORED_FIELDS], kept[1], self._transform_state, self._state
            fields, info, self._transform_state, self._state = tensors.where(waiting, before, now)
            raw = TimeStep(*fields)._replace(env_info={**raw.env_info, **info} if info else raw.env_info)
        self._transform_state_before = self._transform_state
        super()._arrive(raw)


def _parts_of(unroll: Unroll) -> Nest:
    """Its tensors, each once: the raw steps, the fields that the transformers changed, and the graph."""
    pairs = zip(unroll.raw._fields, unroll.raw, unroll.experience, strict=True)
    return unroll.raw, {name: seen for name, raw, seen in pairs if seen is not raw}, unroll.train_info


def _unroll_of(parts: Nest, length: int) -> Unroll:
    raw, changed, graph = parts
    return Unroll(raw, raw._replace(**changed), length, graph)


def _copied(parts: Nest, copies: np.ndarray, size: int, device: torch.device) -> tuple[Nest, Tensor]:
    """``size`` steps, in which each comes as often as ``copies`` says; and where one repeats the one before."""
    ends = torch.from_numpy(np.ascontiguousarray(copies.cumsum(0).T))
    times = torch.searchsorted(ends, torch.arange(size).repeat(len(ends), 1), right=True).T.clamp(max=len(copies) - 1)
    is_copy = (times.diff(dim=0, prepend=times[:1] - 1) == 0).contiguous().to(device)
    times, columns = times.contiguous().to(device), torch.arange(len(ends), device=device)
    return tensors.map_tensors(lambda leaf: leaf[times, columns], parts), is_copy


def _with(parts: Nest, mask: Tensor, **values: Any) -> Nest:
    """With these fields' values where ``mask`` is true."""

    def filled(fields: dict[str, Any]) -> dict[str, Any]:
        own = {name: fields[name] for name in values if name in fields}
        return fields | tensors.where(mask, {name: own[name].new_full((), values[name]) for name in own}, own)

    raw, changed, graph = parts
    return raw._make(filled(raw._asdict()).values()), filled(changed), graph
