"""Combiners: from a nest of features to one tensor."""

import functools
import operator

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.networks.layers import Activation, ActivationName, activation_named
from alf_lite.settings.declaring import configurable


@configurable
class NestConcat:
    """Joins the leaves along ``dim``, in the order of ``nest.flatten``."""

    def __init__(self, dim: int = -1) -> None:
        self._dim = dim

    def __call__(self, features: Nest) -> Tensor:
        return torch.cat(nest.flatten(features), self._dim)


@configurable
class NestSum:
    """Adds the leaves, which have one shape.

    Args:
        average: take their mean instead.
        activation: applied to the result.
    """

    def __init__(self, average: bool = False, activation: ActivationName | Activation | None = None) -> None:
        self._average, self._activation = average, activation and activation_named(activation)

    def __call__(self, features: Nest) -> Tensor:
        leaves = nest.flatten(features)
        if len({leaf.shape[-1:] for leaf in leaves}) > 1:
            sizes = {path: leaf.shape[-1] for path, leaf in nest.flatten_with_paths(features)}
            raise UserError(f"NestSum needs features of one size, not {sizes}. Give each an EmbeddingPreprocessor.")
        total = functools.reduce(operator.add, leaves)
        total = total / len(leaves) if self._average else total
        return self._activation(total) if self._activation else total
