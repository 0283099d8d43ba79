"""Rules for the operations that combine elements along dimensions, such as sums, softmax and layer normalisation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from alf_lite.compile.cpp.arrays import Array, apply, counted, widened
from alf_lite.compile.cpp.steps import UnsupportedError

_Dims = int | Sequence[int] | None


def _wide(values: Array) -> Array:
    return values.to(widened(values.dtype))


def _exp(values: Array) -> Array:
    return apply("exp_of({0})", values.dtype, values)


def _reduce(combine: str, out: Array, values: Array, dims: _Dims = None, keepdim: bool = False, **_: Any) -> Array:
    return values.to(widened(out.dtype)).reduced(combine, dims)


def _mean(out: Array, values: Array, dims: _Dims = None, keepdim: bool = False, dtype: Any = None) -> Array:
    return values.to(widened(out.dtype)).mean(dims)


def _truth(combine: str, out: Array, values: Array, dims: _Dims = None, keepdim: bool = False) -> Array:
    if dims == []:
        raise UnsupportedError
    return values.to(torch.bool).to(torch.int32).reduced(combine, dims)


def _extreme(combine: str, out: Any, values: Array, dim: int | None = None, keepdim: bool = False) -> Any:
    """With ``dim``, also the index of the first one, or of the first NaN."""
    best = (values := _wide(values)).reduced(combine, dim)
    if dim is None:
        return best
    if not values.shape:
        raise UnsupportedError
    is_best = apply("({0} == {1}) | ({0} != {0})", values.dtype, values, best, result=torch.bool)
    places = apply("{0} ? {1} : {2}", torch.int32, is_best, counted(values.shape, dim), values.shape[dim], masks=1)
    return best, places.reduced("Least", dim)


def _index_of(combine: str, out: Array, values: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    if dim is None:
        raise UnsupportedError
    return _extreme(combine, out, values, dim)[1]


def norm(out: Array, values: Array, order: float = 2, dims: _Dims = None, keepdim: bool = False, **_: Any) -> Array:
    if order != 2:
        raise UnsupportedError
    values = values.to(widened(out.dtype))
    return apply("sqrt_of({0})", values.dtype, (values * values).sum(dims))


def _softmax(out: Array, values: Array, dim: int, half_to_float: bool) -> Array:
    powers = _exp((values := _wide(values)) - values.reduced("Most", dim))
    return powers * apply("1 / {0}", powers.dtype, powers.sum(dim))


def _log_softmax(out: Array, values: Array, dim: int, half_to_float: bool) -> Array:
    most = (values := _wide(values)).reduced("Most", dim)
    return values - most - apply("log_of({0})", values.dtype, _exp(values - most).sum(dim))


def _logsumexp(out: Array, values: Array, dims: _Dims, keepdim: bool = False) -> Array:
    values = values.to(widened(out.dtype))
    most = apply("abs_of({0}) == INFINITE ? 0 : {0}", values.dtype, values.reduced("Most", dims))
    return apply("log_of({0})", values.dtype, _exp(values - most).sum(dims)) + most


def _softmax_backward(out: Array, gradient: Array, result: Array, dim: int, dtype: Any) -> Array:
    return ((gradient := _wide(gradient)) - (gradient * result).sum(dim)) * result


def _log_softmax_backward(out: Array, gradient: Array, result: Array, dim: int, dtype: Any) -> Array:
    return (gradient := _wide(gradient)) - _exp(_wide(result)) * gradient.sum(dim)


def _layer_norm(out: Any, values: Array, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Array, ...]:
    mean = (values := _wide(values)).mean(dims := range(-len(shape), 0))
    variance = ((centered := values - mean) * centered).mean(dims)
    scale = apply("1 / sqrt_of({0} + {1})", values.dtype, variance, eps)
    result = (values - mean) * scale
    result = result if weight is None else result * weight
    return result if bias is None else result + bias, mean, scale


def _layer_norm_backward(
    out: Any, gradient: Array, values: Array, shape: list[int], mean: Array, scale: Array, weight: Any, *_: Any
) -> tuple[Array, ...]:
    def normalized() -> Array:
        """Computing it in each loop that needs it is quicker than storing it."""
        return (_wide(values) - mean) * scale

    def over_rows(each: Array) -> Array:
        return each.sum(rows) if (rows := range(len(values.shape) - len(shape))) else each

    gradient, dims = _wide(gradient), range(-len(shape), 0)
    own = gradient if weight is None else gradient * weight
    of_values = (own - own.mean(dims) - normalized() * (own * normalized()).mean(dims)) * scale
    return of_values, over_rows(gradient * normalized()), over_rows(gradient)


RULES: dict[str, Callable[..., Any]] = {
    "sum": functools.partial(_reduce, "Sum"),
    "amax": functools.partial(_reduce, "Most"),
    "amin": functools.partial(_reduce, "Least"),
    "max": functools.partial(_extreme, "Most"),
    "min": functools.partial(_extreme, "Least"),
    "argmax": functools.partial(_index_of, "Most"),
    "argmin": functools.partial(_index_of, "Least"),
    "any": functools.partial(_truth, "Most"),
    "all": functools.partial(_truth, "Least"),
    "mean": _mean,
    "linalg_vector_norm": norm,
    "norm": norm,
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
}
