"""The base of the transformers of observations. ``fields`` limits one to some paths, such as ``["image"]``."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.data.steps import ACTION_MASK
from alf_lite.transformers.base import DataTransformer

Fields = Sequence[str | int] | None


class LeafTransformer(DataTransformer):
    """Works on some leaves of the observation: those named, else those that ``suits`` it."""

    def __init__(
        self,
        observation_spec: Nest,
        fields: Fields,
        suits: Callable[[str, TensorSpec], bool],
        new_spec: Callable[[TensorSpec], TensorSpec],
    ) -> None:
        super().__init__()
        named = nest.flatten_with_paths(observation_spec)
        for field in fields or ():
            if not any(_lies_under(path, field) for path, _ in named):
                raise UserError(f"the observation has no field {field!r}, only {[path for path, _ in named]}.")
        self.specs: dict[int, TensorSpec] = {
            index: spec
            for index, (path, spec) in enumerate(named)
            if (
                any(_lies_under(path, field) for field in fields)
                if fields
                else suits(path, spec) and not _lies_under(path, ACTION_MASK)
            )
        }
        self._layout = nest.structure(observation_spec)
        self.transformed_observation_spec = self.rebuilt(
            observation_spec, [new_spec(spec) for spec in self.specs.values()]
        )

    def chosen(self, observation: Nest) -> list[Tensor]:
        leaves = nest.flatten(observation)
        return [leaves[index] for index in self.specs]

    def rebuilt(self, observation: Nest, chosen: Sequence[Any]) -> Nest:
        leaves = nest.flatten(observation)
        for index, leaf in zip(self.specs, chosen, strict=True):
            leaves[index] = leaf
        return self._layout.unflatten(leaves)


def _lies_under(path: str, field: str | int) -> bool:
    """A field that is no string is a key or an index of the observation itself."""
    field = field if isinstance(field, str) else f"[{field}]"
    return path == field or path.startswith((f"{field}.", f"{field}["))
