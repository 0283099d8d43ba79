"""``Patience``: how long a loop waits for an episode to end."""

import logging
from collections.abc import Callable

#: An episode of this many steps may never end.
LONG_EPISODE = 10_000
_REMEDY = "If it may never end, set create_environment.max_episode_steps or lower TrainerConfig.episode_step_limit"

_log = logging.getLogger(__name__)


class Patience:
    """Call it after each step with the episode's length. It says once why the loop waits, and returns whether to stop.

    Args:
        what: the loop's name.
        is_hurried: whether to stop waiting for an episode that has become long.
        on_long: called when an episode becomes long.
    """

    def __init__(
        self,
        what: str,
        is_hurried: Callable[[], bool] = lambda: False,
        on_long: Callable[[], None] = lambda: None,
    ) -> None:
        self._what, self._is_hurried, self._on_long = what, is_hurried, on_long
        self.long = LONG_EPISODE
        self._has_told = False

    def __call__(self, steps: int) -> bool:
        if steps == self.long:
            self._on_long()
            if not self._has_told:
                _log.warning("%s is waiting for an episode that has run %d steps. %s.", self._what, steps, _REMEDY)
                self._has_told = True
        return steps >= self.long and self._is_hurried()
