"""``Normalizer``: when the statistics of observations and of rewards move."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from alf_lite.capture import host
from alf_lite.data.nest import Nest
from alf_lite.data.steps import Experience, TimeStep
from alf_lite.processes import learners
from alf_lite.runtime import run
from alf_lite.transformers.base import DataTransformer, presence
from alf_lite.transformers.outliers import EARLY_STEPS, RobustMoments
from alf_lite.transformers.statistics import RunningMoments

# Readings wait until there are this many, or one for every so many before them. A short unroll then costs little.
_WAITING = 256


class Normalizer(DataTransformer):
    """Takes in each collected step once, after the iteration has trained on it.

    The first unroll has no statistics to go by, so it is normalised by provisional ones of its own steps so far.
    The early steps are kept and fitted again as a whole, since only later ones show that the first was an outlier.
    """

    learns = True

    def __init__(self, observation_spec: Nest = ()) -> None:
        super().__init__(observation_spec)
        self._is_robust = run.current().model_version > 2
        self._backlog = _Backlog(is_provisional=self._is_robust)
        self.register_load_state_dict_post_hook(Normalizer._after_loading)

    def transform_timestep(self, time_step: TimeStep, state: Nest) -> tuple[TimeStep, Nest]:
        if self._backlog.is_provisional and self.training:
            self._preview(time_step, is_one_step=True)
        return self.transform(time_step), state

    def transform_experience(self, experience: Experience) -> Experience:
        if self._backlog.is_provisional and self.training and not self._backlog.steps:  # Collectors did the acting.
            self._preview(experience, is_one_step=False)
        return self.transform(experience)

    def observe(self, experience: Experience) -> None:
        backlog, together = self._backlog, learners.in_force
        readings = [presence(experience), *self._readings(experience)]
        if not self._is_robust:
            return self._take(readings, afresh=False)
        if backlog.is_provisional:
            backlog.restart(is_early=True)
        if not (backlog.is_early or backlog.fits(readings)):
            self._take(backlog.taken(), afresh=False)
        backlog.add(readings)
        if backlog.is_early:
            self._take(backlog.joined(), afresh=True)
            if max(together.gather(backlog.steps)) >= EARLY_STEPS:
                backlog.restart(is_early=False)
        elif backlog.is_due or together.size > 1:  # Learners must take theirs in together.
            self._take(backlog.taken(), afresh=False)
        backlog.keep(readings)

    def _readings(self, steps: Any) -> list[Tensor]:
        """What it learns from."""
        raise NotImplementedError

    def _take(self, readings: Sequence[Tensor], afresh: bool, alone: bool = False) -> None:
        """Update the moments with the presence and the ``_readings`` of ``[T, B]`` steps."""
        raise NotImplementedError

    def _new_moments(self, shape: Sequence[int], dtype: torch.dtype, **options: bool) -> RunningMoments:
        return RobustMoments(shape, dtype, **options) if self._is_robust else RunningMoments(shape)

    def _screened(self, moments: Any, values: Tensor, present: Tensor, afresh: bool) -> Tensor:
        return moments.screened(values, present, afresh) if self._is_robust else values

    def _preview(self, steps: Any, is_one_step: bool) -> None:
        backlog = self._backlog
        if backlog.steps >= EARLY_STEPS or not self.learns or not host.branch(lambda: backlog.is_provisional):
            return
        host.refuse("a normaliser has no statistics yet")
        readings = [each[None] if is_one_step else each for each in (presence(steps), *self._readings(steps))]
        backlog.add(readings)
        if backlog.steps.bit_count() == 1 or not is_one_step:  # At each doubling, which keeps the work linear.
            self._take(backlog.joined(), afresh=True, alone=True)
            for each in self._all_moments():
                each.count.zero_()
        backlog.keep(readings)

    def _all_moments(self) -> list[RunningMoments]:
        return [each for each in self.modules() if isinstance(each, RunningMoments)]

    def _after_loading(self, *hook_arguments: Any) -> None:
        if self._backlog.is_early and any(each.count for each in self._all_moments()):
            self._backlog.restart(is_early=False)


class _Backlog:
    """Readings that are still needed. It is kept apart from its module, whose attributes a program takes as fixed."""

    def __init__(self, is_provisional: bool) -> None:
        self.restart(is_early=True)
        self.is_provisional, self._seen = is_provisional, 0

    def restart(self, is_early: bool) -> None:
        self.is_provisional, self.is_early, self.steps = False, is_early, 0
        self._pieces: list[Sequence[Tensor]] = []

    @property
    def is_due(self) -> bool:
        return sum(piece[0].numel() for piece in self._pieces) >= min(_WAITING, self._seen // _WAITING)

    def fits(self, readings: Sequence[Tensor]) -> bool:
        return not self._pieces or self._pieces[0][0].shape[1] == readings[0].shape[1]

    def add(self, readings: Sequence[Tensor]) -> None:
        self._pieces = [*self._pieces, readings] if self.fits(readings) else [readings]
        self.steps, self._seen = self.steps + len(readings[0]), self._seen + readings[0].numel()

    def keep(self, readings: Sequence[Tensor]) -> None:
        """Copy those that were just added, if they are still here: a captured collector writes over its unroll."""
        if self._pieces:
            self._pieces[-1] = [each.detach().clone() for each in readings]

    def joined(self) -> Sequence[Tensor]:
        return self._pieces[0] if len(self._pieces) == 1 else [*map(torch.cat, zip(*self._pieces, strict=True))]

    def taken(self) -> Sequence[Tensor]:
        readings, self._pieces = self.joined(), []
        return readings
