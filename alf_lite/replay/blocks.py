"""``BlockBuffer``: a ring that several collectors fill in turn."""

from typing import Any

from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data.steps import Experience
from alf_lite.replay.buffer import ReplayBuffer
from alf_lite.replay.priorities import Priorities


class BlockBuffer(ReplayBuffer):
    """Rows arrive in blocks that do not follow each other. A window that would span two has a weight of 0.

    A block opens with the rows that came before it from the same collector, so that no window is lost.
    """

    priorities: Priorities

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_uniform = self.priorities is None
        self.priorities = self.priorities or Priorities(self.capacity * self.num_envs, 0.0, self.device)

    @property
    def overlap(self) -> int:
        """How many of a collector's last rows its next block repeats."""
        return self.history + self.window - 1

    @property
    def is_ready(self) -> bool:
        return self.weight > 0

    def add_block(self, rows: Experience, repeated: int, priorities: Tensor | None) -> None:
        """The first ``repeated`` rows ended an earlier block, which has the windows that lie within them."""
        spanning, own = self.starts.stop, self.position + max(0, repeated + 1 - self.window)
        self.add(rows, priorities)
        self.priorities.remove(self._slots_in(range(max(spanning, self.starts.start), min(own, self.starts.stop))))

    def draw(self, batch_size: int) -> Experience:
        batch = super().draw(batch_size)
        return (
            batch._replace(batch_info=batch.batch_info._replace(importance_weights=())) if self._is_uniform else batch
        )

    def state_dict(self) -> dict[str, Any]:
        state = {**super().state_dict(), "span": [self.history, self.window], "excluded": self.priorities.weights == 0}
        return {name: part for name, part in state.items() if not (self._is_uniform and name == "priorities")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = {name: part for name, part in state.items() if not (self._is_uniform and name == "priorities")}
        if state.pop("span", span := [self.history, self.window]) != span:
            raise UserError("the saved replay buffer was filled for windows of another length. Restore the old conf.")
        excluded = state.pop("excluded", None)
        super().load_state_dict(state)
        if excluded is not None:
            self.priorities.remove(excluded.to(self.device).nonzero().flatten())
