"""Combiners: from a nest of features to one tensor."""

from typing import Any

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.networks.layers import Activation, ActivationName, activation_named
from alf_lite.settings.declaring import configurable


@configurable
class NestConcat:
    """Joins the leaves along ``dim``, in the order of ``nest.flatten``. A scalar counts as one entry."""

    def __init__(self, dim: int = -1) -> None:
        self._dim = dim

    def __call__(self, features: Nest) -> Tensor:
        return torch.cat(torch.atleast_1d(nest.flatten(features)), self._dim)


@configurable
class NestSum:
    """Adds the leaves, whose shapes broadcast.

    Args:
        average: take their mean instead.
        activation: applied to the result.
    """

    def __init__(self, average: bool = False, activation: ActivationName | Activation | None = None) -> None:
        self._average, self._activation = average, activation and activation_named(activation)

    def __call__(self, features: Nest) -> Tensor:
        leaves = nest.flatten(features)
        try:
            total: Any = sum(leaves)  # It starts from 0, so an activation that works in place gets a new tensor.
        except RuntimeError:
            sizes = {
                path: leaf.shape[-1] for path, leaf in nest.flatten_with_paths(features) if getattr(leaf, "ndim", 0)
            }
            raise UserError(
                f"NestSum needs features of one size, not {sizes}. Give each an EmbeddingPreprocessor."
            ) from None
        total = total / len(leaves) if self._average else total
        return self._activation(total) if self._activation else total
