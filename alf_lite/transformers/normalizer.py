"""``ObservationNormalizer``: observations in units of their own standard deviation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.checks.ranges import NonNegative
from alf_lite.data.mirror import declared_by
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.data.steps import Experience
from alf_lite.runtime import run
from alf_lite.settings.declaring import configurable_in
from alf_lite.transformers.base import presence
from alf_lite.transformers.leaves import LeafTransformer
from alf_lite.transformers.statistics import RunningMoments


@configurable_in("alf_lite.transformers.observations")
class ObservationNormalizer(LeafTransformer):
    """Shift and scale floats and bytes to mean 0 and standard deviation 1, then clip to ``±clipping`` (0: do not).

    With ``mirror``, the statistics also cover each observation's mirror image, so that normalising and
    mirroring commute, as ``MirrorSymmetric`` needs. Under hindsight, those of the desired goal also cover the
    achieved goals, which replay puts in its place.

    Args:
        clipping: in standard deviations.
        mirror: also learn from each observation's mirror image.
    """

    learns = True
    mirror: Tensor | None

    def __init__(
        self,
        observation_spec: Nest,
        fields: Sequence[str] | None = None,
        clipping: NonNegative | None = 5.0,
        mirror: bool = False,
    ) -> None:
        super().__init__(
            observation_spec,
            fields,
            lambda spec: spec.is_continuous or spec.dtype == torch.uint8,
            lambda spec: TensorSpec(spec.shape),
        )
        self.moments: Any = nn.ModuleList(RunningMoments(spec.shape) for spec in self.specs.values())
        self._limit = clipping or torch.inf
        size = sum(spec.numel for spec in self.specs.values())
        matrix = torch.tensor(declared_by(run.get_env()).observation_matrix(size)) if mirror else None
        self.register_buffer("mirror", matrix, persistent=False)
        self._hindsight = run.current().config.hindsight

    def transform(self, steps: Any) -> Any:
        pairs = zip(self.moments, self.chosen(steps.observation), strict=True)
        leaves = [moments.normalize(leaf).clamp_(-self._limit, self._limit) for moments, leaf in pairs]
        return steps._replace(observation=self.rebuilt(steps.observation, leaves))

    def observe(self, experience: Experience) -> None:
        observation = relabelled = experience.observation
        if hasattr(self._hindsight, "desired_goal_field") and isinstance(observation, dict):
            desired, achieved = self._hindsight.desired_goal_field, self._hindsight.achieved_goal_field
            relabelled = (
                {**observation, desired: observation[achieved]}
                if {desired, achieved} <= {*observation}
                else observation
            )
        present = presence(experience)
        for moments, leaf, other in zip(self.moments, self.chosen(observation), self.chosen(relabelled), strict=True):
            values = (leaf if other is leaf else torch.cat([leaf, other])).flatten(0, 1)
            values = values if self.mirror is None else torch.cat([values, values @ self.mirror])
            moments.update(values, present.repeat(len(values) // len(present)))
