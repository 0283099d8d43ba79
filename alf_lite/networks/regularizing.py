"""Which modules apply dropout or batch statistics. What their code calls decides that, and not their names."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

# The last three stand for dropout that is written by hand, and for that inside attention.
_NAMES = {
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout", "feature_dropout"),
    *("dropout_", "batch_norm", "instance_norm", "rrelu", "rrelu_", "multi_head_attention_forward"),
    *("bernoulli", "bernoulli_", "scaled_dot_product_attention"),
}
_FUNCTIONS = [getattr(home, name) for home in (torch, functional) for name in _NAMES if hasattr(home, name)]
_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout
_INSTANCE_NORMS = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
# A value that the code computes, or is given.
_UNKNOWN = object()


def regularizes(module: nn.Module) -> bool:
    """Whether one of its methods reads ``training`` and calls such a function of torch's, itself or through others."""
    kind: type = type(module)
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):  # cuDNN has no backward pass in evaluation mode.
        return module.dropout > 0
    if kind in _DROPOUTS:
        return bool(module.p != 0)
    if kind in _INSTANCE_NORMS:
        return bool(module.track_running_stats)
    return any(_calls_one(method, module, set()) for method in _methods_that_read_training(kind))


@functools.cache
def _methods_that_read_training(kind: type) -> list[Any]:
    bases = (base for base in kind.__mro__ if base is not nn.Module)
    methods = [inspect.unwrap(each) for base in bases for each in vars(base).values() if inspect.isfunction(each)]
    return [
        each
        for each in filter(inspect.isfunction, methods)
        if any("training" in code.co_names for code in _codes_in(each.__code__))
    ]


def _calls_one(function: Any, owner: Any, seen: set[Any]) -> bool:
    seen.add(function)
    for value in _loaded_by(function, owner):
        while isinstance(value, functools.partial):
            value = value.func
        if any(value is each for each in _FUNCTIONS):
            return True
        inner = value.__func__ if inspect.ismethod(value) else value
        is_new = inspect.isfunction(inner) and inner not in seen and not f"{inner.__module__}.".startswith("torch.")
        if is_new and _calls_one(inner, getattr(value, "__self__", _UNKNOWN), seen):
            return True
    return False


def _loaded_by(function: Any, owner: Any) -> Iterator[Any]:
    """What each name and each chain of attributes in its code stands for, as far as that is known before it runs."""
    known = {**inspect.getclosurevars(function).nonlocals, **dict.fromkeys(function.__code__.co_varnames[:1], owner)}
    for code in _codes_in(function.__code__):
        value = _UNKNOWN
        for step in _instructions_of(code):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                value = _attribute(value, step.argval)
            elif step.opname == "LOAD_GLOBAL":
                value = function.__globals__.get(step.argval, _UNKNOWN)
            elif "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF":
                value = known.get(step.argval[-1] if isinstance(step.argval, tuple) else step.argval, _UNKNOWN)
            else:
                value = _UNKNOWN
            yield value


@functools.cache
def _instructions_of(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _attribute(value: Any, name: str) -> Any:
    if value is _UNKNOWN:  # It may be a tensor, or a module that the function imports.
        return functional.dropout if name in _NAMES else _UNKNOWN
    try:
        return getattr(value, name, None)
    except Exception:  # A property may need what only a call sets.
        return None


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _codes_in(each)
