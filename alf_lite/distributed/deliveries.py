"""``Delivery``: one collector's unroll, and how several become the unroll that a learner trains on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from alf_lite.capture.flattening import flatten
from alf_lite.data.steps import ABSENT_ROW, Experience
from alf_lite.engine.suppliers import StepCounts
from alf_lite.ops import devices, tensors
from alf_lite.ops.choosing import where
from alf_lite.sources.base import Origin, Unroll


class Delivery(NamedTuple):
    """``version`` is the iteration whose weights collected it."""

    unroll: Unroll
    counts: StepCounts
    origin: Origin
    version: int


def side_by_side(deliveries: Sequence[Delivery], device: torch.device) -> Unroll:
    rows = max(len(each.unroll.raw.valid) for each in deliveries)
    joined = tensors.concat([[_padded(steps, rows) for steps in each.unroll[:2]] for each in deliveries], 1)
    if device.type != "cpu":
        leaves, build, _ = flatten(joined)  # These include a distribution's unbatched tensors, such as its bounds.
        joined = build(devices.moved(leaves, device))
    origins, lengths = zip(*((each.origin, each.unroll.length) for each in deliveries), strict=True)
    return Unroll(joined[0], joined[1], max(lengths), None, origins, lengths if len(set(lengths)) > 1 else ())


def _padded(steps: Experience, rows: int) -> Experience:
    """Complete episodes differ in length. The rows that are added look like those of an absent agent."""
    if (length := len(steps.valid)) == rows:
        return steps
    kept, is_added = torch.arange(rows).clamp(max=length - 1), torch.arange(rows) >= length
    steps = tensors.map_tensors(lambda leaf: leaf[kept], steps)
    blanks = {**ABSENT_ROW, "valid": False}
    fields = {name: getattr(steps, name) for name in blanks}
    return steps._replace(
        **where(is_added, {name: torch.full_like(fields[name], blanks[name]) for name in blanks}, fields)
    )
