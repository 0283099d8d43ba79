"""``Library``: C++ source that is compiled while the run goes on, and kept for later runs."""

import contextlib
import hashlib
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch

from alf_lite.errors import WorkerError

# Nothing here changes a result, but for fusing a product with a sum, which rounds once.
_FLAGS = "-std=c++17 -O2 -shared -fPIC -pipe -w -fwrapv -fno-math-errno -fno-trapping-math -ffp-contract=fast"
# Apple's compiler comes without OpenMP's threads.
_THREADS = "-fopenmp-simd" if sys.platform == "darwin" else "-fopenmp"
_PROCESSOR = "-march=native -mprefer-vector-width=512" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"


def compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "c++"))


class Library:
    """The compiler starts at once, unless the cache has this source for this processor."""

    def __init__(self, source: str) -> None:
        flags = f"{_FLAGS} {_THREADS} {_PROCESSOR}".split()
        made_for = platform.platform(), sorted(torch.cpu.get_capabilities().items()), flags
        name = hashlib.sha256(repr((source, made_for)).encode()).hexdigest()[:32]
        self._path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "alf_lite", f"{name}.so")
        self._finish: weakref.finalize[Any, Any] | None = None
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            partial = self._path.with_name(f".{uuid.uuid4().hex}.partial")
            command = [str(compiler()), *flags, "-x", "c++", "-", "-o", str(partial)]
            with tempfile.TemporaryFile("w+") as given:
                given.write(source)
                given.seek(0)
                streams: dict[str, Any] = {"stdin": given, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
                self._process = subprocess.Popen(command, text=True, errors="replace", process_group=0, **streams)
            self._finish = weakref.finalize(self, _finish, self._process, partial, self._path)

    def finished(self) -> Path:
        """The library's file. This waits for the compiler."""
        if self._finish and self._finish.alive:
            message = self._process.communicate()[0]
            self._finish()
            if self._process.returncode:
                raise WorkerError(message[:600])
        return self._path


def _finish(process: subprocess.Popen[str], partial: Path, path: Path) -> None:
    """Keep what the compiler has made, or stop it if the run no longer waits for it."""
    with process, contextlib.suppress(OSError):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
        if process.wait() == 0:
            partial.replace(path)
    partial.unlink(missing_ok=True)
