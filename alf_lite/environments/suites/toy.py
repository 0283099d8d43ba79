"""Two small tasks that test one ability each, in seconds: seeing, and remembering."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

SPECS = {f"alf_lite/{name}-v0": EnvSpec(f"alf_lite/{name}-v0", f"{__name__}:{name}") for name in ("Catch", "Recall")}


class Catch(gym.Env[Any, Any]):
    """Move a paddle left or right under a falling ball: +1 for a catch, -1 for a miss.

    It observes the ball's column and row and the paddle's column; wrappers swap that for the frame.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012
    _CELL_PIXELS = 8

    def __init__(self, size: int = 8, render_mode: str | None = None) -> None:
        self._size, self.render_mode = size, render_mode
        self.observation_space, self.action_space = gym.spaces.MultiDiscrete([size] * 3), gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._ball, self._paddle = self.np_random.integers(self._size, size=2).tolist()
        self._row = 0
        return np.array([self._ball, self._row, self._paddle]), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._row, self._paddle = self._row + 1, min(max(self._paddle + int(action) - 1, 0), self._size - 1)
        landed = self._row == self._size - 1
        reward = (1.0 if self._paddle == self._ball else -1.0) if landed else 0.0
        return np.array([self._ball, self._row, self._paddle]), reward, landed, False, {}

    def render(self) -> Any:
        cells = np.zeros((self._size, self._size, 3), np.uint8)
        cells[-1, self._paddle], cells[self._row, self._ball] = (80, 160, 255), (255, 255, 255)
        return cells.repeat(self._CELL_PIXELS, 0).repeat(self._CELL_PIXELS, 1)


class Recall(gym.Env[Any, Any]):
    """One of ``cues`` is shown, then nothing for ``delay`` steps, then a prompt: +1 for naming the cue, else -1."""

    def __init__(self, cues: int = 2, delay: int = 4) -> None:
        self._delay, self._signals = delay, np.eye(cues + 2, cues + 1, dtype=np.float32)
        self.observation_space, self.action_space = gym.spaces.Box(0, 1, (cues + 1,)), gym.spaces.Discrete(cues)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._steps = int(self.np_random.integers(len(self._signals) - 2)), 0
        return self._signals[self._cue], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        prompt, blank = self._signals[-2:]
        if self._steps > self._delay + 1:
            return blank, 1.0 if action == self._cue else -1.0, True, False, {}
        return (prompt if self._steps > self._delay else blank), 0.0, False, False, {}
