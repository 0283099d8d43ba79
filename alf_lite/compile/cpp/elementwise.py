"""Rules for the operations that treat each element alone. ``lowering`` says what a rule is."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from alf_lite.compile.cpp.arrays import Array, apply, counted, number, widened
from alf_lite.compile.cpp.steps import UnsupportedError

_FUNCTIONS = "abs", "sign", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "floor", "ceil"
# Each has a formula for each number of operands that it may come with, in the order of torch's signature.
_FORMULAS = {
    **{name: (f"{name}_of({{0}})",) for name in (*_FUNCTIONS, "round")},
    **{name: (f"{name}_of({{0}}, {{1}})",) for name in ("maximum", "minimum", "remainder", "floor_divide")},
    "add": ("{0} + {1}", "{0} + {2} * {1}"),
    "sub": ("{0} - {1}", "{0} - {2} * {1}"),
    "rsub": ("{1} - {0}",),
    "mul": ("{0} * {1}",),
    "div": ("{0} / {1}",),
    "neg": ("-{0}",),
    "sgn": ("sign_of({0})",),
    "reciprocal": ("1 / {0}",),
    "rsqrt": ("1 / sqrt_of({0})",),
    "addcmul": ("{0} + {1} * {2}", "{0} + {3} * {1} * {2}"),
    "addcdiv": ("{0} + {1} / {2}", "{0} + {3} * {1} / {2}"),
    "lerp": ("abs_of({2}) < 0.5f ? {0} + {2} * ({1} - {0}) : {1} - ({1} - {0}) * (1 - {2})",),
    "clamp_min": ("maximum_of({0}, {1})",),
    "clamp_max": ("minimum_of({0}, {1})",),
    "bitwise_and": ("{0} & {1}",),
    "bitwise_or": ("{0} | {1}",),
    "bitwise_xor": ("{0} ^ {1}",),
    "bitwise_right_shift": ("{0} >> (uint64_t({1}) < 8 * sizeof({0}) ? {1} : 8 * sizeof({0}) - 1)",),
    "relu": ("{0} < 0 ? 0 : {0}",),
    "silu": ("{0} * sigmoid_of({0})",),
    "elu": ("{0} > 0 ? {0} : expm1_of({0})", "{0} > 0 ? {0} : {1} * expm1_of({0})"),
    "leaky_relu": ("{0} > 0 ? {0} : 0.01f * {0}", "{0} > 0 ? {0} : {1} * {0}"),
    "softplus": ("{0} > 20 ? {0} : log1p_of(exp_of({0}))",),
    "threshold_backward": ("{1} <= {2} ? 0 : {0}",),
    "tanh_backward": ("{0} * (1 - {1} * {1})",),
    "sigmoid_backward": ("{0} * (1 - {1}) * {1}",),
    "silu_backward": ("{0} * sigmoid_of({1}) * (1 + {1} * (1 - sigmoid_of({1})))",),
    "leaky_relu_backward": ("{1} > 0 ? {0} : {2} * {0} /* {3} */",),
    "softplus_backward": ("{1} * {2} > {3} ? {0} : {0} * sigmoid_of({1} * {2})",),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGIC = {"logical_not": "!{0}", "logical_and": "{0} & {1}", "logical_or": "{0} | {1}", "logical_xor": "{0} != {1}"}
_POWERS = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", 0.5: "sqrt_of({0})", -1: "1 / {0}", -2: "1 / ({0} * {0})"}


def _formula(codes: tuple[str, ...], out: Array, *operands: Any, **keywords: Any) -> Array:
    operands += tuple(keywords.values())
    for code in codes:
        if len(set(re.findall(r"{\d}", code))) == len(operands):
            return apply(code, widened(out.dtype), *operands)
    raise UnsupportedError


def _comparison(sign: str, out: Array, left: Array, right: Any) -> Array:
    examples = (torch.empty([1] * bool(e.shape), dtype=e.dtype) if isinstance(e, Array) else e for e in (left, right))
    dtype = torch.result_type(*examples)
    right = right.to(dtype) if isinstance(right, Array) else number(right, dtype)
    return apply(f"{{0}} {sign} {{1}}", widened(dtype), left.to(dtype), right, result=torch.bool)


def _logic(code: str, out: Array, *operands: Array) -> Array:
    return apply(code, torch.bool, *operands)


def where(out: Array, condition: Array, chosen: Any, other: Any) -> Array:
    return apply("chosen({0}, {1}, {2})", widened(out.dtype), condition, chosen, other, masks=1)


def _clamp(out: Array, values: Array, low: Any = None, high: Any = None) -> Array:
    for code, bound in ("maximum_of({0}, {1})", low), ("minimum_of({0}, {1})", high):
        values = values if bound is None else apply(code, widened(out.dtype), values, bound)
    return values


def _pow(out: Array, base: Any, exponent: Any) -> Array:
    if not out.dtype.is_floating_point:
        raise UnsupportedError
    if exponent in _POWERS:
        return apply(_POWERS[exponent], widened(out.dtype), base)
    return apply("pow_of({0}, {1})", widened(out.dtype), base, exponent)


def _nan_to_num(out: Array, values: Array, *replacements: float | None) -> Array:
    if not out.dtype.is_floating_point:
        return values
    defaults = 0.0, torch.finfo(out.dtype).max, torch.finfo(out.dtype).min
    given = (*replacements, None, None, None)[:3]
    numbers = [default if own is None else own for own, default in zip(given, defaults, strict=True)]
    code = "{0} != {0} ? {1} : {0} == INFINITE ? {2} : {0} == -INFINITE ? {3} : {0}"
    return apply(code, widened(out.dtype), values, *numbers)


def _elu_backward(
    out: Array, gradient: Array, alpha: float, scale: float, input_scale: float, is_result: bool, values: Array
) -> Array:
    slope = "({1} + {2} * {3})" if is_result else "{2} * {3} * exp_of({1} * {4})"
    code = f"{{0}} * ({{1}} <= 0 ? {{4}} * {slope} : {{3}})"
    return apply(code, widened(out.dtype), gradient, values, alpha, scale, input_scale)


def _each_loss(code: str, out: Array, *operands: Any, reduction: int) -> Array:
    """Losses are masked before they are averaged, so the reductions are left to torch."""
    if reduction:
        raise UnsupportedError
    return apply(code, widened(out.dtype), *operands)


def _arange(out: Array, *bounds: float, **_: Any) -> Array:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    dtype = torch.float64 if any(isinstance(each, float) for each in bounds) else torch.int64
    return apply("{0} + {1} * {2}", dtype, start, step, counted(out.shape, 0))


def _filled(value: Callable[..., Any]) -> Callable[..., Any]:
    return lambda out, *arguments, **_: value(*arguments)


_HUBER = "abs_of({0} - {1}) < {2} ? 0.5f * ({0} - {1}) * ({0} - {1}) / {2} : abs_of({0} - {1}) - 0.5f * {2}"
_HUBER_SLOPE = "{0} * (abs_of({1} - {2}) < {3} ? ({1} - {2}) / {3} : sign_of({1} - {2}))"
RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_formula, codes) for name, codes in _FORMULAS.items()},
    **{name: functools.partial(_comparison, sign) for name, sign in _COMPARISONS.items()},
    **{name: functools.partial(_logic, code) for name, code in _LOGIC.items()},
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), _filled(lambda *_: 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _filled(lambda *_: 1)),
    **dict.fromkeys(("full", "full_like", "new_full", "fill", "scalar_tensor"), _filled(lambda *given: given[-1])),
    **dict.fromkeys(
        ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), _filled(lambda *_: None)
    ),
    **dict.fromkeys(("clone", "_to_copy"), _filled(lambda values: values)),
    "copy": _filled(lambda _, values, non_blocking=False: values),
    "arange": _arange,
    "where": where,
    "masked_fill": lambda out, values, mask, value: where(out, mask, value, values),
    "bitwise_not": lambda out, values: apply("!{0}" if out.dtype == torch.bool else "~{0}", out.dtype, values),
    "isnan": lambda out, values: _comparison("!=", out, values, values),
    "isinf": lambda out, values: apply("abs_of({0}) == {1}", torch.float64, values, math.inf, result=torch.bool),
    "clamp": _clamp,
    "pow": _pow,
    "nan_to_num": _nan_to_num,
    "elu_backward": _elu_backward,
    "smooth_l1_loss": lambda out, found, wanted, reduction=1, beta=1.0: _each_loss(
        _HUBER, out, found, wanted, beta, reduction=reduction
    ),
    "smooth_l1_loss_backward": lambda out, gradient, found, wanted, reduction, beta: _each_loss(
        _HUBER_SLOPE, out, gradient, found, wanted, beta, reduction=reduction
    ),
}
