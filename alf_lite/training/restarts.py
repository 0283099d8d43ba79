"""``EarlyRestarts``: more starts for a run whose first episodes outlast its random steps."""

import math

from alf_lite.context import Run


class EarlyRestarts:
    """The second half of the warm-up falls into equal parts, with ``initial_restarts`` restarts around them.

    Random actions can leave a robot on its back for the rest of a long episode. With one start for each environment,
    replay then holds little else, and the policy learns what works from there. The first half stays whole, since a
    distant reward takes a long walk to find.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._passed = run, math.inf

    def is_due(self, episodes_ended: int) -> bool:
        """Ask before each unroll. Once an episode has ended, the environments start anew often enough by themselves."""
        count, steps = self._run.config.initial_restarts, self._run.config.initial_collect_steps
        if episodes_ended or not (count and steps):
            return False
        left = max(steps - self._run.env_steps, 0)
        # The first unroll of a resumed run starts afresh anyway, so it only notes how many restarts lie behind it.
        before, self._passed = self._passed, (2 * left <= steps) * (count - math.ceil(2 * (count - 1) * left / steps))
        return self._passed > before
