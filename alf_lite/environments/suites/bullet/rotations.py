"""Batches of unit quaternions, whose last axis holds x, y, z and w, as Bullet's do."""

import numpy as np

_SIGNS = np.array([-1, -1, -1, 1])
# A product is a sum of four terms: each part of the first, times the second's parts in this order with these signs.
_ORDERS = np.array([[3, 2, 1, 0], [2, 3, 0, 1], [1, 0, 3, 2], [0, 1, 2, 3]])
_TERMS = np.array([[1, -1, 1, -1], [1, 1, -1, -1], [-1, 1, 1, -1], [1, 1, 1, 1]])


def product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The rotation by ``second`` and then by ``first``."""
    return (first[..., None, :] @ (second[..., _ORDERS] * _TERMS))[..., 0, :]


def inverse(rotations: np.ndarray) -> np.ndarray:
    return rotations * _SIGNS


def from_vectors(vectors: np.ndarray) -> np.ndarray:
    """Each vector lies along its axis, and is as long as its angle."""
    half = 0.5 * np.sqrt(np.square(vectors).sum(-1, keepdims=True)) + 1e-12
    return np.concatenate([0.5 * np.sin(half) / half * vectors, np.cos(half)], -1)


def to_vectors(rotations: np.ndarray) -> np.ndarray:
    """The inverse of ``from_vectors``, with angles of at most a half turn."""
    axes, cosines = rotations[..., :3], rotations[..., 3:]
    sines = np.sqrt(np.square(axes).sum(-1, keepdims=True)) + 1e-12
    return np.copysign(2 * np.arctan2(sines, np.abs(cosines)) / sines, cosines) * axes


def between(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The vector of the rotation that takes ``start`` to ``end``, in the frame of ``start``."""
    return to_vectors(product(inverse(start), end))


def rotated(rotations: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    pure = np.concatenate([vectors, np.zeros_like(vectors[..., :1])], -1)
    return product(product(rotations, pure), inverse(rotations))[..., :3]
