"""The records that pass between environments, algorithms and the engine. An unused field is ``()``."""

from typing import Any, NamedTuple

from alf_lite.data import nest
from alf_lite.data.nest import Nest

#: The key under which a dict observation holds its mask of valid actions.
ACTION_MASK = "action_mask"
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


#: The fields of a row that holds no step, as while an agent is away.
ABSENT_ROW = {"step_type": StepType.LAST, "reward": 0, "discount": 0, "env_id": -1}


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


class BatchInfo(NamedTuple):
    """Where each of a replayed batch's ``[B]`` windows starts, and how much it counts."""

    env_ids: Any = ()
    positions: Any = ()
    importance_weights: Any = ()


class Experience(NamedTuple):
    """Time steps with what the algorithm did on them; leaves are ``[T, B, ...]``.

    ``state`` is each step's input state. ``valid`` is false where the loss must not count: on LAST,
    on rows that only bootstrap or burn in, and for absent agents.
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

    def is_first(self) -> Any:
        return self.step_type == StepType.FIRST

    def is_mid(self) -> Any:
        return self.step_type == StepType.MID

    def is_last(self) -> Any:
        return self.step_type == StepType.LAST

    def time_step(self) -> TimeStep:
        """The part that came from the environment."""
        return TimeStep(*self[STORED_FIELDS])


def make_experience(time_step: TimeStep, alg_step: AlgStep, state: Nest) -> Experience:
    """One ``[B]`` row: a step, what the algorithm did on it, and the state that it started from."""
    return Experience._make(
        (*time_step[STORED_FIELDS], alg_step.output, alg_step.info, state, ~time_step.is_last(), ())
    )


class LossInfo(NamedTuple):
    """What ``calc_loss`` returns.

    ``loss`` is unreduced, ``[T, B]`` or without the rows that only bootstrap, or a dict of such named
    losses; the framework averages it over the valid rows. ``scalar_loss`` is added as it is, ``extra``
    is logged, and ``priority``, ``[B]``, updates prioritised replay.
    """

    loss: Nest = ()
    scalar_loss: Any = ()
    extra: Nest = ()
    priority: Any = ()
