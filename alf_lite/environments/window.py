"""``Window``: shows frames on the screen."""

import os
import sys
from typing import Any

import numpy as np


class Window:
    """It opens with the first frame. Closing it on the screen raises ``KeyboardInterrupt``."""

    _window: Any = None

    def show(self, frame: np.ndarray) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        import pygame

        size = frame.shape[1::-1]
        if self._window is None:
            pygame.display.init()
            self._window = pygame.Window("alf_lite", size)
        self._window.get_surface().blit(pygame.image.frombuffer(frame.tobytes(), size, "RGB"), (0, 0))
        self._window.flip()
        if any(event.type in (pygame.QUIT, pygame.WINDOWCLOSE) for event in pygame.event.get()):
            raise KeyboardInterrupt("the window was closed")

    def close(self) -> None:
        if self._window:
            self._window.destroy()
        self._window = None


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def can_open_window() -> bool:
    return has_display() or "SDL_VIDEODRIVER" in os.environ
