"""``Window``: shows pictures on the screen. ``Rendering`` gives a batch its ``render``."""

import os
import sys
from typing import Any

import numpy as np

from alf_lite.errors import UserError


class Window:
    """It opens with the first picture. Closing it on the screen raises ``KeyboardInterrupt``."""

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


class Rendering:
    _window: Window | None = None

    def render(self, mode: str | None = None) -> Any:
        """The first environment's picture, which the ``mode`` ``"human"`` shows in a window instead.

        With no ``mode``, a batch that was made without a ``render_mode`` returns ``None``.
        """
        if mode not in (None, "rgb_array", "human"):
            raise UserError(f"render's mode must be 'rgb_array' or 'human', not {mode!r}.")
        if mode == "human" and not can_open_window():
            raise UserError("there is no display for a window. Use the mode 'rgb_array'.")
        picture = self._picture()
        if picture is None and mode:
            raise UserError("this batch has no pictures. Make it with create_environment.render_mode = 'rgb_array'.")
        if picture is None or mode != "human":
            return picture
        self._window = self._window or Window()
        return self._window.show(picture)

    def close(self) -> None:
        if self._window:
            self._window.close()

    def _picture(self) -> np.ndarray | None:
        raise NotImplementedError


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def can_open_window() -> bool:
    return has_display() or "SDL_VIDEODRIVER" in os.environ
