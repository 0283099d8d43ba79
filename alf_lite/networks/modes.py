"""The one rule for module modes.

Dropout and batch statistics are on only in an update that computes its batch anew. They are off while collecting, in
on-policy updates and in target networks. Every other module, such as a noisy layer, is in training mode throughout
training. In evaluation, ``play``, a ``Policy`` and an export, all are in evaluation mode. A module that you have put
in evaluation mode stays there.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

_REGULARIZES = re.compile("drop|batch_norm|instance_norm|rrelu")
# The modules that ``steady`` has switched off, and that ``regularized`` may switch on.
_resting: list[nn.Module] = []
_NO_CHANGE = contextlib.nullcontext()


def steady(module: Any) -> contextlib.AbstractContextManager[None]:
    """Dropout and batch statistics are off within the block."""
    found = regularizers(module)
    return _resting_within([each for each in found if each.training]) if found else _NO_CHANGE


@contextlib.contextmanager
def _resting_within(switched: list[nn.Module]) -> Iterator[None]:
    before = len(_resting)
    _resting.extend(switched)
    try:
        with _in_mode(switched, training=False):
            yield
    finally:
        del _resting[before:]


def regularized(module: Any) -> contextlib.AbstractContextManager[None]:
    """Inside ``steady``: they are on again within the block."""
    return _in_mode([each for each in regularizers(module) if each in _resting and not each.training], training=True)


@contextlib.contextmanager
def evaluating(module: Any) -> Iterator[None]:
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


def regularizers(module: Any) -> list[nn.Module]:
    """The modules inside it that apply dropout or batch statistics, as layers or as functions."""
    if (found := vars(module).get("_regularizers")) is None:
        found = vars(module)["_regularizers"] = [each for each in module.modules() if _regularizes(each)]
    return found


@contextlib.contextmanager
def _in_mode(modules: Iterable[nn.Module], training: bool) -> Iterator[None]:
    for each in modules:
        each.training = training
    try:
        yield
    finally:
        for each in modules:
            each.training = not training


def _regularizes(module: nn.Module) -> bool:
    if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode.
        return module.dropout > 0
    names = _names_beside_training(type(module)) - dict(module.named_children()).keys()  # type: ignore[arg-type]
    return any(map(_REGULARIZES.search, names))


@functools.cache
def _names_beside_training(kind: type) -> frozenset[str]:
    """The names in those methods of a class that read ``self.training``."""
    methods = [each for base in kind.__mro__ for each in vars(base).values() if inspect.isfunction(each)]
    codes = [getattr(inspect.unwrap(each), "__code__", each.__code__) for each in methods]
    return frozenset(name for code in codes if "training" in code.co_names for name in code.co_names)
