"""When modules are in training mode.

Dropout and batch statistics are on only in an update that computes its batch anew. They are off while collecting and
in target networks, and an on-policy algorithm refuses them. Every other module, such as a noisy layer, is in training
mode throughout training. In evaluation, ``play``, a ``Policy`` and an export, all are in evaluation mode. A module
that you have put in evaluation mode stays there.
"""

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from alf_lite.networks.layers import BatchRenorm

# The modules that ``without_regularizers`` has switched off, and that ``regularized`` may switch on.
_resting: list[nn.Module] = []
_NO_CHANGE = contextlib.nullcontext()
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


def without_regularizers(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Dropout and batch statistics are off within the block."""
    found = regularizers(module)
    return _switched([each for each in found if each.training], training=False) if found else _NO_CHANGE


def regularized(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Inside ``without_regularizers``: they are on again within the block."""
    return _switched([each for each in regularizers(module) if each in _resting and not each.training], training=True)


@contextlib.contextmanager
def _switched(modules: list[nn.Module], training: bool) -> Iterator[None]:
    before = len(_resting)
    _resting.extend(modules)
    for each in modules:
        each.training = training
    try:
        yield
    finally:
        del _resting[before:]
        for each in modules:
            each.training = not training


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """All modules are in evaluation mode within the block."""
    before = {each: each.training for each in module.modules()} if module.training else {}
    try:
        if before:
            module.eval()
        yield
    finally:
        if before:
            module.train()  # For what an override of it does.
        for each, training in before.items():
            each.training = training


def regularizers(module: nn.Module) -> list[nn.Module]:
    """The modules inside it that apply dropout or batch statistics, as layers or as functions."""
    if (found := vars(module).get("_regularizers")) is None:
        found = vars(module)["_regularizers"] = [each for each in module.modules() if regularizes(each)]
    return found


def regularizes(module: nn.Module) -> bool:
    """Whether one of its methods reads ``training`` and calls such a function of torch's, itself or through others."""
    kind: type = type(module)
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):  # cuDNN has no backward pass in evaluation mode.
        return module.dropout > 0
    if isinstance(module, BatchRenorm):
        return True
    if kind in _DROPOUTS:
        return bool(module.p != 0)
    if kind in _INSTANCE_NORMS:
        return bool(module.track_running_stats)
    return any(_calls_one(method, module, set()) for method in _methods_that_read_training(kind))


@functools.cache
def _methods_that_read_training(kind: type) -> list[Any]:
    """Our own classes are left out: only ``BatchRenorm`` regularises, and reading the others' code is slow."""
    bases = (base for base in kind.__mro__ if base is not nn.Module and not base.__module__.startswith("alf_lite."))
    methods = [inspect.unwrap(each) for base in bases for each in vars(base).values() if inspect.isfunction(each)]
    functions = filter(inspect.isfunction, methods)
    return [each for each in functions if any("training" in code.co_names for code in _codes_in(each.__code__))]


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
