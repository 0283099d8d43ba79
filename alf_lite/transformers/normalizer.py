"""``ObservationNormalizer``: observations in units of their own standard deviation."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from alf_lite.checks.ranges import NonNegative
from alf_lite.data import nest
from alf_lite.data.mirror import declared_by
from alf_lite.data.nest import Nest
from alf_lite.data.specs import BoundedTensorSpec, TensorSpec
from alf_lite.runtime import own_inputs, run
from alf_lite.settings.declaring import configurable_in
from alf_lite.transformers.leaves import Fields, LeafTransformer
from alf_lite.transformers.running import Normalizer

# A Box of integers with no more levels than this may well hold categories, and one-hot serves counts as well.
_MOST_LEVELS = 16
# An integer space this wide only says that there is no bound.
_UNBOUNDED = 2**31 - 1


@configurable_in("alf_lite.transformers.observations")
class ObservationNormalizer(LeafTransformer, Normalizer):
    """Shift and scale numbers to mean 0 and standard deviation 1, then clip to ``±clipping`` (0: do not).

    Numbers are floats, bytes, and the integers of a ``Box`` with more than 16 levels. Integers and bytes stay as they
    are if a module of your own reads them. With clipping, an outlier stays out of the statistics.

    With ``mirror``, the statistics also cover each observation's mirror image, so that normalising and
    mirroring commute, as ``MirrorSymmetric`` needs. Under hindsight, those of the desired goal also cover the
    achieved goals, which replay puts in its place.

    Args:
        clipping: in standard deviations.
        mirror: also learn from each observation's mirror image.
    """

    mirror: Tensor | None

    def __init__(
        self, observation_spec: Nest, fields: Fields = None, clipping: NonNegative | None = 5.0, mirror: bool = False
    ) -> None:
        current = run.current()
        is_old, boxes = current.model_version < 3, _boxes_in(current.env)

        def is_number(path: str, spec: TensorSpec) -> bool:
            if spec.is_continuous or own_inputs.keeps_integers():
                return spec.is_continuous
            return spec.dtype == torch.uint8 or (not is_old and _holds_counts(spec, path in boxes))

        new_spec = (lambda spec: TensorSpec(spec.shape)) if fields or is_old else own_inputs.standardized
        super().__init__(observation_spec, fields, is_number, new_spec)
        self._limit, self.learns = clipping or torch.inf, bool(self.specs)
        self.moments: Any = nn.ModuleList(
            self._new_moments(spec.shape, spec.dtype, is_clipped=self._limit < torch.inf)
            for spec in self.specs.values()
        )
        size = sum(spec.numel for spec in self.specs.values())
        matrix = torch.tensor(declared_by(run.get_env()).observation_matrix(size)) if mirror else None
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
            moments.update(self._screened(moments, values, present, afresh).flatten(0, 1), present.flatten(), alone)


def _holds_counts(spec: TensorSpec, is_box: bool) -> bool:
    """A spec does not say whether it is a ``Box``'s or a ``MultiDiscrete``'s, but categories have bounds."""
    if not isinstance(spec, BoundedTensorSpec):
        return spec.dtype != torch.bool
    span = int(spec.maximum.max()) - int(spec.minimum.min())
    return span >= (_MOST_LEVELS if is_box else _UNBOUNDED)


def _boxes_in(env: Any) -> set[str]:
    """The path of each ``Box`` of its observation, also as it is behind ``PreviousStepInputs``."""
    whole = _as_nest(env.gym_spaces[0]) if getattr(env, "gym_spaces", None) else ()
    named = nest.flatten_with_paths(whole if isinstance(whole, dict) else {"observation": whole})
    return {path for path, space in (*named, *nest.flatten_with_paths(whole)) if isinstance(space, spaces.Box)}


def _as_nest(space: spaces.Space[Any]) -> Nest:
    if isinstance(space, spaces.Dict):
        return {key: _as_nest(part) for key, part in space.items()}
    if isinstance(space, spaces.OneOf):
        return spaces.Discrete(len(space.spaces)), tuple(map(_as_nest, space.spaces))
    return tuple(map(_as_nest, space.spaces)) if isinstance(space, spaces.Tuple) else space
