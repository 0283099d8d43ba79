"""Linear algebra on matrices that are known only by their products."""

from collections.abc import Callable

import torch
from torch import Tensor


def conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor, iterations: int) -> Tensor:
    """Approximately solve ``A x = target``, for a symmetric positive definite ``product(x) = A x``."""
    solution, residual, direction = torch.zeros_like(target), target, target
    error = residual @ residual
    for _ in range(iterations):
        is_solved = error < 1e-12
        image = product(direction)
        length = torch.where(is_solved, 0.0, error / (direction @ image))
        solution, residual = solution + length * direction, residual - length * image
        previous, error = error, residual @ residual
        direction = residual + torch.where(is_solved, 0.0, error / previous) * direction
    return solution
