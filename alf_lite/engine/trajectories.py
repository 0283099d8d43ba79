"""``TrajectoryRecorder``: gathers whole episodes in the process that collects them."""

from alf_lite.data.steps import TimeStep
from alf_lite.engine.collector import Row
from alf_lite.replay.trajectories import Arrays, TrajectoryBuilder


class TrajectoryRecorder:
    """Observes a collector's rows."""

    def __init__(self, save_infos: bool, pauses: bool = False) -> None:
        self._pauses = pauses
        self._builder, self._finished = TrajectoryBuilder(save_infos), list[Arrays]()
        self._last: Row | None = None
        self._ended_early: list[int] = []

    def __call__(self, row: Row) -> None:
        others = [index for index in range(len(row.raw.step_type)) if index not in self._ended_early]
        if self._pauses and any(ended := row.raw.is_last().tolist()):  # The rest wait, and will show this step again.
            others = [index for index in others if ended[index]]
        self._finished += self._builder.add(row.raw, row.policy_step, others)
        self._last, self._ended_early = row, []

    def finished(self, current: TimeStep | None = None) -> list[Arrays]:
        """The episodes that have ended since the last call, with those that end at the collector's ``current`` step.

        That step would be shown only in the next unroll. The action on a LAST is not stored, so any will do.
        """
        if self._last and current and self._last.raw is not current:
            self._ended_early = current.is_last().nonzero().flatten().tolist()
            self._finished += self._builder.add(current, self._last.policy_step, self._ended_early)
        finished, self._finished, self._last = self._finished, [], None
        return finished
