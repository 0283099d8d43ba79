"""A module of the user's choice in front of one field of a network's input."""

from typing import Any

from torch import Tensor, nn

from alf_lite.checks.errors import UserError, did_you_mean
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.networks.fitting import fitted
from alf_lite.networks.network import state_spec_of


class Preprocessed(nn.Module):
    """Makes a vector of ``size`` numbers from a field, with any leading dimensions."""

    def __init__(self, ctor: Any, spec: TensorSpec) -> None:
        super().__init__()
        self.network, self._shape = fitted(ctor, "encoder", spec, None, None), spec.shape
        if not (isinstance(self.network.output_spec, TensorSpec) and nest.is_empty(state_spec_of(self.network))):
            raise UserError(f"an input preprocessor must return one tensor and have no memory, unlike {ctor!r}.")
        self.size = self.network.output_spec.numel

    def forward(self, values: Tensor) -> Tensor:
        features, _ = self.network(values.reshape(-1, *self._shape), ())
        return features.reshape(*values.shape[: values.ndim - len(self._shape)], self.size).float()


def for_each_field(given: Nest, spec: Nest, path: str = "input_preprocessors") -> list[Any]:
    """The preprocessor, or ``None``, of each leaf of ``spec``. One that stands for a nest serves all its leaves."""
    if given is None or callable(given):
        return [given] * len(nest.flatten(spec))
    if isinstance(given, dict) and isinstance(spec, dict):
        for key in given.keys() - spec.keys():
            hint = did_you_mean(str(key), map(str, spec))
            raise UserError(f"{path} names {key!r}, but the input has {sorted(spec, key=str)}.{hint}")
        keys = nest.structure(spec).entries()
        return [each for key in keys for each in for_each_field(given.get(key), spec[key], f"{path}[{key!r}]")]
    if isinstance(given, list | tuple) and isinstance(spec, list | tuple) and len(given) == len(spec):
        return [each for at, part in enumerate(spec) for each in for_each_field(given[at], part, f"{path}[{at}]")]
    raise UserError(f"{path} must be shaped like the input, which is {spec}; not {given!r}.")
