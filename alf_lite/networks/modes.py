"""The one rule for module modes.

Dropout and batch statistics are on only in an update that computes its batch anew. They are off while collecting and
in target networks, and an on-policy algorithm refuses them. Every other module, such as a noisy layer, is in training
mode throughout training. In evaluation, ``play``, a ``Policy`` and an export, all are in evaluation mode. A module
that you have put in evaluation mode stays there.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from alf_lite.networks.regularizing import regularizes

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
        found = vars(module)["_regularizers"] = [each for each in module.modules() if regularizes(each)]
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
