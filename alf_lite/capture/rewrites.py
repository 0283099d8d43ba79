"""Operations that a CPU does sooner when they are written out, and so join their neighbours in one loop."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
# A matrix product is thin if one of its three sizes is at most this.
_THIN = 8
# tanh(x) = x P(x^2) / Q(x^2), fitted for the least relative error up to 8. In float32 it is off by at most 3.1e-7.
_TANH_P = (1.52923639e-08, 2.19390585e-05, 0.00357430945, 0.134467921, 1.0)
_TANH_Q = (8.54765603e-07, 0.00034157122, 0.0261747892, 0.467801214, 1.0)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Calling the library costs more than a thin product does."""
    (rows, inner), columns = left.shape, right.shape[1]
    if left.dtype != torch.float32 or min(rows, inner, columns) > _THIN or not inner:
        return left.mm(right)
    if inner <= _THIN < columns:
        laid_out = _stored(right)
        return functools.reduce(operator.add, (left[:, index, None] * laid_out[index] for index in range(inner)))
    if columns <= _THIN:
        return torch.stack([(left * column).sum(1) for column in _stored(right.T)], 1)
    return (
        (left[:, :, None] * right).sum(1)
        if rows * inner * columns <= 2**17
        else product(right.T, left.T).T.contiguous()
    )


def product_plus(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """The bias is added in the loop that follows, which saves copying it into the result first."""
    return alpha * product(left, right) + beta * bias if beta else alpha * product(left, right)


def tanh(values: Tensor) -> Tensor:
    """The library's takes as long as the layer before it."""
    if values.dtype != torch.float32:
        return values.tanh()
    within = values.clamp(-8, 8)
    return (within * _polynomial(_TANH_P, within * within) / _polynomial(_TANH_Q, within * within)).clamp(-1, 1)


def _polynomial(coefficients: Sequence[Any], values: Tensor) -> Any:
    return functools.reduce(lambda total, each: total * values + each, coefficients)


def _stored(values: Tensor) -> Tensor:
    """as_strided has the compiler lay them out in memory, so that a loop reads them a vector at a time."""
    copy = values.clone(memory_format=torch.contiguous_format)
    return copy.as_strided(copy.shape, copy.stride())


BY_OPERATION: dict[Any, Any] = {
    _aten.mm.default: product,
    _aten.addmm.default: product_plus,
    _aten.tanh.default: tanh,
    _aten.tanh_.default: lambda values: values.copy_(_stored(tanh(values))),
}
