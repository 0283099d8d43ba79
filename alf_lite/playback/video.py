"""From an environment's frames to a video file or a window, a frame at a time."""

import collections
import contextlib
import functools
import inspect
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Self

import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageOps

from alf_lite.config.arguments import Count, Range, checking_arguments
from alf_lite.data_structures import AlgStep, TimeStep
from alf_lite.environments.boundary import as_frame
from alf_lite.environments.vector.batched import Batch
from alf_lite.environments.window import Window
from alf_lite.errors import UserError
from alf_lite.playback.overlays import Moment, Overlay
from alf_lite.system.files import replacing

NO_DISPLAY = "there is no display for a window. Use --record_file=out.mp4, or --norender."

_H264 = {"codec": "libx264", "output_params": ["-preset", "veryfast", "-crf", "20"]}
# Each frame gets a palette of its own, so that none has to wait in memory.
_PALETTES = "split[frame][copy];[copy]palettegen=stats_mode=single[palette];[frame][palette]paletteuse=new=1"
_GIF = {"codec": "gif", "pix_fmt_out": "pal8", "output_params": ["-vf", _PALETTES, "-f", "gif"]}
_ENCODINGS: dict[str, Any] = {".mp4": _H264, ".mkv": _H264, ".mov": _H264, ".avi": _H264, ".gif": _GIF}
# Browsers slow a quicker GIF down to 10 frames a second.
_FASTEST_GIF = 50
# That many frames are held in memory.
FutureSteps = Annotated[int, Range(0, 1000)]


class _Viewer:
    """Holds back only the ``future_steps`` frames whose plots still wait for their future."""

    @checking_arguments
    def __init__(
        self, env: Any, future_steps: FutureSteps, append_blank_frames: Count, render_prediction: bool
    ) -> None:
        self._env, self._future_steps, self._blank_frames = env, future_steps, append_blank_frames
        self._overlay = Overlay(render_prediction, future_steps) if render_prediction or future_steps else None
        self._waiting: collections.deque[Moment] = collections.deque()
        self._render: Any = getattr(env, "render", lambda: None)
        is_ours = isinstance(getattr(self._render, "__self__", None), Batch)
        self._takes_mode = not is_ours and "mode" in inspect.signature(self._render).parameters
        self._frame_shape: tuple[int, ...] = ()

    def capture_frame(
        self, time_step: TimeStep | None = None, policy_step: AlgStep | None = None, is_last_step: bool = False
    ) -> None:
        """Take the environment's frame, with the step that it shows and the policy's answer to it."""
        if (frame := self._frame()) is None:
            return
        self._waiting.append(Moment.of(frame, *((time_step, policy_step) if self._overlay else (None, None))))
        self._release(0 if is_last_step else self._future_steps)
        if is_last_step:
            if self._overlay:
                self._overlay.end_episode()
            for _ in range(self._blank_frames):
                self._show(np.zeros(self._frame_shape, np.uint8))

    def close(self) -> None:
        self._release(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        self.close()

    def _frame(self, mode: str = "rgb_array") -> np.ndarray | None:
        frame = self._render(mode=mode) if self._takes_mode else self._render()
        return None if frame is None else as_frame(frame)

    def _release(self, keep: int) -> None:
        while len(self._waiting) > keep:
            moment = self._waiting.popleft()
            frame = self._overlay.draw(moment, self._waiting) if self._overlay else moment.frame
            # H.264 needs even sides, and every frame must have the size of the first.
            self._frame_shape = self._frame_shape or (*(side + side % 2 for side in frame.shape[:2]), 3)
            height, width, _ = self._frame_shape
            if frame.shape[0] > height or frame.shape[1] > width:
                frame = np.asarray(ImageOps.contain(Image.fromarray(frame), (width, height)))
            if frame.shape != self._frame_shape:
                frame = np.pad(frame, [(0, height - frame.shape[0]), (0, width - frame.shape[1]), (0, 0)], "edge")
            self._show(np.ascontiguousarray(frame))

    def _show(self, frame: np.ndarray) -> None:
        raise NotImplementedError


class VideoRecorder(_Viewer):
    """Streams frames to an H.264 file or a GIF, which replaces any old one only once it is whole.

    Args:
        env: anything whose ``render()`` returns a frame.
        path: a file that ends in ``.mp4``, ``.mkv``, ``.mov``, ``.avi`` or ``.gif``.
        future_steps: plot this many coming rewards and actions beside the frame, and any plan.
        append_blank_frames: the black frames after each episode.
        render_prediction: draw the policy's distribution, action, value and info.
    """

    def __init__(
        self,
        env: Any,
        path: str | os.PathLike[str],
        future_steps: int = 0,
        append_blank_frames: int = 0,
        render_prediction: bool = False,
    ) -> None:
        super().__init__(env, future_steps, append_blank_frames, render_prediction)
        self._path = file = Path(path).expanduser().absolute()
        if file.suffix.lower() not in _ENCODINGS or (file.exists() and not file.is_file()):
            raise UserError(f"cannot record to {path}: it must be a file that ends in one of {', '.join(_ENCODINGS)}.")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=file.parent).close()
        except OSError as error:
            raise UserError(f"cannot record to {path}: {error.strerror}.") from None
        self._writing, self._frames = contextlib.ExitStack(), 0

    def close(self) -> None:
        with self._writing:
            super().close()

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        """After an error the video is dropped. After Ctrl-C it is kept, unless it would replace another."""
        if kind is None or (kind is KeyboardInterrupt and not self._path.exists()):
            self.close()
        self._writing.__exit__(kind, *details)

    def _frame(self, mode: str = "rgb_array") -> np.ndarray:
        if (frame := super()._frame(mode)) is None:
            raise UserError("nothing to record: render() gave no frame. The environment needs render_mode='rgb_array'.")
        return frame

    def _show(self, frame: np.ndarray) -> None:
        if not self._frames:
            self._write = self._writing.enter_context(self._encoder(frame.shape[1::-1]))
        self._frames += 1
        try:
            self._write(frame)
        except OSError:
            raise self._failure() from None

    @contextlib.contextmanager
    def _encoder(self, size: tuple[int, ...]) -> Iterator[Callable[[np.ndarray], None]]:
        encoding, fps = _ENCODINGS[self._path.suffix.lower()], float(getattr(self._env, "render_fps", None) or 30)
        options = {"fps": min(fps, _FASTEST_GIF) if encoding is _GIF else fps, "ffmpeg_log_level": "error", **encoding}
        with replacing(self._path) as partial:
            writer = imageio_ffmpeg.write_frames(partial, size, quality=None, macro_block_size=1, **options)
            with contextlib.closing(writer):
                next(writer)
                yield writer.send
            with contextlib.suppress(
                RuntimeError
            ):  # The writer ignores ffmpeg's exit status, so the file is read back.
                if imageio_ffmpeg.count_frames_and_secs(partial)[0] == self._frames:
                    return
            raise self._failure()

    def _failure(self) -> OSError:
        return OSError(f"ffmpeg could not write {self._path}, so it is as it was. Check that the disk has room.")


class WindowViewer(_Viewer):
    """Shows frames in a window; closing it interrupts play."""

    @functools.cached_property
    def _window(self) -> Window:
        return Window()

    def close(self) -> None:
        self._window.close()

    def _frame(self, mode: str = "human") -> np.ndarray | None:
        # An environment whose render takes a mode draws its own window, unless there is more to draw.
        return super()._frame("rgb_array" if self._overlay else mode)

    def _show(self, frame: np.ndarray) -> None:
        self._window.show(frame)
