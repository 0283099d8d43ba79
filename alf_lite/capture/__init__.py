"""Record a function's tensor operations once, and replay them without its Python."""

from alf_lite.capture.host import branch, is_recording, on_host

__all__ = ["branch", "is_recording", "on_host"]
