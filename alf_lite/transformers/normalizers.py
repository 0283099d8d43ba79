"""Normalisers of observations and of rewards, and when their statistics move."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from alf_lite import context, nest
from alf_lite.compile import markers
from alf_lite.config.arguments import NonNegative, Positive, Share, configurable
from alf_lite.data_structures import Experience, TimeStep, declared_by
from alf_lite.environments.spaces import leaves_of
from alf_lite.nest import Nest
from alf_lite.ops.returns import discounted_sums, total_reward
from alf_lite.specs import BoundedTensorSpec, TensorSpec
from alf_lite.system import learners
from alf_lite.transformers.base import DataTransformer, Fields, LeafTransformer, presence
from alf_lite.transformers.statistics import EARLY_STEPS, RobustMoments, RunningMoments

# Readings wait until there are this many, or one for every so many before them. A short unroll then costs little.
_WAITING = 256
# A Box of integers with no more levels than this may well hold categories, and one-hot serves counts as well.
_MOST_LEVELS = 16
# An integer space this wide only says that there is no bound.
_UNBOUNDED = 2**31 - 1


class Normalizer(DataTransformer):
    """Takes in each collected step once, after the iteration has trained on it.

    The first unroll has no statistics to go by, so it is normalised by provisional ones of its own steps so far.
    The early steps are kept and fitted again as a whole, since only later ones show that the first was an outlier.
    """

    learns = True

    def __init__(self, observation_spec: Nest = ()) -> None:
        super().__init__(observation_spec)
        self._is_robust = context.current().model_version > 2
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

    def _new_moments(self, spec: TensorSpec, limit: float, is_centered: bool = True) -> RunningMoments:
        return RobustMoments(spec, limit < torch.inf, is_centered) if self._is_robust else RunningMoments(spec.shape)

    def _preview(self, steps: Any, is_one_step: bool) -> None:
        backlog = self._backlog
        if backlog.steps >= EARLY_STEPS or not self.learns or not markers.branch(lambda: backlog.is_provisional, True):
            return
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
    """Readings that are still needed. They change from call to call, so they are no attributes of the module."""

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
        """Copy those that were just added, if they are still here: a rollout may write over its unroll."""
        if self._pieces:
            self._pieces[-1] = [each.detach().clone() for each in readings]

    def joined(self) -> Sequence[Tensor]:
        return self._pieces[0] if len(self._pieces) == 1 else [*map(torch.cat, zip(*self._pieces, strict=True))]

    def taken(self) -> Sequence[Tensor]:
        readings, self._pieces = self.joined(), []
        return readings


@configurable
class ObservationNormalizer(LeafTransformer, Normalizer):
    """Shift and scale numbers to mean 0 and standard deviation 1, then clip to ``±clipping`` (0: do not).

    Numbers are floats, bytes, and the integers of a ``Box`` with more than 16 levels. Integers and bytes stay as they
    are if a module of your own reads them. With clipping, an outlier stays out of the statistics.

    With ``mirror``, the statistics also cover each observation's mirror image, so that normalising and
    mirroring commute, as ``MirrorSymmetric`` needs. Under hindsight, those of the desired goal also cover the
    achieved goals, which replay puts in its place.

    Args:
        observation_spec, fields: the specs of its input, and the paths in it to normalise; by default all numbers.
        clipping: in standard deviations.
        mirror: also learn from each observation's mirror image.
    """

    mirror: Tensor | None

    def __init__(
        self, observation_spec: Nest, fields: Fields = None, clipping: NonNegative | None = 5.0, mirror: bool = False
    ) -> None:
        current = context.current()
        is_old, boxes = current.model_version < 3, _boxes_in(current.env)

        def is_number(path: str, spec: TensorSpec) -> bool:
            if spec.is_continuous or context.keeps_integers():
                return spec.is_continuous
            return spec.dtype == torch.uint8 or (not is_old and _holds_counts(spec, path in boxes))

        super().__init__(observation_spec, fields, is_number)
        specs, self._limit, self.learns = self.specs.values(), clipping or torch.inf, bool(self.specs)
        floats = [TensorSpec(spec.shape) if fields or is_old else context.standardized(spec) for spec in specs]
        self.transformed_observation_spec = self.rebuilt(observation_spec, floats)
        self.moments: Any = nn.ModuleList(self._new_moments(spec, self._limit) for spec in specs)
        size = sum(spec.numel for spec in specs)
        matrix = torch.tensor(declared_by(context.get_env()).observation_matrix(size)) if mirror else None
        self.register_buffer("mirror", matrix, persistent=False)
        self._hindsight = current.config.hindsight

    def transform(self, steps: Any) -> Any:
        pairs = zip(self.moments, self.chosen(steps.observation), strict=True)
        leaves = [moments.normalize(leaf).clamp_(-self._limit, self._limit) for moments, leaf in pairs]
        return steps._replace(observation=self.rebuilt(steps.observation, leaves))

    def _readings(self, steps: Any) -> list[Tensor]:
        """Further readings of a leaf lie beside its own, as if there were more environments."""
        observation = relabelled = steps.observation
        if hasattr(self._hindsight, "desired_goal_field") and isinstance(observation, dict):
            desired, achieved = self._hindsight.desired_goal_field, self._hindsight.achieved_goal_field
            if {desired, achieved} <= {*observation}:
                relabelled = {**observation, desired: observation[achieved]}
        axis, pairs = steps.step_type.ndim - 1, zip(self.chosen(observation), self.chosen(relabelled), strict=True)
        leaves = [leaf if other is leaf else torch.cat([leaf, other], axis) for leaf, other in pairs]
        if self.mirror is None:
            return leaves
        leaves = [leaf if leaf.is_floating_point() else leaf.float() for leaf in leaves]
        return [torch.cat([leaf, leaf @ self.mirror.to(leaf.dtype)], axis) for leaf in leaves]

    def _take(self, readings: Sequence[Tensor], afresh: bool, alone: bool = False) -> None:
        for moments, values in zip(self.moments, readings[1:], strict=True):
            present = readings[0].repeat(1, values.shape[1] // readings[0].shape[1])
            moments.update(moments.screened(values, present, afresh).flatten(0, 1), present.flatten(), alone)


@configurable
class RewardNormalizer(Normalizer):
    """Divide rewards by the standard deviation of their discounted sum so far in the episode, then clip.

    Nothing is subtracted, since that would change whether ending an episode pays. An outlier stays out of the
    deviation. While there is no deviation, as when the first reward arrives, a reward becomes its sign.

    Args:
        observation_spec: the specs of the observation that it gets.
        gamma, clip_value: the discount for each step of that sum, and the limit after dividing.
    """

    def __init__(self, observation_spec: Nest = (), gamma: Share = 0.99, clip_value: Positive = 10.0) -> None:
        super().__init__(observation_spec)
        self.moments = self._new_moments(TensorSpec(()), clip_value, is_centered=False)
        self._gamma, self._limit = gamma, clip_value
        self._running: Tensor | None = None

    def transform(self, steps: Any) -> Any:
        reward, moments = steps.reward, self.moments
        unscaled = reward.sign() if self._is_robust else reward
        scaled = torch.where(moments.variance > 0, reward / moments.deviation, unscaled)
        return steps._replace(reward=scaled.clamp_(-self._limit, self._limit))

    def unscaled(self, value: Tensor) -> Tensor:
        return torch.where(self.moments.variance > 0, value * self.moments.deviation, value)

    def _readings(self, steps: Any) -> list[Tensor]:
        return [steps.is_first(), steps.reward]

    def _take(self, readings: Sequence[Tensor], afresh: bool, alone: bool = False) -> None:
        present, is_first, reward = readings
        rewards, decay = self.moments.screened(total_reward(reward), present, afresh), self._gamma * ~is_first
        if self._running is None or self._running.shape != rewards[0].shape:
            self._running = torch.zeros_like(rewards[0])
        rewards = rewards.flip(0)
        if not afresh:
            rewards[-1] += decay[0] * self._running
        sums = discounted_sums(rewards, decay.flip(0))
        self._running.copy_(sums[0])
        self.moments.update(sums.flip(0).flatten(), present.flatten(), alone)


def _holds_counts(spec: TensorSpec, is_box: bool) -> bool:
    """A spec does not say whether it is a ``Box``'s or a ``MultiDiscrete``'s, but categories have bounds."""
    if not isinstance(spec, BoundedTensorSpec):
        return spec.dtype != torch.bool
    span = int(spec.maximum.max()) - int(spec.minimum.min())
    return span >= (_MOST_LEVELS if is_box else _UNBOUNDED)


def _boxes_in(env: Any) -> set[str]:
    """The path of each ``Box`` of its observation, also as it is behind ``PreviousStepInputs``."""
    whole = leaves_of(env.gym_spaces[0], "observation") if getattr(env, "gym_spaces", None) else ()
    named = nest.flatten_with_paths(whole if isinstance(whole, dict) else {"observation": whole})
    return {path for path, leaf in (*named, *nest.flatten_with_paths(whole)) if isinstance(leaf.space, spaces.Box)}
