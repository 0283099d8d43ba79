"""Refuse a user's override of a hook that nothing would call."""

from typing import Any

from alf_lite.checks.errors import UserError

_WITH_POLICIES = {"MultiAgentAlgorithm", "SelfPlayAlgorithm"}


def is_overridden(algorithm: Any, hook: str) -> bool:
    """Whether the hook that runs is a user's."""
    return not _definer(algorithm, hook).__module__.startswith("alf_lite.")


def refuse_idle_hooks(algorithm: Any) -> None:
    """Covers the algorithm, and the built-in ways of putting another inside it."""
    runs_steps = _definer(algorithm, "train_sequence").__name__ == "Algorithm"
    if is_overridden(algorithm, "train_step") and not (runs_steps or is_overridden(algorithm, "train_sequence")):
        base = _definer(algorithm, "train_sequence").__name__
        algorithm._refuse(
            f"{algorithm.name}.train_step would never be called: {base} trains on whole sequences. "
            "Override train_sequence."
        )
    bases = {base.__name__ for base in type(algorithm).__mro__}
    if "AlgorithmWrapper" in bases:
        _refuse_inside(algorithm, algorithm.inner, "train_iter", "unroll", "train_on", "transform_timestep")
        refuse_idle_hooks(algorithm.inner)
    for policy in algorithm.child_algorithms().values() if bases & _WITH_POLICIES else ():
        _refuse_inside(algorithm, policy, "train_iter", "unroll")


def refuse_hooks_of_a_policy(algorithm: Any, *further: str) -> None:
    """For an algorithm that leaves the learning to the policies inside it."""
    for hook in ("preprocess_experience", "train_step", "train_sequence", "calc_loss", "update", *further):
        if is_overridden(algorithm, hook):
            raise UserError(f"{algorithm.name}.{hook} would never be called. Override it in a policy's class.")


def _definer(algorithm: Any, hook: str) -> type:
    return next(base for base in type(algorithm).__mro__ if hook in vars(base))


def _refuse_inside(outer: Any, inner: Any, *hooks: str) -> None:
    """The training loop calls these on the outer algorithm, and only an override there can hand them on."""
    for hook in hooks:
        if is_overridden(inner, hook) and not is_overridden(outer, hook):
            inner._refuse(f"{inner.name}.{hook} would never be called inside {outer.name}. Override it there.")
