"""The records that pass between environments, algorithms and the training loop. An unused field is ``()``."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from alf_lite import nest
from alf_lite.errors import UserError
from alf_lite.nest import Nest

#: The key under which a dict observation holds its mask of valid actions.
ACTION_MASK = "action_mask"
#: The key of a controller's action, to which a ``ResidualActor`` adds its own.
BASE_ACTION = "base_action"
#: The key of ``env_info`` that is 1 on a truncated LAST step whose final observation the simulator could not give.
LOST_OBSERVATION = "lost_observation"
#: The key of ``predict_step``'s info that holds a plan, whose leaves are ``[B, steps, ...]``.
PLAN = "plan"
#: The fields from ``step_type`` to ``env_id``, with which both a ``TimeStep`` and an ``Experience`` begin.
STORED_FIELDS = slice(6)


class StepType:
    """Where a step lies in its episode."""

    FIRST = 0
    MID = 1
    LAST = 2


#: The fields of a time step that holds nothing, as while an agent is away.
ABSENT_STEP = {"step_type": StepType.LAST, "reward": 0, "discount": 0, "env_id": -1}


class TimeStep(NamedTuple):
    """What a batch of environments returns; leaves are ``[B, ...]``.

    ``reward`` is what ``prev_action`` earned. LAST holds the true final observation; its ``discount``
    is 0 if the episode terminated and 1 if it was truncated. The action chosen on LAST is not executed. A ``discount``
    of 0 on MID, as on the loss of a life, ends the returns before it while the episode goes on.
    """

    step_type: Any = ()
    reward: Any = ()
    discount: Any = ()
    observation: Nest = ()
    prev_action: Nest = ()
    env_id: Any = ()
    untransformed: Any = ()
    env_info: Nest = ()

    def is_first(self) -> Any:
        return self.step_type == StepType.FIRST

    def is_mid(self) -> Any:
        return self.step_type == StepType.MID

    def is_last(self) -> Any:
        return self.step_type == StepType.LAST

    def cpu(self) -> "TimeStep":
        return nest.map_structure(lambda leaf: leaf.cpu(), self)


class AlgStep(NamedTuple):
    """What a step hook returns. ``info`` may be or hold ``torch.distributions`` objects."""

    output: Nest = ()
    state: Nest = ()
    info: Nest = ()


#: In ``BatchInfo.env_ids``: a sequence of a dataset or of demonstrations, and one of the run's own successes.
RECORDED, SUCCEEDED = -1, -2


class BatchInfo(NamedTuple):
    """Where each of a replayed batch's ``[B]`` sequences starts, and how much it counts."""

    env_ids: Any = ()
    positions: Any = ()
    importance_weights: Any = ()


class Experience(NamedTuple):
    """Time steps with what the algorithm did on them; leaves are ``[T, B, ...]``.

    ``state`` is each step's input state. ``valid`` is false where the loss must not count: on LAST,
    on steps that only bootstrap or burn in, and for absent agents. ``env_info`` has the algorithm's ``env_info_keys``;
    like ``reward``, each value came with its step, and so follows the action before.
    """

    step_type: Any = ()
    reward: Any = ()
    discount: Any = ()
    observation: Nest = ()
    prev_action: Nest = ()
    env_id: Any = ()
    action: Nest = ()
    rollout_info: Nest = ()
    state: Nest = ()
    valid: Any = ()
    batch_info: Any = ()
    env_info: Nest = ()

    def is_first(self) -> Any:
        return self.step_type == StepType.FIRST

    def is_mid(self) -> Any:
        return self.step_type == StepType.MID

    def is_last(self) -> Any:
        return self.step_type == StepType.LAST

    def time_step(self) -> TimeStep:
        """The part that came from the environment."""
        return TimeStep._make((*self[STORED_FIELDS], (), self.env_info))


def make_experience(time_step: TimeStep, alg_step: AlgStep, state: Nest) -> Experience:
    """One ``[B]`` time step, what the algorithm did on it, and the state that it started from."""
    taken = alg_step.output, alg_step.info, state, ~time_step.is_last(), (), ()
    return Experience._make((*time_step[STORED_FIELDS], *taken))


class LossInfo(NamedTuple):
    """What ``calc_loss`` returns.

    ``loss`` is unreduced, ``[T, B]`` or without the steps that only bootstrap, or a dict of such named
    losses; the framework averages it over the valid steps. ``scalar_loss`` is added as it is, ``extra``
    is logged, and ``priority``, ``[B]``, updates prioritised replay.
    """

    loss: Nest = ()
    scalar_loss: Any = ()
    extra: Nest = ()
    priority: Any = ()


class Probe(NamedTuple):
    """What ``probe_step`` returns, for the vital signs. A field that the algorithm lacks is ``None``.

    ``policy`` is the action's distribution. ``value``, ``[B]``, estimates the rewards that the algorithm gets,
    discounted by ``gamma``. ``exploration`` is for an algorithm that does not explore by sampling its policy: the
    chance of a random choice, or the noise as a share of half the action's range. ``temperature`` is the weight of
    the entropy, and ``clip_range`` is PPO's.
    """

    policy: Nest = None
    value: Any = None
    gamma: Any = None
    exploration: Any = None
    temperature: Any = None
    clip_range: Any = None


class MirrorMap(NamedTuple):
    """Entry ``i`` of a mirrored vector is ``signs[i] * vector[order[i]]``; no signs means all 1.

    For a discrete action, ``action_order[a]`` is the mirror image of action ``a``.
    """

    observation_order: Sequence[int]
    observation_signs: Sequence[float]
    action_order: Sequence[int]
    action_signs: Sequence[float] = ()

    def observation_matrix(self, size: int) -> np.ndarray:
        """``observation @ matrix`` is the mirror image; ``size`` may cover several stacked frames."""
        matrix = _signed_permutation(self.observation_order, self.observation_signs)
        if size % len(matrix):
            raise UserError(f"the mirror map covers {len(matrix)} observation entries, but there are {size}.")
        return np.kron(np.eye(size // len(matrix), dtype=np.float32), matrix)

    def action_matrix(self) -> np.ndarray:
        """``action @ matrix`` is the mirror image."""
        return _signed_permutation(self.action_order, self.action_signs)


def declared_by(env: Any) -> MirrorMap:
    """The ``mirror_map`` attribute of an environment."""
    mirror_map = getattr(env, "mirror_map", None)
    if mirror_map is None:
        raise UserError("mirror symmetry needs an environment with a mirror_map attribute, and this one has none.")
    return mirror_map


def _signed_permutation(order: Sequence[int], signs: Sequence[float]) -> np.ndarray:
    size = len(order)
    if sorted(order) == list(range(size)) and len(signs) in (0, size):
        matrix = np.zeros((size, size), np.float32)
        matrix[order, range(size)] = signs if len(signs) else 1
        if np.array_equal(matrix @ matrix, np.eye(size)):
            return matrix
    raise UserError(
        "a mirror map must list each index once, with a sign for each or no signs, and applied twice must change "
        f"nothing. This one has the order {order} and the signs {signs}."
    )


__all__ = ["AlgStep", "BatchInfo", "Experience", "LossInfo", "Probe", "StepType", "TimeStep", "make_experience"]
