"""Say what is wrong with a policy's answer, or with an environment's step."""

import logging
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from alf_lite.checks.errors import UserError
from alf_lite.data import nest, specs
from alf_lite.data.nest import Nest
from alf_lite.data.steps import AlgStep, TimeStep
from alf_lite.ops import tensors

#: The square of a larger reward does not fit in a float32.
HUGE_REWARD = 1e19
_EPISODES_WATCHED = 20

_log = logging.getLogger(__name__)


def problems_with(step: AlgStep, hook: str, env: Any, state: Nest, strict: bool = False) -> list[str]:
    """How the answer of ``Class.hook`` to ``state`` departs from the specs; ``strict`` adds the action's dtype."""
    outer = (env.batch_size,)
    if not isinstance(step, AlgStep):
        return [f"{hook} returned a {type(step).__name__}, not an AlgStep."]
    state_spec = nest.map_structure(lambda leaf: specs.TensorSpec(leaf.shape[1:], leaf.dtype), state)
    problems = specs.mismatches(step.output, env.action_spec(), outer, "output", dtypes=strict)
    problems += specs.mismatches(step.state, state_spec, outer, "state")
    stored = not torch.is_grad_enabled()  # On-policy, info is only stacked, which any shape allows.
    for path, leaf in nest.flatten_with_paths(step.info, "info") if hook.endswith("rollout_step") else ():
        if not isinstance(leaf, Tensor | Distribution):
            problems.append(f"{path} as a {type(leaf).__name__}; it must be a tensor or a distribution")
        elif stored and any(not part.ndim or len(part) % outer[0] for part in tensors.take_apart(leaf)[0]):
            problems.append(f"{path} without the batch, of size {outer[0]}, as its first dimension")
    return [f"{hook} returned {problem}." for problem in problems]


def refuse_infinite(step: TimeStep, number: int) -> None:
    """Raise an error that names the first value of a step that is NaN or infinite."""
    fields = {"observation": step.observation, "reward": step.reward, "action": step.prev_action}
    for path, leaf in nest.flatten_with_paths(fields):
        for index in (~leaf.isfinite()).nonzero()[:1].tolist():
            value = "NaN" if leaf[tuple(index)].isnan() else "infinity"
            verb = "was given" if path.startswith("action") else "returned"
            raise UserError(f"environment {index[0]} {verb} {value} in {path} at step {number}.")


def huge_reward(size: float, number: int) -> str:
    return (
        f"the environment returned a reward of size {size:g} at step {number}, which overflows a loss. Correct it, or "
        "clip it with RewardClipping."
    )


def missing_info(steps: Nest, keys: Collection[str]) -> str:
    """What to say if these steps, which the user's code has had a part in, hold a NaN; else nothing."""
    for path, leaf in nest.flatten_with_paths(steps) if keys else ():
        parts = tensors.take_apart(leaf)[0] if isinstance(leaf, Tensor | Distribution) else ()
        if any(part.isnan().any() for part in parts):
            return (
                f"{path} holds NaN, as env_info does on a step whose info lacks {' or '.join(map(repr, keys))}. Put "
                "the key in every info, that of reset too, or read it with torch.nan_to_num."
            )
    return ""


class InfoWatch:
    """Warns once of the ``info_keys`` with which none of the first episodes ends. They are likely to be misspelt."""

    def __init__(self) -> None:
        self._episodes = 0
        self._seen: set[str] = set()

    def see(self, info: dict[str, float]) -> None:
        self._episodes += 1
        if self._episodes <= _EPISODES_WATCHED:
            self._seen.update(key for key, value in info.items() if not math.isnan(value))
        if self._episodes == _EPISODES_WATCHED and (missing := sorted(info.keys() - self._seen)):
            _log.warning(
                "none of the first %d episodes had %s in the info of its last step, so there is nothing to log. "
                "Check create_environment.info_keys.",
                _EPISODES_WATCHED,
                " or ".join(map(repr, missing)),
            )


def refuse_other_specs(step: TimeStep, env: Any) -> None:
    """A batch of the user's own has passed through no boundary."""
    given, wanted = (step.observation, step.reward), (env.observation_spec(), env.reward_spec())
    for name, values, spec in zip(("observation", "reward"), given, wanted, strict=True):
        for problem in specs.mismatches(values, spec, (env.batch_size,), name):
            raise UserError(f"the environment returned {problem}. Correct that, or its {name}_spec().")
