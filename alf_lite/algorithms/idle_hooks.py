"""Say so when a user has overridden a hook that nothing will call."""

import logging
from typing import Any

from alf_lite.checks.errors import UserError

# The engine calls these on the algorithm that it trains, and a wrapper does not hand them on.
_OF_THE_OUTERMOST = ("train_iter", "train_on", "unroll", "transform_timestep")

_log = logging.getLogger(__name__)


def is_overridden(algorithm: Any, hook: str) -> bool:
    """Whether the hook that runs is a user's."""
    return not _definer(algorithm, hook).__module__.startswith("alf_lite.")


def warn_of_idle_hooks(algorithm: Any, wrapper: Any = None) -> None:
    """Covers the algorithm, and those that it wraps."""
    runs_steps = _definer(algorithm, "train_sequence").__name__ == "Algorithm"
    if is_overridden(algorithm, "train_step") and not (runs_steps or is_overridden(algorithm, "train_sequence")):
        _log.warning("%s.train_step is never called: override train_sequence, as its base does.", algorithm.name)
    for hook in _OF_THE_OUTERMOST if wrapper is not None else ():
        if is_overridden(algorithm, hook):
            _log.warning("%s.%s is never called inside %s. Override it there.", algorithm.name, hook, wrapper.name)
    if any(base.__name__ == "AlgorithmWrapper" for base in type(algorithm).__mro__):
        warn_of_idle_hooks(algorithm.inner, algorithm)


def _definer(algorithm: Any, hook: str) -> type:
    return next(base for base in type(algorithm).__mro__ if hook in vars(base))


def refuse_hooks_of_a_policy(algorithm: Any, *further: str) -> None:
    """For an algorithm that leaves the learning to the policies inside it."""
    for hook in ("preprocess_experience", "train_step", "train_sequence", "calc_loss", "update", *further):
        if is_overridden(algorithm, hook):
            raise UserError(f"{algorithm.name}.{hook} would never be called. Override it in a policy's class.")
