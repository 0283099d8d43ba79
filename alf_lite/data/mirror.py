"""``MirrorMap``: the left-right symmetry that an environment may declare."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from alf_lite.checks.errors import UserError


class MirrorMap(NamedTuple):
    """Entry ``i`` of a mirrored vector is ``signs[i] * vector[order[i]]``; no signs means all 1.

    For a discrete action, ``action_order[a]`` is the mirror image of action ``a``.
    """

    observation_order: Sequence[int]
    observation_signs: Sequence[float]
    action_order: Sequence[int]
    action_signs: Sequence[float] = ()

    def observation_matrix(self, size: int) -> np.ndarray:
        """``observation @ matrix`` is the mirror image; ``size`` may cover several stacked frames."""
        matrix = _signed_permutation(self.observation_order, self.observation_signs)
        if size % len(matrix):
            raise UserError(f"the mirror map covers {len(matrix)} observation entries, but there are {size}.")
        return np.kron(np.eye(size // len(matrix), dtype=np.float32), matrix)

    def action_matrix(self) -> np.ndarray:
        """``action @ matrix`` is the mirror image."""
        return _signed_permutation(self.action_order, self.action_signs)


def declared_by(env: Any) -> MirrorMap:
    """The ``mirror_map`` attribute of an environment."""
    mirror_map = getattr(env, "mirror_map", None)
    if mirror_map is None:
        raise UserError("mirror symmetry needs an environment with a mirror_map attribute, and this one has none.")
    return mirror_map


def _signed_permutation(order: Sequence[int], signs: Sequence[float]) -> np.ndarray:
    size = len(order)
    if sorted(order) == list(range(size)) and len(signs) in (0, size):
        matrix = np.zeros((size, size), np.float32)
        matrix[order, range(size)] = signs if len(signs) else 1
        if np.array_equal(matrix @ matrix, np.eye(size)):
            return matrix
    raise UserError(
        "a mirror map must list each index once, with a sign for each or no signs, and applied twice must change "
        f"nothing. This one has the order {order} and the signs {signs}."
    )
